"""Friction and inputs, as the energy models share them. Speeds and forces are of order one."""

import torch
from torch import Tensor, nn

from physzoo.dynamics.scales import Scales
from physzoo.models.energy.basis import NETWORK_WEIGHT
from physzoo.numerics.matrices import triangle

STICKING_SPEED = 0.03  # of a joint's typical speed: where dry friction has built up
FIRST_ROOT = 0.1  # of a friction coefficient: a square has no slope at zero, so no fit starts there


def off_zero(root: Tensor) -> Tensor:
    """Return `root` with each entry at least `FIRST_ROOT` in size."""
    return root.abs().clamp(min=FIRST_ROOT).copysign(root)


class Friction(nn.Module):
    """Viscous friction across joints, and dry friction and drag in each. It only dissipates."""

    def __init__(self, joints: int) -> None:
        super().__init__()
        self.roots = nn.Parameter(torch.full((3, joints), FIRST_ROOT))
        self.coupling = nn.Parameter(torch.zeros(joints * (joints - 1) // 2))

    @torch.no_grad()
    def leave_bounds(self) -> None:
        if self.roots.requires_grad:
            self.roots.copy_(off_zero(self.roots))

    def forward(self, v: Tensor, frequency: Tensor) -> Tensor:
        """The force against `v` (batch, joints); `frequency` (joints,) is its unit in each."""
        # Scaling the factor, and not the force, keeps the matrix symmetric.
        viscous = frequency.sqrt()[:, None] * triangle(self.roots[0], self.coupling)
        dry, drag = frequency * self.roots[1:].square()
        return v @ (viscous @ viscous.T) + dry * (v / STICKING_SPEED).tanh() + drag * v * v.abs()


class InputMap(nn.Module):
    """G(q) u, with G a constant plus a little of a `Basis`'s first-order features."""

    def __init__(self, first_order: int, joints: int, drives: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1 + first_order, joints, drives))

    def forward(self, features: Tensor, drives: Tensor) -> Tensor:
        varying = NETWORK_WEIGHT * features[:, 1 : len(self.weight)]
        gains = torch.cat([features[:, :1], varying], 1) @ self.weight.flatten(1)
        return (gains.view(len(drives), *self.weight.shape[1:]) @ drives[..., None])[..., 0]


def scaled_inputs(u: Tensor, scales: Scales) -> Tensor:
    """Of order one and not centred, so that no input means no force."""
    return u / scales.input_spread.hypot(scales.input_center)
