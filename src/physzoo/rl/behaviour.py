"""Actor and critic, trained in imagination on lambda-returns."""

import torch
from torch import Tensor, nn

from physzoo.rl.brain import Brain
from physzoo.rl.imagination import Imagination, Rollout
from physzoo.rl.optimizer import Soap

BETAS = (0.7, 0.95)
SATURATION = 1e-2  # the penalty on the actor's output, which keeps tanh from going flat


class Behaviour(nn.Module):
    """Its state is the optimisers' alone: the brain is saved with the agent."""

    brain: Brain

    def __init__(self, brain: Brain) -> None:
        super().__init__()
        self.__dict__["brain"], self.settings = brain, brain.settings
        X = self.settings.x
        self.actor_optimizer = Soap(brain.actor, X.get("ab", BETAS))
        self.critic_optimizer = Soap(brain.critic, X.get("cb", BETAS))

    def update(
        self, dream: Imagination, start: Tensor, rate: float, noise: float
    ) -> tuple[Tensor, Tensor]:
        """Learn from one rollout. Returns its last states, and the chance that each is alive."""
        brain, settings, X = self.brain, self.settings, self.settings.x
        shakes = noise * torch.randn(settings.horizon, len(start), brain.actions).to(start)
        if X.get("held", 3):
            shakes = shakes + X.get("held", 3) * noise * torch.randn(
                settings.horizon // 4, len(start), brain.actions
            ).repeat_interleave(4, 0) * (torch.rand(len(start), 1) < X.get("hp", 0.5))
        if X.get("nvar", 0):
            shakes = shakes * (X["nvar"] * torch.rand(len(start), 1))
        rollout = dream.rollout(
            start,
            lambda k, features: brain.action(features, brain.residual(features) + shakes[k]),
            settings.horizon,
        )
        before = rollout.features[:-1].detach().requires_grad_()
        means = brain.residual(before)
        if settings.gradient == "model":
            for part in rollout[:3]:
                part.requires_grad_()
            returns, alive = brain.returns(rollout, settings.trace, settings.discount)
            actions = brain.action(before, means + shakes)
            gain, costates = self._gain(dream, rollout, returns[0].mean(), before, actions)
        else:
            costates = None
            with torch.no_grad():
                returns, alive = brain.returns(rollout, settings.trace, settings.discount)
                advantages = returns - brain.value(before)
                advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-12)
            gain = (advantages[..., None] * shakes * means).sum(2).mean() / noise**2
        self.actor_optimizer.descend(
            X.get("sat", SATURATION) * means.square().mean() - gain, rate * X.get("ar", 1)
        )

        inputs, targets = before.detach().flatten(0, 1), returns.detach().flatten()
        weights = torch.cat([torch.ones_like(alive[:1]), alive[:-1]]).flatten()
        if X.get("sob", 100) and costates is not None:
            fading = (settings.discount * settings.trace) ** torch.arange(settings.horizon).to(
                start
            )
            slopes = (costates * (len(start) / fading)[:, None, None]).flatten(0, 1)
            z = rollout.z[:-1].detach().flatten(0, 1)
            nudge = X.get("nudge", 0.03) * dream.units * torch.randn_like(z)
            moved = dream.sense(z + nudge)
            rises = (slopes * torch.cat([nudge, moved - inputs], 1)).sum(1).nan_to_num(
                0, 0, 0
            ) / brain.outcomes.unit
            for rows in torch.randperm(len(inputs)).chunk(X.get("chunks", 2))[: X.get("use", 1)]:
                here, there = (
                    brain.value(torch.stack([inputs[rows], moved[rows]])) / brain.outcomes.unit
                ).unbind(0)
                miss = there - here - rises[rows]
                knee = miss.detach().abs().median() * X.get("knee", 2) + 1e-9
                slope_loss = 2 * knee * (miss.square() + knee**2).sqrt()
                loss = (here - targets[rows] / brain.outcomes.unit).square() + X.get(
                    "sob", 100
                ) * slope_loss
                self.critic_optimizer.descend((weights[rows] * loss).mean(), rate * X.get("cr", 1))
            return rollout.z[-1].detach(), alive[-1]
        for rows in torch.randperm(len(inputs)).chunk(X.get("chunks", 1)):
            errors = (brain.value(inputs[rows]) - targets[rows]) / brain.outcomes.unit
            self.critic_optimizer.descend(
                (weights[rows] * errors.square()).mean(), rate * X.get("cr", 1)
            )
        return rollout.z[-1].detach(), alive[-1]

    def _gain(
        self, dream: Imagination, rollout: Rollout, worth: Tensor, features: Tensor, actions: Tensor
    ) -> Tensor:
        """A stand-in for `worth` that has the same gradient by the actor's weights."""
        scale = self.brain.outcomes.unit * (1 - self.settings.discount)
        by_z, by_features, by_actions = torch.autograd.grad(
            worth / scale, rollout[:3], materialize_grads=True
        )
        gains = [
            torch.autograd.grad(action.sum(), features, retain_graph=True)[0]
            for action in actions.unbind(2)
        ]
        totals, costates = dream.backpropagate(
            rollout, by_z, by_features, by_actions, torch.stack(gains, 2)
        )
        # In chaotic motion a few samples have gradients far larger than all the rest together.
        sizes = totals.square().sum((0, 2), keepdim=True).sqrt().nan_to_num()
        limit = self.settings.x.get("clip", 3) * sizes.quantile(0.75)
        return (
            totals.nan_to_num(0, 0, 0) * (limit / (sizes + 1e-30)).clamp(max=1) * actions
        ).sum(), costates * scale
