"""From episodes and logs to what each learner is given."""

import numpy as np
import torch
from torch import Tensor

from physzoo.data.trajectories import Run, Trajectories
from physzoo.dynamics.state import State
from physzoo.dynamics.stepper import stepper_for
from physzoo.envs.observations import Reader
from physzoo.errors import PhyszooError
from physzoo.estimation.history import Histories
from physzoo.estimation.prediction import follow
from physzoo.numerics.matrices import array
from physzoo.rl.actor_critic import ActorCritic
from physzoo.rl.episodes import Episode
from physzoo.rl.features import mirror_signs
from physzoo.rl.settings import Settings
from physzoo.rl.worlds import World


class Experience:
    """Logs come first, and have no rewards. Under a mirror, each run is followed by its image.

    `seen` and `played` are the runs and the episodes without their images.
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
        self._smoothed: list[Tensor] | None = None

    @torch.no_grad()
    def states(self, world: World) -> list[Tensor]:
        """The flat states of each run, with whatever was not measured estimated."""
        if self._is_partial:
            if self._smoothed is None:
                histories = Histories(world, list(self.data))
                z = histories.estimated(stepper_for(world, self.data.rows), whole=True)
                self._smoothed = [run[: len(t)] for run, t in zip(z, self.data.t)]
            return self._smoothed
        if not world.memory:
            return [world.initial(world.tensor(x)).flat() for x in self._complete(world)]
        stepper = stepper_for(world, self.data.rows)
        return [follow(stepper, run) for run in self.data]

    def teach(self, actor_critic: ActorCritic) -> tuple[Tensor, Tensor]:
        """Fit reward, termination and exploration. Return the states after steps, and rewards."""
        encoder, reward_model, tensor = (
            actor_critic.encoder,
            actor_critic.reward_model,
            actor_critic.encoder.world.tensor,
        )
        x = tensor(np.concatenate([x[1:] for x in self._complete(encoder.world)]))
        actions = encoder.action(tensor(np.concatenate([u[:-1] for u in self.data.u]))).float()
        features = encoder.of_x(x).float()
        played = slice(sum(len(t) - 1 for t in self.data.t[: self.logged]), None)
        actor_critic.evidence.forget()
        if actor_critic.known is None:
            rewards = tensor(np.concatenate([episode.rewards for episode in self.episodes])).float()
            x, features, actions, played = x[played], features[played], actions[played], slice(None)
            reward_model.measure(rewards)
            reward_model.fit_reward(features, actions, rewards)
        else:
            rewards = actor_critic.reward(x, features, actions)
            reward_model.measure(rewards)
        if self.episodes:
            ends = [(np.arange(len(e.rewards), 0, -1) == 1) & e.terminated for e in self.episodes]
            reward_model.fit_ending(features[played], tensor(np.concatenate(ends)).bool())
        if actor_critic.settings.pessimism and not actor_critic.settings.steps:
            actor_critic.evidence.fit(encoder.world.pinned(x), encoder.command(tensor(actions)))
        actor_critic.exploration.fit(features)
        return x, rewards

    def _complete(self, world: World) -> list[np.ndarray]:
        if self._is_partial:
            return [array(State.from_flat(z, world.system).x) for z in self.states(world)]
        return (self.data.filled() if self.logged else self.data).x


def _mirrored(runs: list[Run], signs: np.ndarray, input_signs: np.ndarray) -> list[Run]:
    return [new for run in runs for new in (run, Run(run.t, run.x * signs, run.u * input_signs))]
