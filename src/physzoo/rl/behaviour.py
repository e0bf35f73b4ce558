"""Actor and critic, trained in imagination on lambda-returns, by gradients through the model."""

import torch
from torch import Tensor, nn

from physzoo.rl.brain import Brain
from physzoo.rl.imagination import Imagination, Rollout
from physzoo.rl.networks import Adam
from physzoo.rl.settings import Settings

BETAS = (0.7, 0.95)


class Behaviour(nn.Module):
    """Its state is the optimisers' alone: the brain is saved with the agent."""

    brain: Brain

    def __init__(self, brain: Brain, settings: Settings) -> None:
        super().__init__()
        self.__dict__["brain"], self.settings = brain, settings
        self.actor_optimizer = Adam(brain.actor.parameters(), BETAS)
        self.critic_optimizer = Adam(brain.critic.parameters(), BETAS)

    def update(
        self, dream: Imagination, start: Tensor, rate: float, noise: float
    ) -> tuple[Tensor, Tensor]:
        """Learn from one rollout. Returns its last states, and the chance that each is alive."""
        brain, settings, X = self.brain, self.settings, self.settings.x
        shakes = noise * torch.randn(settings.horizon, len(start), brain.actions).to(start)
        rollout = dream.rollout(
            start, lambda k, features: (brain.actor(features) + shakes[k]).tanh(), settings.horizon
        )
        after, taken = rollout.features[1:].requires_grad_(), rollout.actions.requires_grad_()
        returns, alive = brain.returns(after, taken, rollout.sound, settings)
        scale = brain.outcomes.unit * (1 - settings.discount)
        direct = torch.autograd.grad(returns[0].mean() / scale, [after, taken])

        before = rollout.features[:-1].detach().requires_grad_()
        means = brain.actor(before)
        gain = self._gain(dream, rollout, direct, before, (means + shakes).tanh())
        self.actor_optimizer.descend(X.get("sat", 1e-2) * means.square().mean() - gain, rate)

        inputs, targets = before.detach().flatten(0, 1), returns.detach().flatten()
        weights = torch.cat([torch.ones_like(alive[:1]), alive[:-1]]).flatten()
        for _ in range(X.get("passes", 1)):
            for rows in torch.randperm(len(inputs)).chunk(X.get("chunks", 2)):
                errors = (brain.value(inputs[rows]) - targets[rows]) / brain.outcomes.unit
                self.critic_optimizer.descend(
                    (weights[rows] * errors.square()).mean(), rate * X.get("cr", 1)
                )
        return rollout.z[-1], alive[-1]

    def _gain(
        self,
        dream: Imagination,
        rollout: Rollout,
        direct: tuple[Tensor, ...],
        features: Tensor,
        actions: Tensor,
    ) -> Tensor:
        """A stand-in for the return that has the same gradient by the actor's weights."""
        feedback = [
            torch.autograd.grad(action.sum(), features, retain_graph=True)[0]
            for action in actions.unbind(2)
        ]
        totals = dream.backpropagate(rollout, direct[0], direct[1], torch.stack(feedback, 2))
        # In chaotic motion a few samples have gradients far larger than all the rest together.
        sizes = totals.square().sum((0, 2), keepdim=True).sqrt().nan_to_num()
        limit = self.settings.x.get("clip", 3) * sizes.quantile(0.75)
        return (totals * (limit / (sizes + 1e-30)).clamp(max=1) * actions).sum()
