"""Routes to the goal: found in the model, remembered, and followed under feedback.

Gradients of short rollouts leave a policy in the first swing-up that it finds, and seldom teach it
to catch a chain of links. A route is optimised whole, from many guesses, and ends at rest.
"""

from functools import cached_property

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d

from physzoo.rl.actor_critic import ActorCritic
from physzoo.rl.collocation import DirectCollocation
from physzoo.rl.course import Course, Journey
from physzoo.rl.imagination import Imagination

GUESSES, DRAWS = 16, 64  # in one search; the imagined runs that each is the best of
SHORTEST, SLACK = 0.5, 0.3  # of the longest route; of a guess, the rest at the goal that is added
FINALISTS = 4  # of a search, which are polished at the data's own rate
SEARCH = np.geomspace(10, 3e5, 17)  # the weights of the gaps
POLISH = np.geomspace(1e4, 1e9, 7).clip(max=3e6)
NEAR, ASTRAY = 0.5, 0.03  # in spreads: a route that can be joined; one that should be mended
WORTHWHILE = 0.25  # in spans of reward below the goal's
MENDING = 10  # decisions between attempts to mend


class Navigator:
    """`dream` gives the guesses, and `parts` is the substeps at the data's own rate."""

    def __init__(self, brain: ActorCritic, dream: Imagination, parts: int) -> None:
        self.brain, self.dream, self.longest = brain, dream, brain.settings.route
        self.course = Course(brain, dream.length, parts)
        self.spread = self.course.spread.numpy(force=True)
        self.reset()

    def reset(self) -> None:
        self.random = np.random.default_rng(self.brain.settings.seed)
        self.journey: Journey | None = None
        self.clock = self.began = self.next_search = self.next_mending = 0

    def __call__(self, x: np.ndarray) -> np.ndarray | None:
        """The action in [-1, 1] at the state `x`, or None where the policy is to act."""
        state, course = x / self.spread, self.course
        if self.journey is not None:
            self._keep_track(state)
        if self.journey is None and self.clock >= self.next_search and self._is_away(state):
            found = self._joined(self._remembered(), state) or self._search(state, [])
            self.journey, self.began = next(iter(found), None), self.clock
            self.next_search = self.clock + self.longest // 2
        index, self.clock = self.clock - self.began, self.clock + 1
        if self.journey is None:
            return None
        return course.steer(self.journey.points[index], self.journey.gains[index], state)

    def rehearse(self, firsts: np.ndarray, seed: int) -> None:
        """If episodes all start near `firsts[0]`, improve the remembered routes from there."""
        states, self.random = firsts / self.spread, np.random.default_rng(seed)
        if np.linalg.norm(self.course.difference(states, states[0]), axis=1).max() > NEAR:
            self._remember([])
            return
        state, known = states[0], self._remembered()
        varied = [self._varied(known[i % len(known)]) for i in range(GUESSES // 3)] if known else []
        found = self._search(state, varied) + self._polished(self._fitted(known, state), state)
        found += [self.course.drive(route, state) for route in known]
        self._remember(_ranked(found))

    @cached_property
    def _coarse(self) -> Course:
        return Course(self.brain, self.dream.length, self.dream.parts)

    def _is_away(self, state: np.ndarray) -> bool:
        """Whether the regulator would fail from here, or a route might earn much more."""
        point = np.concatenate([state, self.course.goal[len(state) :]])
        return self.course.remaining(state) > 1 or self.course.cost(point[None])[0] > WORTHWHILE

    def _keep_track(self, state: np.ndarray) -> None:
        assert self.journey is not None
        ahead = self.journey.points[self.clock - self.began :]
        error = np.linalg.norm(self.course.difference(state, ahead[0]))
        if len(ahead) == 1 or error > 4 * NEAR:
            self.journey = None
        elif error > ASTRAY and self.clock >= self.next_mending:
            self.next_mending = self.clock + MENDING
            if mended := self._joined([ahead], state):
                self.journey, self.began = mended[0], self.clock

    def _joined(self, routes: list[np.ndarray], state: np.ndarray) -> list[Journey]:
        """The first of `routes` that can be followed from `state`, mended only if it must be."""
        for route in routes:
            distances = np.linalg.norm(self.course.difference(route[:-1], state), axis=1)
            if distances.min() > NEAR:
                continue
            # A start at rest is near several of the first points.
            rest = route[np.argmax(distances < 1.5 * distances.min() + 1e-9) :]
            if np.isfinite((journey := self.course.drive(rest, state)).regret):
                return [journey]
            if found := self._polished(self._fitted([rest], state), state):
                return found
        return []

    def _search(self, state: np.ndarray, guesses: list[np.ndarray]) -> list[Journey]:
        guesses = self._fitted(guesses + self._guesses(state, GUESSES - len(guesses)), state)
        problem = DirectCollocation(self._coarse, guesses)
        routes = problem.solve(SEARCH)
        order = problem.merits(problem.points, SEARCH[-1], 0 * problem.multipliers).argsort()
        return self._polished([routes[index] for index in order[:FINALISTS]], state)

    def _polished(self, routes: list[np.ndarray], state: np.ndarray) -> list[Journey]:
        routes = DirectCollocation(self.course, routes).solve(POLISH) if routes else []
        return _ranked([self.course.drive(route, state) for route in routes])

    def _fitted(self, routes: list[np.ndarray], state: np.ndarray) -> list[np.ndarray]:
        """With their ends moved to `state` and to the goal."""
        course, fitted = self.course, [route.copy() for route in routes]
        for route in fitted:
            bend = np.linspace(0, 1, len(route))[:, None] ** 4
            route[:, : course.size] += bend * course.difference(course.goal, route[-1])
            route[0, : course.size], route[-1, course.size :] = state, course.goal[course.size :]
        return fitted

    def _guesses(self, state: np.ndarray, count: int) -> list[np.ndarray]:
        """Runs, half of them led by the policy, cut near the goal and bent to meet it."""
        course, brain, world, runs = self.course, self.brain, self.dream.world, count * DRAWS
        noise = self._smooth_noise((self.longest, runs, brain.actions))
        shakes = world.tensor(noise * 0.3 * 10 ** self.random.random((runs, 1))).float()
        led = (torch.arange(runs) // DRAWS % 2 == 0).to(shakes)[:, None]
        rollout = self.dream.rollout(
            world.initial(world.tensor(state * self.spread)[None]).flat().float().expand(runs, -1),
            lambda k, features: brain.action(features, led * brain.residual(features) + shakes[k]),
            self.longest,
        )
        states = rollout.z[:-1, :, : course.size] / course.spread
        points = torch.cat([states, rollout.actions], 2).double().numpy(force=True)
        distances = course.difference(course.goal, points) ** 2 @ np.where(course.turn, 1, 0.2)
        guesses = []
        for group in np.arange(runs).reshape(count, DRAWS):
            latest = max(2, int(self.longest / (1 + SLACK) * SHORTEST ** self.random.random()))
            earliest = max(1, latest * 3 // 4)
            end, draw = divmod(distances[earliest:latest, group].argmin(), DRAWS)
            end, run = end + earliest, group[draw]
            route = self._fitted([points[: end + 1, run]], state)[0]
            guesses.append(np.pad(route, ((0, int(SLACK * end)), (0, 0)), "edge"))
        return guesses

    def _varied(self, route: np.ndarray) -> np.ndarray:
        """The same route at another pace, with a stretch cut out or repeated, and shaken."""
        times = np.arange(0, max(len(route) - 1, 2), self.random.uniform(0.95, 1.15))
        cut = self.random.integers(len(times))
        times[cut:] += self.random.uniform(-0.1, 0.25) * len(route)
        times = np.pad(times, (0, int(self.random.integers(len(route) // 8 + 1))), "edge")
        varied = route[times.round().astype(int).clip(0, len(route) - 1)][: self.longest]
        return varied + 0.2 * self.random.random() * self._smooth_noise(varied.shape)

    def _smooth_noise(self, shape: tuple[int, ...]) -> np.ndarray:
        """Of about unit size, and smooth along the first axis."""
        return 3 * gaussian_filter1d(self.random.standard_normal(shape), 3, axis=0)

    def _remembered(self) -> list[np.ndarray]:
        routes, lengths = self.brain.routes.numpy(force=True), self.brain.route_lengths.tolist()
        return [
            route[:length].astype(float) for route, length in zip(routes, lengths) if length > 1
        ]

    def _remember(self, journeys: list[Journey]) -> None:
        self.brain.route_lengths.zero_()
        for index, (points, _, _) in zip(range(len(self.brain.routes)), journeys):
            self.brain.routes[index, : len(points)] = torch.from_numpy(points)
            self.brain.route_lengths[index] = len(points)


def _ranked(journeys: list[Journey]) -> list[Journey]:
    """Those that arrive, the best first. Of two that are equally long, the worse is left out."""
    arriving = sorted((j for j in journeys if np.isfinite(j.regret)), key=lambda j: -j.regret)
    return sorted({len(j.points): j for j in arriving}.values(), key=lambda j: j.regret)
