"""Learned forces that each read only their own joint or body. They start at zero.

All that goes in and comes out is of order one.
"""

import torch
from torch import Tensor, nn

from physzoo.models.energy.forces import STICKING_SPEED

UNITS = 3  # of each joint's network


class JointForces(nn.Module):
    """For each joint, a function of its position, speed and load: a cable's pull, a spring, or
    friction that depends on the load, or a linkage whose ratio depends on the position."""

    def __init__(self, joints: int) -> None:
        super().__init__()
        self.units = nn.Parameter(torch.randn(joints, 5, UNITS))
        self.weight = nn.Parameter(torch.zeros(joints, 10 + UNITS))

    def forward(self, q: Tensor, v: Tensor, load: Tensor) -> Tensor:
        """All are (batch, joints)."""
        way = (v / STICKING_SPEED).tanh()
        seen = torch.stack([torch.ones_like(q), q, v, way, load], 2)
        units = (0.5 * (seen[..., None] * self.units).sum(2)).tanh()
        products = torch.stack([v * v.abs(), way * load.abs(), way * q, v * q, load * q], 2)
        return (torch.cat([seen, products, units], 2) * self.weight).sum(2)


class BodyForces(nn.Module):
    """A force and a torque in a body's frame, from its speeds in that frame and from the drives.

    The terms are those of a propeller and of drag, and the gyroscopic ones.
    """

    def __init__(self, drives: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(16 + 2 * drives, 6))

    def forward(self, v: Tensor, spin: Tensor, drives: Tensor) -> Tensor:
        """From (batch, 3), (batch, 3) and (batch, drives) to (batch, 6)."""
        return self.terms(v, spin, drives) @ self.weight

    def terms(self, v: Tensor, spin: Tensor, drives: Tensor) -> Tensor:
        """The first is a constant."""
        speed = (v.square().sum(1, keepdim=True) + 1e-6).sqrt()
        second = [v * speed, spin * spin.abs(), spin * spin[:, [1, 2, 0]], drives.square()]
        return torch.cat([torch.ones_like(speed), v, spin, drives, 0.3 * torch.cat(second, 1)], 1)
