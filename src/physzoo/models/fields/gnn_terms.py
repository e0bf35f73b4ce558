"""The terms that the path of `gnn` chooses from: sources at a node, and messages along an edge."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, partial
from itertools import combinations_with_replacement
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from physzoo.models.fields.gnn_geometry import Layout
from physzoo.system.channels import Angle
from physzoo.system.system import System

if TYPE_CHECKING:
    from physzoo.models.fields.gnn_space import Messages

# weight: the measure of a node under which an antisymmetric message keeps a total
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
NONLINEAR_WEIGHTS = ("1", "conductance/volume", "1/length^2", "1/length")


class Message(NamedTuple):
    name: str
    value: Callable[[Ends], Tensor]  # (edges, batch); it changes sign when the edge is reversed
    weights: tuple[str, ...]


class Ends:
    """The states at the two ends of each edge, taken one way only: (channels, edges, batch)."""

    def __init__(self, space: Messages, z: Tensor) -> None:
        self.space, self.shape = space, z.shape
        self.near, self.far = z.index_select(1, space.near), z.index_select(1, space.far)
        self.gap = self.far - self.near
        if space.facts["absolute"]:
            self.gap = self.gap - space.rest

    @cached_property
    def total(self) -> Tensor:
        return self.far + self.near

    @cached_property
    def bend(self) -> Tensor:
        """The gap between the Laplacians at the two ends: a second round of messages."""
        space = self.space
        here, there = space.bases[4, :, None].chunk(2)
        flows = here * self.gap, -there * self.gap
        laplacian = space.gather(self.gap.new_zeros(self.shape), *flows) * space.free
        return laplacian.index_select(1, space.far) - laplacian.index_select(1, space.near)

    @cached_property
    def spring(self) -> tuple[Tensor, Tensor]:
        """The direction of each link as it is now, and how far it is stretched."""
        space, columns = self.space, self.space.positions
        moved = self.gap[columns] * (space.spread[columns] / space.layout.unit)
        link = moved + space.offsets[: self.gap.shape[1]].T[..., None]
        length = (link.square().sum(0) + 1e-24).sqrt()
        return link / length, length - space.lengths[: len(length), None]


def source_terms(system: System) -> list[tuple[str, Callable[[Messages, Tensor], Tensor]]]:
    """Terms of one node's own state. Partial functions, unlike closures, can go to a worker."""
    names, angles = system.names, system.indices(Angle)
    plain = [c for c in range(system.size) if c not in angles]
    powers: list[tuple[int, ...]] = [(), *((c,) for c in plain)]
    powers += combinations_with_replacement(plain, 2) if len(plain) <= 4 else []
    powers += (
        combinations_with_replacement(plain, 3) if len(plain) <= 2 else [(c,) * 3 for c in plain]
    )
    terms: list[tuple[str, Any]] = [
        ("*".join(names[c] for c in factors) or "1", partial(_product, factors, False))
        for factors in powers
    ]
    terms += [
        ("*".join(["rim", *(names[c] for c in factors)]), partial(_product, factors, True))
        for factors in powers
        if len(factors) < 2
    ]
    for name, phase in (("sin", 0.0), ("cos", math.pi / 2)):
        terms += [(f"{name}({names[c]})", partial(_sine, c, phase)) for c in angles]
    return terms


def _product(factors: tuple[int, ...], on_rim: bool, space: Messages, z: Tensor) -> Tensor:
    values = [z[c] for c in factors] or [torch.ones_like(z[0])]
    return math.prod([*values[1:], *[space.rim] * on_rim], start=values[0])


def _sine(c: int, phase: float, space: Messages, z: Tensor) -> Tensor:
    return (z[c] * space.spread[c] + space.center[c] + phase).sin()


def message_terms(system: System, positions: list[int], layout: Layout) -> list[Message]:
    """Δ is the far end less the near one, and Σ their sum."""
    every, axes, linear, others = tuple(WEIGHTS)[:-1], range(layout.offsets.shape[1]), [], []
    for c, name in enumerate(system.names):
        if c in system.indices(Angle):
            linear.append(Message(f"sin(Δ{name})", partial(_phase, c), every))
            continue
        linear.append(Message(f"Δ{name}", partial(_polynomial, c, 1, 0, None), every))
        others.append(Message(f"Δlaplacian({name})", partial(_bend, c), ("mass/volume", "1")))
        powers = [(f"Δ{name}^3", 3, 0), (f"Δ{name}*Σ{name}", 1, 1), (f"Δ{name}*Σ{name}^2", 1, 2)]
        for text, gap, total in powers:
            others.append(
                Message(text, partial(_polynomial, c, gap, total, None), NONLINEAR_WEIGHTS)
            )
        for axis in axes[:3]:
            for text, gap, total in [("Σ{}", 0, 1), ("Σ{}^2", 0, 2), ("Δ{}^2", 2, 0)]:
                value = partial(_polynomial, c, gap, total, axis)
                others.append(
                    Message(f"{text.format(name)}*offset{axis}", value, NONLINEAR_WEIGHTS[:2])
                )
    rates = {system.index(c.of): i for i, c in enumerate(system.columns) if hasattr(c, "of")}
    for axis in axes if len(positions) > 1 else []:
        for power in (1, 0, 3):
            value = partial(_elastic, axis, power)
            others.append(Message(f"stretch^{power}*direction{axis}", value, ("1", "1/length")))
        if all(column in rates for column in positions):
            value = partial(_dashpot, axis, [rates[column] for column in positions])
            others.append(Message(f"stretch_rate*direction{axis}", value, ("1", "1/length")))
    return linear + others


def _polynomial(c: int, gap: int, total: int, axis: int | None, ends: Ends) -> Tensor:
    factors = [ends.gap[c]] * gap + ([ends.total[c]] * total if total else [])
    if axis is not None:
        factors.append(ends.space.offsets[: ends.gap.shape[1], axis, None])
    return math.prod(factors[1:], start=factors[0])


def _bend(c: int, ends: Ends) -> Tensor:
    return ends.bend[c]


def _phase(c: int, ends: Ends) -> Tensor:
    return (ends.gap[c] * ends.space.spread[c]).sin()


def _elastic(axis: int, power: int, ends: Ends) -> Tensor:
    direction, stretch = ends.spring
    return direction[axis] * stretch**power


def _dashpot(axis: int, rates: list[int], ends: Ends) -> Tensor:
    direction, spread = ends.spring[0], ends.space.spread[rates]
    return direction[axis] * (direction * ends.gap[rates] * (spread / spread.mean())).sum(0)
