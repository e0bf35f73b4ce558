"""`gnn`: message passing that steps a state on a mesh, or on particles and links.

    x_i' = Σ_j weight(geometry_ij) · message(x_i, x_j) + source(x_i) + B_i u

A sparse set of such terms takes the step, and a learned message-passing network adds what they
leave. Only relative geometry enters, so one model runs on other graphs. A channel named in
`conserve` changes only by antisymmetric messages and by the inputs: without inputs or held nodes
its total is constant to rounding. Nodes that never move in the data stay exactly where they are.

Pfaff et al., "Learning Mesh-Based Simulation with Graph Networks" (2021).
"""

import math
import warnings
from collections.abc import Sequence
from typing import Self, cast

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor, nn

from physzoo.data.trajectories import Trajectories
from physzoo.errors import FitWarning, PhyszooError, require
from physzoo.models.fields.field import FieldModel
from physzoo.models.fields.gnn_geometry import Layout
from physzoo.models.fields.gnn_space import Messages
from physzoo.numerics.adam import Plan
from physzoo.system.channels import Quaternion
from physzoo.system.domains import Graph
from physzoo.system.system import System

MAX_PARTS = 10_000


class GraphNetwork(FieldModel):
    family = "gnn"
    space: Messages

    def __init__(
        self,
        system: System,
        *,
        width: int = 24,
        depth: int = 3,
        conserve: Sequence[str] = (),
        path: bool = True,
        network: bool | str = "auto",
    ) -> None:
        if not isinstance(system.domain, Graph):
            raise PhyszooError("gnn needs a system with domain=Graph(edges, positions).")
        if system.indices(Quaternion):
            raise PhyszooError("gnn has no messages for a quaternion. Declare four Scalars.")
        conserve = [conserve] if isinstance(conserve, str) else list(conserve)
        options = {"width": width, "depth": depth, "path": path, "network": network}
        super().__init__(system, **options, conserve=conserve)
        columns = [system.index(name) for name in conserve]
        self.conserved = [column in columns for column in range(system.size)]

    @property
    def graph(self) -> Graph:
        return cast(Graph, self.system.domain)

    def new_space(self) -> Messages:
        layout = Layout(self.graph, self.facts.get("length"))
        for name, value in {"length": layout.unit, "absolute": False, "measure": "nodes"}.items():
            self.facts.setdefault(name, value)
        return Messages(self.system, layout, self.scales, self.free, self.facts)

    def new_network(self, inputs: int) -> nn.Module:
        require("torch_geometric", "fields")
        from physzoo.models.fields.gnn_network import MessageNetwork

        sizes = self.graph.positions.shape[1], self.options["width"], self.options["depth"]
        return MessageNetwork(inputs, self.conserved, *sizes)

    def plan(self) -> Plan:
        size = int(np.clip(2048 // max(self.space.layout.count, 1), 2, 128))
        few = max(2, size // 2)
        return Plan(((1, 0.85, size), (4, 0.12, few), (12, 0.03, few)), updates=1500, rate=8e-3)

    def adapt(self, data: Trajectories) -> None:
        super().adapt(data)
        if data.system.domain != self.graph:
            return
        x, layout, columns = (
            np.concatenate(data.filled().x),
            self.space.layout,
            self.space.positions,
        )
        if columns and layout.count:  # are these places, or displacements from the graph's own?
            mean = x[..., columns].mean(0)
            gaps = (mean[layout.senders] - mean[layout.receivers]) / layout.unit
            self.facts["absolute"] = bool(
                np.abs(gaps - layout.offsets).mean() < np.abs(gaps).mean()
            )
        if any(self.conserved):
            changes = np.concatenate([np.diff(run, axis=0) for run in data.filled().x])
            changes = (changes / self.scales.spread.cpu().numpy())[..., self.conserved]
            by_volume = np.abs(layout.volume @ changes).mean() / layout.volume.mean()
            self.facts["measure"] = (
                "volume" if by_volume < np.abs(changes.sum(1)).mean() else "nodes"
            )
        self.lay_out()

    def allowed(self) -> Tensor:
        allowed = super().allowed()
        allowed[:, self.conserved] &= allowed.new_tensor(self.space.conserving())[:, None]
        return allowed

    def admissible(self, change: Tensor) -> Tensor:
        if any(self.conserved):
            measure = self.space.measure
            change = change - (change * measure).sum(
                1, keepdim=True
            ) / measure.sum() * change.new_tensor(self.conserved)
        return change * self.free

    def carry_to(self, other: Self) -> None:
        """Give loads and held nodes to the nodes that lie alike in the other graph's bounding box.

        The linear correction belongs to this graph, and is left behind.
        """
        old, new = self.space.layout, other.space.layout
        if new.offsets.shape[1] != old.offsets.shape[1]:
            raise PhyszooError(
                f"This model learned positions of {old.offsets.shape[1]} dimensions."
            )
        terms = " ".join(term for terms in self.terms().values() for term in terms)
        if old.is_mesh != new.is_mesh and "conductance" in terms:
            kinds = ["a graph that is no triangle mesh", "a triangle mesh"]
            raise PhyszooError(
                f"This model learned {kinds[old.is_mesh]} and cannot run on {kinds[new.is_mesh]}."
            )
        if (nodes := self.graph.renumbering(other.graph)) is not None:
            for name in ("probes", "responses", "loads", "free"):
                getattr(other, name).data = getattr(self, name)[..., nodes, :].clone()
        else:
            if len(self.responses):
                warnings.warn(
                    "Part of what this model learned belongs to its own graph, such as links of "
                    "unequal strength, and is left behind. Fit it on runs of the new graph.",
                    FitWarning,
                    stacklevel=3,
                )
            other.loads.copy_(self._carried_loads(other))
            other.free = self._carried_free(other)
        other.lay_out()
        mine, theirs = (model.space.stiffness(model.weights) for model in (self, other))
        parts = max(theirs / 2, self.facts["parts"] * theirs / max(mine, 1e-12), 1)
        if parts > MAX_PARTS:
            raise PhyszooError(
                f"This graph takes {parts:.0f} parts to a step, over the limit of {MAX_PARTS}: "
                "it has edges far shorter than the model learned from. Check its unit of length."
            )
        other.facts["parts"] = math.ceil(parts - 1e-6) if mine else self.facts["parts"]

    def _carried_loads(self, other: Self) -> Tensor:
        """A load on one or two nodes of a linkage stays on as many. Any other is a field."""
        here, there = (_in_unit_box(model.graph.positions) for model in (self, other))
        count = min(len(here), here.shape[1] + 1)
        distances, nearest = KDTree(here).query(there, range(1, count + 1))
        shares = self.tensor((distances + 1e-9) ** -2.0)
        spread = (self.loads[:, nearest] * (shares / shares.sum(1, keepdim=True))[..., None]).sum(2)
        if self.space.layout.is_mesh:
            return spread
        energy = self.loads.square().sum(2)
        is_point = energy.topk(min(2, len(here))).values.sum(1) > 0.9 * energy.sum(1)
        moved = torch.zeros_like(spread).index_add_(1, self._counterparts(other), self.loads)
        return torch.where(is_point[:, None, None], moved, spread)

    def _carried_free(self, other: Self) -> Tensor:
        """On a mesh, a held boundary becomes the other mesh's boundary."""
        old, new, free = self.space.layout, other.space.layout, torch.ones_like(other.free)
        if not old.is_mesh:
            marks = torch.zeros_like(free).index_add_(0, self._counterparts(other), 1 - self.free)
            return free * (marks == 0) * self.free.any(0)
        here, there = (_in_unit_box(model.graph.positions) for model in (self, other))
        for mine, theirs in ((old.rim > 0, new.rim > 0), (old.rim == 0, new.rim == 0)):
            if mine.any():
                nearest = np.flatnonzero(mine)[KDTree(here[mine]).query(there[theirs])[1]]
                free[torch.as_tensor(theirs)] = self.free[torch.as_tensor(nearest)]
        return free

    def _counterparts(self, other: Self) -> Tensor:
        """For each node, the other graph's that is as many links from the box's nearer side."""
        here, there = self.graph.positions, other.graph.positions
        ratio = np.median(other.space.layout.lengths) / np.median(self.space.layout.lengths)
        places = np.where(
            _in_unit_box(here) <= 0.5,
            there.min(0) + ratio * (here - here.min(0)),
            there.max(0) + ratio * (here - here.max(0)),
        )
        return torch.as_tensor(KDTree(there).query(places)[1], device=self.free.device)


def _in_unit_box(positions: np.ndarray) -> np.ndarray:
    sides = np.ptp(positions, axis=0)
    return (positions - positions.min(0)) / np.where(sides > 0, sides, 1)
