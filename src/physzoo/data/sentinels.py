"""Finds the values that a logger writes when it has no reading, such as -9999."""

import re
from typing import NamedTuple

import numpy as np

from physzoo.data.trajectories import Trajectories
from physzoo.system.channels import Angle, Quaternion

APART = 3.0  # times the range of all the other values
APART_AT_START = 30.0  # a state may begin far out, and settle faster than the log shows
FEWEST_LEVELS = 10  # distinct values; a channel with fewer may be a switch
SAMPLE = 100_000  # values that show a channel's usual range
# Nines, the ends of the integer types, and fill values near the end of single precision.
CODE = re.compile(r"9{3,}(\.9*)?|(3276[78]|65535|214748364[78]|4294967295)|.*e\+([2-9]\d|\d{3})")


class Sentinel(NamedTuple):
    name: str
    value: float
    times: int

    @property
    def message(self) -> str:
        return (
            f"{self.name!r} leaps far from all its other values {self.times} time(s), first to "
            f"{self.value:g}. Those are taken as missing readings."
        )


def without_sentinels(data: Trajectories) -> tuple[Trajectories, list[Sentinel]]:
    """Return the runs with each sentinel unmeasured, or held over in an input; and what was found.

    A pulse in an input is real, so there only the usual codes count.
    """
    system, found = data.system, list[Sentinel]()
    x, u = list(data.x), list(data.u)
    channels = [(x, place, name) for place, name in enumerate(system.names)]
    channels += [(u, place, name) for place, name in enumerate(system.input_names)]
    for arrays, place, name in channels:
        signals = [array[..., place] for array in arrays]
        turn = 2 * np.pi * (arrays is x and isinstance(system.columns[place], Angle | Quaternion))
        masks = sentinels(signals, codes_only=arrays is u, least_range=turn)
        values = np.concatenate([signal[mask] for signal, mask in zip(signals, masks)] or [[]])
        if not len(values):
            continue
        found.append(Sentinel(name, float(values[0]), len(values)))
        for run, mask in enumerate(masks):
            if mask.any():
                arrays[run] = arrays[run].copy()
                signal = arrays[run][..., place]
                signal[...] = np.where(mask, np.nan, signal) if arrays is x else _held(signal, mask)
    return (Trajectories(system, data.t, x, u, data.labels) if found else data), found


def sentinels(
    signals: list[np.ndarray], *, codes_only: bool = False, least_range: float = 0.0
) -> list[np.ndarray]:
    """Return a mask for each run (rows, *sites) of one channel, or none if all values are usual.

    A sentinel lies far from all other values, with none between, and stays exactly the same for as
    long as it lasts. No motion does that.
    """
    values = np.concatenate([signal.ravel() for signal in signals])
    values = values[~np.isnan(values)]
    if not len(values):
        return []
    levels = np.unique(values[:: len(values) // SAMPLE + 1])
    is_switch, levels = len(levels) < FEWEST_LEVELS, levels[~_are_codes(levels)]
    if len(levels) < 2:
        return []
    core = np.quantile(levels, [0.1, 0.9], method="nearest")
    low, high = -_edge(-values, *-core[::-1]), _edge(values, *core)
    span = max(high - low, least_range)
    if max(low - values.min(), values.max() - high) <= APART * span:
        return []
    masks = []
    for signal in signals:
        distance = np.maximum(low - signal, signal - high) / span
        is_far = distance > APART
        is_code = np.zeros_like(is_far)
        is_code[is_far] = _are_codes(signal[is_far])
        masks.append(is_code if codes_only or is_switch else is_code | _stuck(signal, distance))
    return masks


def without_codes(rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return `rows` (..., channels) with NaN for each usual code far outside a known range."""
    is_far = np.maximum(low - rows, rows - high) > APART * (high - low)
    return np.where(is_far & _are_codes(np.where(is_far, rows, 0)), np.nan, rows)


def _edge(values: np.ndarray, low: float, high: float) -> float:
    """Return the highest value that is reached from the usual range without a leap."""
    above = np.r_[high, np.sort(values[values > high])]
    leaps = np.flatnonzero(np.diff(above) > APART * (above[:-1] - low))
    return float(above[leaps[0] if len(leaps) else -1])


def _stuck(signal: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """Mark the stretches of far rows that keep one value. All sites lie end to end here."""
    lines = np.pad(signal.reshape(len(signal), -1).T, ((0, 0), (1, 0)), constant_values=np.nan)
    away = np.pad(distance.reshape(len(signal), -1).T, ((0, 0), (1, 0))).ravel()
    is_far, values = away > 0, lines.ravel()
    begins = is_far & ~np.roll(is_far, 1)
    stretch, firsts = np.cumsum(begins) - 1, np.flatnonzero(begins)
    if not len(firsts):
        return np.zeros(signal.shape, bool)
    moves = np.bincount(stretch[is_far], values[is_far] != values[firsts][stretch[is_far]])
    least = np.where(firsts % lines.shape[1] == 1, APART_AT_START, APART)
    is_stuck = is_far & ((moves == 0) & (away[firsts] > least))[stretch]
    return is_stuck.reshape(lines.shape)[:, 1:].T.reshape(signal.shape)


def _are_codes(values: np.ndarray) -> np.ndarray:
    sizes = np.abs(values)
    whole = np.unique(sizes[(sizes >= 999) & (np.abs(100 * sizes - np.round(100 * sizes)) < 1e-6)])
    return np.isin(sizes, [size for size in whole if CODE.fullmatch(f"{size:.10g}")])


def _held(signal: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the signal with the last sound value in each marked row, or else the first."""
    sound = np.flatnonzero(~mask)
    if not len(sound):
        return signal
    return signal[sound[(np.searchsorted(sound, np.arange(len(mask)), "right") - 1).clip(min=0)]]
