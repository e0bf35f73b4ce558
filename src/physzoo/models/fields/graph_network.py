"""Learned messages along the edges of a graph, as the right-hand side of an equation.

    x_i' = update(x_i, Σ_j message(x_j - x_i, x_i, x_j, edge_ij))

With `own`, each edge and node also has a few weights of its own, which stand for what differs
among them and was not declared, such as the strength of a line or the mass of a machine.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from physzoo.models.fields.graph_space import GraphSpace
from physzoo.models.fields.network import (
    BOLD,
    CODE,
    HISTORY,
    OWN,
    FieldNetwork,
    Gated,
    Standardised,
    layer,
    padded,
)
from physzoo.models.fields.space import Space


class LinkNetwork(FieldNetwork):
    """A channel that is `conserved` changes by antisymmetric messages alone."""

    extras, is_flow = (HISTORY, OWN), True
    kept: Tensor

    def __init__(
        self,
        space: GraphSpace,
        inputs: int,
        conserved: list[bool],
        angles: Sequence[int],
        width: int,
        depth: int,
    ) -> None:
        super().__init__()
        channels, self.inputs, self.angles = len(conserved), inputs, list(angles)
        self.others = [column for column in range(channels) if column not in angles]
        self.gaps = Standardised(channels + len(angles), False)
        self.nodes = Standardised(space.attributes.shape[1])
        self.links = Standardised(space.link_attributes.shape[1])
        node = inputs + len(angles) + channels + 1 + space.attributes.shape[1] + CODE
        link = space.offsets.shape[1] + 2 + space.link_attributes.shape[1] + CODE
        gaps, self.messages = len(self.gaps.center), 2 * channels + 2
        self.ends = layer(node, 2 * width, 0.1)
        self.gap, self.link = layer(gaps, width), layer(link, width, 0.1)
        self.gates = nn.ModuleList(
            Gated(width, width, width, 0.3) for _ in range(max(depth - 2, 1))
        )
        self.message = layer(width, self.messages, 0.5)
        self.update = Gated(node + self.messages, width, channels, 0)
        self.direct = layer(node + self.messages, channels, 0)
        self.register_buffer("kept", torch.tensor(conserved), persistent=False)
        self.driven = inputs + 1  # a node's own linear terms: one for each input, and a constant
        sizes = (space.layout.count, 1, CODE + 1), (space.layout.nodes, 1, CODE + channels)
        self.own_links, self.own_nodes, self.own_terms = (
            nn.Parameter(torch.zeros(size, dtype=torch.float32))
            for size in (*sizes, (space.layout.nodes, self.driven, channels))
        )

    def forward(self, field: Tensor, space: Space, uses: Collection[str]) -> Tensor:
        assert isinstance(space, GraphSpace)
        field, channels = padded(field, self.inputs).transpose(0, 1).contiguous(), len(self.kept)
        own_links, own_nodes = (
            BOLD * own if OWN in uses else own.new_zeros(count, *own.shape[1:])
            for own, count in ((self.own_links, len(space.near)), (self.own_nodes, len(field)))
        )
        gap = field[space.senders, :, :channels] - field[space.receivers, :, :channels]
        state = field
        if self.angles:
            spread, center = (part.flatten()[self.angles] for part in (space.spread, space.center))
            turn, angles = gap[..., self.angles] * spread, field[..., self.angles] * spread + center
            gap = torch.cat([gap[..., self.others], turn.sin(), 1 - turn.cos()], 2)
            parts = field[..., self.others], angles.cos(), angles.sin(), field[..., channels:]
            state = torch.cat(parts, 2)
        fixed = [1 - space.free[..., 0].T, space.rim > 0, self.nodes(space.attributes)]
        marks = torch.cat([*(mark.float() for mark in fixed), own_nodes[:, 0, :CODE]], 1)
        node = torch.cat([state.float(), marks[:, None].expand(-1, field.shape[1], -1)], 2)
        geometry = [space.offsets, torch.stack([space.lengths, space.bases[1].asinh()], 1)]
        both = torch.cat([self.links(space.link_attributes), own_links[:, 0, :CODE]], 1).repeat(
            2, 1
        )
        link = self.link(torch.cat([*(part.float() for part in geometry), both], 1))

        near, far = self.ends(node).chunk(2, 2)
        hidden = self.gap(self.gaps(gap)) + link[:, None]
        hidden = hidden + near.index_select(0, space.receivers) + far.index_select(0, space.senders)
        for gate in self.gates:
            hidden = hidden + gate(hidden)
        messages = self.message(hidden) * own_links[..., CODE:].exp().repeat(2, 1, 1)

        def summed(values: Tensor) -> Tensor:
            total = values.new_zeros(len(field), *values.shape[1:])
            return total.index_add(0, space.receivers, values)

        seen = torch.cat([node, summed(messages) / 2], 2)
        rate = self.direct(seen) + self.update(seen)
        if OWN in uses:
            straight = field.index_fill(
                2, torch.tensor(self.angles, dtype=torch.long).to(field.device), 0
            )
            straight = nn.functional.pad(straight.float(), (0, 1), value=1.0)
            rate = rate * own_nodes[..., CODE:].exp() + straight @ self.own_terms
        if self.kept.any():
            flux = messages[..., :channels].to(space.measure)
            flux = summed(flux - flux.roll(len(flux) // 2, 0)) / space.measure[..., None]
            rate = torch.where(self.kept, 0.1 * flux, rate)
        return rate.transpose(0, 1)
