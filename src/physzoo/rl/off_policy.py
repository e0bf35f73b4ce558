"""Actor and action-value critic, trained off-policy on imagined and real transitions.

No derivative of the model is taken, so it serves impacts. Imagined runs are as long as the model
has proved good for, and the worse it is, the more of a batch is real.
Janner et al., "When to Trust Your Model" (2019).
"""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, relu

from physzoo.numerics.soap import THRIFT, Soap
from physzoo.rl.actor_critic import ActorCritic
from physzoo.rl.imagination import Imagination, Rollout
from physzoo.rl.networks import imitate
from physzoo.rl.replay import Replay
from physzoo.rl.starts import Starts

BATCH, WIDTH, DEPTH, BETAS = 128, 128, 3, (0.9, 0.99)
RATE, ACTOR_RATE = 0.2, 0.5  # of the setting `rate`; of the critic's
TRACKING = 0.02  # how fast the target follows the critic
DELAY = 2  # updates of the critic for one of the actor
WARM_UP = 500  # updates in which a critic catches up with the actor, which waits
SPAN, REAL_SPAN = 3, 4  # decisions in a transition
RUNS, FRESH, CAPACITY = 256, 24, 60_000  # in a rollout; new transitions an update; kept
NOISY_BATCH = 192  # with an inexact model, whose targets are noisy
RECENCY = 2.5  # real transitions lean to the latest, whose policy is most like the present one
DECAY = 0.1  # of the critic's weights, so that they stay quick to change
FAINT = 0.1  # of the mean slope of the critic: a state with less counts for less with the actor
SATURATION = 0.01  # the penalty on the actor's output, beside a gradient of size one
WILDEST = 3.0  # times the noise; each imagined run has a level of its own


class Trust(NamedTuple):
    """How far the model is relied on."""

    horizon: int  # decisions of an imagined run
    is_exact: bool  # whether such runs go on from each other, and so last far longer
    real: float  # the share of real transitions in a batch


class ActionValue(nn.Module):
    """Normalised layers keep it from promising much for actions that were never tried."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(n, WIDTH) for n in [inputs] + [WIDTH] * (DEPTH - 1))
        self.last = nn.Linear(WIDTH, 1)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        x = torch.cat([features, actions], 1)
        for layer in self.hidden:
            x = relu(layer_norm(layer(x), (WIDTH,)))
        return 0.1 * self.last(x)


class OffPolicyLearner(nn.Module):
    """Its state is the critic and the optimisers: the actor is saved with the agent."""

    actor_critic: ActorCritic
    age: Tensor  # updates since the critic last had to catch up
    unit: Tensor  # of reward, in which the critic counts

    def __init__(self, actor_critic: ActorCritic) -> None:
        super().__init__()
        self.__dict__["actor_critic"], self.settings = actor_critic, actor_critic.settings
        like = actor_critic.reward_model.span
        self.critic = ActionValue(actor_critic.encoder.size + actor_critic.actions).to(like)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self._tracking: list[Tensor] = list(self.target.parameters())
        self.actor_optimizer = Soap(actor_critic.actor, BETAS, THRIFT, one_sided=True)
        self.critic_optimizer = Soap(self.critic, BETAS, THRIFT, one_sided=True)
        self.register_buffer("age", torch.tensor(0))
        self.register_buffer("unit", like.new_ones(()))

    def round(
        self, dream: Imagination, starts: Starts, real: list[Rollout], trust: Trust
    ) -> Callable[[float, float], None]:
        """Return the update for one round, which takes a rate and a noise."""
        self._rescale()
        imagined = Replay(self.actor_critic, CAPACITY, SPAN)
        seen = Replay(self.actor_critic, sum(len(run.sound) for run in real) or 1, REAL_SPAN)
        for run in real:
            seen.add(run, is_real=True)
        z, alive = starts.firsts[:1], starts.firsts.new_zeros(RUNS)
        batch = BATCH if trust.is_exact else NOISY_BATCH
        owed, fresh = 16.0 * RUNS * (1 - trust.real), FRESH * (1 - trust.real) * batch / BATCH

        def update(rate: float, noise: float) -> None:
            nonlocal z, alive, owed
            owed += fresh
            while owed > 0:
                first = starts(z, alive * trust.is_exact)
                rollout = self._imagined(dream, first, trust.horizon, noise)
                z, alive, owed = rollout.z[-1], imagined.add(rollout), owed - RUNS * trust.horizon
            rows = seen.drawn(int(trust.real * batch), RECENCY)
            rows = torch.cat([rows, imagined.drawn(batch - len(rows))])
            if len(rows):
                self._learn(*imagined.split(rows), RATE * rate, noise)

        return update

    @torch.no_grad()
    def teach_values(self, features: Tensor) -> None:
        """Fit the agent's own critic, with which a plan ends, to the policy's values here."""
        mean = self.actor_critic.reward_model.span[1] / self.unit
        values = self.target(features, self._action(features, 0.0)) - mean
        imitate(self.actor_critic.critic, features[:, : self.actor_critic.encoder.seen], values)

    def _imagined(self, dream: Imagination, z: Tensor, horizon: int, noise: float) -> Rollout:
        levels = noise * WILDEST ** torch.rand_like(z[:, :1])
        return dream.rollout(z, lambda _, features: self._action(features, levels), horizon)

    def _action(self, features: Tensor, noise: Tensor | float) -> Tensor:
        mean = self.actor_critic.residual(features)
        return self.actor_critic.action(features, mean + noise * torch.randn_like(mean))

    def _learn(
        self,
        features: Tensor,
        actions: Tensor,
        earned: Tensor,
        discount: Tensor,
        after: Tensor,
        rate: float,
        noise: float,
    ) -> None:
        with torch.no_grad():
            wanted = torch.addcmul(earned, discount, self.target(after, self._action(after, noise)))
        self.critic_optimizer.descend(
            (self.critic(features, actions) - wanted).square().mean().sqrt(), rate
        )
        self.age += 1
        if (age := int(self.age)) % DELAY:
            return
        with torch.no_grad():
            torch._foreach_mul_(self.critic_optimizer.tuned, 1 - DELAY * DECAY * rate)
            torch._foreach_lerp_(self._tracking, self.critic_optimizer.tuned, DELAY * TRACKING)
        if age > WARM_UP:
            means = self.actor_critic.residual(features)
            tried = self.actor_critic.action(features, means + noise * torch.randn_like(means))
            [slopes] = torch.autograd.grad(self.critic(features, tried).sum(), tried)
            # Each state counts alike. Otherwise those after a fall, where little is to be won
            # soon, would get no more than the penalty, and the policy would lie still there.
            sizes = slopes.square().mean(1, keepdim=True).sqrt() + 1e-20
            slopes = slopes / (sizes + FAINT * sizes.mean())
            gain = (tried * slopes / (slopes.square().mean().sqrt() + 1e-20)).mean()
            self.actor_optimizer.descend(
                SATURATION * means.square().mean() - gain, rate * ACTOR_RATE
            )

    @torch.no_grad()
    def _rescale(self) -> None:
        """The unit grows with the rewards that were seen, and the critic's values must not."""
        unit = self.actor_critic.reward_model.unit
        for tensor in (*self.critic.last.parameters(), *self.target.last.parameters()):
            tensor.mul_((self.unit / unit).clamp(max=1))
        self.unit.fill_(unit)
