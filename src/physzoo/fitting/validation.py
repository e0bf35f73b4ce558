"""The last check on a result, made on the very object that is handed back.

`fit`, `discover` and `solve_pinn` all end here. It asks whether the result stays bounded, whether
it reproduces the data down to their noise, and whether the data determine its constants.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from physzoo.compile.kernel import trainable
from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.state import State
from physzoo.dynamics.stepper import Stepper
from physzoo.errors import DivergenceError
from physzoo.estimation.forecasts import LOST, Forecasts, affordable, overall, pace, spread_origins
from physzoo.fitting.diagnostics import Note
from physzoo.fitting.scores import LONGEST_HISTORY, PAST, usual_past
from physzoo.models.interface import Dynamics
from physzoo.system.channels import Angle, Quaternion, Velocity
from physzoo.uncertainty.laplace import weight_precision

RUNS, LONGEST = 6, 20_000  # long free runs from the starts of runs, as many from within; steps
DIVERGED = 3.0  # times the range of the data, by which a free run has left it
HORIZON = 2.0  # radians of the fastest typical motion in a short free run
UNEXPLAINED = 0.1  # of the motion, missed beyond what noise accounts for
UNDETERMINED = 0.05  # of a constant's prior variance, which the data have left standing
TIED = 0.5  # correlation, from which two constants stand in for each other


class LongRuns(NamedTuple):
    error: float  # in spreads
    divergence: str  # a message, or none if they stay near the data


class Validation(NamedTuple):
    diverges: bool
    missed: float  # the largest share of a channel's motion that short free runs miss
    notes: list[Note]


@torch.no_grad()
def validate(model: Dynamics, data: Trajectories, stepper: Stepper | None = None) -> Validation:
    """Check a model on the runs that it came from, as `predict` would run it."""
    stepper = stepper or Stepper(model)
    escape, shares = long_runs(stepper, data).divergence, _missed(stepper, data)
    notes = [Note("diverges", escape)] if escape else []
    notes += unexplained(dict(zip(model.system.names, shares.tolist())), "short free runs")
    if constants := model.named_constants():
        notes += undetermined(list(constants), _constant_precision(model, data))
    notes += [Note(*remark) for remark in model.remarks()]
    return Validation(bool(escape), float(shares.max()), notes)


@torch.no_grad()
def long_runs(stepper: Stepper, data: Trajectories) -> LongRuns:
    """Run freely to the ends of these runs, and see whether that leaves the data far behind.

    A coordinate may drift, as it sums its velocity's errors. There the velocity is what counts.
    """
    model, system = stepper.model, data.system
    count, steps = affordable(stepper, 2 * RUNS, LONGEST)
    firsts = np.unique(np.linspace(0, len(data) - 1, count // 2).astype(int)).tolist()
    origins = [(run, usual_past(len(data.t[run])) - 1) for run in firsts]
    origins = [(run, row) for run, row in origins if not np.isnan(data.x[run][: row + 1]).all()]
    origins += spread_origins(data, count // 2, PAST, steps)
    history = LONGEST_HISTORY if steps == LONGEST else PAST
    forecasts = Forecasts(model, data, origins, history, steps)
    try:
        z = forecasts.histories.ends(forecasts.histories.estimated(stepper))
        states = State.from_flat(stepper.rollout(z, forecasts.u, forecasts.dt), system).x
    except DivergenceError as refusal:
        return LongRuns(LOST, str(refusal))
    x, errors = states.cpu().numpy(), forecasts.errors_of(model, states)
    error = overall(errors[..., forecasts.telling], errors.shape[1])
    coordinates, velocities = system.pairs(Velocity)
    is_judged = data.measured
    is_judged[velocities] |= is_judged[coordinates]
    is_judged[coordinates + system.indices(Angle, Quaternion)] = False
    # A velocity that was never measured has no range, but it has a spread.
    center, spread = (part.cpu().numpy() for part in (model.scales.center, model.scales.spread))
    rows = [run.x.reshape(-1, system.size) for run in data]
    low = np.fmin.reduce([*map(np.fmin.reduce, rows), center - 2 * spread])
    high = np.fmax.reduce([*map(np.fmax.reduce, rows), center + 2 * spread])
    with np.errstate(all="ignore"):
        beyond = np.maximum(low - x, x - high) / (high - low)
    is_out = ~np.isfinite(x) | ((beyond > DIVERGED) & is_judged)
    if not is_out.any():
        return LongRuns(error, "")
    origin, step, *_, column = np.argwhere(is_out)[0]
    run, row = origins[origin]
    times = data.t[run]
    return LongRuns(
        error,
        f"A free run over the data diverges: {system.names[column]!r} is far outside them by "
        f"t = {times[min(row + step + 1, len(times) - 1)]:g} in {data.titles[run]}. Unless the "
        "plant is unstable by itself, this model is wrong, and serves short predictions at most.",
    )


def missed_share(errors: np.ndarray, noise: np.ndarray, motion: np.ndarray) -> np.ndarray:
    """Return the share of the motion that is missed beyond the noise. All are mean squares.

    Estimates of noise are rough, so an error counts only from twice the noise.
    """
    beyond = np.where(errors > 2 * noise, errors - noise, 0)
    return np.nan_to_num(np.sqrt(beyond / np.maximum(motion, 1e-12)))


def unexplained(
    shares: dict[str, float], subject: str, limit: float = UNEXPLAINED
) -> Iterator[Note]:
    name = max(shares, key=shares.__getitem__)
    if shares[name] > limit:
        yield Note(
            "unexplained",
            f"Beyond the noise, {subject} miss {min(shares[name], 1):.0%} of the motion of "
            f"{name!r}. A force, an input or a state was not logged, or the equations lack a term.",
        )


def undetermined(names: Sequence[str], precision: np.ndarray) -> Iterator[Note]:
    """Name the constants that the data leave open. `precision` is 1 for a prior alone."""
    values, vectors = np.linalg.eigh(precision)
    covariance = vectors / values.clip(min=1) @ vectors.T
    deviations = np.sqrt(covariance.diagonal()) + 1e-300
    is_tied = np.abs(covariance / deviations / deviations[:, None]) > TIED
    is_open = deviations**2 > UNDETERMINED
    groups = {tuple(np.flatnonzero(row).tolist()): None for row in is_tied[is_open]}
    for group in (group for group in groups if not any(set(group) < set(g) for g in groups)):
        *others, last = (repr(names[place]) for place in group)
        finding = f"The data do not determine the constant {last}."
        if others:
            finding = f"The data cannot tell the constants {', '.join(others)} and {last} apart."
        remedy = "Other values fit as well. Fix one, or add data in which its effect shows."
        yield Note("undetermined", f"{finding} {remedy}")


def _missed(stepper: Stepper, data: Trajectories) -> np.ndarray:
    """The same again from a past with as much noise again shows what noise does to the start."""
    model, size = stepper.model, data.system.size
    count, steps = affordable(stepper, 40, int(np.clip(HORIZON / pace(model), 4, 1000)))
    forecasts = Forecasts(model, data, spread_origins(data, count, PAST, steps), PAST, steps)

    def mean_square(values: np.ndarray) -> np.ndarray:
        values = values.clip(-LOST, LOST).reshape(-1, size)
        return np.nansum(values**2, 0) / (~np.isnan(values)).sum(0).clip(min=1)

    try:
        errors = forecasts.errors(stepper).clip(-LOST, LOST)
        motion = mean_square(forecasts.persistence(model))
        noise = np.minimum(_noise(errors), motion / 2)
        forecasts.histories.shake(np.sqrt(noise) * model.scales.spread.cpu().numpy())
        start = mean_square(forecasts.errors(stepper).clip(-LOST, LOST) - errors)
    except DivergenceError:
        return np.ones(size)
    return missed_share(mean_square(errors), noise + start, motion)


def _noise(errors: np.ndarray) -> np.ndarray:
    """Return each channel's white variance, from second differences of the rows that it has."""
    variances = []
    for channel in np.moveaxis(errors, (-1, 1), (0, -1)):
        lines = channel.reshape(-1, channel.shape[-1])
        seen = ~np.isnan(lines)
        line = np.nonzero(seen)[0]
        rough = np.diff(lines[seen], 2)[line[2:] == line[:-2]]
        variances.append(np.mean(rough**2) / 6 if len(rough) else np.inf)
    return np.array(variances)


def _constant_precision(model: Dynamics, data: Trajectories) -> np.ndarray:
    """Any other weights are held: a learned term takes only what the constants leave."""
    weights = trainable(model)
    with torch.enable_grad():
        slopes = [
            torch.autograd.grad(value, weights, retain_graph=True, materialize_grads=True)
            for value in model.named_constants().values()
        ]
    places = [int(torch.cat([part.flatten() for part in row]).abs().argmax()) for row in slopes]
    return weight_precision(model, data)[places][:, places].double().cpu().numpy()
