"""The terms of a sparse PDE on a graph: functions of two states, times a weight of the geometry.

The weights include the powers of an edge's length and the finite-element conductance over the
node's volume. Those keep their meaning when a mesh is refined, which a learned weight does not.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.scales import Scales
from physzoo.models.fields.graph_layout import Layout
from physzoo.models.fields.space import Space, stacked
from physzoo.numerics.integrators import rk4
from physzoo.sparse.field_terms import WEIGHTS, Factor, edge_terms, node_terms
from physzoo.system.channels import Momentum, Position, Velocity
from physzoo.system.domains import Graph
from physzoo.system.system import System

SMALL = 24  # nodes
MIMIC = 4.0  # times what another term must explain


class GraphSpace(Space):
    """Inside, fields are (n, nodes, batch), so that an edge reads and writes whole rows."""

    receivers: Tensor  # (2 * edges,)
    senders: Tensor
    offsets: Tensor  # (2 * edges, dimensions)
    lengths: Tensor
    link_attributes: Tensor  # (edges, n)
    incidence: Tensor  # (nodes, 2 * edges); empty for a large graph
    bases: Tensor  # (weights, 2 * edges)
    rest: Tensor  # (channels, edges, 1): the gap between two positions that lie on the graph's
    spread: Tensor  # (channels, 1, 1)
    center: Tensor
    free: Tensor  # (channels, nodes, 1)
    rim: Tensor  # (nodes, 1): boundary length over volume
    degree: Tensor  # (nodes, 1)
    measure: Tensor  # (nodes, 1): each node's share in a conserved total

    def __init__(
        self, system: System, graph: Graph, scales: Scales, free: Tensor, facts: dict[str, Any]
    ) -> None:
        layout, axes = Layout(graph, facts.get("length")), graph.positions.shape[1]
        for name, value in {"length": layout.unit, "absolute": False, "measure": "nodes"}.items():
            facts.setdefault(name, value)
        positions = system.indices(Position) if len(system.indices(Position)) == axes else []
        rates = dict(zip(*system.pairs(Velocity, Momentum)))
        is_damped = all(column in rates for column in positions)
        super().__init__(
            node_terms(system) + edge_terms(system, axes, len(positions) > 1, is_damped)
        )
        self.graph, self.layout, self.facts, at = graph, layout, facts, layout.receivers
        self.positions, self.rates = positions, [rates[c] for c in positions if is_damped]
        spread, rest = scales.spread.cpu().numpy(), np.zeros((system.size, layout.count, 1))
        for axis, column in enumerate(self.positions):
            rest[column, :, 0] = layout.offsets[: layout.count, axis] * layout.unit / spread[column]
        d, w, degree = layout.lengths, layout.conductance, layout.degree[at]
        bases = [d**0, w / layout.volume[at], d**-2, 1 / d, w / layout.cell[at], 1 / degree]
        self.keep(
            attributes=stacked(graph.attributes, graph.sites),
            link_attributes=stacked(graph.link_attributes, (layout.count,)),
            receivers=at,
            senders=layout.senders,
            offsets=layout.offsets,
            lengths=d,
            bases=np.stack([*bases, d**-2 / degree, w, d, layout.mass / layout.volume[at]]),
            rest=rest,
            incidence=1.0 * (np.arange(layout.nodes * (layout.nodes <= SMALL))[:, None] == at),
            spread=spread[:, None, None],
            center=scales.center[:, None, None],
            free=free.T[..., None],
            rim=(layout.rim / layout.volume)[:, None],
            degree=layout.degree[:, None],
            measure=layout.volume[:, None] ** (facts["measure"] == "volume"),
        )

    def adapt(self, data: Trajectories, conserved: list[bool]) -> None:
        """Find out whether positions are places or displacements, and how a total counts nodes."""
        runs, layout = data.filled().x, self.layout
        if self.positions and layout.count:
            mean = np.concatenate(runs)[..., self.positions].mean(0)
            gaps = (mean[layout.senders] - mean[layout.receivers]) / layout.unit
            self.facts["absolute"] = bool(np.abs(gaps - layout.offsets).sum() < np.abs(gaps).sum())
        changes = np.concatenate([np.diff(run, axis=0) for run in runs])
        changes = (changes / self.spread.flatten().cpu().numpy())[..., conserved]
        by_volume = np.abs(layout.volume @ changes).sum() / layout.volume.mean()
        self.facts["measure"] = "volume" if by_volume < np.abs(changes.sum(1)).sum() else "nodes"

    @property
    def near(self) -> Tensor:
        return self.receivers[: self.layout.count]

    @property
    def far(self) -> Tensor:
        return self.senders[: self.layout.count]

    def gather(self, total: Tensor, at_near: Tensor, at_far: Tensor) -> Tensor:
        """`total` (n, nodes, batch) plus what each edge brings to its two ends."""
        if len(self.incidence):  # as a product, a small graph's step compiles
            return total + self.incidence @ torch.cat([at_near, at_far], 1)
        return total.index_add(1, self.near, at_near).index_add_(1, self.far, at_far)

    def conserving(self) -> list[bool]:
        """Which terms keep the total of the channel that they drive."""
        return [WEIGHTS.get(term.outer) == self.facts["measure"] for term in self.terms]

    def prices(self) -> np.ndarray:
        """On one mesh, a message without a volume mimics one with; on a finer mesh it does not."""
        is_mimic = [term.outer == "conductance" and self.layout.is_mesh for term in self.terms]
        return np.where(is_mimic, MIMIC, 1.0)

    def columns(self, z: Tensor) -> Tensor:
        z = z.permute(2, 1, 0).contiguous()
        product, columns = Products(self, z), []
        for _, weight, factors in self.terms:
            value = product(factors)
            if weight:
                both = torch.cat([value, -value]) * self.basis(weight)
                value = torch.zeros_like(z[0]).index_add_(0, self.receivers, both)
            columns.append(value.expand_as(z[0]))
        return torch.stack(columns).permute(2, 1, 0).contiguous()

    def integrate(self, z: Tensor, weights: Tensor, force: Tensor, h: Tensor, parts: int) -> Tensor:
        z, h = z.permute(2, 1, 0).contiguous(), h / parts
        rate = self._rate(weights, force.permute(2, 1, 0).contiguous() + weights[0, :, None, None])
        for _ in range(parts):
            z = rk4(lambda z, _: rate(z), z, None, h)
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
            places = z.new_tensor(self.graph.positions.T[..., None])
            z[self.positions] = (places - self.center[self.positions]) / self.spread[self.positions]
        rate, growths = self._rate(weights, torch.zeros_like(z)), []
        rest, probe = rate(z), torch.arange(z.numel()).to(z).square().sin().view_as(z) * self.free
        for _ in range(24):
            probe = (rate(z + 1e-5 * probe / probe.norm().clamp(min=1e-30)) - rest) * 1e5
            growths.append(float(probe.norm()))
        return float(np.nan_to_num(math.prod(growths[-4:]) ** 0.25))

    def basis(self, weight: str) -> Tensor:
        return self.bases[list(WEIGHTS).index(weight), :, None]

    def _rate(self, weights: Tensor, force: Tensor) -> Callable[[Tensor], Tensor]:
        sources: dict[tuple[Factor, ...], Tensor] = {}
        gains: dict[tuple[Factor, ...], Any] = {}  # of a message, for each channel and edge
        for index in np.flatnonzero(weights.any(1).tolist()[1:]).tolist():
            (_, weight, factors), row = self.terms[index + 1], weights[index + 1, :, None, None]
            if weight:
                gains[factors] = gains.get(factors, 0) + row * self.basis(weight)
            else:
                sources[factors] = row
        count, is_held = self.layout.count, not bool(self.free.all())
        halves = [(factors, g[:, :count], -g[:, count:]) for factors, g in gains.items()]

        def rate(z: Tensor) -> Tensor:
            total, product = force, Products(self, z)
            for factors, row in sources.items():
                total = total.addcmul(row, product(factors))
            inward = outward = z.new_zeros(())
            for factors, here, there in halves:
                value = product(factors)
                inward, outward = inward.addcmul(here, value), outward.addcmul(there, value)
            total = self.gather(total, inward, outward) if halves else total
            return total * self.free if is_held else total

        return rate


class Products:
    """The factors of terms at `z`: (n, nodes, batch), or (n, edges, batch) with edges one way."""

    def __init__(self, space: GraphSpace, z: Tensor) -> None:
        self.space, self.z, self.known = space, z, {"value": z}

    def __call__(self, factors: tuple[Factor, ...]) -> Tensor:
        values = [self[name][index] for name, index in factors] or [torch.ones_like(self.z[0])]
        return math.prod(values[1:], start=values[0])

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.known:
            self.known[name] = self._computed(name, self.space, self.z)
        return self.known[name]

    def _computed(self, name: str, space: GraphSpace, z: Tensor) -> Tensor:
        count = space.layout.count
        match name:
            case "rim":
                return space.rim[None]
            case "sin" | "cos":
                angles = z * space.spread + space.center
                return angles.sin() if name == "sin" else angles.cos()
            case "near" | "far":
                return z.index_select(1, space.near if name == "near" else space.far)
            case "gap":
                gap = self["far"] - self["near"]
                return gap - space.rest if space.facts["absolute"] else gap
            case "total":
                return self["far"] + self["near"]
            case "sin_gap":
                return (self["gap"] * space.spread).sin()
            case "bend":  # the gap between the Laplacians at the ends: a second round of messages
                here, there = space.basis("conductance/cell").chunk(2)
                flows = here * self["gap"], -there * self["gap"]
                laplacian = space.gather(torch.zeros_like(z), *flows) * space.free
                return laplacian.index_select(1, space.far) - laplacian.index_select(1, space.near)
            case "offset":
                return space.offsets[:count].T[..., None]
            case "link":
                moved = self["gap"] * (space.spread / space.layout.unit)
                return moved[space.positions] + self["offset"]
            case "length":
                return (self["link"].square().sum(0, keepdim=True) + 1e-24).sqrt()
            case "direction":
                return self["link"] / self["length"]
            case "stretch":
                return self["length"] - space.lengths[:count, None]
        spread = space.spread[space.rates]  # what is left is the rate of stretch
        speeds = self["gap"][space.rates] * (spread / spread.mean())
        return (self["direction"] * speeds).sum(0, keepdim=True)
