"""Actor and critic, trained in imagination on lambda-returns."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from physzoo.numerics.soap import Soap
from physzoo.rl.actor_critic import ActorCritic
from physzoo.rl.imagination import Imagination, Rollout
from physzoo.rl.starts import Starts

BETAS = (0.7, 0.95)  # a short memory, since each round changes the model
SATURATION = 1e-2  # the penalty on the actor's output, which keeps tanh from going flat
GUST, GUST_DECISIONS = 3.0, 4  # half the runs get a larger noise that lasts, to leave local optima
NUDGE, SLOPE_WEIGHT = 0.03, 100.0  # of a spread; of the critic's error over that distance
OUTSIZED = 3.0  # times the third quartile of the runs' gradients


class ActorCriticLearner(nn.Module):
    """Its state is the optimisers' alone: the networks are saved with the agent."""

    actor_critic: ActorCritic

    def __init__(self, actor_critic: ActorCritic) -> None:
        super().__init__()
        self.__dict__["actor_critic"], self.settings = actor_critic, actor_critic.settings
        self.actor_optimizer = Soap(actor_critic.actor, BETAS)
        self.critic_optimizer = Soap(actor_critic.critic, BETAS)

    def round(self, dream: Imagination, starts: Starts) -> Callable[[float, float], None]:
        """Return the update for one round, which takes a rate and a noise."""
        z, alive = starts.firsts[:1], starts.firsts.new_zeros(self.settings.batch)

        def update(rate: float, noise: float) -> None:
            nonlocal z, alive
            z, alive = self.update(dream, starts(z, alive), rate, noise)

        return update

    def update(
        self, dream: Imagination, start: Tensor, rate: float, noise: float
    ) -> tuple[Tensor, Tensor]:
        """Learn from one rollout. Returns its last states, and the chance that each is alive."""
        actor_critic, settings = self.actor_critic, self.settings
        by_model = settings.gradient != "score"
        white = noise * torch.randn(settings.horizon, len(start), actor_critic.actions).to(start)
        can_end = actor_critic.reward_model.ends or actor_critic.evidence.points is not None
        shakes = white if can_end else white + noise * self._gusts(start)
        rollout = dream.rollout(
            start,
            lambda k, features: actor_critic.action(
                features, actor_critic.residual(features) + shakes[k]
            ),
            settings.horizon,
        )
        before = rollout.features[:-1].detach().requires_grad_(by_model)
        for part in rollout[:3]:
            part.requires_grad_(by_model)
        with torch.set_grad_enabled(by_model):
            returns, alive = actor_critic.returns(rollout, settings.trace, settings.discount)

        care = self._care(returns.detach())
        means, slopes = actor_critic.residual(before), None
        if by_model:
            actions = actor_critic.action(before, means + shakes)
            totals, slopes = self._backpropagate(dream, rollout, returns[0], before, actions)
            gain = (_clipped(totals * care[0, :, None]) * actions).sum()
        else:
            with torch.no_grad():
                advantages = (returns - actor_critic.value(before)) * care
                advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-12)
            gain = (advantages[..., None] * white * means).sum(2).mean() / noise**2
        self.actor_optimizer.descend(SATURATION * means.square().mean() - gain, rate)

        weights = care.square() * torch.cat([torch.ones_like(alive[:1]), alive[:-1]])
        self._criticise(dream, rollout, returns.detach(), slopes, weights, rate)
        return rollout.z[-1].detach(), alive[-1]

    def _care(self, returns: Tensor) -> Tensor:
        """Weights. A cost with no bound would otherwise draw all learning to the worst states."""
        low, _, high, _ = self.actor_critic.reward_model.span
        if low >= 0:
            return torch.ones_like(returns)
        shortfall = (high - returns).clamp(min=0)
        typical = shortfall.quantile(0.25) + 0.01 * self.actor_critic.reward_model.unit
        return 2 * typical / (typical + shortfall)

    def _gusts(self, start: Tensor) -> Tensor:
        horizon, shape = self.settings.horizon, (len(start), self.actor_critic.actions)
        lasting = torch.randn(horizon // GUST_DECISIONS + 1, *shape)
        lasting[:, 1::2] = 0
        return GUST * lasting.repeat_interleave(GUST_DECISIONS, 0)[:horizon].to(start)

    def _backpropagate(
        self,
        dream: Imagination,
        rollout: Rollout,
        worths: Tensor,
        features: Tensor,
        actions: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The gradient of `worths` by each action, and of each return by its own state."""
        settings, unit = self.settings, self.actor_critic.reward_model.unit
        by_z, by_features, by_actions = torch.autograd.grad(
            worths.sum() / unit, rollout[:3], materialize_grads=True
        )
        gains = [
            torch.autograd.grad(action.sum(), features, retain_graph=True)[0]
            for action in actions.unbind(2)
        ]
        totals, slopes = dream.backpropagate(
            rollout, by_z, by_features, by_actions, torch.stack(gains, 2)
        )
        fading = (settings.discount * settings.trace) ** torch.arange(settings.horizon).to(slopes)
        return totals / len(worths) / (1 - settings.discount), slopes / fading[:, None, None]

    def _criticise(
        self,
        dream: Imagination,
        rollout: Rollout,
        returns: Tensor,
        slopes: Tensor | None,
        weights: Tensor,
        rate: float,
    ) -> None:
        """The actor follows the critic's slopes, so those are taught too, each along a nudge."""
        actor_critic, unit = self.actor_critic, self.actor_critic.reward_model.unit
        # Neighbouring decisions teach much the same, so every other one is enough.
        rows = slice(int(torch.randint(min(2, len(returns)), ())), len(returns), 2)
        z, features, returns, weights = (
            part[rows].detach().flatten(0, 1) for part in (*rollout[:2], returns, weights)
        )
        if slopes is None:
            losses = ((actor_critic.value(features) - returns) / unit).square()
        else:
            nudge = NUDGE * dream.units * torch.randn_like(z)
            nudged = dream.sense(z + nudge)
            rises = (slopes[rows].flatten(0, 1) * torch.cat([nudge, nudged - features], 1)).sum(1)
            here, there = actor_critic.value(torch.stack([features, nudged])) / unit
            misses = there - here - rises.nan_to_num(0, 0, 0).clamp(-1, 1)
            knee = 2 * misses.detach().abs().median() + 1e-9
            losses = (here - returns / unit).square() + SLOPE_WEIGHT * 2 * knee * misses.hypot(knee)
        self.critic_optimizer.descend((weights * losses).mean(), rate)


def _clipped(gradients: Tensor) -> Tensor:
    """In chaotic motion a few runs have gradients far larger than all the rest together."""
    gradients = gradients.nan_to_num(0, 0, 0)
    sizes = gradients.square().sum((0, 2), keepdim=True).sqrt().nan_to_num()
    return gradients * (OUTSIZED * sizes.quantile(0.75) / (sizes + 1e-30)).clamp(max=1)
