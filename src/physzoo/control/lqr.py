"""Follows a trajectory to an equilibrium, under a time-varying linear-quadratic regulator."""

from typing import NamedTuple

import numpy as np

from physzoo.control.equilibrium import Equilibrium
from physzoo.control.problem import OptimalControlProblem
from physzoo.numerics.matrices import array
from physzoo.numerics.riccati import time_varying_gains

ARRIVED = 0.3  # the equilibrium's cost to go, of that at which its regulator fails


class Trajectory(NamedTuple):
    """The points that the model passes under feedback."""

    points: np.ndarray  # (T + 1, channels + inputs)
    gains: np.ndarray  # (T, inputs, channels)
    regret: float  # what it costs more than rest at the goal; infinite if it does not arrive


class TimeVaryingLQR:
    """`goal` is the equilibrium as a point of the `problem`."""

    def __init__(self, problem: OptimalControlProblem, equilibrium: Equilibrium) -> None:
        self.problem, self.goal = problem, equilibrium.point
        self._root = array(equilibrium.root) * problem.spread[:, None]

    def drive(self, planned: np.ndarray, state: np.ndarray) -> Trajectory:
        """Follow the `planned` points from `state`, in the model."""
        problem, size, points = self.problem, self.problem.size, planned.copy()
        gains = time_varying_gains(problem.jacobians(planned[:-1]), self._root @ self._root.T)
        points[0, :size] = state
        for k, gain in enumerate(gains):
            points[k, size:] = self.action(planned[k], gain, points[k])
            points[k + 1, :size] = problem.step(points[k])
        has_arrived = self.cost_to_go(points[-1]) < ARRIVED
        return Trajectory(points, gains, problem.cost(points).sum() if has_arrived else np.inf)

    def action(self, point: np.ndarray, gain: np.ndarray, state: np.ndarray) -> np.ndarray:
        return (point[len(gain.T) :] - gain @ self.problem.difference(state, point)).clip(-1, 1)

    def cost_to_go(self, state: np.ndarray) -> float:
        """Return that of the equilibrium's regulator, which fails at about 1."""
        return float(np.square(self.problem.difference(state, self.goal) @ self._root).sum())
