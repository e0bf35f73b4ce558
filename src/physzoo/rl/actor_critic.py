"""All that an agent learns beside its model."""

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.control.barriers import Function, inequalities_of, limits_of
from physzoo.control.safety import trespass
from physzoo.dynamics.state import State
from physzoo.rl.evidence import Evidence
from physzoo.rl.exploration import ExplorationBonus
from physzoo.rl.features import PHASES, FeatureEncoder
from physzoo.rl.formulas import Formula
from physzoo.rl.imagination import Rollout
from physzoo.rl.networks import Head, Primitive
from physzoo.rl.reward_model import RewardModel
from physzoo.rl.settings import Settings
from physzoo.system.channels import Position

ROUTES = 3  # that are remembered
WARINESS = 0.3  # of the cost that a safe policy pays near a limit
DOUBT = 0.02  # an ensemble's disagreement, in spreads, that earns most of the bonus


class ActorCritic(nn.Module):
    """A value is a discounted mean reward. Features are those of `senses`."""

    parts: Tensor  # the substeps that imagination cuts a decision into
    routes: Tensor  # (ROUTES, decisions, channels + inputs): the tracker's, the best first
    route_lengths: Tensor

    def __init__(self, senses: FeatureEncoder, settings: Settings) -> None:
        super().__init__()
        self.senses, self.settings, self.actions = senses, settings, len(senses.middle)
        self.actor: nn.Module = (
            Head(senses.seen, self.actions, settings.width)
            if settings.primitive is None
            else Primitive(senses.seen, self.actions, PHASES)
        )
        self.critic = Head(senses.seen, 1, settings.width)
        nn.init.zeros_(self.critic.last.weight)  # or its random slopes would drown the reward's
        self.outcomes = RewardModel(senses)
        self.curiosity = ExplorationBonus(senses.physical)
        self.evidence = Evidence(senses.world.scales)
        self.register_buffer("parts", torch.tensor(0))
        system = senses.world.system
        if settings.route:
            shape = ROUTES, settings.route, system.size + self.actions
            self.register_buffer("routes", torch.zeros(shape))
            self.register_buffer("route_lengths", torch.zeros(ROUTES, dtype=torch.long))
        self._has_rails = any(system.columns[i].limits for i in system.indices(Position))
        self._guarded: tuple[np.ndarray, list[Function]] = system.bounds, []
        if settings.safety:
            self._guarded = limits_of(senses.goal.model), inequalities_of(senses.goal.model)
        self.known: Formula | None = None
        if settings.reward is not None:
            known = Formula(settings.reward, senses.world.system, "reward", reads_inputs=True)
            self.known = known.checked(1, senses.rest.x, senses.middle[None])

    def residual(self, features: Tensor) -> Tensor:
        """The actor's output (..., inputs), before any base action and before squashing."""
        seen = self.senses.seen
        if features.shape[-1] == seen:
            return self.actor(features)
        own = self.actor(features[..., :seen])
        if self.senses.views == 1:
            return own
        mirrored = self.actor(features[..., seen : 2 * seen])
        return (own + mirrored * self.senses.action_signs.to(own)) / 2

    def action(self, features: Tensor, residual: Tensor) -> Tensor:
        """In [-1, 1]. Near its goal a regulator takes over from the residual."""
        if self.settings.base is None:
            return residual.tanh()
        first = self.senses.views * self.senses.seen
        base, share = features[..., first : first + self.actions + 1].split([self.actions, 1], -1)
        return torch.addcmul(base, 1 - share, residual).tanh()

    def value(self, features: Tensor) -> Tensor:
        """Adding the potential here equals shaping the reward by it (Wiewiora, 2003)."""
        seen, value = self.senses.seen, self.critic(features[..., : self.senses.seen])[..., 0]
        if self.senses.views > 1:
            value = (value + self.critic(features[..., seen : 2 * seen])[..., 0]) / 2
        if self.senses.potential is not None:
            value = value + features[..., -1]
        return self.outcomes.span[1] + self.outcomes.unit * value

    def reward(self, x: Tensor, features: Tensor, actions: Tensor) -> Tensor:
        """(batch,), for the states after a step. `features` may be the physical ones alone."""
        if self.known is None:
            return self.outcomes.reward(features[:, : self.senses.physical], actions)
        tensor = self.senses.world.tensor
        return self.known(tensor(x), self.senses.command(tensor(actions)))[:, 0].to(features)

    def pessimistic(self, x: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The chance (batch,) that each step leaves the logs, and what it then earns for good."""
        world = self.senses.world
        u = self.senses.command(world.tensor(actions))
        beyond = self.evidence(world.pinned(world.tensor(x)), u)
        # The last term leads back from wherever the policy has strayed.
        return beyond.square().tanh(), self.outcomes.span[0] - self.outcomes.unit * beyond.log1p()

    def borne_out(self, rewards: Tensor, x: Tensor, actions: Tensor) -> Tensor:
        """`rewards` (batch,) as far as the logs bear them out, for a search that has no critic."""
        if self.evidence.points is None:
            return rewards
        lost, worst = self.pessimistic(x, actions)
        return rewards.lerp(worst, lost)

    def wariness(self, x: Tensor) -> Tensor | float:
        """The cost of nearing a limit: the model knows impacts least, and a bounce is tempting."""
        if not (self.settings.safety or self._has_rails):
            return 0.0
        cost = self.outcomes.unit * (1.0 if self.settings.safety else WARINESS)
        return cost * trespass(self.senses.world, x, *self._guarded)

    def returns(self, rollout: Rollout, trace: float, discount: float) -> tuple[Tensor, Tensor]:
        """The lambda-return from before each decision, and the chance of being alive after it.

        Both are (H, batch). A diverged sample earns the worst reward ever seen, for good.
        """
        sound, features = rollout.sound, rollout.features[1:].flatten(0, 1)
        state = State.from_flat(rollout.z[1:].flatten(0, 1), self.senses.world.system)
        actions, physical = rollout.actions.flatten(0, 1), features[:, : self.senses.physical]
        rewards = self.reward(state.x, physical, actions)
        if weight := float(self.curiosity.weight) * self.outcomes.unit:
            rewards = rewards + weight * self._doubt(state, physical, actions)
        rewards = rewards - self.wariness(state.x)
        rewards, values = (
            torch.where(sound > 0, part.view_as(sound), self.outcomes.span[0])
            for part in (rewards, self.value(features))
        )
        goes_on = self.outcomes.goes_on(physical).view_as(sound)
        if self.evidence.points is not None:
            lost, worst = (part.view_as(sound) for part in self.pessimistic(state.x, actions))
            rewards, goes_on = rewards.lerp(worst / (1 - discount), lost), goes_on * (1 - lost)
        returns = lambda_returns(rewards, values, goes_on, discount, trace)
        return returns, sound * goes_on.detach().cumprod(0)

    def _doubt(self, state: State, physical: Tensor, actions: Tensor) -> Tensor:
        """Of the reward, and of the dynamics where the model is an ensemble; from 0 to 1."""
        doubt, world = self.curiosity(physical), self.senses.world
        u = self.senses.command(world.tensor(actions))
        spread = world.disagreement(State(*map(world.tensor, state)), u, world.facts["step"])
        return doubt if spread is None else (doubt + (spread.to(doubt) / DOUBT).tanh()) / 2


def lambda_returns(
    rewards: Tensor, values: Tensor, goes_on: Tensor, discount: float, trace: float
) -> Tensor:
    """The return from before each step. All are (T, batch), and describe the state after it."""
    carried = discount * goes_on
    own = ((1 - discount) * rewards + (1 - trace) * carried * values).unbind(0)
    returns = [values[-1]]
    for immediate, share in zip(own[::-1], (trace * carried).unbind(0)[::-1]):
        returns.append(torch.addcmul(immediate, share, returns[-1]))
    return torch.stack(returns[:0:-1])
