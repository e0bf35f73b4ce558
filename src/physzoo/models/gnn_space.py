"""The path of `gnn`: messages that are a function of two states times a weight of the geometry.

The weights include the powers of an edge's length and the finite-element conductance over the
node's volume. Those keep their meaning when a mesh is refined, which a learned weight does not.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from physzoo.dynamics.scales import Scales
from physzoo.models.field import Space
from physzoo.models.gnn_geometry import Layout
from physzoo.system.channels import Angle, Position
from physzoo.system.system import System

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
    value: Callable[["Ends"], Tensor]  # (edges, batch); it changes sign when the edge is reversed
    weights: tuple[str, ...]


class Ends:
    """The states at the two ends of each edge, taken one way only: (channels, edges, batch)."""

    def __init__(self, space: "Messages", z: Tensor) -> None:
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
        flux = torch.cat([self.gap, -self.gap], 1) * space.bases[4, :, None]
        laplacian = self.gap.new_zeros(self.shape).index_add_(1, space.receivers, flux) * space.free
        return laplacian.index_select(1, space.far) - laplacian.index_select(1, space.near)

    @cached_property
    def spring(self) -> tuple[Tensor, Tensor]:
        """The direction of each link as it is now, and how far it is stretched."""
        space, columns = self.space, self.space.positions
        moved = self.gap[columns] * (space.spread[columns] / space.layout.unit)
        link = moved + space.offsets[: self.gap.shape[1]].T[..., None]
        length = (link.square().sum(0) + 1e-24).sqrt()
        return link / length, length - space.lengths[: len(length), None]


class Messages(Space):
    """Inside, fields are (n, nodes, batch), so that an edge reads and writes whole rows."""

    receivers: Tensor  # (2 * edges,)
    senders: Tensor
    offsets: Tensor  # (2 * edges, dimensions)
    lengths: Tensor
    bases: Tensor  # (weights, 2 * edges)
    rest: Tensor  # (channels, edges, 1): the gap between two positions that lie on the graph's
    spread: Tensor  # (channels, 1, 1)
    center: Tensor
    free: Tensor  # (channels, nodes, 1)
    rim: Tensor  # (nodes, 1): boundary length over volume
    degree: Tensor  # (nodes, 1)
    measure: Tensor  # (nodes, 1): each node's share in a conserved total

    def __init__(
        self, system: System, layout: Layout, scales: Scales, free: Tensor, facts: dict[str, Any]
    ) -> None:
        super().__init__()
        self.system, self.layout, self.facts = system, layout, facts
        self.positions, at = system.indices(Position), layout.receivers
        if len(self.positions) != layout.offsets.shape[1]:
            self.positions = []
        spread, rest = scales.spread.cpu().numpy(), np.zeros((system.size, layout.count, 1))
        for axis, column in enumerate(self.positions):
            rest[column, :, 0] = layout.offsets[: layout.count, axis] * layout.unit / spread[column]
        d, w, degree = layout.lengths, layout.conductance, layout.degree[at]
        bases = [d**0, w / layout.volume[at], d**-2, 1 / d, w / layout.cell[at], 1 / degree]
        buffers = {
            "receivers": at,
            "senders": layout.senders,
            "offsets": layout.offsets,
            "lengths": d,
            "bases": np.stack([*bases, d**-2 / degree, w, d, layout.mass / layout.volume[at]]),
            "rest": rest,
            "spread": spread[:, None, None],
            "center": scales.center[:, None, None],
            "free": free.T[..., None],
            "rim": (layout.rim / layout.volume)[:, None],
            "degree": layout.degree[:, None],
            "measure": layout.volume[:, None] ** (facts["measure"] == "volume"),
        }
        for name, values in buffers.items():
            self.register_buffer(
                name, torch.as_tensor(values).clone().contiguous(), persistent=False
            )
        self.sources, self.messages = _sources(system), _messages(system, self.positions, layout)
        self.edge_terms = [
            (m, w) for m, message in enumerate(self.messages) for w in message.weights
        ]
        self.names = [name for name, _ in self.sources]
        self.names += [f"{self.messages[m].name} by {weight}" for m, weight in self.edge_terms]

    @property
    def near(self) -> Tensor:
        return self.receivers[: self.layout.count]

    @property
    def far(self) -> Tensor:
        return self.senders[: self.layout.count]

    def conserving(self) -> list[bool]:
        """Which terms keep the total of the channel that they drive."""
        edges = [WEIGHTS[weight] == self.facts["measure"] for _, weight in self.edge_terms]
        return [False] * len(self.sources) + edges

    def columns(self, z: Tensor) -> Tensor:
        z = z.permute(2, 1, 0).contiguous()
        ends, columns = Ends(self, z), [source(self, z) for _, source in self.sources]
        for message in self.messages:
            value = message.value(ends)
            both = torch.cat([value, -value])
            for weight in message.weights:
                weighted = both * self.bases[list(WEIGHTS).index(weight), :, None]
                columns.append(torch.zeros_like(z[0]).index_add_(0, self.receivers, weighted))
        return torch.stack(columns).permute(2, 1, 0).contiguous()

    def integrate(self, z: Tensor, weights: Tensor, force: Tensor, h: Tensor, parts: int) -> Tensor:
        z, h = z.permute(2, 1, 0).contiguous(), h / parts
        rate = self._rate(weights, force.permute(2, 1, 0).contiguous() + weights[0, :, None, None])
        half, sixth = h / 2, h / 6
        for _ in range(parts):
            a = rate(z)
            b = rate(z.addcmul(half, a))
            c = rate(z.addcmul(half, b))
            z = z.addcmul(sixth, (a + rate(z.addcmul(h, c))).add(b + c, alpha=2))
        return z.permute(2, 1, 0)

    def smooth(self, field: Tensor, level: int) -> Tensor:
        values = field.transpose(0, 1).flatten(1)
        size = (self.layout.nodes,) * 2
        edges, shares = (
            torch.stack([self.receivers, self.senders]),
            0.5 / self.degree[self.receivers, 0],
        )
        average = torch.sparse_coo_tensor(edges, shares, size, check_invariants=False).coalesce()
        for _ in range(4**level // 2):
            values = torch.sparse.addmm(values, average, values, beta=0.5)
        return values.view(-1, len(field), field.shape[2]).transpose(0, 1).contiguous()

    @torch.no_grad()
    def stiffness(self, weights: Tensor) -> float:
        """The spectral radius about the rest state, by power iteration."""
        z = torch.zeros_like(self.free)
        if self.facts["absolute"]:
            places = z.new_tensor(self.system.domain.positions.T[..., None])  # type: ignore[union-attr]
            z[self.positions] = (places - self.center[self.positions]) / self.spread[self.positions]
        rate, growths = self._rate(weights, torch.zeros_like(z)), []
        rest, probe = rate(z), torch.arange(z.numel()).to(z).square().sin().view_as(z) * self.free
        for _ in range(24):
            probe = (rate(z + 1e-5 * probe / probe.norm().clamp(min=1e-30)) - rest) * 1e5
            growths.append(float(probe.norm()))
        return float(np.nan_to_num(math.prod(growths[-4:]) ** 0.25))

    def _rate(self, weights: Tensor, force: Tensor) -> Callable[[Tensor], Tensor]:
        used, first, count = weights.any(1).tolist(), len(self.sources), self.layout.count
        sources = [
            (source, weights[index, :, None, None])
            for index, (_, source) in enumerate(self.sources)
            if index and used[index]
        ]
        gains: dict[int, Any] = {}  # of a message, for each channel and edge
        for index, (m, weight) in enumerate(self.edge_terms, first):
            if used[index]:
                basis = self.bases[list(WEIGHTS).index(weight), :, None]
                gains[m] = gains.get(m, 0) + weights[index, :, None, None] * basis
        halves = [(self.messages[m].value, g[:, :count], -g[:, count:]) for m, g in gains.items()]
        near, far, is_held = self.near, self.far, not bool(self.free.all())

        def rate(z: Tensor) -> Tensor:
            total = force
            for source, weight in sources:
                total = total.addcmul(weight, source(self, z))
            if halves:
                ends, inward, outward = Ends(self, z), None, None
                for message, here, there in halves:
                    value = message(ends)
                    inward = here * value if inward is None else inward.addcmul(here, value)
                    outward = there * value if outward is None else outward.addcmul(there, value)
                total = total.index_add(1, near, inward).index_add_(1, far, outward)  # type: ignore[arg-type]
            return total * self.free if is_held else total

        return rate


def _sources(system: System) -> list[tuple[str, Callable[[Messages, Tensor], Tensor]]]:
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


def _messages(system: System, positions: list[int], layout: Layout) -> list[Message]:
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
