"""Local cubic fits to a noisy signal, as wide as leaving each point out shows to be best."""

import math
from collections.abc import Iterable
from functools import cache

import numpy as np

REACHES = (2, 3, 5, 8, 12, 18, 27, 40, 60, 90)  # rows on each side
SAMPLE = 20_000  # rows on which the width is chosen


def best_reach(signals: list[np.ndarray]) -> int:
    """Rows to each side that suit these runs of one channel; 0 if they need no smoothing."""
    pieces = [values[: SAMPLE // min(len(signals), 20)] for values in signals[:20]]
    widest = max(map(len, pieces), default=0) // 4
    reaches = [reach for reach in REACHES if reach <= widest]
    if len(reaches) < 2:
        return 0
    edge = reaches[-1]
    pieces = [values - values[0] for values in pieces if len(values) > 2 * edge]
    misses = []
    for reach in reaches:
        weights = _fits(reach)[0][reach]
        total = 0.0
        for values in pieces:
            smooth = np.correlate(values[edge - reach : len(values) - edge + reach], weights)
            total += np.square((smooth - values[edge:-edge]) / (1 - weights[reach])).sum()
        misses.append(total)
        if total > 2 * min(misses):
            break
    best = int(np.argmin(misses))
    return reaches[best] if misses[best] < 0.95 * misses[0] else 0


def smoothed(values: np.ndarray, reach: int) -> np.ndarray:
    return _apply(values, reach, 0) if 2 <= reach < len(values) / 2 else values


def slope(values: np.ndarray, t: np.ndarray, reach: int) -> np.ndarray:
    """The derivative by time. Time is fitted like the values, which allows for jitter."""
    if len(t) < 2:
        return np.zeros_like(values)
    plain = np.gradient(values, t, edge_order=2 if len(t) > 2 else 1)
    if not 2 <= reach < len(values) / 2:
        return plain
    pace, even = _apply(t, reach, 1), np.gradient(t)
    usable = (pace > even / 3) & (pace < 3 * even)  # not beside a gap
    return np.where(usable, _apply(values, reach, 1) / np.where(usable, pace, 1), plain)


def _apply(values: np.ndarray, reach: int, derivative: int) -> np.ndarray:
    weights, width = _fits(reach)[derivative], 2 * reach + 1
    head, tail = weights[:reach] @ values[:width], weights[reach + 1 :] @ values[-width:]
    return np.concatenate([head, np.correlate(values, weights[reach]), tail])


@cache
def _fits(reach: int) -> tuple[np.ndarray, np.ndarray]:
    """From a window's values to the fitted cubic's values, and to its slopes by row."""
    powers = np.vander(np.linspace(-1, 1, 2 * reach + 1), 4, increasing=True)
    coefficients = np.linalg.pinv(powers)
    return powers @ coefficients, (powers[:, :3] * [1, 2, 3] / reach) @ coefficients[1:]


def white_noise(x: np.ndarray, axes: Iterable[int]) -> np.ndarray:
    """Each channel's deviation, by the sixth differences along whichever of `axes` shows least.

    A resolved signal hardly enters those. `x` has its channels last.
    """
    medians = [
        np.median(np.abs(np.diff(x, 6, axis)).reshape(-1, x.shape[-1]), 0)
        for axis in axes
        if x.shape[axis] > 6
    ]
    return np.min(medians or [np.zeros(x.shape[-1])], 0) / (0.6745 * math.sqrt(math.comb(12, 6)))
