"""The learned task as trajectory optimisation sees it: NumPy functions of many points.

A point is a state in spreads, then an action in [-1, 1]. A route is a point for each decision.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from physzoo.compile.kernel import compiled
from physzoo.numerics.matrices import array
from physzoo.rl.actor_critic import ActorCritic
from physzoo.rl.imagination import FAR, OPERATIONS, advance

EFFORT = 1e-3  # the cost of a full action, in spans of reward
PROBE, COST_PROBE = 1e-6, 0.02  # the reward is computed in single precision
ARRIVED = 0.3  # the regulator's cost to go, of that at which it fails


class Journey(NamedTuple):
    """A route as the model drives it under feedback."""

    points: np.ndarray  # (T + 1, channels + inputs)
    gains: np.ndarray  # (T, channels, inputs)
    regret: float  # the reward that it earns less than rest at the goal; infinite if it misses


class Course:
    """Decisions last `length` seconds, in `parts` substeps. It is a snapshot of the model."""

    @torch.no_grad()
    def __init__(self, brain: ActorCritic, length: float, parts: int) -> None:
        senses, world = brain.senses, brain.senses.world
        self.brain, self.size, self.spread = brain, world.system.size, world.scales.spread
        self.turn = np.where(array(world.geometry.is_angle), 2 * np.pi / array(self.spread), 0)
        self.goal = array(torch.cat([senses.goal.state / self.spread, senses.goal.action]))

        def step(points: Tensor) -> Tensor:
            state = world.initial(points[:, : self.size] * self.spread)
            return advance(senses, state, points[:, self.size :], length, parts).x / self.spread

        self._step = compiled(step, world.tensor(self.goal[None]), limit=OPERATIONS)
        self._features = compiled(senses.of_x, senses.goal.state[None])
        self._least = self._cost(self.goal[None])[0]

    @torch.no_grad()
    def step(self, points: np.ndarray) -> np.ndarray:
        """The next states. One that diverges stays finite."""
        after = array(self._step(self.brain.senses.world.tensor(points)))
        return np.nan_to_num(after, copy=False).clip(-(FAR**2), FAR**2)

    def difference(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Of the states in `a` and `b`, by the shortest way."""
        change = a[..., : self.size] - b[..., : self.size]
        return change - self.turn * np.round(change / np.where(self.turn, self.turn, np.inf))

    def slopes(self, points: np.ndarray) -> np.ndarray:
        """Of `step`, (points, channels + inputs, channels)."""
        width = points.shape[1]
        around = points[:, None] + PROBE * np.eye(width + 1, width)
        after = self.step(around.reshape(-1, width)).reshape(len(points), width + 1, -1)
        return ((after[:, :-1] - after[:, -1:]) / PROBE).clip(-FAR, FAR)

    def cost(self, points: np.ndarray) -> np.ndarray:
        """What each point earns less than the goal does, in spans of reward."""
        return self._cost(points) - self._least

    def cost_slopes(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient, and the size of the curvature along each axis."""
        width = points.shape[1]
        probes = COST_PROBE * np.vstack([np.eye(width), -np.eye(width), np.zeros(width)])
        costs = self._cost((points[:, None] + probes).reshape(-1, width)).reshape(len(points), -1)
        ahead, behind, here = np.split(costs, [width, 2 * width], 1)
        return (ahead - behind) / (2 * COST_PROBE), abs(ahead + behind - 2 * here) / COST_PROBE**2

    def drive(self, route: np.ndarray, state: np.ndarray) -> Journey:
        """Follow `route` from `state` with a time-varying linear-quadratic regulator."""
        gains, points = self._gains(route), route.copy()
        points[0, : self.size] = state
        for k, gain in enumerate(gains):
            points[k, self.size :] = self.steer(route[k], gain, points[k])
            points[k + 1, : self.size] = self.step(points[k : k + 1])[0]
        has_arrived = self.remaining(points[-1]) < ARRIVED
        return Journey(points, gains, self.cost(points).sum() if has_arrived else np.inf)

    def steer(self, point: np.ndarray, gain: np.ndarray, state: np.ndarray) -> np.ndarray:
        return (point[self.size :] - self.difference(state, point) @ gain).clip(-1, 1)

    def remaining(self, state: np.ndarray) -> float:
        """The cost to go of the goal's regulator, which fails at about 1."""
        root = array(self.brain.senses.goal.root * self.spread[:, None])
        return float(np.square(self.difference(state, self.goal) @ root).sum())

    def _gains(self, route: np.ndarray) -> np.ndarray:
        size, gains = self.size, []
        root = array(self.brain.senses.goal.root * self.spread[:, None])
        to_go, unit = root @ root.T, np.eye(route.shape[1])
        for slopes in self.slopes(route[:-1])[::-1]:
            both = slopes @ to_go @ slopes.T + unit
            gains.append(both[:size, size:] @ np.linalg.pinv(both[size:, size:], hermitian=True))
            to_go = both[:size, :size] - gains[-1] @ both[size:, :size]
            to_go = (to_go + to_go.T) / 2 * min(1, 1e12 / abs(to_go).max())
        return np.array(gains[::-1])

    @torch.no_grad()
    def _cost(self, points: np.ndarray) -> np.ndarray:
        brain = self.brain
        states, actions = brain.senses.world.tensor(points).tensor_split([self.size], 1)
        x = states * self.spread
        features = self._features(x).float()
        earned = brain.borne_out(brain.reward(x, features, actions.float()), x, actions)
        earned = earned - brain.wariness(x)
        ending = (1 - brain.outcomes.goes_on(features)) / (1 - brain.settings.discount)
        cost = EFFORT * actions.square().sum(1) + ending - earned / brain.outcomes.unit
        return array(cost.nan_to_num(FAR, FAR, FAR))
