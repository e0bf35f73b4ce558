"""The terms of a sparse PDE, on a grid or a graph. Saved weights rely on their order.

On a grid, a derivative is named by its axes, as "xx"; "L" is the Laplacian and "I" its inverse. On
a graph, Δ is the far end of an edge less the near one, and Σ their sum.
"""

import math
from collections.abc import Sequence
from itertools import combinations_with_replacement, product
from typing import NamedTuple

import torch
from torch import Tensor

from physzoo.system.channels import Angle
from physzoo.system.domains import Grid
from physzoo.system.system import System

AXES = "xyz"
# An edge's weight: the measure of a node under which an antisymmetric message keeps a total.
WEIGHTS = {
    "1": "nodes",
    "conductance/volume": "volume",
    "1/length^2": "nodes",
    "1/length": "nodes",
    "conductance/cell": None,
    "1/degree": None,
    "1/(degree*length^2)": None,
    "conductance": "nodes",
    "length": "nodes",
    "mass/volume": "volume",
}

# On a grid: a derivative of a channel, or the name of a fixed profile and None.
# On a graph: a quantity at the nodes or the edges, and its channel or axis.
Factor = tuple[str, int | None]


class FieldTerm(NamedTuple):
    """A product of `factors`. `outer` is a derivative of it, or its weight on a graph's edges."""

    name: str
    outer: str
    factors: tuple[Factor, ...]


def grid_terms(grid: Grid, names: Sequence[str]) -> list[FieldTerm]:
    """Return the constant, linear terms, then products, simplest first."""

    def term(outer: str, *factors: Factor) -> FieldTerm:
        texts = [d if c is None else _derived(names[c], d) for d, c in factors]
        return FieldTerm(_derived("*".join(texts) or "1", outer), outer, factors)

    count = len(names)
    axes, channels = AXES[: len(grid.shape)], range(count)
    linear = ["", *axes, "L", "LL", *(["xxx"] if axes == "x" else ["xx", "xy", "yy"][: len(axes)])]
    terms = [term("")] + [term("", (d, c)) for d in linear for c in channels]
    values: list[Factor] = [("", c) for c in channels]
    gradients: list[Factor] = [(axis, c) for axis in axes for c in channels]
    curvatures: list[Factor] = [("L", c) for c in channels]
    powers: list[tuple[Factor, ...]] = list(combinations_with_replacement(values, 2))
    powers += [f for f in combinations_with_replacement(values, 3) if count <= 4 or f[0] == f[2]]
    for outer in ["", *axes, "L"] if all(grid.wraps) and count <= 2 else [""]:
        terms += [term(outer, *factors) for factors in powers]

    products: list[tuple[Factor, ...]] = []
    if count <= 4:
        products += [
            *product(values, gradients),
            *zip(gradients, gradients),
            *zip(values, curvatures),
        ]
        products += [(("", c), ("", c), (axis, c)) for axis, c in gradients]
    if count <= 2 and all(grid.wraps) and len(axes) > 1:
        # The gradient of a potential: a velocity from vorticity, or an attraction from a density.
        products += product([(axis + "I", c) for axis, c in gradients], gradients)
    for name in profiles(grid):
        if name.startswith("end"):  # a flux through an end
            products += [((name, None),), *(((name, None), value) for value in values)]
        elif count <= 2:  # a coefficient that varies in space
            products += [((name, None), factor) for factor in values + gradients + curvatures]
    return terms + [term("", *factors) for factors in products]


def profiles(grid: Grid) -> dict[str, Tensor]:
    """Fixed fields: the longest waves along each axis, and a unit source on each end."""
    found = {}
    for dim, (axis, points) in enumerate(zip(AXES, grid.shape)):
        place = torch.arange(points, dtype=torch.float64)
        waves = range(1, 4 if len(grid.shape) == 1 else 2)
        if grid.wraps[dim]:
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


def node_terms(system: System) -> list[FieldTerm]:
    """Return the terms of one node's own state: polynomials, fluxes through the rim, and sines."""
    names, angles = system.names, system.indices(Angle)
    plain = [c for c in range(system.size) if c not in angles]
    powers: list[tuple[int, ...]] = [(), *((c,) for c in plain)]
    powers += combinations_with_replacement(plain, 2) if len(plain) <= 4 else []
    powers += [
        f for f in combinations_with_replacement(plain, 3) if len(plain) <= 2 or f[0] == f[2]
    ]
    products = [[(names[c], ("value", c)) for c in power] for power in powers]
    products += [[("rim", ("rim", 0)), *each] for each in products if len(each) < 2]
    products += [[(f"{wave}({names[c]})", (wave, c))] for wave in ("sin", "cos") for c in angles]
    return [
        FieldTerm("*".join(text for text, _ in each) or "1", "", tuple(f for _, f in each))
        for each in products
    ]


def edge_terms(system: System, axes: int, elastic: bool, damped: bool) -> list[FieldTerm]:
    """Return the messages, each of which changes sign when its edge is reversed."""
    linear: list[FieldTerm] = []
    others: list[FieldTerm] = []

    def by(weights: Sequence[str], name: str, *factors: Factor) -> list[FieldTerm]:
        return [FieldTerm(f"{name} by {weight}", weight, factors) for weight in weights]

    every = list(WEIGHTS)[:-1]
    for c, name in enumerate(system.names):
        if c in system.indices(Angle):
            linear += by(every, f"sin(Δ{name})", ("sin_gap", c))
            continue
        gap, total = ("gap", c), ("total", c)
        linear += by(every, f"Δ{name}", gap)
        others += by(["mass/volume", "1"], f"Δlaplacian({name})", ("bend", c))
        others += by(every[:4], f"Δ{name}^3", gap, gap, gap)
        others += by(every[:4], f"Δ{name}*Σ{name}", gap, total)
        others += by(every[:4], f"Δ{name}*Σ{name}^2", gap, total, total)
        even = {f"Σ{name}": [total], f"Σ{name}^2": [total, total], f"Δ{name}^2": [gap, gap]}
        for axis, text in product(range(min(axes, 3)), even):
            others += by(every[:2], f"{text}*offset{axis}", *even[text], ("offset", axis))
    springs = {f"stretch^{power}": [("stretch", 0)] * power for power in (1, 0, 3)}
    springs |= {"stretch_rate": [("stretch_rate", 0)]} if damped else {}
    for axis, text in product(range(axes * elastic), springs):
        along = ("direction", axis)
        others += by(["1", "1/length"], f"{text}*direction{axis}", along, *springs[text])
    return linear + others


def _derived(text: str, derivative: str) -> str:
    text = f"inverse_laplacian({text})" if "I" in derivative else text
    for _ in range(derivative.count("L")):
        text = f"laplacian({text})"
    axes = derivative.strip("IL")
    return f"{f'({text})' if '*' in text else text}_{axes}" if axes else text
