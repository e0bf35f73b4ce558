"""Arithmetic on states that honours angles and quaternions."""

import math

import torch
from torch import Tensor, nn

from physzoo.system.channels import Angle, Quaternion
from physzoo.system.system import System


class Geometry(nn.Module):
    """All methods take and return tensors shaped `(..., channels)`."""

    angles: Tensor
    others: Tensor
    is_angle: Tensor

    def __init__(self, system: System) -> None:
        super().__init__()
        angles = system.indices(Angle)
        others = [i for i in range(system.size) if i not in angles]
        self.quaternions = system.indices(Quaternion)[::4]
        self.embedded_size = system.size + len(angles)
        for name, columns in (("angles", angles), ("others", others)):
            self.register_buffer(name, torch.tensor(columns, dtype=torch.long), persistent=False)
        is_angle = torch.tensor([i in angles for i in range(system.size)])
        self.register_buffer("is_angle", is_angle, persistent=False)

    def embed(self, x: Tensor, scaled: Tensor) -> Tensor:
        """The other channels of `scaled`, then the cosines and sines of the angles in `x`."""
        if not len(self.angles):
            return scaled
        angles = x.index_select(-1, self.angles)
        return torch.cat([scaled.index_select(-1, self.others), angles.cos(), angles.sin()], -1)

    def difference(self, a: Tensor, b: Tensor) -> Tensor:
        """`a - b` by the shortest way. NaN in one channel stays in that channel."""
        for start in self.quaternions:
            part = a[..., start : start + 4]
            opposed = (part * b[..., start : start + 4]).sum(-1, keepdim=True) < 0
            a = _with(a, start, torch.where(opposed, -part, part))
        change = a - b
        if not len(self.angles):
            return change
        turns = torch.floor(change / math.tau + 0.5)
        return torch.where(self.is_angle, change - math.tau * turns, change)

    def retract(self, x: Tensor, change: Tensor) -> Tensor:
        """`x + change`, with quaternions brought back to unit length."""
        return self.normalised(x + change)

    def normalised(self, x: Tensor) -> Tensor:
        for start in self.quaternions:
            part = x[..., start : start + 4]
            x = _with(x, start, part / part.square().sum(-1, keepdim=True).clamp(min=1e-24).sqrt())
        return x


def _with(x: Tensor, start: int, quaternion: Tensor) -> Tensor:
    return torch.cat([x[..., :start], quaternion, x[..., start + 4 :]], -1)
