"""The value that a model steps."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from physzoo.system.system import System


class State(NamedTuple):
    """Constraints, filters, rewards and scores read only `x`. `hidden` belongs to the model."""

    x: Tensor  # (batch, *sites, channels), in the user's units
    hidden: Tensor  # (batch, n); n may be 0

    def flat(self) -> Tensor:
        return torch.cat([self.x.flatten(1), self.hidden], 1)

    @classmethod
    def from_flat(cls, z: Tensor, system: System) -> "State":
        shape = (*system.sites, system.size)
        size = math.prod(shape)
        return cls(z[..., :size].unflatten(-1, shape), z[..., size:])

    def where(self, chosen: Tensor, other: "State") -> "State":
        """This state for the samples where `chosen` (batch,) holds, and `other` elsewhere."""
        return State(*(torch.where(per_sample(chosen, a), a, b) for a, b in zip(self, other)))


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """Shape `values` (batch,) so that it broadcasts against `like` (batch, ...)."""
    return values.reshape(-1, *(1,) * (like.ndim - 1))
