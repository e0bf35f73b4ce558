"""`pde`: a sparse partial differential equation, on a grid or a graph.

    x' = Σ weight · term(x) + B u + f

On a grid the terms are products of spectral derivatives; on a graph they are antisymmetric messages
weighted by relative geometry. No weight belongs to a site, so the model runs at other resolutions
and on other graphs. Sites that never move in the data stay exactly where they are. A channel named
in `conserve` changes only by messages and by the inputs. It is nearly exact where the physics is
among its terms, and holds no network for where it is not.

Rudy et al., "Data-driven discovery of partial differential equations" (2017).
"""

from collections.abc import Sequence

from physzoo.errors import PhyszooError
from physzoo.models.fields.field import FieldModel
from physzoo.system.domains import Graph, Grid
from physzoo.system.system import System


class SparsePDE(FieldModel):
    family = "pde"

    def __init__(
        self, system: System, *, conserve: Sequence[str] = (), linear: bool = False
    ) -> None:
        if not isinstance(system.domain, Grid | Graph):
            raise PhyszooError("pde needs a system with domain=Grid(...) or domain=Graph(...).")
        if conserve and isinstance(system.domain, Grid):
            raise PhyszooError("conserve is for graphs. On a grid, wrap the model in Projected.")
        conserve = [conserve] if isinstance(conserve, str) else [*conserve]
        super().__init__(system, conserve=conserve, linear=bool(linear))
