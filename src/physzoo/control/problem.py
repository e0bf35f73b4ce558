"""An optimal control problem as its solvers see it: NumPy functions of many points.

A point is a state in spreads, then an action in [-1, 1]. A trajectory is a point for each decision.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from physzoo.dynamics.chart import nudge
from physzoo.dynamics.scales import Scales
from physzoo.numerics.jacobian import jacobian
from physzoo.numerics.matrices import array

Function = Callable[[Tensor, Tensor], Tensor]  # of states (batch, channels) and actions

FAR = 100.0  # a greater slope, or a state beyond its square, has diverged
COST_PROBE = 0.02  # wide enough for the curvature of a cost in single precision


class OptimalControlProblem:
    """`step` gives the next states, and `cost` (batch,) what each decision costs, of order one."""

    def __init__(self, step: Function, cost: Function, scales: Scales) -> None:
        self._step, self._cost, self._spread = step, cost, scales.spread
        self.spread, self.size = array(scales.spread), len(scales.spread)
        self.turn = np.where(array(scales.geometry.is_angle), 2 * np.pi / self.spread, 0)

    def step(self, points: np.ndarray) -> np.ndarray:
        """Return the next states (..., channels). One that diverges stays finite."""
        after = self._at(self._step, points) / self.spread
        return np.nan_to_num(after, copy=False).clip(-(FAR**2), FAR**2)

    def cost(self, points: np.ndarray) -> np.ndarray:
        return np.nan_to_num(self._at(self._cost, points)[..., 0], False, FAR, FAR, FAR)

    def difference(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return that of the states in `a` and `b`, by the shortest way."""
        change = a[..., : self.size] - b[..., : self.size]
        return change - self.turn * np.round(change / np.where(self.turn, self.turn, np.inf))

    def jacobians(self, points: np.ndarray) -> np.ndarray:
        """Return those of `step`, (..., channels, channels + inputs)."""
        return jacobian(self.step, points, nudge(self._spread))[1].clip(-FAR, FAR)

    def cost_derivatives(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient, and the size of the curvature along each axis."""
        ahead, behind = (
            jacobian(lambda at: self.cost(at)[..., None], points, side * COST_PROBE)[1][..., 0, :]
            for side in (1, -1)
        )
        return (ahead + behind) / 2, abs(ahead - behind) / COST_PROBE

    @torch.no_grad()
    def _at(self, function: Function, points: np.ndarray) -> np.ndarray:
        rows = torch.from_numpy(points.reshape(-1, points.shape[-1])).to(self._spread)
        values = function(rows[:, : self.size] * self._spread, rows[:, self.size :])
        return array(values).reshape(*points.shape[:-1], -1)
