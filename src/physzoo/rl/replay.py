"""Transitions for an off-policy critic, real or imagined."""

from typing import NamedTuple

import torch
from torch import Tensor

from physzoo.rl.actor_critic import ActorCritic
from physzoo.rl.imagination import Rollout


class Transitions(NamedTuple):
    """Each spans one decision or more. Its value is `earned + discount * value(after)`."""

    features: Tensor
    actions: Tensor
    earned: Tensor  # (rows, 1), in units of reward
    discount: Tensor  # (rows, 1); with the chance that the episode goes on
    after: Tensor


class Replay:
    """Keeps the latest `capacity` transitions, each over up to `span` decisions of a rollout."""

    def __init__(self, actor_critic: ActorCritic, capacity: int, span: int) -> None:
        self.actor_critic, self.span, self.count = actor_critic, span, 0
        size = actor_critic.encoder.size
        self.sizes = [size, actor_critic.actions, 1, 1, size]
        self.rows = actor_critic.reward_model.span.new_empty(capacity, sum(self.sizes))

    @torch.no_grad()
    def add(self, rollout: Rollout, is_real: bool = False) -> Tensor:
        """Return the chance (batch,) that each run is alive at its end."""
        discount = self.actor_critic.settings.discount
        rewards, goes_on = self.actor_critic.outcomes(rollout, discount)
        alive = (goes_on * rollout.sound).cumprod(0)
        earned, carried, steps = 0 * rewards, torch.ones_like(rewards), len(rewards)
        for ahead in range(min(self.span, steps)):
            earned[: steps - ahead] += (1 - discount) * carried[: steps - ahead] * rewards[ahead:]
            carried[: steps - ahead] *= discount * goes_on[ahead:]
        ends = (torch.arange(steps) + self.span).clamp(max=steps)
        unit, (before, actions) = self.actor_critic.reward_model.unit, rollout[1:3]
        earned = earned / unit
        if self.actor_critic.encoder.potential is not None:  # the critic learns what it leaves
            earned += carried * before[ends, :, -1] - before[:-1, :, -1]
        parts = before[:-1], actions, earned[..., None], carried[..., None], before[ends]
        # Nothing is to be learned from after an episode's end, or from a model that has diverged.
        is_kept = torch.rand_like(alive[0]) < torch.cat([torch.ones_like(alive[:1]), alive[:-1]])
        rows = torch.cat(parts, 2)[(is_kept | is_real) & (rollout.sound[ends - 1] > 0)][
            -len(self.rows) :
        ]
        self.rows[(self.count + torch.arange(len(rows))) % len(self.rows)] = rows
        self.count += len(rows)
        return alive[-1]

    def drawn(self, count: int, recency: float = 1.0) -> Tensor:
        """A row's age is a uniform share of all that are held, raised to `recency`."""
        held = min(self.count, len(self.rows))
        ages = (torch.rand(count * bool(held)) ** recency * held).long()
        return self.rows[(self.count - 1 - ages) % len(self.rows)]

    def split(self, rows: Tensor) -> Transitions:
        return Transitions(*rows.split(self.sizes, 1))
