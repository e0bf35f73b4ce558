"""The message passing, on torch-geometric, that the `gnn` models of 0.2.0 hold."""

from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

from physzoo.models.fields.network import FieldNetwork


class Exchange(MessagePassing):
    """Sums, at each node, a learned function of both ends of its edges and of their geometry.

    An antisymmetric exchange takes from one end what it gives to the other.
    """

    def __init__(self, width: int, geometry: int, outputs: int, antisymmetric: bool) -> None:
        super().__init__(aggr="sum", node_dim=0)
        self.antisymmetric = antisymmetric
        # The first layer acts on nodes, of which there are fewer than edges.
        self.ends, self.edge = nn.Linear(width, 2 * width), nn.Linear(geometry, width, bias=False)
        self.output = nn.Linear(width, outputs, bias=False)

    def forward(self, hidden: Tensor, edges: Tensor, geometry: Tensor) -> Tensor:
        near, far = self.ends(hidden).chunk(2, -1)
        return self.output(self.propagate(edges, near=near, far=far, geometry=geometry))

    def message(self, near_i: Tensor, far_j: Tensor, geometry: Tensor) -> Tensor:
        message = nn.functional.silu(near_i + far_j + self.edge(geometry)[:, None])
        return message - message.roll(len(message) // 2, 0) if self.antisymmetric else message


class MessageNetwork(FieldNetwork):
    """From (batch, nodes, inputs) to (batch, nodes, channels); zero at first.

    A channel that is `conserved` changes by antisymmetric messages alone.
    """

    is_released = True
    kept: Tensor

    def __init__(
        self, inputs: int, conserved: list[bool], dimensions: int, width: int, depth: int
    ) -> None:
        super().__init__()
        channels, geometry = len(conserved), dimensions + 2
        self.encoder = nn.Sequential(nn.Linear(inputs + channels + 1, width), nn.SiLU())
        self.exchanges = nn.ModuleList(
            Exchange(width, geometry, width, False) for _ in range(depth - 1)
        )
        self.updates = nn.ModuleList(nn.Linear(width, width) for _ in range(depth - 1))
        self.flux, self.source = (
            Exchange(width, geometry, channels, True),
            nn.Linear(width, channels),
        )
        for parameter in (self.flux.output.weight, *self.source.parameters()):
            nn.init.zeros_(parameter)
        self.register_buffer("kept", torch.tensor(conserved), persistent=False)

    def forward(self, field: Tensor, space: Any, uses: Any = ()) -> Tensor:
        field = field.float()
        edges, degree = (
            torch.stack([space.senders, space.receivers]),
            space.degree[..., None].float(),
        )
        sizes = torch.stack([space.lengths, space.bases[1].asinh()], 1)
        geometry = torch.cat([space.offsets, sizes], 1).float()
        marks = torch.cat([space.free[..., 0].T, space.rim > 0], 1).to(field)
        hidden = self.encoder(
            torch.cat([field, marks.expand(len(field), -1, -1)], 2).transpose(0, 1)
        )
        for exchange, update in zip(self.exchanges, self.updates):
            hidden = hidden + nn.functional.silu(
                update(hidden) + exchange(hidden, edges, geometry) / degree
            )
        flux = self.flux(hidden, edges, geometry).to(space.measure) / space.measure[..., None]
        return (flux + self.source(hidden) * ~self.kept).transpose(0, 1)
