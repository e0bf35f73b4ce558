"""Reward and termination, as functions of the state after a step and of its action."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from physzoo.models.contenders import is_mechanical
from physzoo.numerics.soap import Soap, regress
from physzoo.rl.features import FeatureEncoder
from physzoo.rl.networks import Head
from physzoo.rl.parametric_reward import ParametricReward

BATCH, UPDATES, RATE, WIDTH, LAST_WIDTH = 256, 100, 0.02, 64, 8
ALONE = 4  # times the updates, for a network that works alone
SPARSITY = 0.005  # the charge on each feature that the reward reads


class RewardModel(nn.Module):
    """A reward is a `ParametricReward`, and a network for what that misses.

    That form has a term for each channel by itself, and carries to the unseen top of a swing. Where
    there are impacts or targets, a reward depends on how channels stand to each other. There, and
    where nothing turns, the network works alone.
    """

    span: Tensor  # the least, the mean and the greatest reward seen, and the first quartile
    hope: Tensor  # of the span: how far above all that was seen the learned reward may go
    missed: Tensor  # the size of what the parametric reward misses
    ends: Tensor  # whether any episode has terminated
    last_size: Tensor  # of what a terminal step earns beyond the usual
    last_worth: Tensor  # the steady reward that has the same value

    def __init__(self, encoder: FeatureEncoder) -> None:
        super().__init__()
        features, actions, world = encoder.physical, len(encoder.middle), encoder.world
        self.parametric = ParametricReward(encoder.circular, encoder.straight, actions)
        swings = is_mechanical(world.system) and encoder.circular and not world.has_impacts
        self.has_shape = bool(swings or world.system.domain)
        self.updates = UPDATES if self.has_shape else ALONE * UPDATES
        self.register_buffer("missed", torch.tensor(0.0))
        self.network = Head(features + actions, 1, WIDTH)
        self.ending = Head(features, 1, WIDTH)
        self.last = Head(features, 1, LAST_WIDTH)
        self.register_buffer("last_size", torch.tensor(0.0))
        self.register_buffer("last_worth", torch.tensor(0.0))
        self.register_buffer("span", torch.zeros(4))
        self.register_buffer("hope", torch.tensor(0.0))
        self.register_buffer("ends", torch.tensor(False))

    @property
    def unit(self) -> float:
        """The size of a difference in reward that matters."""
        low, _, high, quartile = self.span.tolist()
        low = quartile if low < 0 and high - quartile > 0.01 * (high - low) else low
        usual = max(high, 0) - min(low, 0) if self.ends else high - low
        return max(usual, float(self.last_worth)) or 1.0

    def reward(self, features: Tensor, actions: Tensor) -> Tensor:
        """The learned reward of one step, (batch,)."""
        zero, size = self._scale()
        rest = self.missed * self.network(torch.cat([features, actions], 1))[:, 0]
        reward = zero + size * (self.parametric(features, actions) + rest)
        # Anything can be promised where there are no data. Some hope leads the policy there.
        low, _, high, _ = self.span.tolist()
        return reward.clamp(
            low - 0.05 * size if low >= 0 else None, high + float(self.hope) * self.unit
        )

    def goes_on(self, features: Tensor) -> Tensor:
        """The probability that the episode does not end, (...,)."""
        if not self.ends:
            return features.new_ones(features.shape[:-1])
        return (-self.ending(features)[..., 0]).sigmoid()

    def last_reward(self, features: Tensor) -> Tensor:
        """What a step that ends the episode earns beyond `reward`, (...,)."""
        return self.last_size * self.last(features)[..., 0].clamp(-1, 1)

    def fit_last(self, features: Tensor, extra: Tensor, worth: float) -> None:
        """Fit to terminal steps. `worth` times their `extra` is an equal steady reward."""
        self.last_size.fill_(extra.abs().max())
        targets = extra / (self.last_size + 1e-30)
        regress(self.last, lambda: (self.last(features)[:, 0] - targets).square().mean(), 60, 0.03)
        self.last_worth.fill_(worth * self.last_size)

    def measure(self, rewards: Tensor) -> None:
        quartile = rewards.kthvalue(len(rewards) // 4 + 1).values
        self.span.copy_(torch.stack([rewards.min(), rewards.mean(), rewards.max(), quartile]))

    def fit_reward(self, features: Tensor, actions: Tensor, rewards: Tensor) -> None:
        zero, size = self._scale()
        targets, leeway = (rewards - zero) / size, torch.ones_like(rewards)
        if zero < 0:  # a cost with a long tail, which matters most near its top
            leeway = 1 - targets + 0.2 * self.unit / size
        self.parametric.weights.zero_()
        if self.has_shape:
            self.parametric.fit(features, actions, targets, leeway)
        inputs, rest = (
            torch.cat([features, actions], 1),
            targets - self.parametric(features, actions),
        )
        self.missed.fill_(2 * rest.square().mean().sqrt() * (rewards.min() < rewards.max()))
        optimizer = Soap(self.network, (0.9, 0.99))
        for rows, rate in _batches(targets > 0.6, self.updates) if self.missed > 1e-5 else ():
            errors = (self.network(inputs[rows])[:, 0] - rest[rows] / self.missed) / leeway[rows]
            optimizer.descend(errors.square().mean().sqrt() + _breadth(self.network), rate)

    def fit_ending(self, features: Tensor, terminal: Tensor) -> None:
        self.ends.copy_(terminal.any())
        optimizer = Soap(self.ending, (0.9, 0.99))
        for rows, rate in _batches(terminal, self.updates) if self.ends else ():
            logits = self.ending(features[rows])[:, 0]
            loss = binary_cross_entropy_with_logits(logits, terminal[rows].float())
            optimizer.descend(loss + _breadth(self.ending), rate)

    def _scale(self) -> tuple[float, float]:
        """What maps to 0 and what to 1. Zero stays zero, so that a product stays a product."""
        low, _, high, _ = self.span.tolist()
        return min(low, 0.0), high - min(low, 0.0) or 1.0


def _breadth(network: Head) -> Tensor:
    """A penalty on each input that is used. Rewards and endings read few, and so carry far."""
    return SPARSITY * network.first.weight.norm(dim=0).log1p().sum()


def _batches(notable: Tensor, updates: int) -> list[tuple[Tensor, float]]:
    """Rows and a falling rate. The `notable` rows, if they are rare, are drawn more often."""
    weights = torch.where(notable, 0.1 * len(notable) / notable.sum().clamp(min=1), 1.0)
    drawn = torch.multinomial(weights.clamp(min=1), updates * BATCH, True).view(updates, -1)
    return [(rows, RATE * (1 + math.cos(math.pi * i / updates))) for i, rows in enumerate(drawn)]
