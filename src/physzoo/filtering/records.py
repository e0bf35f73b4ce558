"""The filter on recorded runs: a model's residuals, the estimates, and runs to learn them from."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from physzoo.data.trajectories import Run, Trajectories, checked_states
from physzoo.dynamics.state import State
from physzoo.dynamics.stepper import stepper_for
from physzoo.errors import PhyszooError
from physzoo.estimation.forecasts import aligned
from physzoo.estimation.prediction import follow
from physzoo.filtering.layer import FilterLayer
from physzoo.filtering.phyfilter import PhyFilter

SEGMENT = 16  # steps in each simulated run that a model learns the corrections from


@torch.no_grad()
def residuals(filtered: FilterLayer, data: Trajectories) -> list[np.ndarray]:
    """Each run's mean residuals, (T - 1, *sites, filtered channels); NaN where there is none."""
    model, data, found = filtered.model, aligned(filtered, data), []
    stepper = stepper_for(model, data.rows)
    for run in data:
        x, u, dt = (model.tensor(part) for part in (run.x, run.u[:-1], np.diff(run.t)))
        z = stepper.rollout(follow(stepper, run)[:-1], u[:, None], dt[:, None])[:, 0]
        predicted, h = State.from_flat(z, model.system).x, dt.view(-1, *(1,) * (x.ndim - 1))
        residual = model.geometry.difference(x[1:], predicted) / h
        valid = filtered.is_informative(x[1:], predicted, h) & ~x[:-1].isnan()
        found.append(residual.where(valid, torch.nan)[..., filtered.columns].double().cpu().numpy())
    return found


@torch.no_grad()
def corrections(filtered: FilterLayer, data: Trajectories) -> list[np.ndarray]:
    data = aligned(filtered, data)
    stepper = stepper_for(filtered, data.rows)
    states = (State.from_flat(follow(stepper, run), filtered.system) for run in data)
    return [filtered.correction(state).double().cpu().numpy() for state in states]


def labelled(
    filtered: FilterLayer, data: Trajectories, labels: Sequence[ArrayLike]
) -> list[np.ndarray]:
    """The labels at the end of each step, in the filtered channels."""
    rows = [checked_states(data.system, label, "labels: ") for label in labels]
    if [len(label) for label in rows] != [len(t) for t in data.t]:
        raise PhyszooError("labels needs one array for each run, with a row for each of its rows.")
    return [label[1:, ..., filtered.columns] for label in rows]


@torch.no_grad()
def corrected_runs(filtered: FilterLayer, data: Trajectories) -> Trajectories:
    """Short runs along `data` of the model with the filter's corrections: free of sensor noise.

    The filter runs forward and then backward, so the corrections do not lag.
    """
    model, given, runs = filtered.model, filtered.filter, []
    stepper = stepper_for(model, data.rows)
    for logged, run, residual in zip(data, aligned(filtered, data), residuals(filtered, data)):
        dt = np.diff(run.t)
        bandwidth = np.broadcast_to(given.bandwidth, residual.shape[1:]).ravel()
        smooth = PhyFilter(bandwidth, given.order)

        def both_ways(
            values: np.ndarray, smooth: PhyFilter = smooth, dt: np.ndarray = dt
        ) -> np.ndarray:
            return smooth.run(smooth.run(values, dt)[::-1], dt[::-1])[::-1]

        # Dividing by the response to ones undoes the start from rest at either end.
        weight = both_ways(np.isfinite(residual).astype(float))
        estimate = both_ways(np.nan_to_num(residual)) / np.maximum(weight, 1e-12)
        length = min(SEGMENT, len(dt))
        rows = np.arange(0, len(dt) - length + 1, max(1, length // 2))[:, None] + np.arange(length)
        path = [follow(stepper, run)[rows[:, 0]]]
        for row in rows.T:
            u, h, rate = (model.tensor(part[row]) for part in (run.u, dt, estimate))
            z = stepper.rollout(path[-1], u[:, None], h[:, None])[:, 0]
            push = rate * h.view(-1, *(1,) * (rate.ndim - 1))
            path.append(filtered.pushed(State.from_flat(z, model.system), push, h).flat())
        x = State.from_flat(torch.stack(path, 1), model.system).x.cpu().numpy()
        for first, states in zip(rows[:, 0], x):
            if np.isfinite(states).all():
                part = logged.rows(first, first + length + 1)
                runs.append(Run(part.t, np.where(np.isnan(part.x), np.nan, states), part.u))
    return Trajectories.from_runs(data.system, runs)
