"""Running a controller in the environment."""

import copy
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from physzoo.control.safety import SafetyFilter
from physzoo.envs.observations import Reader
from physzoo.envs.plant import Outcome, Plant
from physzoo.envs.spaces import Sight
from physzoo.rl.agent import Agent
from physzoo.system.channels import AngularVelocity, Momentum, Position, Velocity

SELDOM = 0.1  # of the steps
RESTING, STILL = 40, 0.3  # decisions; spreads by which any channel but a rate moves in them
BRIDGED = 6  # steps with no reading, across which a model is still learned
STRAY = 3.0  # times the usual range
EVALUATION_SEED = 10_000  # apart from those of training
LONGEST_EVALUATION = 10_000  # steps, for an environment that never ends an episode


Cut = Callable[[list[Any]], bool]  # from the observations of an episode so far


class Controller(Protocol):
    action_repeat: int

    def reset(self) -> None: ...

    def act(self, observation: np.ndarray) -> Any: ...


class Episode(NamedTuple):
    observations: np.ndarray  # (T + 1, size)
    actions: np.ndarray  # (T, inputs)
    rewards: np.ndarray  # (T,)
    terminated: bool  # the task ended it, not a time limit
    frames: np.ndarray | None = None  # (T + 1, height, width, 3) bytes, where there is a camera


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
        self, policy: RandomPolicy, action_repeat: int, guard: tuple[SafetyFilter, Reader] | None
    ) -> None:
        self.policy, self.action_repeat, self.guard = policy, action_repeat, guard

    def reset(self) -> None:
        self.policy.reset()
        self.queue: list[np.ndarray] = []

    def act(self, observation: np.ndarray) -> np.ndarray:
        action, middle = self.policy.act(observation), self.policy.bounds.mean(0)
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

    def __copy__(self) -> "NoisyPolicy":
        return NoisyPolicy(copy.copy(self.agent), self.noise, self.random)

    def reset(self) -> None:
        self.agent.reset()

    def act(self, observation: np.ndarray) -> np.ndarray:
        return self.agent.act(
            observation, self.random.normal(0, self.noise, self.agent.actor_critic.actions)
        )


def run_episodes(
    plant: Plant,
    controller: Controller,
    seed: int,
    limit: int = LONGEST_EVALUATION,
    is_wasted: Cut = lambda observations: False,
) -> list[Episode]:
    """Play up to `limit` steps in each copy of the environment, until all have ended an episode.

    Each copy's first episode comes first. Then follow those that some began meanwhile.
    """
    controllers = [controller, *(copy.copy(controller) for _ in range(plant.copies - 1))]
    playing = [_Play(own, seen) for own, seen in zip(controllers, plant.reset(seed))]
    plays, firsts = playing.copy(), playing.copy()
    for _ in range(limit):
        for place, outcome in enumerate(plant.step([play.inputs(plant) for play in playing])):
            play, start = playing[place], outcome.start
            if play.is_over:  # this step only reset the copy
                start = outcome.observation
            else:
                play.take(outcome)
            if start is not None:
                playing[place] = _Play(play.controller, start)
                plays.append(playing[place])
        if all(play.is_over or play.is_cut(is_wasted) for play in firsts):
            break
    return [play.episode() for play in plays if play.rewards]


def run_episode(
    plant: Plant, controller: Controller, seed: int, limit: int = LONGEST_EVALUATION
) -> Episode:
    return run_episodes(plant, controller, seed, limit)[0]


class _Play:
    """An episode under way."""

    def __init__(self, controller: Controller, start: Any) -> None:
        controller.reset()
        self.controller, self.observations, self.is_over, self.terminated = (
            controller,
            [start],
            False,
            False,
        )
        self.actions: list[np.ndarray] = []
        self.rewards: list[float] = []

    def inputs(self, plant: Plant) -> np.ndarray:
        if len(self.rewards) % self.controller.action_repeat == 0 and not self.is_over:
            self.held = plant.applied(self.controller.act(self.observations[-1]))
        return self.held

    def take(self, outcome: Outcome) -> None:
        self.observations.append(outcome.observation)
        self.actions.append(self.held)
        self.rewards.append(outcome.reward)
        self.terminated, self.is_over = outcome.terminated, outcome.terminated or outcome.truncated

    def is_cut(self, is_wasted: Cut) -> bool:
        return len(self.rewards) % 16 == 0 and is_wasted(self.observations)

    def episode(self) -> Episode:
        parts = np.array(self.actions, float), np.array(self.rewards), self.terminated
        if isinstance(self.observations[0], Sight):
            frames, sensors = map(np.array, zip(*self.observations))
            return Episode(sensors, *parts, frames)
        return Episode(np.array(self.observations), *parts)


def split_at_jumps(episodes: list[Episode]) -> list[list[Episode]]:
    """Cut each episode where a set point changes, which no model could foresee, or goes unseen.

    A set point is an entry that seldom changes, and never twice running. The step in which it does
    ends the earlier piece, and still shows the old value.
    """
    changes = [np.diff(episode.observations, axis=0) != 0 for episode in episodes]
    if not changes:
        return []
    repeats = sum((own[1:] & own[:-1]).sum(0) for own in changes)
    is_set = (repeats == 0) & (np.concatenate(changes).mean(0) < SELDOM)
    found = []
    for (seen, actions, rewards, terminated, _), own in zip(episodes, changes):
        stops, pieces = sorted({*(np.flatnonzero(own[:, is_set].any(1)) + 1), len(rewards)}), []
        for start, stop in pairwise([0, *stops]):
            held = np.where(is_set, seen[start], seen[start : stop + 1])
            pieces.append(
                Episode(
                    held,
                    actions[start:stop],
                    rewards[start:stop],
                    terminated and stop == len(rewards),
                )
            )
        found.append([part for piece in pieces for part in _in_view(piece)])
    return found


def _in_view(episode: Episode) -> list[Episode]:
    """The stretches between those in which a camera has lost the machine for long."""
    seen, actions, rewards, terminated, _ = episode
    rows = np.flatnonzero(np.isfinite(seen).all(1))
    return [
        Episode(seen[a : b + 1], actions[a:b], rewards[a:b], terminated and b == len(rewards))
        for stretch in np.split(rows, np.flatnonzero(np.diff(rows) > BRIDGED) + 1)
        if len(stretch) > (1 if len(rows) == len(seen) else BRIDGED)
        for a, b in [stretch[[0, -1]]]
    ]


def truncation(episodes: list[Episode], agent: Agent) -> Cut:
    """Tells when the rest of an episode would teach little.

    Either a position has run far beyond all that the `episodes` have shown, where the policy was
    not trained; or all has been at rest for a while.
    """
    distances, reader, model = _distances(episodes, agent), agent.reader, agent.model
    rates = reader.system.indices(Velocity, AngularVelocity, Momentum)
    steps = RESTING * agent.action_repeat

    def is_wasted(observations: list[Any]) -> bool:
        seen: Any = observations[-steps:]
        if agent.camera:  # a few frames are enough to tell a rest
            frames, sensors = map(np.array, zip(*seen[:: -(steps // 8)][::-1]))
            seen = np.hstack([agent.camera.read(frames), sensors])
        x = model.tensor(reader(np.array(seen)))
        moves = model.geometry.difference(x, x[-1].expand_as(x)) / agent.encoder.scales.spread
        moves[..., rates] = 0
        is_resting = len(observations) > steps and moves.nan_to_num().abs().max() < STILL
        return bool(is_resting or (distances(seen[-1][None]) > STRAY).any())

    return is_wasted


def evaluate(
    plant: Plant, controller: Controller, episodes: int, seed: int = EVALUATION_SEED
) -> list[Episode]:
    """Whole episodes from the starts that `seed`, `seed + 1`, ... give."""
    copies = plant.copies or 1
    rounds = (
        run_episodes(plant, controller, seed + n)[:copies] for n in range(0, episodes, copies)
    )
    return [episode for played in rounds for episode in played][:episodes]


def _distances(episodes: list[Episode], agent: Agent) -> Callable[[np.ndarray], np.ndarray]:
    """From observations to each position's distance from its usual middle, in its usual reach."""
    reader, free = agent.reader, agent.settings.invariant or ()
    columns = [i for i in reader.system.indices(Position) if reader.system.names[i] not in free]
    columns = [column for column in columns if column not in reader.unmeasured]
    seen = np.concatenate([reader(episode.observations)[..., columns] for episode in episodes])
    is_whole = np.isfinite(seen).all(tuple(range(1, seen.ndim)))
    low, high = np.quantile(seen[is_whole], [0.05, 0.95], axis=0)
    middle, reach = (low + high) / 2, np.where(high > low, (high - low) / 2, np.inf)
    return lambda observations: abs(reader(observations)[..., columns] - middle) / reach
