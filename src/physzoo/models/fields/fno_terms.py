"""The terms that the spectral path of `fno` chooses from.

A derivative is named by its axes, as "xx"; "L" is the Laplacian and "I" its inverse.
"""

import math
from itertools import combinations_with_replacement, product
from typing import NamedTuple

import torch
from torch import Tensor

from physzoo.system.domains import Grid

AXES = "xyz"

# A derivative of a channel, or the name of a fixed profile and None.
Factor = tuple[str, int | None]


class GridTerm(NamedTuple):
    """The derivative `outer` of a product."""

    outer: str
    factors: tuple[Factor, ...]

    def name(self, channels: tuple[str, ...]) -> str:
        factors = [d if c is None else _derived(channels[c], d) for d, c in self.factors]
        return _derived("*".join(factors) or "1", self.outer)


def library(grid: Grid, count: int) -> list[GridTerm]:
    """For `count` channels: the constant, linear terms, then products, simplest first."""
    axes, channels = AXES[: len(grid.shape)], range(count)
    linear = ["", *axes, "L", "LL", *(["xxx"] if axes == "x" else ["xx", "xy", "yy"][: len(axes)])]
    terms = [GridTerm("", ())] + [GridTerm("", ((d, c),)) for d in linear for c in channels]
    values: list[Factor] = [("", c) for c in channels]
    slopes: list[Factor] = [(axis, c) for axis in axes for c in channels]
    curvatures: list[Factor] = [("L", c) for c in channels]
    powers: list[tuple[Factor, ...]] = list(combinations_with_replacement(values, 2))
    powers += [f for f in combinations_with_replacement(values, 3) if count <= 4 or f[0] == f[2]]
    for outer in ["", *axes, "L"] if grid.periodic and count <= 2 else [""]:
        terms += [GridTerm(outer, factors) for factors in powers]

    products: list[tuple[Factor, ...]] = []
    if count <= 4:
        products += [*product(values, slopes), *zip(slopes, slopes), *zip(values, curvatures)]
        products += [(("", c), ("", c), (axis, c)) for axis, c in slopes]
    if count <= 2 and grid.periodic and len(axes) > 1:
        # The gradient of a potential: a velocity from vorticity, or an attraction from a density.
        products += product([(axis + "I", c) for axis, c in slopes], slopes)
    for name in profiles(grid):
        if name.startswith("end"):  # a flux through an end
            products += [((name, None),), *(((name, None), value) for value in values)]
        elif count <= 2:  # a coefficient that varies in space
            products += [((name, None), factor) for factor in values + slopes + curvatures]
    return terms + [GridTerm("", factors) for factors in products]


def profiles(grid: Grid) -> dict[str, Tensor]:
    """Fixed fields: the longest waves along each axis, and a unit source on each end."""
    found = {}
    for dim, (axis, points) in enumerate(zip(AXES, grid.shape)):
        place = torch.arange(points, dtype=torch.float64)
        waves = range(1, 4 if len(grid.shape) == 1 else 2)
        if grid.periodic:
            for n in waves:
                found[f"cos{n}{axis}"] = dim, (place * n * math.tau / points).cos()
                found[f"sin{n}{axis}"] = dim, (place * n * math.tau / points).sin()
        else:
            for n in range(1, 2 * len(waves) + 1):
                found[f"cos{n}{axis}"] = dim, (place * n * math.pi / (points - 1)).cos()
            for side, end in enumerate((0, points - 1)):
                found[f"end{side}{axis}"] = dim, (place == end).double() * (points - 1)
    return {
        name: line.view([-1 if d == dim else 1 for d in range(len(grid.shape))]).expand(grid.shape)
        for name, (dim, line) in found.items()
    }


def _derived(text: str, derivative: str) -> str:
    text = f"inverse_laplacian({text})" if "I" in derivative else text
    for _ in range(derivative.count("L")):
        text = f"laplacian({text})"
    axes = derivative.strip("IL")
    return f"{f'({text})' if '*' in text else text}_{axes}" if axes else text
