"""The neighbours of particles, which follow their present positions."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from physzoo.dynamics.scales import Scales
from physzoo.dynamics.state import per_sample
from physzoo.models.fields.space import Space, stacked
from physzoo.sparse.field_terms import FieldTerm
from physzoo.system.channels import Position
from physzoo.system.domains import Particles
from physzoo.system.system import System

FEW = 48  # particles, among which a table of all distances is quicker than a tree


class ParticleSpace(Space):
    """Its only term is the constant. `facts["cutoff"]` is the reach of a particle."""

    spread: Tensor  # (channels,)
    center: Tensor
    box: Tensor  # (axes,), or empty

    def __init__(
        self, system: System, particles: Particles, scales: Scales, facts: dict[str, Any]
    ) -> None:
        super().__init__([FieldTerm("1", "", ())])
        self.facts, self.positions = facts, system.indices(Position)
        facts.setdefault("cutoff", 1.0)
        self.keep(
            attributes=stacked(particles.attributes, particles.sites),
            spread=scales.spread,
            center=scales.center,
            box=np.array(particles.box or ()),
        )

    def columns(self, z: Tensor) -> Tensor:
        return torch.ones_like(z[..., :1])

    def integrate(self, z: Tensor, weights: Tensor, force: Tensor, h: Tensor, parts: int) -> Tensor:
        return z + per_sample(h, z) * (force + weights[0])

    def smooth(self, field: Tensor, level: int) -> Tensor:
        return field

    def held(self, still: Tensor) -> Tensor:
        """A particle that lay still may yet be struck."""
        return still.all(0).expand_as(still)

    def shortest(self, offsets: Tensor) -> Tensor:
        """Offsets (..., axes) to the nearest image in a periodic box."""
        return offsets - self.box * (offsets / self.box).round() if len(self.box) else offsets

    @torch.no_grad()
    def pairs(self, places: Tensor, reach: float) -> tuple[Tensor, Tensor]:
        """Each pair within `reach` once, as flat indices into `places` (batch, particles, axes)."""
        count = places.shape[1]
        if count <= FEW:
            near, far = torch.triu_indices(count, count, 1, device=places.device)
            squares = self.shortest(places[:, near] - places[:, far]).square().sum(2)
            sample, pair = (squares < reach**2).nonzero().T
            return near[pair] + count * sample, far[pair] + count * sample
        from scipy.spatial import KDTree

        points = places.nan_to_num(0, 0, 0).clamp(-1e100, 1e100).numpy(force=True)
        box = self.box.numpy(force=True) if len(self.box) else None
        trees = (KDTree(each if box is None else each % box % box, boxsize=box) for each in points)
        found = [
            tree.query_pairs(reach, output_type="ndarray") + count * i
            for i, tree in enumerate(trees)
        ]
        near, far = torch.from_numpy(np.concatenate(found)).to(places.device).T
        return near, far
