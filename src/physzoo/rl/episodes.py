"""Running a controller in the environment."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from physzoo.control.safety import SafetyFilter
from physzoo.envs.observations import Reader
from physzoo.envs.plant import Plant
from physzoo.rl.agent import Agent
from physzoo.system.channels import Position

STRAY = 3.0  # times the usual range
EVALUATION_SEED = 10_000
LONGEST_EVALUATION = 10_000  # steps, for an environment that never ends an episode


class Controller(Protocol):
    action_repeat: int

    def reset(self) -> None: ...

    def act(self, observation: np.ndarray) -> np.ndarray: ...


class Episode(NamedTuple):
    observations: np.ndarray  # (T + 1, size)
    actions: np.ndarray  # (T, inputs)
    rewards: np.ndarray  # (T,)
    terminated: bool  # the task ended it, not a time limit


class RandomPolicy:
    """Random actions, each held for a random time, to stir slow and fast motions alike."""

    action_repeat = 1

    def __init__(self, bounds: np.ndarray, hold: float, random: np.random.Generator) -> None:
        self.bounds, self.hold, self.random = bounds, hold, random

    def reset(self) -> None:
        self.action = self.random.uniform(*self.bounds)

    def act(self, observation: np.ndarray) -> np.ndarray:
        changes = self.random.random(len(self.action)) < 1 / self.hold
        self.action = np.where(changes, self.random.uniform(*self.bounds), self.action)
        return self.action


class SafeExploration:
    """Gentle random actions, before there is a policy: each is undone by the next, or guarded."""

    def __init__(
        self, wander: RandomPolicy, action_repeat: int, guard: tuple[SafetyFilter, Reader] | None
    ) -> None:
        self.wander, self.action_repeat, self.guard = wander, action_repeat, guard

    def reset(self) -> None:
        self.wander.reset()
        self.queue: list[np.ndarray] = []

    def act(self, observation: np.ndarray) -> np.ndarray:
        action, middle = self.wander.act(observation), self.wander.bounds.mean(0)
        if self.guard is not None:
            safety, reader = self.guard
            return safety(reader(observation[None])[0], action)
        if not self.queue:
            self.queue = [middle + sign * (action - middle) for sign in (1, -1, -1, 1)]
        return self.queue.pop()


class NoisyPolicy:
    """An agent with noise on its actions."""

    def __init__(self, agent: Agent, noise: float, random: np.random.Generator) -> None:
        self.agent, self.noise, self.random = agent, noise, random
        self.action_repeat = agent.action_repeat

    def reset(self) -> None:
        self.agent.reset()

    def act(self, observation: np.ndarray) -> np.ndarray:
        return self.agent.act(
            observation, self.random.normal(0, self.noise, self.agent.brain.actions)
        )


def run_episode(
    plant: Plant,
    controller: Controller,
    seed: int,
    limit: int = LONGEST_EVALUATION,
    strayed: Callable[[np.ndarray], bool] = lambda observation: False,
) -> Episode:
    controller.reset()
    observations, actions, rewards = [plant.reset(seed)], [], []
    for step in range(limit):
        if step % controller.action_repeat == 0:
            # Rounded as the environment will get it, so that the model learns from what acted.
            action = np.ravel(controller.act(observations[-1])).astype(plant.actions.dtype)
        observation, reward, terminated, truncated = plant.step(action)
        observations.append(observation)
        actions.append(action)
        rewards.append(reward)
        if terminated or truncated or (len(actions) % 16 == 0 and strayed(observation)):
            break
    return Episode(np.array(observations), np.array(actions, float), np.array(rewards), terminated)


def straying(episodes: list[Episode], agent: Agent) -> Callable[[np.ndarray], bool]:
    """Tells when a position has run far beyond all that the `episodes` have shown.

    The policy was not trained there, so the rest of such an episode would be wasted.
    """
    distances = _distances(episodes, agent)
    return lambda observation: bool((distances(observation[None]) > STRAY).any())


def has_run_away(episodes: list[Episode], agent: Agent) -> bool:
    """Whether the last episode strayed, outwards all through its second half, and earned less."""
    *before, (observations, _, rewards, _) = episodes
    if not before:
        return False
    distances = _distances(before, agent)(observations[len(rewards) // 2 :])
    has_fled = (distances[-1] > STRAY) & (np.diff(distances, axis=0) >= 0).all(0)
    return bool(has_fled.any() and rewards[-len(rewards) // 4 :].mean() < rewards.mean())


def evaluate(
    plant: Plant, controller: Controller, episodes: int, seed: int = EVALUATION_SEED
) -> list[Episode]:
    """Whole episodes from the starts that `seed`, `seed + 1`, ... give."""
    return [run_episode(plant, controller, seed + index) for index in range(episodes)]


def _distances(episodes: list[Episode], agent: Agent) -> Callable[[np.ndarray], np.ndarray]:
    """From observations to each position's distance from its usual middle, in its usual reach."""
    reader, free = agent.reader, agent.settings.invariant
    columns = [i for i in reader.system.indices(Position) if reader.system.names[i] not in free]
    columns = [column for column in columns if column not in reader.unmeasured]
    seen = np.concatenate([reader(episode.observations)[..., columns] for episode in episodes])
    low, high = np.quantile(seen, [0.05, 0.95], axis=0)
    middle, reach = (low + high) / 2, np.where(high > low, (high - low) / 2, np.inf)
    return lambda observations: abs(reader(observations)[..., columns] - middle) / reach
