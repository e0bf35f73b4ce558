"""Cuts runs into the shooting problem of one stage, at a cost that does not grow with the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.data.windows import Batch, Windows
from physzoo.dynamics.stepper import Stepper
from physzoo.estimation.forecasts import pace
from physzoo.fitting.shooting import Shooting, strided_slopes
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics

MAX_ROWS = 80_000  # simulated in a stage
LEAD_IN = 64  # rows that a model follows, to find its hidden state at a window's start


class Stages:
    def __init__(self, model: Dynamics, data: Trajectories, fitting: FitOptions) -> None:
        self.model, self.rows = model, data.rows
        self.stepper, self.random = Stepper(model, tuned=True), np.random.default_rng(fitting.seed)
        with torch.enable_grad():
            self.terms: Sequence[Any] = [term.bind(model, data) for term in fitting.penalties]
        self.windows = Windows(data, model.guessed(data, smooth=not fitting.quick))
        self.is_latent = bool(model.memory or np.isnan(self.windows.guess).any())
        self.is_filmed = fitting.filmed
        self.longest = max(map(len, data.t)) - 1
        self._starts = np.zeros(0, int)
        self._fitted: tuple[np.ndarray, Tensor] | None = None

    @property
    def oversampling(self) -> int:
        """How many rows tell no more than one, but for noise."""
        return max(int(min(0.4 / pace(self.model), self.rows / 1000, 32)), 1)

    def shooting(self, anchor: Tensor, steps: int, points: float, stride: int = 1) -> Shooting:
        """Windows of `steps`, with about so many `points`: rows, or means of `stride` rows."""
        starts = self.windows.starts(steps)
        rows = np.minimum(self.windows.steps_left[starts], steps).mean()
        count = max(
            int(min(points * max(stride, (steps > 1) * self.oversampling / 3), MAX_ROWS) / rows), 1
        )
        return self.shooting_from(self.random.permutation(starts)[:count], anchor, steps, stride)

    def shooting_from(
        self, starts: np.ndarray, anchor: Tensor, steps: int, stride: int = 1
    ) -> Shooting:
        """Windows of `steps` from these rows."""
        starts = self._starts = np.sort(starts)
        batch = self.windows.cut(starts, steps).to(anchor)
        if steps == 1:
            after = self.model.tensor(self.windows.guess[starts + 1])
            batch = batch._replace(x=torch.stack([batch.start, after], 1))
        return Shooting(
            self.stepper,
            batch,
            anchor,
            free_starts=steps > 1,
            starts=self._first_states(starts, batch),
            stride=stride,
            terms=self.terms,
        )

    def remember(self, shooting: Shooting) -> None:
        """Let later windows start from the states of these, the last that were cut."""
        if shooting.free_starts:
            self._fitted = self._starts, shooting.states

    def forget(self) -> None:
        """After `model.settle`, which changes what the kernels hold as constants."""
        self.stepper = Stepper(self.model, tuned=True)

    def stride(self, most: int) -> int:
        """The most rows that one step can stand for, as far as its slopes go."""
        stride, starts = most, self.windows.starts(max(most, 1))
        starts = starts[self.windows.steps_left[starts] >= stride]
        spread, size = self.model.scales.spread, self.stepper.size
        while stride > 1 and len(starts):
            batch = self.windows.cut(self.random.choice(starts, 128), stride).to(spread)
            z = self.model.initial(batch.start).flat()
            states, fine = self.stepper.sensitivities(z, batch.u, batch.dt)
            states, fine = torch.cat([z[:, None], states], 1), fine[:, -1]
            coarse = strided_slopes(self.stepper, states, batch, stride)[:, 0]
            units = torch.cat([spread, z.new_ones(fine.shape[2] - len(spread))])
            by = units / units[:size, None]
            miss, change = (coarse - fine) * by, (fine - torch.eye(*by.shape).to(z)) * by
            parts = slice(size), slice(size, None)
            if all(miss[..., part].norm() < 0.2 * change[..., part].norm() for part in parts):
                return stride
            stride = stride * 2 // 3
        return 1

    def _first_states(self, starts: np.ndarray, batch: Batch) -> Tensor:
        """From the stage before where it had a window there, and else from the data."""
        z = self.model.initial(batch.start).flat()
        lead_in = np.minimum(self.windows.row[starts], max(LEAD_IN, self.model.memory))
        if self.is_latent and lead_in.any():
            before = self.windows.cut(starts - lead_in, lead_in).to(z)
            first = self.model.initial(before.start).flat()
            followed = self.stepper.rollout(first, before.u, before.dt, before.x[:, 1:])[:, -1]
            size = self.model.system.size
            followed[:, :size] = torch.where(batch.start.isnan(), followed[:, :size], batch.start)
            z = torch.where(followed.abs() < 1e3 * (1 + z.abs()), followed, z)
        if self._fitted is not None:
            earlier, states = self._fitted
            window = (np.searchsorted(earlier, starts, side="right") - 1).clip(min=0)
            offset = starts - earlier[window]
            lengths = np.minimum(states.shape[1] - 1, self.windows.steps_left[earlier[window]])
            covered = (offset >= 0) & (offset < lengths)
            found = states[window[covered], offset[covered]]
            z[covered] = torch.where(found.isfinite(), found, z[covered])
        return z
