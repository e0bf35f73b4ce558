"""Free runs from measured rows, in NumPy and in the user's units."""

import warnings

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from physzoo.data.sentinels import without_codes
from physzoo.data.trajectories import (
    Run,
    Trajectories,
    checked_inputs,
    checked_states,
    checked_times,
    led_inputs,
)
from physzoo.dynamics.process import Process
from physzoo.dynamics.state import State
from physzoo.dynamics.stepper import Stepper, stepper_for
from physzoo.dynamics.threads import threads_for
from physzoo.errors import DivergenceError, FitWarning, PhyszooError
from physzoo.estimation.history import Histories
from physzoo.numerics.matrices import array
from physzoo.system.channels import Angle

MARGIN = 0.25  # of the range of the data, by which a prediction may leave it unremarked


@torch.no_grad()
def predict(model: Process, t: ArrayLike, past: ArrayLike, u: ArrayLike | None) -> np.ndarray:
    run = checked_history(model, checked_times(t), past, u)
    (times, rows, inputs), known = run, len(run.x)
    with threads_for(model, batch=1):
        stepper = stepper_for(model, len(times))
        z = estimated(stepper, run)
        if known < len(times):
            held, dt = model.tensor(inputs[None, known - 1 : -1]), np.diff(times[known - 1 :])
            z = torch.cat([z, stepper.rollout(z[-1:], held, model.tensor(dt[None]))[0]])
    x = rows_of(model, z, rows)
    x[:known] = np.where(np.isnan(rows), x[:known], rows)
    broken = ~np.isfinite(x).reshape(len(x), -1).all(1)
    if broken.any():
        raise DivergenceError(
            f"The free run diverged at t = {times[broken.argmax()]:g}: the model is unstable or "
            "too stiff there. Fit on data that cover this motion, or use a structured family."
        )
    if message := beyond_range(model, x, inputs):
        warnings.warn(message, FitWarning, stacklevel=3)
    if model.system.domain is not None and model.system.domain.mask is not None:
        x[:, model.system.domain.mask] = np.nan
    return x


def checked_history(model: Process, times: np.ndarray, past: ArrayLike, u: ArrayLike | None) -> Run:
    """Return a run whose `x` holds only its first rows, with the inputs as the model takes them."""
    system = model.system
    rows, inputs = checked_states(system, past, "past: "), checked_inputs(system, u, len(times))
    if not 1 <= len(rows) <= len(times):
        raise PhyszooError(f"past must have 1 to {len(times)} rows, as t has, not {len(rows)}.")
    if "range" in model.facts:
        rows = without_codes(rows, *np.array(model.facts["range"], float)[:, : system.size])
    if np.isnan(rows).all():
        raise PhyszooError("past holds no measurement.")
    return Run(times, rows, led_inputs(inputs, model.facts.get("lead", 0)))


@torch.no_grad()
def estimated(stepper: Stepper, run: Run, whole: bool = False) -> Tensor:
    """Return the flat state at each measured row of a run, (rows, size)."""
    return Histories(stepper.model, [run.rows(0, len(run.x))]).estimated(stepper, None, whole)[0]


def rows_of(model: Process, z: Tensor, measured: np.ndarray) -> np.ndarray:
    """Return the channels of flat states, with angles and quaternions as `measured` left off."""
    x = array(State.from_flat(z, model.system).x).copy()
    for column in model.system.indices(Angle):
        _run_on(x[..., column], measured[..., column])
    for start in model.geometry.quaternions if model.system.domain is None else ():
        part, given = x[:, start : start + 4], measured[:, start : start + 4]
        part[1:] *= (-1) ** np.cumsum((part[1:] * part[:-1]).sum(1) < 0)[:, None]
        agreement = np.nansum(part[: len(given)] * given, 1)
        part *= np.sign([1, *agreement[agreement != 0]][-1])
    return x


def ranges(model: Process, data: Trajectories) -> list[list[float | None]]:
    """The lowest and highest value of each channel and input, for `facts["range"]`."""
    extremes = [_extremes(model, run.x, run.u) for run in data]
    low, high = np.fmin.reduce(extremes)[0], np.fmax.reduce(extremes)[1]
    return [[None if np.isnan(value) else value for value in side.tolist()] for side in (low, high)]


def beyond_range(model: Process, x: np.ndarray, u: np.ndarray) -> str:
    """A message if a run goes well outside what the model was fitted on."""
    if "range" not in model.facts:
        return ""
    (low, high), reached = np.array(model.facts["range"], float), _extremes(model, x, u)
    margin = MARGIN * (high - low) + 1e-9 * np.abs(high)
    outside = [
        f"{name!r} reaches {value:.3g}, and the data span {low[place]:.3g} to {high[place]:.3g}"
        for place, name in enumerate(model.system.names + model.system.input_names)
        for value in reached[:, place].tolist()
        if value < low[place] - margin[place] or value > high[place] + margin[place]
    ]
    if not outside:
        return ""
    return (
        f"The prediction is outside the range of the data: {outside[0]}. Bands do not hold there."
    )


def _extremes(model: Process, x: np.ndarray, u: np.ndarray) -> np.ndarray:
    """Angles are taken within half a turn of their centre, and quaternions on its side."""
    x = (
        array(model.geometry.aligned(model.tensor(x), model.scales.center))
        if model.geometry.quaternions
        else x
    )
    x, center = x.reshape(-1, x.shape[-1]).copy(), model.scales.center.cpu().numpy()
    angles = model.system.indices(Angle)
    x[:, angles] = (x[:, angles] - center[angles] + np.pi) % (2 * np.pi) + center[angles] - np.pi
    return np.array([np.r_[pick.reduce(x), pick.reduce(u)] for pick in (np.fmin, np.fmax)])


def follow(stepper: Stepper, run: Run) -> Tensor:
    """The model's flat state at each row, (T, size), having taken in the rows so far."""
    model = stepper.model
    z = model.initial(model.tensor(run.x[:1])).flat()
    if len(run.t) == 1:
        return z
    u, dt, x = (model.tensor(part[None]) for part in (run.u[:-1], np.diff(run.t), run.x[1:]))
    return torch.cat([z, stepper.rollout(z, u, dt, x)[0]])


def _run_on(predicted: np.ndarray, given: np.ndarray) -> None:
    """Shift an angle (T, *sites) by whole turns, so that it continues from its last measurement."""
    measured = ~np.isnan(given)
    last = (len(given) - 1 - measured[::-1].argmax(0))[None]
    gap = np.take_along_axis(given - predicted[: len(given)], last, 0)
    predicted += 2 * np.pi * np.nan_to_num(np.round(gap / (2 * np.pi)))
