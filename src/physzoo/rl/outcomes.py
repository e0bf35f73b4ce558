"""Reward and termination, as functions of the state after a step and of its action."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from physzoo.rl.networks import Head
from physzoo.rl.optimizer import Soap

BATCH, UPDATES = 256, 150


class Outcomes(nn.Module):
    span: Tensor  # the least, the mean and the greatest reward seen
    ends: Tensor  # whether any episode has terminated

    def __init__(self, features: int, actions: int, width: int) -> None:
        super().__init__()
        self.network = Head(features + actions, 1, width)
        self.ending = Head(features, 1, width)
        self.register_buffer("span", torch.zeros(3))
        self.register_buffer("ends", torch.tensor(False))

    @property
    def unit(self) -> float:
        """The size of a difference in reward that matters."""
        low, _, high = self.span.tolist()
        return (max(high, 0) - min(low, 0) if self.ends else high - low) or 1.0

    def reward(self, features: Tensor, actions: Tensor) -> Tensor:
        """The learned reward of one step, (...,)."""
        low, high, power = self._roots()
        share = self.network(torch.cat([features, actions], -1))[..., 0] + 0.5
        # A network can promise anything where it has no data. A little hope leads the policy there.
        share = share.clamp(-0.5 / power, 1 + 0.5 / power)
        return (low + (high - low) * share) ** power

    def goes_on(self, features: Tensor) -> Tensor:
        """The probability that the episode does not end, (...,)."""
        if not self.ends:
            return features.new_ones(features.shape[:-1])
        return (-self.ending(features)[..., 0]).sigmoid()

    def measure(self, rewards: Tensor) -> None:
        self.span.copy_(torch.stack([rewards.min(), rewards.mean(), rewards.max()]))

    def fit_reward(self, features: Tensor, actions: Tensor, rewards: Tensor, X: dict) -> None:
        low, high, power = self._roots()
        if low == high:
            return
        inputs = torch.cat([features, actions], 1)
        targets = (rewards ** (1 / power) - low) / (high - low) - 0.5
        optimizer = Soap(self.network, (0.9, 0.99))
        for rows, rate in _batches(targets > 0.3, X.get("ru", UPDATES), X.get("rr", 5e-3)):
            errors = self.network(inputs[rows])[:, 0] - targets[rows]
            optimizer.descend(errors.square().mean().sqrt(), rate)

    def fit_ending(self, features: Tensor, terminal: Tensor) -> None:
        self.ends.copy_(terminal.any())
        optimizer = Soap(self.ending, (0.9, 0.99))
        for rows, rate in _batches(terminal, UPDATES, 5e-3) if self.ends else ():
            logits = self.ending(features[rows])[:, 0]
            loss = binary_cross_entropy_with_logits(logits, terminal[rows].float())
            optimizer.descend(loss, rate)

    def _roots(self) -> tuple[float, float, int]:
        """The network learns the cube root of a reward that is never negative.

        Such rewards are mostly products. Their root is nearly a sum, which a network carries over
        to combinations that it has not seen.
        """
        low, _, high = self.span.tolist()
        power = 3 if low >= 0 else 1
        return low ** (1 / power), high ** (1 / power), power


def _batches(notable: Tensor, count: int, rate: float) -> list[tuple[Tensor, float]]:
    """Rows and a falling rate. The `notable` rows, if they are rare, are drawn more often."""
    weights = torch.where(notable, 0.1 * len(notable) / notable.sum().clamp(min=1), 1.0)
    drawn = torch.multinomial(weights.clamp(min=1), count * BATCH, True).view(count, -1)
    return [(rows, rate * (1 + math.cos(math.pi * i / count))) for i, rows in enumerate(drawn)]
