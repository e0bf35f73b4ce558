"""Trajectory optimisation by collocation, for many routes at once.

States and actions are all unknowns, and the model ties neighbours together by an augmented
Lagrangian. A first guess may therefore break the physics, and an unstable system is no harder than
a stable one. Each Levenberg-Marquardt step is one banded solve. Rybkin et al., "Model-Based
Reinforcement Learning via Latent-Space Collocation" (2021); Transtrum and Sethna, "Improvements to
the Levenberg-Marquardt algorithm" (2012), for the step's second-order bend.
"""

import numpy as np
from scipy.linalg import cho_solve_banded, cholesky_banded

from physzoo.rl.course import Course

LIMIT = 0.997  # of an action, so that feedback has some room
ITERATIONS = 5  # for each weight of the gaps
LENGTHS, DAMPINGS = np.array([0.0, 0.1, 0.4, 1.0]), np.array([10, 3, 1.3, 0.4])
RIGID, CLOSED = 1e14, 1e-5


class DirectCollocation:
    """A route is (points, channels + inputs), as in `Course`. Its ends stay where they are."""

    def __init__(self, course: Course, routes: list[np.ndarray]) -> None:
        self.course, self.size, self.points = course, course.size, np.concatenate(routes)
        counts = np.array([len(route) for route in routes])
        self.firsts, self.owner = counts.cumsum() - counts, np.arange(len(routes)).repeat(counts)
        self.pinned = np.zeros(self.points.shape, bool)
        self.pinned[self.firsts, : self.size] = self.pinned[self.firsts + counts - 1] = True
        self.leads_on = ~self.pinned[:, -1:]
        self.multipliers = np.zeros((len(self.points), self.size))
        self.damping = np.full(len(routes), 0.3)

    def solve(self, weights: np.ndarray) -> list[np.ndarray]:
        """The routes after their gaps have cost each of the `weights` in turn, or have closed."""
        for weight in weights:
            for _ in range(ITERATIONS):
                self._improve(weight)
            gaps = self._gaps(self.points)
            self.multipliers += weight * gaps
            if weight == weights[-1] and abs(gaps).max() < CLOSED:
                break
        return np.split(self.points, self.firsts[1:])

    def merits(self, points: np.ndarray, weight: float, multipliers: np.ndarray) -> np.ndarray:
        gaps = self._gaps(points)
        terms = self.course.cost(points) + (gaps * (multipliers + weight / 2 * gaps)).sum(1)
        return np.nan_to_num(np.add.reduceat(terms, self.firsts), nan=np.inf)

    def _gaps(self, points: np.ndarray) -> np.ndarray:
        following = np.roll(points[:, : self.size], -1, 0)
        return self.course.difference(following, self.course.step(points)) * self.leads_on

    def _improve(self, weight: float) -> None:
        points, size, gaps = self.points, self.size, self._gaps(self.points)
        # A gap depends on its point and on the next state, which lie side by side.
        identities = np.broadcast_to(np.eye(size), (len(points), size, size))
        slopes = np.concatenate([-self.course.slopes(points), identities], 1)
        slopes *= self.leads_on[..., None]
        gradient, curvature = self.course.cost_slopes(points)
        gradient += self._gathered(slopes @ (self.multipliers + weight * gaps)[..., None])
        bands = self._bands(weight * slopes @ slopes.transpose(0, 2, 1))
        bands[0] += curvature + self.damping[self.owner, None]

        move, factor = self._bounded_move(bands, gradient)
        expected = (np.hstack([move, np.roll(move[:, :size], -1, 0)])[:, None] @ slopes)[:, 0]
        missed = (self._gaps(points + 0.4 * move) - gaps - 0.4 * expected) / 0.4**2
        bend = self._move(factor, self._gathered(weight * slopes @ missed[..., None]))

        trials = points + LENGTHS[:, None, None] * (move + LENGTHS[:, None, None] * bend)
        trials[..., size:] = trials[..., size:].clip(-LIMIT, LIMIT)
        best = np.argmin([self.merits(trial, weight, self.multipliers) for trial in trials], 0)
        self.points = trials[best[self.owner], np.arange(len(points))]
        self.damping = (self.damping * DAMPINGS[best]).clip(1e-4, 1e8)

    def _bounded_move(
        self, bands: np.ndarray, gradient: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Actions that a first solve takes past their limit are held at it for the second."""
        limits = np.where(np.arange(gradient.shape[1]) < self.size, np.inf, LIMIT)
        is_pressed = (abs(self.points) >= limits - 1e-9) & (self.points * gradient < 0)
        held, targets, diagonal = self.pinned | is_pressed, 0 * gradient, bands[0].copy()
        for _ in range(2):
            bands[0] = diagonal * (1 + 1e-10) + RIGID * held
            factor = cholesky_banded(bands.reshape(len(bands), -1), lower=True, check_finite=False)
            move = self._move(factor, gradient - RIGID * targets)
            reached = self.points + move
            is_over = (abs(reached) > limits) & ~held
            targets = np.where(is_over, reached.clip(-limits, limits) - self.points, targets)
            held = held | is_over
        return move, factor

    def _move(self, factor: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        move = cho_solve_banded((factor, True), -gradient.ravel(), check_finite=False)
        return np.where(self.pinned, 0, move.reshape(gradient.shape))

    def _gathered(self, by_gap: np.ndarray) -> np.ndarray:
        """Sums columns (points, width + channels, 1), each over a point and the next state."""
        total = by_gap[:, : -self.size, 0].copy()
        total[1:, : self.size] += by_gap[:-1, -self.size :, 0]
        return total

    def _bands(self, blocks: np.ndarray) -> np.ndarray:
        """The diagonals (offset, points, width) of the sum of the gaps' overlapping `blocks`."""
        bands = np.zeros((blocks.shape[1], *self.points.shape))
        for offset in range(1, len(bands)):
            diagonal = blocks.diagonal(-offset, 1, 2)[:, : bands.shape[2]]
            bands[offset, :, : diagonal.shape[1]] = diagonal
        bands[0] = self._gathered(blocks.diagonal(0, 1, 2)[..., None])
        return bands
