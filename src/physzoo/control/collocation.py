"""Trajectory optimisation by collocation, for many trajectories at once.

States and actions are all unknowns, and the model ties neighbours together by an augmented
Lagrangian. A first guess may therefore break the physics, and an unstable system is no harder than
a stable one. Each Levenberg-Marquardt step is one banded solve. Rybkin et al., "Model-Based
Reinforcement Learning via Latent-Space Collocation" (2021).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from physzoo.control.problem import OptimalControlProblem
from physzoo.numerics.banded import BandedCholesky
from physzoo.numerics.least_squares import LeastSquares, LevenbergMarquardt

ITERATIONS = 5  # for each weight of the gaps
RIGID = 1e14  # the curvature that holds an unknown in place
CLOSED = 1e-5  # spreads: a gap that feedback takes up without effort


class _Points(NamedTuple):
    points: np.ndarray
    gaps: np.ndarray  # from the state that each point leads to, to that of its successor
    costs: np.ndarray


class DirectCollocation(LeastSquares[_Points]):
    """Improves `guesses`, each (T, channels + inputs), within `bounds` (2, channels + inputs).

    A trajectory's first state and last point stay where they are. A guess of one point is its own
    successor, and so becomes an equilibrium. The class is also its own normal equations.
    """

    def __init__(
        self, problem: OptimalControlProblem, guesses: list[np.ndarray], bounds: np.ndarray
    ) -> None:
        self.problem, self.size, self.bounds = problem, problem.size, bounds
        points, counts = np.concatenate(guesses), np.array([len(guess) for guess in guesses])
        self.firsts, self.owner = counts.cumsum() - counts, np.arange(len(guesses)).repeat(counts)
        self.pinned, long = np.zeros(points.shape, bool), counts > 1
        self.pinned[self.firsts[long], : self.size] = True
        self.pinned[(self.firsts + counts - 1)[long]] = True
        self.has_gap = ~self.pinned[:, -1:]
        self.leads_on = self.has_gap & long[self.owner, None]
        self.successor = np.arange(len(points)) + self.leads_on[:, 0]
        self.multipliers, self.weight = np.zeros((len(points), self.size)), 0.0
        self.found = self._evaluated(points)

    def solve(self, weights: np.ndarray) -> list[np.ndarray]:
        """Return the trajectories after their gaps have cost each of the `weights` in turn."""
        solver = LevenbergMarquardt(np.full(len(self.firsts), 0.3))
        for self.weight in weights:
            for _ in range(ITERATIONS):
                self.found = solver.step(self, self.found)[0]
            self.multipliers += self.weight * self.found.gaps
            if self.weight == weights[-1] and abs(self.found.gaps).max() < CLOSED:
                break
        self.multipliers[:] = 0  # so that `objective` ranks the results by cost and gaps alone
        return np.split(self.found.points, self.firsts[1:])

    def objective(self, point: _Points) -> np.ndarray:
        pulls = self.multipliers + self.weight / 2 * point.gaps
        return self._summed(point.costs + (point.gaps * pulls).sum(1))

    def linearised(self, point: _Points) -> "DirectCollocation":
        self.points, unit = point.points, np.eye(self.size, point.points.shape[1])
        own = -self.problem.jacobians(self.points) + unit * ~self.leads_on[..., None]
        self.jacobians = own * self.has_gap[..., None]  # of each gap by its own point
        self.gradient, self.curvature = self.problem.cost_derivatives(self.points)
        self.gradient += self._pulled(self.multipliers + self.weight * point.gaps)
        return self

    def solver(self, damping: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Unknowns that a first solve takes past a bound are held at it for the second."""
        points, gradient, (low, high) = self.points, self.gradient, self.bounds
        diagonal = self.weight * self.jacobians.mT @ self.jacobians
        below = (self.weight * self.jacobians * self.leads_on[..., None])[:-1]
        shift = self.curvature + damping[self.owner, None]
        shift[1:, : self.size] += self.weight * self.leads_on[:-1]
        is_pressed = np.where(gradient < 0, points >= high - 1e-9, points <= low + 1e-9)
        held, targets = self.pinned | is_pressed, np.zeros_like(points)

        def solve(right: np.ndarray) -> np.ndarray:
            pull = RIGID * targets * (right is gradient) - right
            move = np.nan_to_num(factor.solve(pull.ravel())).reshape(points.shape)
            return np.where(self.pinned, 0, move)

        factor = BandedCholesky(diagonal, below, shift * (1 + 1e-10) + RIGID * held)
        reached = points + solve(gradient)
        if (is_over := (reached != reached.clip(low, high)) & ~held).any():
            targets[is_over] = (reached.clip(low, high) - points)[is_over]
            factor = BandedCholesky(diagonal, below, shift * (1 + 1e-10) + RIGID * (held | is_over))
        return solve

    def promised(self, step: np.ndarray) -> np.ndarray:
        bends = self.weight * (self._foreseen(step) ** 2).sum(1) + (self.curvature * step**2).sum(1)
        return -self._summed((self.gradient * step).sum(1) + bends / 2)

    def moved(self, point: _Points, step: np.ndarray) -> _Points:
        return self._evaluated(
            np.where(self.pinned, point.points, (point.points + step).clip(*self.bounds))
        )

    def correction(
        self, point: _Points, step: np.ndarray, reached: _Points, solve: Callable
    ) -> np.ndarray:
        unforeseen = reached.gaps - point.gaps - self._foreseen(step)
        return solve(self._pulled(self.weight * unforeseen))

    def chosen(self, is_better: np.ndarray, trial: _Points, point: _Points) -> _Points:
        return _Points(*(np.where(is_better[self.owner], a.T, b.T).T for a, b in zip(trial, point)))

    def _evaluated(self, points: np.ndarray) -> _Points:
        gaps = self.problem.difference(points[self.successor], self.problem.step(points))
        return _Points(points, gaps * self.has_gap, self.problem.cost(points))

    def _foreseen(self, step: np.ndarray) -> np.ndarray:
        """Return the change of the gaps along `step`, to first order."""
        own = (self.jacobians @ step[..., None])[..., 0]
        return own + step[self.successor, : self.size] * self.leads_on

    def _pulled(self, by_gap: np.ndarray) -> np.ndarray:
        """Return a gradient by the gaps as one by the points."""
        total = (by_gap[:, None] @ self.jacobians)[:, 0]
        total[1:, : self.size] += (by_gap * self.leads_on)[:-1]
        return total

    def _summed(self, terms: np.ndarray) -> np.ndarray:
        return np.nan_to_num(np.add.reduceat(terms, self.firsts), nan=np.inf)
