"""The path of `gnn`: messages that are a function of two states times a weight of the geometry.

The weights include the powers of an edge's length and the finite-element conductance over the
node's volume. Those keep their meaning when a mesh is refined, which a learned weight does not.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from physzoo.dynamics.scales import Scales
from physzoo.models.fields.field import Space
from physzoo.models.fields.gnn_geometry import Layout
from physzoo.models.fields.gnn_terms import WEIGHTS, Ends, message_terms, source_terms
from physzoo.numerics.integrators import rk4
from physzoo.system.channels import Position
from physzoo.system.system import System

SMALL = 24  # nodes


class Messages(Space):
    """Inside, fields are (n, nodes, batch), so that an edge reads and writes whole rows."""

    receivers: Tensor  # (2 * edges,)
    senders: Tensor
    offsets: Tensor  # (2 * edges, dimensions)
    lengths: Tensor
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
            "incidence": 1.0 * (np.arange(layout.nodes * (layout.nodes <= SMALL))[:, None] == at),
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
        self.sources, self.messages = (
            source_terms(system),
            message_terms(system, self.positions, layout),
        )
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

    def gather(self, total: Tensor, at_near: Tensor, at_far: Tensor) -> Tensor:
        """`total` (n, nodes, batch) plus what each edge brings to its two ends."""
        if len(self.incidence):  # as a product, a small graph's step compiles
            return total + self.incidence @ torch.cat([at_near, at_far], 1)
        return total.index_add(1, self.near, at_near).index_add_(1, self.far, at_far)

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
        is_held = not bool(self.free.all())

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
                total = self.gather(total, inward, outward)  # type: ignore[arg-type]
            return total * self.free if is_held else total

        return rate
