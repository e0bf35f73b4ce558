"""Reward and termination, learned as functions of the state after a step and of its action."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from physzoo.rl.networks import Adam, Head

BATCH = 256


class Outcomes(nn.Module):
    span: Tensor  # the least, the mean and the greatest reward seen
    ends: Tensor  # whether any episode has terminated

    def __init__(self, features: int, actions: int, width: int) -> None:
        super().__init__()
        self.reward = Head(features + actions, 1, width)
        self.ending = Head(features, 1, width)
        self.register_buffer("span", torch.zeros(3))
        self.register_buffer("ends", torch.tensor(False))

    @property
    def unit(self) -> float:
        """The size of a difference in reward that matters."""
        low, _, high = self.span.tolist()
        return (max(high, 0) - min(low, 0) if self.ends else high - low) or 1.0

    def forward(self, features: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The reward of one step, and the probability that the episode goes on; both (...,)."""
        low, mean, high = self.span.tolist()
        reward = mean + (high - low) * self.reward(torch.cat([features, actions], -1))[..., 0]
        # A network can promise anything where it has no data. A little hope leads the policy there.
        reward = reward.clamp(low - 0.5 * (high - low), high + 0.5 * (high - low))
        goes_on = (
            (-self.ending(features)[..., 0]).sigmoid() if self.ends else torch.ones_like(reward)
        )
        return reward, goes_on

    def fit(
        self, features: Tensor, actions: Tensor, rewards: Tensor, terminal: Tensor, updates: int
    ) -> None:
        self.span.copy_(torch.stack([rewards.min(), rewards.mean(), rewards.max()]))
        self.ends.copy_(terminal.any())
        low, mean, high = self.span.tolist()
        inputs, targets = torch.cat([features, actions], 1), (rewards - mean) / (high - low or 1.0)
        optimizer = Adam(self.parameters() if self.ends else self.reward.parameters(), (0.9, 0.99))
        # Terminal steps are rare, so they are drawn more often.
        weights = torch.where(terminal, 0.1 * len(terminal) / terminal.sum().clamp(min=1), 1.0)
        drawn = torch.multinomial(weights.clamp(min=1), updates * BATCH, True).view(updates, -1)
        for index, rows in enumerate(drawn):
            loss = (self.reward(inputs[rows])[:, 0] - targets[rows]).square().mean().sqrt()
            if self.ends:
                logits = self.ending(features[rows])[:, 0]
                loss = loss + binary_cross_entropy_with_logits(logits, terminal[rows].float())
            optimizer.descend(loss, 5e-3 * (1 + math.cos(math.pi * index / updates)))
