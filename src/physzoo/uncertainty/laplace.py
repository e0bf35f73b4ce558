"""Widens the bands of a model that few rows have left in doubt.

Errors on a short log show little of those on another run, which goes where the log did not. So the
weights are drawn from their posterior, in Laplace's approximation and under the learner's prior of
order one, and carried to first order along free runs that start around the data.
MacKay, "Bayesian Interpolation" (1992).
"""

import math

import numpy as np
import torch
from torch import Tensor

from physzoo.compile.kernel import Kernel, trainable
from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.stepper import Stepper
from physzoo.estimation.forecasts import LOST, Forecasts, pace
from physzoo.models.interface import SMALL_MODEL, Dynamics
from physzoo.numerics.matrices import gram
from physzoo.uncertainty.bands import LEVELS, half_widths

ENOUGH_ROWS = 600  # measured ones; with more, those that are held out tell the errors
REACH = 0.7  # spreads, by which the free runs start off the data
RUNS, DRAWS = 32, 16
WINDOW_PHASE, RUN_PHASE = 6.0, 30.0  # radians of the fastest typical motion
LONGEST = 200  # steps of a free run
MOST_SLOPES = 20_000_000  # rows times channels times weights
MEDIAN = 0.675  # of the size of a normal error, in deviations
SMALLEST_NOISE = 1e-5  # spreads; under less, rounding would pass for knowledge
MOST_WINDOWS = 600


@torch.no_grad()
def widen_bands(model: Dynamics, data: Trajectories) -> None:
    """In place, for a model that has bands and has been fitted to all of `data`."""
    size = sum(parameter.numel() for parameter in trainable(model))
    measured = sum(int((~np.isnan(x)).reshape(len(x), -1).any(1).sum()) for x in data.x)
    is_small = 0 < size <= SMALL_MODEL and data.rows * model.system.size * size <= MOST_SLOPES
    is_transferred = model.facts.get("schedule", {}).get("transferred")  # under a far firmer prior
    if measured >= ENOUGH_ROWS or not is_small or is_transferred or model.system.domain is not None:
        return
    stepper, random = Stepper(model, tuned=True), np.random.default_rng(0)
    if not isinstance(stepper.kernel, Kernel):
        return
    starts, precision = _posterior(stepper, data)
    values, vectors = torch.linalg.eigh(precision)
    draws = (vectors / values.clamp(min=1).sqrt()) @ model.tensor(random.normal(size=(size, DRAWS)))
    errors = _errors(stepper, data, starts, draws, random)

    bands, step = model.facts["bands"], model.facts["step"]
    times = np.union1d(bands["times"], step * 1.5 ** np.arange(math.log(len(errors), 1.5)))
    rows = np.clip(np.round(times / step).astype(int), 1, len(errors)) - 1
    doubt = np.maximum.accumulate(np.quantile(errors[rows], LEVELS, 1), 1)
    doubt *= model.scales.spread.cpu().numpy()
    seen = np.array([[half_widths(model, times, k, p) for p in LEVELS] for k in bands["pasts"]])
    widths = np.where(np.isnan(seen), np.array(None), np.hypot(seen, doubt))
    model.facts["bands"] = bands | {"times": times.tolist(), "widths": widths.tolist()}


@torch.no_grad()
def weight_precision(model: Dynamics, data: Trajectories) -> Tensor:
    """Return the inverse covariance of the trainable weights, under a prior of order one."""
    return _posterior(Stepper(model, tuned=True), data)[1]


def _posterior(stepper: Stepper, data: Trajectories) -> tuple[Tensor, Tensor]:
    """States along the data, and the weights' precision with each window's first state unknown."""
    model, size, channels = stepper.model, stepper.size, stepper.model.system.size
    steps = int(np.clip(WINDOW_PHASE / pace(model), 8, LONGEST))
    origins = [(run, row) for run, t in enumerate(data.t) for row in range(0, len(t) - 1, steps)]
    weights = sum(parameter.numel() for parameter in trainable(model))
    most = int(np.clip(MOST_SLOPES / (steps * channels * weights), 4, MOST_WINDOWS))
    origins = origins[:: math.ceil(len(origins) / most)]
    forecasts = Forecasts(model, data, origins, 50, steps)
    z = forecasts.histories.ends(forecasts.histories.estimated(stepper))
    guessed = model.guessed(data, smooth=True)  # these may look ahead
    x = model.tensor(np.array([guessed[run][row] for run, row in origins]))
    z[:, :channels] = torch.where(x.isnan(), z[:, :channels], x)
    states, slopes = stepper.sensitivities(z, forecasts.u, forecasts.dt)
    missing, spread = forecasts.x.isnan(), model.scales.spread
    errors = model.scales.error(states[..., :channels], forecasts.x).nan_to_num(0, 0, 0)
    slopes = (slopes[:, :, :channels] / spread[:, None]).nan_to_num(0, 0, 0)
    slopes[..., :size] *= torch.cat([spread, z.new_ones(size - channels)])
    left = errors
    for _ in range(2):  # the noise is what the best first states leave
        noise = left.abs().masked_fill(missing, torch.nan).flatten(0, 1).nanmedian(0)[0] / MEDIAN
        gains = (~missing / noise.clamp(min=SMALLEST_NOISE)).nan_to_num(0)
        rows = (slopes * gains[..., None]).flatten(1, 2)
        by_start, by_weight = rows[..., :size], rows[..., size:]
        own = by_start.mT @ by_start + torch.eye(size).to(z)
        pull = by_start.mT @ (errors * gains).flatten(1)[..., None]
        left = errors - (slopes[..., :size] @ torch.linalg.solve_ex(own, pull)[0][:, None])[..., 0]
    shared = by_start.mT @ by_weight
    explained = shared.flatten(0, 1).T @ torch.linalg.solve_ex(own, shared)[0].flatten(0, 1)
    curvature = gram(by_weight.flatten(0, 1)) - explained
    along = states[(forecasts.dt > 0) & states.isfinite().all(2)]
    return torch.cat([z, along]), curvature.nan_to_num(0, 0, 0) + torch.eye(len(curvature)).to(z)


def _errors(
    stepper: Stepper, data: Trajectories, starts: Tensor, draws: Tensor, random: np.random.Generator
) -> np.ndarray:
    """Their sizes in spreads, (steps, samples, channels), under the logged inputs out of turn."""
    model, channels = stepper.model, stepper.model.system.size
    steps = int(np.clip(RUN_PHASE / pace(model), 8, LONGEST))
    z = starts[random.integers(len(starts), size=RUNS)]
    shifts = REACH * model.scales.spread * model.tensor(random.normal(size=(RUNS, channels)))
    z[:, :channels] = model.geometry.retract(z[:, :channels], shifts)
    rows = (random.integers(data.rows, size=(RUNS, 1)) + np.arange(steps)) % data.rows
    u, dt = model.tensor(np.concatenate(data.u)[rows]), z.new_full(rows.shape, model.facts["step"])
    moves = torch.cat(
        [
            stepper.sensitivities(*part)[1][:, :, :channels, stepper.size :] @ draws
            for part in zip(z.split(8), u.split(8), dt.split(8))
        ]
    )
    errors = (moves.abs() / model.scales.spread[:, None]).nan_to_num(LOST).clamp(max=LOST)
    return errors.permute(1, 0, 3, 2).flatten(1, 2).double().cpu().numpy()
