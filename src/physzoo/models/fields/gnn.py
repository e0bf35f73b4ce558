"""`gnn`: message passing that steps a state on a graph, or among particles.

    x_i' = Σ_j message(x_i, x_j, geometry_ij) + source(x_i, u)

The messages and the source are learned. With `path`, the known terms of `pde` take the step
first, and the network learns what they leave. Only relative geometry enters, so one model runs on
other graphs. A channel named in `conserve` changes only by antisymmetric messages and by the
inputs: without inputs or held nodes its total is constant to rounding. Nodes that never move in the
data stay exactly where they are.

Pfaff et al., "Learning Mesh-Based Simulation with Graph Networks" (2021).
"""

from collections.abc import Sequence

from physzoo.errors import PhyszooError, require
from physzoo.models.fields.field import FieldModel
from physzoo.models.fields.graph_network import LinkNetwork
from physzoo.models.fields.graph_space import GraphSpace
from physzoo.models.fields.network import FieldNetwork
from physzoo.models.fields.particle_network import PairNetwork
from physzoo.models.layers import whole_number
from physzoo.system.channels import Angle, Momentum, Position, Velocity
from physzoo.system.domains import Graph, Particles
from physzoo.system.system import System


class GraphNetwork(FieldModel):
    family = "gnn"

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
        if not isinstance(system.domain, Graph | Particles):
            raise PhyszooError("gnn needs a system with domain=Graph(...) or Particles(...).")
        if isinstance(system.domain, Particles):
            moving = system.pairs(Velocity)[0]
            if moving not in ([], system.indices(Position)) or system.indices(Angle, Momentum):
                raise PhyszooError(
                    "Particles have Positions, a Velocity for each or for none, and Scalars."
                )
            if conserve or not network:
                raise PhyszooError("Particles need network=True, and take no conserve.")
        super().__init__(
            system,
            width=whole_number(width, "width", 2, 512),
            depth=whole_number(depth, "depth", 1, 32),
            path=path,
            network=network,
            conserve=[conserve] if isinstance(conserve, str) else list(conserve),
        )

    def new_network(self, inputs: int) -> FieldNetwork:
        sizes = self.options["width"], self.options["depth"]
        if isinstance(self.space, GraphSpace):
            angles = self.system.indices(Angle)
            return LinkNetwork(self.space, inputs, self.conserved, angles, *sizes)
        return PairNetwork(self.system, self.space, inputs, *sizes)

    def released_network(self, inputs: int) -> FieldNetwork:
        require("torch_geometric", "fields")
        from physzoo.models.fields.released_gnn import MessageNetwork

        sizes = (
            self.space.get_buffer("offsets").shape[1],
            self.options["width"],
            self.options["depth"],
        )
        return MessageNetwork(inputs, self.conserved, *sizes)
