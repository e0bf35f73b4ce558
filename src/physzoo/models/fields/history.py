"""What a field's network remembers: running means of the field's own changes.

They stand in for fields that are not measured, which show in how the measured ones have moved.
`hidden` holds whether the state has just been measured; then, with a history, the steps so far
and the means.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from physzoo.dynamics.state import per_sample

SPANS = (1.0, 2.0, 4.0, 8.0)  # steps, over which the means are taken


class History(NamedTuple):
    is_fresh: Tensor  # (batch, 1), or (batch, 0) if nothing is kept
    age: Tensor  # (batch, 1), or (batch, 0)
    means: Tensor  # (batch, *sites, channels, spans), with no spans if there is no age

    @classmethod
    def of(cls, hidden: Tensor, field: Tensor) -> "History":
        spans = len(SPANS) * (hidden.shape[1] > 1)
        return cls(hidden[:, :1], hidden[:, 1:2], hidden[:, 2:].view(*field.shape, spans))

    @classmethod
    def recalled(cls, changes: Tensor, ages: Tensor) -> "History":
        """After `changes` (batch, steps, *sites, channels), of which the last `ages` were seen."""
        blends = _blends(changes.shape[1]).to(changes)[ages]
        means = torch.einsum("bk...,bks->b...s", changes, blends)
        return cls(changes.new_ones(len(ages), 1), ages[:, None].to(changes), means)

    def flat(self) -> Tensor:
        return torch.cat([self.is_fresh, self.age, self.means.flatten(1)], 1)

    def features(self, is_noisy: bool) -> list[Tensor]:
        """Fields for a network to read. It can take noise out of a state that is fresh."""
        sites = self.means.shape[:-2]
        flags = torch.cat([self.is_fresh * is_noisy, 1 / (1 + self.age)], 1)
        flags = flags.view(len(flags), *(1,) * (len(sites) - 1), flags.shape[1])
        return [flags.expand(*sites, -1), self.means.flatten(-2)]

    def after(self, change: Tensor) -> "History":
        """One step later, in which the field moved by `change`."""
        older = History(0 * self.is_fresh, (self.age + 1).clamp(max=SPANS[-1]), self.means)
        return older._moved(change[..., None] - self.means)

    def corrected(self, change: Tensor, is_measured: Tensor) -> "History":
        """After a measurement has moved the field by `change`."""
        is_fresh = torch.maximum(self.is_fresh, is_measured[:, None].to(self.is_fresh))
        return self._replace(is_fresh=is_fresh)._moved(change[..., None])

    def _moved(self, surprise: Tensor) -> "History":
        """Until a span has passed, its mean is that of all the steps so far."""
        if not self.age.numel():
            return self
        age = per_sample(self.age[:, 0], self.means)
        shares = (age > 0) / age.clamp(min=1).minimum(age.new_tensor(SPANS))
        return self._replace(means=self.means + shares * surprise)


@cache
def _blends(steps: int) -> Tensor:
    """The weight of each change in each mean, by age: (steps + 1, steps, spans)."""
    zero = torch.zeros(1, 1, dtype=torch.float64)
    found = [History(zero, zero, zero.new_zeros(1, steps, len(SPANS)))]
    for change in torch.eye(steps).to(zero):
        found.append(found[-1].after(change[None]))
    return torch.cat([each.means.roll(steps - age, 1) for age, each in enumerate(found)])


def history_size(values: int, has_history: bool, is_noisy: bool) -> int:
    """The length of `hidden`, for a field of so many values."""
    return 2 + values * len(SPANS) if has_history else int(is_noisy)
