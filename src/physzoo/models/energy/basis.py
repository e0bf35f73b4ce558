"""Features that carry their own gradient, from which the energy models are built.

The mass matrix and the potential of jointed rigid bodies are low-order trigonometric polynomials
of the angles. Such terms stand here beside a small tanh layer that takes up what they miss. The
gradient is written out, so no model needs autograd inside its step.
"""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from physzoo.dynamics.scales import Scales
from physzoo.models.layers import whole_number
from physzoo.numerics.matrices import triangle
from physzoo.system.channels import Angle
from physzoo.system.system import System

# The tanh units are made small, so that fitting turns to them only for what the basis cannot do.
NETWORK_WEIGHT = 0.1
SMALLEST_SWING = 0.02  # radians


class Basis(nn.Module):
    """Features of the state columns `columns`: 1, x, x²/2, cosines and sines, then tanh units.

    An angle with no limits enters only through cosines and sines, so the features are periodic.
    """

    frequencies: Tensor
    straight: Tensor

    def __init__(self, system: System, columns: Sequence[int], width: int) -> None:
        super().__init__()
        self.columns, width = list(columns), whole_number(width, "width", 0, 10**4)
        channels = [system.columns[column] for column in columns]
        angles = [i for i, channel in enumerate(channels) if isinstance(channel, Angle)]
        straight = [i for i, c in enumerate(channels) if i not in angles or c.limits is not None]
        unit = torch.eye(len(channels))
        # Each angle, each run of links in a chain, and differences for angles from one line.
        rows = [unit[i] for i in angles]
        rows += [unit[angles[i : j + 1]].sum(0) for i, j in combinations(range(len(angles)), 2)]
        rows += [unit[i] - unit[j] for i, j in combinations(angles, 2)]
        frequencies = torch.stack(rows) if rows else unit[:0]
        self.register_buffer("frequencies", frequencies, persistent=False)
        self.register_buffer("straight", unit[straight], persistent=False)
        self.first_order = len(straight) + 2 * len(rows)
        self.weight = nn.Parameter(torch.randn(width, self.first_order) / self.first_order**0.5)
        self.bias = nn.Parameter(torch.randn(width) / 2)
        self.size = 1 + self.first_order + len(straight) + width

    def forward(self, q: Tensor, scales: Scales) -> tuple[Tensor, Tensor]:
        """Features (batch, size) of `q` (batch, n), and their gradient (batch, size, n)."""
        stretch = self.straight / scales.spread[self.columns]
        line = (q - scales.center[self.columns]) @ stretch.T
        phase = q @ self.frequencies.T
        cos, sin = phase.cos(), phase.sin()
        first = torch.cat([line, cos, sin], 1)
        factors = torch.cat([torch.ones_like(line), -sin, cos], 1)
        slope = factors[..., None] * torch.cat([stretch, self.frequencies, self.frequencies])
        units = torch.addmm(self.bias, first, self.weight.T).tanh()
        unit_slope = (NETWORK_WEIGHT * (1 - units * units))[..., None] * (self.weight @ slope)
        features = [torch.ones_like(q[:, :1]), first, 0.5 * line * line, NETWORK_WEIGHT * units]
        slopes = [torch.zeros_like(slope[:, :1]), slope, line[..., None] * stretch, unit_slope]
        return torch.cat(features, 1), torch.cat(slopes, 1)

    def magnified(self, weights: Tensor, scales: Scales, order: int) -> Tensor:
        """`weights` (..., size), sized so that a term of this `order` in the swing is of order one.

        On small swings a cosine hardly moves, and the weight of gravity would have to be huge.
        """
        swings = self.frequencies.square() @ scales.spread[self.columns].square()
        gains, lines = swings.clamp(SMALLEST_SWING**2, 1) ** (-order / 2), len(self.straight)
        return weights * pad(
            gains.repeat(2), (1 + lines, self.size - 1 - self.first_order), value=1
        )


class MassMatrix(nn.Module):
    """M(q) = A(q)ᵀ A(q) + C Cᵀ, with A linear in the features and C triangular.

    C's diagonal is an exponential, so M is positive definite everywhere. A can equal the Jacobian
    of the links' centres of mass, which a square Cholesky factor of these features could not.
    """

    def __init__(self, features: int, joints: int) -> None:
        super().__init__()
        self.shape = (joints + 1 if joints > 1 else 1, joints)
        self.weight = nn.Parameter(0.1 * torch.randn(features, self.shape[0] * joints))
        self.log_diagonal = nn.Parameter(torch.zeros(joints))
        self.lower = nn.Parameter(torch.zeros(joints * (joints - 1) // 2))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """M (batch, joints, joints), and A (batch, rows, joints)."""
        factor = (features @ self.weight).unflatten(1, self.shape)
        constant = triangle(self.log_diagonal.exp(), self.lower)
        return torch.baddbmm(constant @ constant.T, factor.mT, factor), factor

    def kinetic_slope(self, factor: Tensor, v: Tensor) -> Tensor:
        """The derivative of vᵀ M v / 2 by each feature, (batch, features)."""
        return ((factor @ v[..., None]) * v[:, None]).flatten(1) @ self.weight.T

    def rate_times(self, factor: Tensor, feature_rates: Tensor, v: Tensor) -> Tensor:
        """M' v (batch, joints), when the features change at `feature_rates`."""
        rate, column = (feature_rates @ self.weight).unflatten(1, self.shape), v[..., None]
        return torch.baddbmm(rate.mT @ (factor @ column), factor.mT, rate @ column)[..., 0]
