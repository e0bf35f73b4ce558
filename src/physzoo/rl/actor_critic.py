"""All that an agent learns beside its model."""

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.control.barriers import Function, inequalities_of, limits_of
from physzoo.control.formulas import Formula
from physzoo.control.safety import trespass
from physzoo.dynamics.state import State
from physzoo.rl.evidence import Evidence
from physzoo.rl.exploration import ExplorationBonus
from physzoo.rl.features import PHASES, FeatureEncoder
from physzoo.rl.imagination import Rollout
from physzoo.rl.networks import Head, Primitive
from physzoo.rl.reward_model import RewardModel
from physzoo.rl.settings import NARROW, Settings
from physzoo.system.channels import Position

ROUTES = 3  # that are remembered
WARINESS = 0.3  # of the cost that a safe policy pays near a limit
DOUBT = 0.02  # an ensemble's disagreement, in spreads, that earns most of the bonus
# The keys of saved tensors begin otherwise than the modules' names. The first that fits counts.
SAVED_AS = {
    "encoder.": "senses.",
    "exploration.": "curiosity.",
    "reward_model.parametric.": "outcomes.trend.",
    "reward_model.": "outcomes.",
}
# Agents of 0.2.0 lack these: they take their model's scales, and have no reward for ending.
LATER = ("encoder.scales.", "reward_model.last")


class ActorCritic(nn.Module):
    """A value is a discounted mean reward. Features are those of `encoder`."""

    parts: Tensor  # the substeps that imagination cuts a decision into
    routes: Tensor  # (ROUTES, decisions, channels + inputs): the tracker's, the best first
    route_lengths: Tensor

    def __init__(self, encoder: FeatureEncoder, settings: Settings) -> None:
        super().__init__()
        self.encoder, self.settings, self.actions = encoder, settings, len(encoder.middle)
        self.repeat, width = settings.action_repeat or 1, settings.width or NARROW
        self.actor: nn.Module = (
            Head(encoder.seen, self.actions, width)
            if settings.primitive is None
            else Primitive(encoder.seen, self.actions, PHASES)
        )
        self.critic = Head(encoder.seen, 1, width)
        nn.init.zeros_(self.critic.last.weight)  # or its random slopes would drown the reward's
        self.reward_model = RewardModel(encoder)
        self.exploration = ExplorationBonus(encoder.physical)
        self.evidence = Evidence(encoder.world.scales)
        self.register_buffer("parts", torch.tensor(0))
        system = encoder.world.system
        if settings.route:
            shape = ROUTES, settings.route, system.size + self.actions
            self.register_buffer("routes", torch.zeros(shape))
            self.register_buffer("route_lengths", torch.zeros(ROUTES, dtype=torch.long))
        self._has_rails = any(system.columns[i].limits for i in system.indices(Position))
        self._guarded: tuple[np.ndarray, list[Function]] = system.bounds, []
        if settings.safety:
            self._guarded = limits_of(encoder.goal.model), inequalities_of(encoder.goal.model)
        self.known: Formula | None = None
        if settings.reward is not None:
            known = Formula(settings.reward, encoder.world.system, "reward", reads_inputs=True)
            self.known = known.checked(1, encoder.rest.x, encoder.middle[None])

    def saved(self, prefix: str) -> dict[str, Tensor]:
        return {prefix + _renamed(key, SAVED_AS): value for key, value in self.state_dict().items()}

    def load_saved(self, tensors: dict[str, Tensor]) -> None:
        names = {saved: name for name, saved in SAVED_AS.items()}
        absent = {key: value for key, value in self.state_dict().items() if key.startswith(LATER)}
        self.load_state_dict(absent | {_renamed(k, names): value for k, value in tensors.items()})

    def residual(self, features: Tensor) -> Tensor:
        """The actor's output (..., inputs), before any base action and before squashing."""
        seen = self.encoder.seen
        if features.shape[-1] == seen:
            return self.actor(features)
        own = self.actor(features[..., :seen])
        if self.encoder.views == 1:
            return own
        mirrored = self.actor(features[..., seen : 2 * seen])
        return (own + mirrored * self.encoder.action_signs.to(own)) / 2

    def action(self, features: Tensor, residual: Tensor) -> Tensor:
        """In [-1, 1]. Near its goal a regulator takes over from the residual."""
        if self.encoder.counts:
            return torch.cat(
                [_chosen(part) for part in residual.split(self.encoder.counts, -1)], -1
            )
        if self.settings.base is None:
            return residual.tanh()
        first = self.encoder.views * self.encoder.seen
        base, share = features[..., first : first + self.actions + 1].split([self.actions, 1], -1)
        return torch.addcmul(base, 1 - share, residual).tanh()

    def value(self, features: Tensor) -> Tensor:
        """Adding the potential here equals shaping the reward by it (Wiewiora, 2003)."""
        seen, value = self.encoder.seen, self.critic(features[..., : self.encoder.seen])[..., 0]
        if self.encoder.views > 1:
            value = (value + self.critic(features[..., seen : 2 * seen])[..., 0]) / 2
        if self.encoder.potential is not None:
            value = value + features[..., -1]
        return self.reward_model.span[1] + self.reward_model.unit * value

    def reward(self, x: Tensor, features: Tensor, actions: Tensor) -> Tensor:
        """(batch,), for the states after a step. `features` may be the physical ones alone."""
        if self.known is None:
            return self.reward_model.reward(features[:, : self.encoder.physical], actions)
        tensor = self.encoder.world.tensor
        return self.known(tensor(x), self.encoder.command(tensor(actions)))[:, 0].to(features)

    def pessimistic(self, x: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The chance (batch,) that each step leaves the logs, and what it then earns for good."""
        world = self.encoder.world
        u = self.encoder.command(world.tensor(actions))
        beyond = self.evidence(world.pinned(world.tensor(x)), u)
        # The last term leads back from wherever the policy has strayed.
        return beyond.square().tanh(), self.reward_model.span[
            0
        ] - self.reward_model.unit * beyond.log1p()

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
        cost = self.reward_model.unit * (1.0 if self.settings.safety else WARINESS)
        return cost * trespass(self.encoder.world, x, *self._guarded)

    def outcomes(
        self, rollout: Rollout, discount: float, is_bare: bool = False
    ) -> tuple[Tensor, Tensor]:
        """What each decision earns, and the chance that the episode goes on; both (H, batch).

        A diverged sample earns the worst reward ever seen. `is_bare` omits bonus and caution.
        """
        sound, model = rollout.sound, self.reward_model
        state = State.from_flat(rollout.z[1:].flatten(0, 1), self.encoder.world.system)
        physical = rollout.features[1:].flatten(0, 1)[:, : self.encoder.physical]
        actions, goes_on = rollout.actions.flatten(0, 1), model.goes_on(physical)
        rewards = self.reward(state.x, physical, actions)
        if model.ends and self.known is None:
            rewards = rewards + (1 - goes_on) * model.last_reward(physical) / self.repeat
        if is_bare:
            return rewards.view_as(sound).where(sound > 0, model.span[0]), goes_on.view_as(sound)
        if weight := float(self.exploration.weight) * model.unit:
            rewards = rewards + weight * self._bonus(state, physical, actions)
        rewards = torch.where(sound.flatten() > 0, rewards - self.wariness(state.x), model.span[0])
        if self.evidence.points is not None:
            lost, worst = self.pessimistic(state.x, actions)
            rewards, goes_on = rewards.lerp(worst / (1 - discount), lost), goes_on * (1 - lost)
        return rewards.view_as(sound), goes_on.view_as(sound)

    def returns(self, rollout: Rollout, trace: float, discount: float) -> tuple[Tensor, Tensor]:
        """The lambda-return from before each decision, and the chance of being alive after it.

        Both are (H, batch).
        """
        (rewards, goes_on), sound = self.outcomes(rollout, discount), rollout.sound
        values = torch.where(sound > 0, self.value(rollout.features[1:]), self.reward_model.span[0])
        returns = lambda_returns(rewards, values, goes_on, discount, trace)
        return returns, sound * goes_on.detach().cumprod(0)

    def _bonus(self, state: State, physical: Tensor, actions: Tensor) -> Tensor:
        """Of the reward, and of the dynamics where the model is an ensemble; from 0 to 1."""
        doubt, world = self.exploration(physical), self.encoder.world
        u = self.encoder.command(world.tensor(actions))
        spread = world.disagreement(State(*map(world.tensor, state)), u, world.facts["step"])
        return doubt if spread is None else (doubt + (spread.to(doubt) / DOUBT).tanh()) / 2


def _chosen(preferences: Tensor) -> Tensor:
    """1 for the largest and -1 for the rest, with the gradient of a softmax."""
    hard = (preferences >= preferences.amax(-1, keepdim=True)).to(preferences)
    hard = hard * (hard.cumsum(-1) < 2)
    if preferences.requires_grad:
        soft = preferences.softmax(-1)
        hard = hard + (soft - soft.detach())
    return 2 * hard - 1


def _renamed(key: str, starts: dict[str, str]) -> str:
    return next((new + key[len(old) :] for old, new in starts.items() if key.startswith(old)), key)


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
