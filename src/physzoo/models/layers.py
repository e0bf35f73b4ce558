"""Networks that several families share."""

from itertools import combinations_with_replacement, pairwise
from math import comb
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from physzoo.errors import PhyszooError
from physzoo.system.channels import Angle, Momentum, Position, Velocity
from physzoo.system.system import System

MAX_WEIGHTS, MAX_MONOMIALS = 10**8, 2000


class Network(nn.Module):
    """A linear map beside a tanh network. Both start near zero, and the linear one extrapolates."""

    def __init__(self, inputs: int, outputs: int, width: int, depth: int) -> None:
        super().__init__()
        width, depth = whole_number(width, "width", 0, 10**4), whole_number(depth, "depth", 1, 100)
        if width * width * depth > MAX_WEIGHTS:
            raise PhyszooError(f"A network cannot have width {width} and depth {depth}.")
        sizes = pairwise([inputs, *[width] * depth * (width > 0)])
        self.hidden = nn.ModuleList(nn.Linear(before, after) for before, after in sizes)
        self.output = nn.Linear(inputs + width, outputs)
        with torch.no_grad():
            self.output.weight.mul_(0.1)
            self.output.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        hidden = x
        for layer in self.hidden:
            hidden = layer(hidden).tanh()
        return self.output(torch.cat([x, hidden], -1) if self.hidden else x)


class Monomials:
    """The products of 2 to `degree` entries of a vector of this `size`."""

    def __init__(self, size: int, degree: int) -> None:
        if comb(size + whole_number(degree, "degree", 1, 9), degree) > MAX_MONOMIALS:
            raise PhyszooError(f"Degree {degree} gives over {MAX_MONOMIALS} terms; lower it.")
        self.factors = [
            list(map(list, zip(*combinations_with_replacement(range(size), power))))
            for power in range(2, degree + 1)
        ]
        self.count = sum(len(factors[0]) for factors in self.factors)

    def __call__(self, x: Tensor) -> Tensor:
        """From (batch, size) to (batch, count)."""
        terms = (torch.stack([x[:, f] for f in factors]).prod(0) for factors in self.factors)
        return torch.cat([x[:, :0], *terms], 1)


def refuse_domain(system: System, family: str) -> None:
    if system.domain is not None:
        raise PhyszooError(
            f"{family} models a few channels, not a field. Use pde, fno (grids) or gnn (graphs)."
        )


def whole_number(value: Any, option: str, low: int, high: int) -> int:
    if not isinstance(value, Integral) or not low <= int(value) <= high:
        raise PhyszooError(f"{option} must be a whole number from {low} to {high}, not {value!r}.")
    return int(value)


def joint_columns(
    system: System, family: str, *kinds: type[Velocity] | type[Momentum]
) -> tuple[list[int], list[int]]:
    """Columns of the coordinates and of their partners. Each position and angle must have one."""
    coordinates, partners = system.pairs(*kinds)
    lone = [system.names[i] for i in system.indices(Position, Angle) if i not in coordinates]
    if lone or not coordinates:
        has_momenta = system.indices(Momentum) and Momentum not in kinds
        raise PhyszooError(
            f"{family} needs a {' or '.join(kind.__name__ for kind in kinds)} for each position or "
            f"angle, and {', '.join(lone) or 'this system'} has none. Declare it, even if it is "
            f"not measured; {'use hnn for momenta' if has_momenta else 'or use node'}."
        )
    return coordinates, partners
