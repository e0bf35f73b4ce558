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
from torch import Tensor

from physzoo.data.arrays import real_numbers
from physzoo.errors import PhyszooError
from physzoo.filtering.phyfilter import PhyFilter, held, positive, readout, update

BLOCKS, BLOCK = 8, 32  # a mini-batch: stretches of rows, within which sensor noise largely cancels
LONGEST_WINDOW = 1000  # steps; it also sets the lowest bandwidth
ROUNDS, ROUND = 30, 10  # checks on the held-out data, and updates between two
PATIENCE = 3
STARTS = 7
HELD_OUT = 0.3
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

    def errors(bandwidth: ArrayLike, part: Sequence[Series]) -> np.ndarray:
        return error(replace(start, bandwidth=bandwidth), part)

    def best_of(candidates: list[np.ndarray], part: Sequence[Series]) -> np.ndarray:
        chosen = np.argmin([errors(candidate, part) for candidate in candidates], 0)
        return np.array(candidates)[chosen, np.arange(channels)]

    # A filter that lags by over a quarter period gains by slowing down further: a false minimum.
    starts = np.clip(start.bandwidth, lowest, highest), *np.geomspace(lowest, highest, STARTS)
    candidates = [best_of([np.broadcast_to(w, channels) for w in starts], train)]
    least, without = errors(candidates[0], check), errors(lowest / 1e9, check)
    windows, random = _Windows(train), np.random.default_rng(seed)
    logarithm = torch.tensor(np.log(candidates[0]), requires_grad=True)
    optimizer, stalled = torch.optim.Adam([logarithm], 0.1, betas=(0.7, 0.9)), 0
    for _ in range(ROUNDS):
        visited = []
        for _ in range(ROUND):
            length = math.ceil(_memory(start) / (logarithm.min().exp().item() * step)) + 1
            optimizer.zero_grad()
            windows.loss(start, logarithm.exp(), length, random).backward()
            optimizer.step()
            with torch.no_grad():
                visited.append(logarithm.clamp_(math.log(lowest), math.log(highest)).numpy().copy())
        candidates.append(np.minimum(np.exp(np.mean(visited[ROUND // 2 :], 0)), highest))
        found = errors(candidates[-1], check)
        # Progress is judged by what the filter explains: most of the error may be sensor noise.
        gained = least - found > 1e-4 * np.abs(without - least)
        stalled, least = 0 if gained.any() else stalled + 1, np.minimum(found, least)
        if stalled == PATIENCE:
            break
        optimizer.param_groups[0]["lr"] *= 0.6 if stalled else 1.0
    return replace(start, bandwidth=best_of(candidates, runs))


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


class _Windows:
    """All runs and sites end to end, as (rows, channels)."""

    def __init__(self, runs: Sequence[Series]) -> None:
        columns: list[list[np.ndarray]] = [[], [], [], []]
        values, lengths, targets, ages = columns
        for run in runs:
            shape = (len(run.dt), -1, run.residuals.shape[-1])
            parts = (*held(run.residuals, run.dt), run.targets)
            for kept, part in zip((values, lengths, targets), parts):
                kept.append(part.reshape(shape).swapaxes(0, 1).reshape(shape[1:]))
            ages.append(np.arange(len(values[-1])) % len(run.dt))
        self.values, self.lengths, self.targets, self.ages = (
            np.concatenate(parts) for parts in columns
        )

    def loss(
        self, filter: PhyFilter, bandwidth: Tensor, length: int, random: np.random.Generator
    ) -> Tensor:
        count = len(self.ages)
        rows = (random.integers(count, size=(BLOCKS, 1)) + np.arange(BLOCK)).ravel() % count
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
        scale = np.maximum(np.abs(self.values).mean(0), 1e-300)
        errors = (estimates - targets.nan_to_num()) * targets.isfinite() / torch.from_numpy(scale)
        return errors.square().sum()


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
    if (
        sum(
            np.isfinite(run.residuals + run.targets).reshape(len(run.dt), -1).any(1).sum()
            for run in runs
        )
        < BLOCK
    ):
        raise PhyszooError(
            f"Tuning needs at least {BLOCK} steps with the filtered channels measured."
        )
    return runs


def _split(runs: list[Series]) -> tuple[list[Series], list[Series]]:
    """Whole runs are held out if there are enough, and otherwise the end of each."""
    if len(runs) >= 4:
        return [run for i, run in enumerate(runs) if i % 3 != 1], runs[1::3]
    train, check = [], []
    for run in runs:
        cut = math.ceil((1 - HELD_OUT) * len(run.dt))
        train.append(Series(*(part[:cut] for part in run)))
        check.append(run._replace(targets=run.targets.copy()))
        check[-1].targets[:cut] = np.nan
    return train, check


def _estimates(filter: PhyFilter, run: Series) -> np.ndarray:
    bandwidth = np.broadcast_to(filter.bandwidth, run.residuals.shape[1:]).ravel()
    return replace(filter, bandwidth=bandwidth).run(run.residuals, run.dt)


def _memory(filter: PhyFilter) -> float:
    """The phase, ω t, after which under a thousandth of a step is still to come."""
    return 5.0 + 2.0 * filter.order + filter.terms
