"""From episodes and logs to what each learner is given."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from physzoo.data.trajectories import Run, Trajectories
from physzoo.dynamics.state import State
from physzoo.dynamics.stepper import fingerprint, stepper_for
from physzoo.envs.observations import Reader
from physzoo.errors import PhyszooError
from physzoo.estimation.history import Histories
from physzoo.estimation.prediction import follow
from physzoo.numerics.matrices import array
from physzoo.rl.actor_critic import ActorCritic
from physzoo.rl.episodes import Episode, split_at_jumps
from physzoo.rl.features import FeatureEncoder, mirror_signs
from physzoo.rl.imagination import Rollout
from physzoo.rl.settings import Settings
from physzoo.rl.worlds import World


class Experience:
    """Logs come first, and have no rewards. Under a mirror, each run is followed by its image.

    `seen` and `played` are the runs and the episodes without their images. An episode is cut in two
    where a set point jumps.
    """

    def __init__(
        self,
        episodes: list[Episode],
        logs: Trajectories | None,
        reader: Reader,
        dt: float,
        settings: Settings,
    ) -> None:
        logged = [] if logs is None else list(logs)
        pieces = split_at_jumps(episodes)
        self._counts = [len(own) for own in pieces]
        episodes = [piece for own in pieces for piece in own]
        played = [
            Run(
                dt * np.arange(len(episode.observations)),
                reader(episode.observations),
                episode.actions,
            )
            for episode in episodes
        ]
        self.seen, self.played = logged + played, episodes
        if settings.mirror and reader.system.derived:
            raise PhyszooError("mirror cannot tell what becomes of an output. Leave it out.")
        if settings.mirror:
            signs = mirror_signs(reader.system, settings, torch.tensor(1.0))
            logged, played = (
                _mirrored(runs, *(s.numpy() for s in signs)) for runs in (logged, played)
            )
            episodes = [episode for episode in episodes for _ in range(2)]
        self.episodes, self.logged = episodes, len(logged)
        self.data = Trajectories.from_runs(reader.system, logged + played)
        self._is_partial = bool(reader.unmeasured)
        self._smoothed: list[Tensor] = []
        self._version: object = None

    def played_from(self, episode: int) -> list[Episode]:
        return self.played[sum(self._counts[:episode]) :]

    def first_run(self, episode: int) -> int:
        """The place in `data` of an episode that was played."""
        return self.logged + sum(self._counts[:episode]) * len(self.episodes) // max(
            len(self.played), 1
        )

    @torch.no_grad()
    def states(self, world: World) -> list[Tensor]:
        """The flat states of each run, with whatever was not measured estimated."""
        if self._is_partial:
            if (version := fingerprint(world)) != self._version:
                self._version = version
                stepper, found = stepper_for(world, self.data.rows), dict[int, Tensor]()
                octaves = np.array([len(t).bit_length() for t in self.data.t])
                for octave in np.unique(octaves):  # runs are padded to the longest among them
                    places = np.flatnonzero(octaves == octave).tolist()
                    histories = Histories(world, [self.data[place] for place in places])
                    found.update(zip(places, histories.estimated(stepper, whole=True)))
                self._smoothed = [found[place][: len(t)] for place, t in enumerate(self.data.t)]
            return self._smoothed
        if not world.memory:
            return [world.initial(world.tensor(x)).flat() for x in self._complete(world)]
        stepper = stepper_for(world, self.data.rows)
        return [follow(stepper, run) for run in self.data]

    def steps(self, encoder: FeatureEncoder, first: int = 0) -> tuple[Tensor, Tensor]:
        """The state after each step of the runs from the `first` on, and the action in it."""
        tensor = encoder.world.tensor
        x = tensor(np.concatenate([x[1:] for x in self._complete(encoder.world)[first:]]))
        u = tensor(np.concatenate([u[:-1] for u in self.data.u[first:]]))
        return x, encoder.action(u).float()

    def ends(self) -> np.ndarray:
        """Whether each step of the episodes terminated one."""
        flags = [(np.arange(len(e.rewards), 0, -1) == 1) & e.terminated for e in self.episodes]
        return np.concatenate([np.zeros(0, bool), *flags])

    def teach(self, actor_critic: ActorCritic, is_searching: bool) -> tuple[Tensor, Tensor]:
        """Fit reward, termination and exploration. Return the states after steps, and rewards.

        While it `is_searching`, a reward that only charges for actions is not learned: the agent
        would stand still.
        """
        encoder, reward_model, tensor = (
            actor_critic.encoder,
            actor_critic.reward_model,
            actor_critic.encoder.world.tensor,
        )
        x, actions = self.steps(encoder)
        features = encoder.of_x(x).float()
        played = slice(sum(len(t) - 1 for t in self.data.t[: self.logged]), None)
        actor_critic.evidence.forget()
        settings = actor_critic.settings
        ends = tensor(self.ends()).bool()
        if actor_critic.known is None:
            rewards = tensor(np.concatenate([episode.rewards for episode in self.episodes])).float()
            x, features, actions, played = x[played], features[played], actions[played], slice(None)
            if is_searching and not ends.any() and _is_mere_cost(actions, rewards):
                rewards = 0 * rewards
            usual = ~ends | ends.all()
            reward_model.measure(rewards[usual])
            reward_model.fit_reward(features[usual], actions[usual], rewards[usual])
            if ends.any():
                last = reward_model.reward(features[ends], actions[ends]).detach()
                worth = (1 - settings.discount) / actor_critic.repeat
                reward_model.fit_last(features[ends], rewards[ends] - last, worth)
                rewards = rewards.masked_scatter(ends, last + worth * (rewards[ends] - last))
        else:
            rewards = actor_critic.reward(x, features, actions)
            reward_model.measure(rewards)
        if self.episodes:
            reward_model.fit_ending(features[played], ends)
        if actor_critic.settings.pessimism and not actor_critic.settings.steps:
            actor_critic.evidence.fit(encoder.world.pinned(x), encoder.command(tensor(actions)))
        actor_critic.exploration.fit(features)
        return x, rewards

    @torch.no_grad()
    def decisions(self, encoder: FeatureEncoder, repeat: int) -> Iterator[Rollout]:
        """Each run as a rollout, with the mean action of each decision, up to any gap in it."""
        for z, u in zip(self.states(encoder.world), self.data.u):
            steps = int(z.isfinite().all(1).cumprod(0).sum()) - 1
            if steps > 0:
                rows = np.r_[0:steps:repeat, steps]
                inputs = np.add.reduceat(u[:steps], rows[:-1]) / np.diff(rows)[:, None]
                actions = encoder.action(encoder.world.tensor(inputs)).float()
                parts = (
                    z[rows].float(),
                    encoder.of_flat(z[rows]).float(),
                    actions,
                    torch.ones_like(actions[:, 0]),
                )
                yield Rollout(*(part[:, None] for part in parts))

    def _complete(self, world: World) -> list[np.ndarray]:
        if self._is_partial:
            return [array(State.from_flat(z, world.system).x) for z in self.states(world)]
        return (self.data.filled() if self.logged else self.data).x


def _mirrored(runs: list[Run], signs: np.ndarray, input_signs: np.ndarray) -> list[Run]:
    return [new for run in runs for new in (run, Run(run.t, run.x * signs, run.u * input_signs))]


def _is_mere_cost(actions: Tensor, rewards: Tensor) -> bool:
    """Whether the rewards vary, but so far only with the actions."""
    parts = torch.cat([torch.ones_like(actions[:, :1]), actions, actions.abs(), actions**2], 1)
    terms, earned = array(parts), array(rewards)
    return bool((earned - terms @ np.linalg.lstsq(terms, earned)[0]).std() < 1e-3 * earned.std())
