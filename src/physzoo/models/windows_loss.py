"""A model's loss on windows of its runs, as Adam and the field fits descend it."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.data.splitting import held_out
from physzoo.data.trajectories import Trajectories
from physzoo.data.windows import Windows
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics
from physzoo.numerics.adam import HELD_OUT, Objective


class WindowLoss(Objective):
    """`model.loss` on windows. Models that share their weights each bring their own runs."""

    def __init__(
        self, models: Sequence[Dynamics], data: Sequence[Trajectories], fitting: FitOptions
    ) -> None:
        super().__init__()
        self.registered, self.models = nn.ModuleList(models), list(models)
        self.penalties = [
            [penalty.bind(*pair) for penalty in fitting.penalties] for pair in zip(models, data)
        ]
        # In a learning loop the newest rows matter most, so a quick refit holds none out.
        share = 0 if fitting.quick or fitting.final else HELD_OUT
        splits = [held_out(runs, share, fewest_rows=2) for runs in data]
        parts = [(fitted, held or fitted) for fitted, held in splits]
        if fitting.held_out is not None:
            parts[0] = data[0], fitting.held_out
        self.seen, self.unseen = ([Windows(part[side]) for part in parts] for side in (0, 1))

    def loss(self, steps: int, size: int, random: np.random.Generator) -> Tensor:
        index = int(random.integers(len(self.models)))
        windows, steps = self.seen[index], steps + self.models[index].memory
        return self.total(index, windows, random.choice(full_starts(windows, steps), size), steps)

    def held_out(self, steps: int, size: int) -> Tensor:
        count, steps = math.ceil(size / len(self.models)), steps + self.models[0].memory
        return torch.stack(
            [
                self.total(index, windows, evenly(full_starts(windows, steps), count), steps)
                for index, windows in enumerate(self.unseen)
            ]
        ).mean()

    def total(self, index: int, windows: Windows, starts: np.ndarray, steps: int) -> Tensor:
        model = self.models[index]
        terms = model.loss(windows.cut(starts, steps).to(model.scales.center))
        penalties = [penalty.loss() for penalty in self.penalties[index]]
        return torch.stack([*terms.values(), *penalties]).sum()


def full_starts(windows: Windows, steps: int) -> np.ndarray:
    """Rows that begin a window of `steps`; in a shorter run, its first row."""
    return np.flatnonzero((windows.steps_left >= steps) | (windows.row == 0))


def evenly(values: np.ndarray, count: int) -> np.ndarray:
    return values[np.unique(np.linspace(0, len(values) - 1, count).round().astype(int))]
