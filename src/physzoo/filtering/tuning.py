"""Tunes the filter's bandwidths by backpropagation, which is the adjoint method.

The filter is linear, so an estimate is a weighted sum of the residuals before it. Cut off where
the filter has forgotten, those sums are computed for a whole mini-batch at once, with no loop over
time. Adam descends the logarithm of each bandwidth, and held-out data say when to stop.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from physzoo.data.arrays import real_numbers
from physzoo.data.splitting import held_rows
from physzoo.errors import PhyszooError
from physzoo.filtering.phyfilter import PhyFilter, held, positive, readout, update
from physzoo.numerics.adam import Objective, Plan, descend
from physzoo.numerics.matrices import array

BLOCKS, BLOCK = 8, 32  # a mini-batch: stretches of rows, within which sensor noise largely cancels
LONGEST_WINDOW = 1000  # steps; it also sets the lowest bandwidth
UPDATES, RATE = 150, 0.1  # which can move a bandwidth past the next start
STARTS = 7  # bandwidths, even in the logarithm, from the best of which the descent starts
HELD_OUT = 0.3  # of each run, at its end
WARM_UP = 100  # steps that are not scored: the start from rest would ask for a faster filter
# Without labels the target is two steps on: the next one shares a measurement's noise.
LEAD = 2


class Series(NamedTuple):
    """One run. All are (steps, *sites, channels), but `dt` (steps,)."""

    residuals: np.ndarray
    dt: np.ndarray
    targets: np.ndarray  # what the estimate after each step should be; NaN where nothing is known


def tune(
    start: PhyFilter,
    residuals: Sequence[ArrayLike],
    dt: Sequence[ArrayLike],
    labels: Sequence[ArrayLike] | None = None,
    *,
    max_bandwidth: float | None = None,
    seed: int = 0,
) -> PhyFilter:
    """`start` with the bandwidth for each channel that best predicts `labels`, or later residuals.

    Each argument holds one array a run, as for `PhyFilter.run`. A label is the true missed rate at
    the end of a step.
    """
    runs = _series(residuals, dt, labels)
    train, check = _split(runs)
    channels, step = runs[0].residuals.shape[-1], np.median(np.concatenate([r.dt for r in runs]))
    highest = 10 * start.order / step
    if max_bandwidth is not None:
        highest = positive(max_bandwidth, "max_bandwidth")
    lowest = min(_memory(start) / (LONGEST_WINDOW * step), highest)
    if np.size(start.bandwidth) not in (1, channels):
        raise PhyszooError(f"bandwidth needs 1 or {channels} values, one a channel.")

    def best_of(candidates: list[np.ndarray], part: Sequence[Series]) -> np.ndarray:
        chosen = np.argmin([error(replace(start, bandwidth=each), part) for each in candidates], 0)
        return np.array(candidates)[chosen, np.arange(channels)]

    # A filter that lags by over a quarter period gains by slowing down further: a false minimum.
    starts = np.clip(start.bandwidth, lowest, highest), *np.geomspace(lowest, highest, STARTS)
    first = best_of([np.broadcast_to(each, channels) for each in starts], train)
    problem = _Tuning(replace(start, bandwidth=first), train, check, (lowest, highest), step)
    descend(problem, Plan(((1, 1.0, BLOCKS),), UPDATES, RATE, patience=2, seed=seed))
    return replace(start, bandwidth=best_of([first, array(problem.bandwidth)], runs))


def best_fade(
    filter: PhyFilter, residuals: Sequence[ArrayLike], dt: Sequence[ArrayLike], horizon: int
) -> float | None:
    """The fading time with which an estimate best predicts the next `horizon` residuals.

    None means that it is best held.
    """
    if horizon < LEAD:
        raise PhyszooError(f"horizon must be at least {LEAD} steps, not {horizon}.")
    runs = _series(residuals, dt, None)
    step = np.median(np.concatenate([run.dt for run in runs]))
    lags = np.arange(LEAD, min(horizon, max(len(run.dt) for run in runs)) + 1)
    power, overlap = np.zeros((2, len(lags), runs[0].residuals.shape[-1]))
    for run in runs:
        estimate, axes = _estimates(filter, run), tuple(range(run.residuals.ndim - 1))
        for place, lag in enumerate(lags):
            later, earlier = run.residuals[lag:], estimate[:-lag]
            power[place] += (earlier**2 * np.isfinite(later)).sum(axes)
            overlap[place] += np.nansum(earlier * later, axes)
    fades = np.r_[np.inf, step * np.geomspace(10 * horizon, 0.5, 40)]
    kept = np.exp(-step * (lags - 0.5) / fades[:, None])
    errors = (kept**2 @ power - 2 * kept @ overlap) / np.maximum(power.sum(0), 1e-300)
    best = errors.sum(1).argmin()
    return float(fades[best]) if best else None


def error(filter: PhyFilter, runs: Sequence[Series]) -> np.ndarray:
    """Each channel's summed squared error."""
    squares = [(_estimates(filter, run) - run.targets) ** 2 for run in runs]
    return np.sum([np.nansum(part.reshape(-1, part.shape[-1]), 0) for part in squares], 0)


class _Tuning(Objective):
    """It holds all the runs and sites to `train` on end to end, as (rows, channels)."""

    def __init__(
        self,
        start: PhyFilter,
        train: Sequence[Series],
        check: Sequence[Series],
        limits: tuple[float, float],
        step: float,
    ) -> None:
        super().__init__()
        self.start, self.check, self.limits, self.step = start, check, limits, step
        self.logarithm = nn.Parameter(torch.from_numpy(np.log(start.bandwidth)))
        columns: list[list[np.ndarray]] = [[], [], [], []]
        values, lengths, targets, ages = columns
        for run in train:
            shape = (len(run.dt), -1, run.residuals.shape[-1])
            parts = (*held(run.residuals, run.dt), run.targets)
            for kept, part in zip((values, lengths, targets), parts):
                kept.append(part.reshape(shape).swapaxes(0, 1).reshape(shape[1:]))
            ages.append(np.arange(len(values[-1])) % len(run.dt))
        self.values, self.lengths, self.targets, self.ages = map(np.concatenate, columns)
        self.scale = np.maximum(np.abs(self.values).mean(0), 1e-100)

    @property
    def bandwidth(self) -> Tensor:
        return self.logarithm.exp().clamp(*self.limits)

    def held_out(self, steps: int, size: int) -> Tensor:
        errors = error(replace(self.start, bandwidth=array(self.bandwidth)), self.check)
        # Progress is judged by what the filter explains: most of the error may be sensor noise.
        unfiltered = error(replace(self.start, bandwidth=self.limits[0] / 1e9), self.check)
        return torch.tensor(((errors - unfiltered) / self.scale**2).sum())

    def loss(self, steps: int, size: int, random: np.random.Generator) -> Tensor:
        count, filter, bandwidth = len(self.ages), self.start, self.bandwidth
        length = math.ceil(_memory(filter) / (bandwidth.min().item() * self.step)) + 1
        rows = (random.integers(count, size=(size, 1)) + np.arange(BLOCK)).ravel() % count
        back = np.arange(min(length, self.ages[rows].max() + 1))
        earlier = np.maximum(rows[:, None] - back, 0)
        inside = (back <= self.ages[rows, None])[..., None]
        since = torch.from_numpy((self.lengths[earlier] * inside).cumsum(1))
        # A residual's weight is the rise of the step response over the time that it was held.
        rest, one = since.new_zeros(filter.order), since.new_ones(())
        response = readout(update(rest, one, since * bandwidth), filter.terms)
        weights = response.diff(dim=1, prepend=torch.zeros_like(response[:, :1]))
        estimates = (weights * torch.from_numpy(self.values[earlier])).sum(1)
        targets = torch.from_numpy(self.targets[rows])
        errors = (estimates - targets.nan_to_num()) * targets.isfinite()
        return (errors / torch.from_numpy(self.scale)).square().sum()


def _series(
    residuals: Sequence[ArrayLike], dt: Sequence[ArrayLike], labels: Sequence[ArrayLike] | None
) -> list[Series]:
    if not len(residuals) == len(dt) == len(residuals if labels is None else labels) > 0:
        raise PhyszooError("residuals, dt and labels need one array for each run.")
    runs = []
    for index, (given, steps) in enumerate(zip(residuals, dt)):
        held(given, steps)
        values = real_numbers(given, "residuals")
        values = values[:, None] if values.ndim == 1 else values
        targets = np.full_like(values, np.nan)
        if labels is None:
            targets[:-LEAD] = values[LEAD:]
        elif np.size(labels[index]) == values.size:
            targets = np.array(labels[index], dtype=float).reshape(values.shape)
        else:
            raise PhyszooError(f"Run {index}: its labels must be shaped {values.shape}.")
        targets[: min(WARM_UP, len(values) // 4)] = np.nan
        runs.append(Series(values, np.broadcast_to(np.asarray(steps, float), len(values)), targets))
    known = (np.isfinite(run.residuals + run.targets).reshape(len(run.dt), -1) for run in runs)
    if sum(rows.any(1).sum() for rows in known) < BLOCK:
        raise PhyszooError(
            f"Tuning needs at least {BLOCK} steps with the filtered channels measured."
        )
    return runs


def _split(runs: list[Series]) -> tuple[list[Series], list[Series]]:
    """A held-out end keeps the rows before it, without their targets, to settle the filter."""
    train, check, lengths = [], [], np.array([len(run.dt) for run in runs])
    for run, cut in zip(runs, lengths - held_rows(lengths, HELD_OUT)):
        train += [Series(*(part[:cut] for part in run))] * bool(cut)
        targets = np.concatenate([np.nan * run.targets[:cut], run.targets[cut:]])
        check += [run._replace(targets=targets)] * bool(cut < len(targets))
    return train, check


def _estimates(filter: PhyFilter, run: Series) -> np.ndarray:
    bandwidth = np.broadcast_to(filter.bandwidth, run.residuals.shape[1:]).ravel()
    return replace(filter, bandwidth=bandwidth).run(run.residuals, run.dt)


def _memory(filter: PhyFilter) -> float:
    """The phase, ω t, after which under a thousandth of a step is still to come."""
    return 5.0 + 2.0 * filter.order + filter.terms
