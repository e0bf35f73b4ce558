"""Reward and termination, as functions of the state after a step and of its action."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from physzoo.rl.networks import Head
from physzoo.rl.optimizer import Soap

BATCH, UPDATES, RATE, WIDTH = 256, 150, 5e-3, 64


class Outcomes(nn.Module):
    """The network learns a root of the reward, scaled to [0, 1].

    Rewards that are never negative are mostly products. Their cube root is nearly a sum, which a
    network carries over to combinations that it has not seen. Others are mostly costs with a long
    tail, and are fitted as they are, more closely near the top.
    """

    span: Tensor  # the least, the mean and the greatest reward seen, and the first quartile
    hope: Tensor  # of the span: how far above all that was seen the learned reward may go
    ends: Tensor  # whether any episode has terminated

    def __init__(self, features: int, actions: int) -> None:
        super().__init__()
        self.network = Head(features + actions, 1, WIDTH)
        self.ending = Head(features, 1, WIDTH)
        self.register_buffer("span", torch.zeros(4))
        self.register_buffer("hope", torch.tensor(0.0))
        self.register_buffer("ends", torch.tensor(False))

    @property
    def unit(self) -> float:
        """The size of a difference in reward that matters."""
        low, _, high, quartile = self.span.tolist()
        low = quartile if low < 0 and high - quartile > 0.01 * (high - low) else low
        return (max(high, 0) - min(low, 0) if self.ends else high - low) or 1.0

    def reward(self, features: Tensor, actions: Tensor) -> Tensor:
        """The learned reward of one step, (...,)."""
        low, high, power = self._roots()
        share = self._share(torch.cat([features, actions], -1))
        # A network can promise anything where it has no data. A little hope leads the policy there.
        hope = float(self.hope) * (self.unit / (high - low) if low < min(high, 0) else 1)
        return (low + (high - low) * share.clamp(None if power == 1 else -0.2, 1 + hope)) ** power

    def goes_on(self, features: Tensor) -> Tensor:
        """The probability that the episode does not end, (...,)."""
        if not self.ends:
            return features.new_ones(features.shape[:-1])
        return (-self.ending(features)[..., 0]).sigmoid()

    def measure(self, rewards: Tensor) -> None:
        quartile = rewards.kthvalue(len(rewards) // 4 + 1).values
        self.span.copy_(torch.stack([rewards.min(), rewards.mean(), rewards.max(), quartile]))

    def fit_reward(self, features: Tensor, actions: Tensor, rewards: Tensor) -> None:
        low, high, power = self._roots()
        if low == high:
            return
        inputs, targets = torch.cat([features, actions], 1), (rewards ** (1 / power) - low) / (high - low)
        leeway = 1 - targets + 0.2 * self.unit / (high - low) if low < 0 else torch.ones_like(targets)
        optimizer = Soap(self.network, (0.9, 0.99))
        for rows, rate in _batches(targets > 0.8):
            errors = (self._share(inputs[rows]) - targets[rows]) / leeway[rows]
            optimizer.descend(errors.square().mean().sqrt(), rate)

    def fit_ending(self, features: Tensor, terminal: Tensor) -> None:
        self.ends.copy_(terminal.any())
        optimizer = Soap(self.ending, (0.9, 0.99))
        for rows, rate in _batches(terminal) if self.ends else ():
            logits = self.ending(features[rows])[:, 0]
            loss = binary_cross_entropy_with_logits(logits, terminal[rows].float())
            optimizer.descend(loss, rate)

    def _share(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)[..., 0] + 0.5

    def _roots(self) -> tuple[float, float, int]:
        low, _, high, _ = self.span.tolist()
        power = 3 if low >= 0 else 1
        return low ** (1 / power), high ** (1 / power), power


def _batches(notable: Tensor) -> list[tuple[Tensor, float]]:
    """Rows and a falling rate. The `notable` rows, if they are rare, are drawn more often."""
    weights = torch.where(notable, 0.1 * len(notable) / notable.sum().clamp(min=1), 1.0)
    drawn = torch.multinomial(weights.clamp(min=1), UPDATES * BATCH, True).view(UPDATES, -1)
    return [(rows, RATE * (1 + math.cos(math.pi * i / UPDATES))) for i, rows in enumerate(drawn)]
