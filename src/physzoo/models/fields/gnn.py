"""`gnn`: message passing that steps a state on a mesh, or on particles and links.

    x_i' = Σ_j message(x_i, x_j, geometry_ij) + source(x_i, u)

The messages and the source are learned. Unless `path=False`, the known terms of `pde` take the step
first, and the network learns what they leave. Only relative geometry enters, so one model runs on
other graphs. A channel named in `conserve` changes only by antisymmetric messages and by the
inputs: without inputs or held nodes its total is constant to rounding. Nodes that never move in the
data stay exactly where they are.

Pfaff et al., "Learning Mesh-Based Simulation with Graph Networks" (2021).
"""

from collections.abc import Sequence

from torch import nn

from physzoo.errors import PhyszooError, require
from physzoo.models.fields.field import FieldModel
from physzoo.models.fields.graph_space import GraphSpace
from physzoo.models.layers import whole_number
from physzoo.system.domains import Graph
from physzoo.system.system import System


class GraphNetwork(FieldModel):
    family = "gnn"
    space: GraphSpace

    def __init__(
        self,
        system: System,
        *,
        width: int = 24,
        depth: int = 3,
        conserve: Sequence[str] = (),
        path: bool = True,
        network: bool | str = True,
    ) -> None:
        if not isinstance(system.domain, Graph):
            raise PhyszooError("gnn needs a system with domain=Graph(edges, positions).")
        super().__init__(
            system,
            width=whole_number(width, "width", 2, 512),
            depth=whole_number(depth, "depth", 1, 32),
            path=path,
            network=network,
            conserve=[conserve] if isinstance(conserve, str) else list(conserve),
        )

    def new_network(self, inputs: int) -> nn.Module:
        require("torch_geometric", "fields")
        from physzoo.models.fields.gnn_network import MessageNetwork

        sizes = self.space.offsets.shape[1], self.options["width"], self.options["depth"]
        return MessageNetwork(inputs, self.conserved, *sizes)
