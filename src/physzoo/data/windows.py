"""Equal-length pieces of ragged runs, as tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from physzoo.data.trajectories import Trajectories


class Batch(NamedTuple):
    """Windows of T steps. Past the end of a run, `dt` is 0 and `x` is NaN."""

    x: Tensor  # (batch, T + 1, *sites, channels), NaN where not measured
    u: Tensor  # (batch, T, inputs)
    dt: Tensor  # (batch, T)
    start: Tensor  # (batch, *sites, channels): a guess at the whole state in the first row

    def to(self, like: Tensor) -> "Batch":
        return Batch(*(part.to(like) for part in self))

    def pick(self, windows: slice | Tensor) -> "Batch":
        return Batch(*(part[windows] for part in self))


def padded(arrays: Sequence[np.ndarray], fill: float) -> np.ndarray:
    """Stack arrays of several lengths, each filled up at its end."""
    stacked = np.full((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), fill)
    for row, array in zip(stacked, arrays):
        row[: len(array)] = array
    return stacked


class Windows:
    """Cuts windows out of runs on demand. A window is named by its first row; none spans runs."""

    def __init__(self, data: Trajectories, guess: list[np.ndarray] | None = None) -> None:
        self.x, self.u = np.concatenate(data.x), np.concatenate(data.u)
        self.guess = np.concatenate(guess or data.filled().x)
        self.dt = np.concatenate([np.diff(t, append=t[-1]) for t in data.t])
        lengths = np.array([len(t) for t in data.t])
        self.row = np.concatenate([np.arange(length) for length in lengths])
        self.steps_left = np.repeat(lengths, lengths) - 1 - self.row

    def starts(self, stride: int = 1) -> np.ndarray:
        """Every `stride`-th row of each run that a step follows."""
        return np.flatnonzero((self.row % stride == 0) & (self.steps_left > 0))

    def cut(self, starts: np.ndarray, steps: int | np.ndarray) -> Batch:
        """`steps` is one number, or one for each window."""
        left = np.minimum(self.steps_left[starts], steps)[:, None]
        offsets = np.arange(left.max() + 1)
        rows = starts[:, None] + np.minimum(offsets, left)
        x = self.x[rows]
        x[offsets > left] = np.nan
        dt = self.dt[rows[:, :-1]] * (offsets[:-1] < left)
        parts = x, self.u[rows[:, :-1]], dt, self.guess[starts]
        return Batch(*map(torch.from_numpy, parts))
