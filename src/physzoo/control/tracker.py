"""Trajectories to an equilibrium: found in the model, remembered, and followed under feedback.

Gradients of short rollouts leave a policy in the first swing-up that it finds, and seldom teach it
to catch a chain of links. A trajectory is optimised whole, from many guesses, and ends at rest.
"""

from collections.abc import Callable

import numpy as np

from physzoo.control.collocation import DirectCollocation
from physzoo.control.lqr import TimeVaryingLQR, Trajectory
from physzoo.control.problem import OptimalControlProblem

# From a state, noise (T, runs, inputs) and which runs a policy leads, to points (T, runs, width).
Explore = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

LIMIT = 0.997  # of an action, so that feedback has some room
GUESSES, DRAWS = 16, 64  # in one search; the explored runs that each is the best of
SHORTEST, SLACK = 0.5, 0.3  # of the longest guess; of a guess, the rest at the goal that is added
FINALISTS = 4  # of a search, which are polished in the fine problem
SEARCH = np.geomspace(10, 3e5, 17)  # the weights of the gaps
POLISH = np.geomspace(1e4, 1e9, 7).clip(max=3e6)  # penalties on the gaps, in turn
NEAR, ASTRAY = 0.5, 0.03  # in spreads: a trajectory that can be joined; one that should be mended
WORTHWHILE = 0.25  # the cost of a state from which the regulator alone is too slow
MENDING = 10  # decisions between attempts to mend


class TrajectoryTracker:
    """Searches in the `coarse` problem, and polishes in that of `lqr`. The goal must cost nothing.

    States are in spreads. `known` holds the points of earlier trajectories, the best first.
    """

    def __init__(
        self,
        lqr: TimeVaryingLQR,
        coarse: OptimalControlProblem,
        explore: Explore,
        known: list[np.ndarray],
        longest: int,
        seed: int,
    ) -> None:
        self.lqr, self.problem, self.coarse, self.explore = lqr, lqr.problem, coarse, explore
        self.known, self.longest, self.seed = known, longest, seed
        self.bounds = np.outer(
            [-1, 1], np.where(np.arange(len(lqr.goal)) < coarse.size, np.inf, LIMIT)
        )
        self.reset()

    def reset(self) -> None:
        self.random = np.random.default_rng(self.seed)
        self.followed: Trajectory | None = None
        self.clock = self.began = self.next_search = self.next_mending = 0

    def __call__(self, state: np.ndarray) -> np.ndarray | None:
        """Return the action in [-1, 1], or None if no trajectory is being followed."""
        if self.followed is not None:
            self._keep_track(self.followed.points[self.clock - self.began :], state)
        if self.followed is None and self.clock >= self.next_search and self._is_away(state):
            found = self._joined(self.known, state) or self._search(state, [])
            self.followed, self.began = next(iter(found), None), self.clock
            self.next_search = self.clock + self.longest // 2
        index, self.clock = self.clock - self.began, self.clock + 1
        if self.followed is None:
            return None
        return self.lqr.action(self.followed.points[index], self.followed.gains[index], state)

    def refine(self, firsts: np.ndarray, kept: int, seed: int) -> None:
        """If all the `firsts` states are alike, find the `kept` best trajectories from there."""
        state, known, self.known = firsts[0], self.known, []
        if np.linalg.norm(self.problem.difference(firsts, state), axis=1).max() > NEAR:
            return
        self.random = np.random.default_rng(seed)
        varied = [self._varied(known[i % len(known)]) for i in range(GUESSES // 3)] if known else []
        found = self._search(state, varied) + self._polished(self._fitted(known, state), state)
        found += [self.lqr.drive(points, state) for points in known]
        self.known = [trajectory.points for trajectory in _ranked(found)[:kept]]

    def _is_away(self, state: np.ndarray) -> bool:
        """Return whether the regulator would fail from here, or would cost too much."""
        point = np.concatenate([state, self.lqr.goal[len(state) :]])
        return self.lqr.cost_to_go(state) > 1 or bool(self.problem.cost(point) > WORTHWHILE)

    def _keep_track(self, ahead: np.ndarray, state: np.ndarray) -> None:
        error = np.linalg.norm(self.problem.difference(state, ahead[0]))
        if len(ahead) == 1 or error > 4 * NEAR:
            self.followed = None
        elif error > ASTRAY and self.clock >= self.next_mending:
            self.next_mending = self.clock + MENDING
            if mended := self._joined([ahead], state):
                self.followed, self.began = mended[0], self.clock

    def _joined(self, plans: list[np.ndarray], state: np.ndarray) -> list[Trajectory]:
        """Return the first of `plans` that can be followed from `state`, mended if it must be."""
        for plan in plans:
            distances = np.linalg.norm(self.problem.difference(plan[:-1], state), axis=1)
            if distances.min() > NEAR:
                continue
            # A start at rest is near several of the first points.
            rest = plan[np.argmax(distances < 1.5 * distances.min() + 1e-9) :]
            if np.isfinite((trajectory := self.lqr.drive(rest, state)).regret):
                return [trajectory]
            if found := self._polished(self._fitted([rest], state), state):
                return found
        return []

    def _search(self, state: np.ndarray, guesses: list[np.ndarray]) -> list[Trajectory]:
        guesses = self._fitted(guesses + self._guesses(state, GUESSES - len(guesses)), state)
        search = DirectCollocation(self.coarse, guesses, self.bounds)
        plans, order = search.solve(SEARCH), search.objective(search.found).argsort()
        return self._polished([plans[index] for index in order[:FINALISTS]], state)

    def _polished(self, plans: list[np.ndarray], state: np.ndarray) -> list[Trajectory]:
        plans = DirectCollocation(self.problem, plans, self.bounds).solve(POLISH) if plans else []
        return _ranked([self.lqr.drive(plan, state) for plan in plans])

    def _fitted(self, plans: list[np.ndarray], state: np.ndarray) -> list[np.ndarray]:
        """Return the `plans` with their ends moved to `state` and to the goal."""
        goal, size, fitted = self.lqr.goal, len(state), [plan.clip(*self.bounds) for plan in plans]
        for plan in fitted:
            bend = np.linspace(0, 1, len(plan))[:, None] ** 4
            plan[:, :size] += bend * self.problem.difference(goal, plan[-1])
            plan[0, :size], plan[-1, size:] = state, goal[size:]
        return fitted

    def _guesses(self, state: np.ndarray, count: int) -> list[np.ndarray]:
        """Return runs, half of them led by a policy, cut near the goal and bent to meet it."""
        problem, goal, runs = self.problem, self.lqr.goal, count * DRAWS
        noise = self._smooth_noise((self.longest, runs, len(goal) - len(state)))
        noise *= 0.3 * 10 ** self.random.random((runs, 1))
        points = self.explore(state, noise, np.arange(runs) // DRAWS % 2 == 0)
        distances = problem.difference(goal, points) ** 2 @ np.where(problem.turn, 1, 0.2)
        guesses = []
        for group in np.arange(runs).reshape(count, DRAWS):
            latest = max(2, int(self.longest / (1 + SLACK) * SHORTEST ** self.random.random()))
            earliest = max(1, latest * 3 // 4)
            end, draw = divmod(distances[earliest:latest, group].argmin(), DRAWS)
            [plan] = self._fitted([points[: end + earliest + 1, group[draw]]], state)
            guesses.append(np.pad(plan, ((0, int(SLACK * (end + earliest))), (0, 0)), "edge"))
        return guesses

    def _varied(self, plan: np.ndarray) -> np.ndarray:
        """Return the `plan` at another pace, with a stretch cut out or repeated, and shaken."""
        times = np.arange(0, max(len(plan) - 1, 2), self.random.uniform(0.95, 1.15))
        cut = self.random.integers(len(times))
        times[cut:] += self.random.uniform(-0.1, 0.25) * len(plan)
        times = np.pad(times, (0, int(self.random.integers(len(plan) // 8 + 1))), "edge")
        varied = plan[times.round().astype(int).clip(0, len(plan) - 1)][: self.longest]
        return varied + 0.2 * self.random.random() * self._smooth_noise(varied.shape)

    def _smooth_noise(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return noise of about unit size, which is smooth along the first axis."""
        from scipy.ndimage import gaussian_filter1d

        return 3 * gaussian_filter1d(self.random.standard_normal(shape), 3, axis=0)


def _ranked(found: list[Trajectory]) -> list[Trajectory]:
    """Return those that arrive, the best first, and of two that are equally long the better."""
    arriving = sorted((t for t in found if np.isfinite(t.regret)), key=lambda t: -t.regret)
    return sorted({len(t.points): t for t in arriving}.values(), key=lambda t: t.regret)
