"""Message passing for steady fields, in which every node depends on every other.

Each layer sends antisymmetric messages and lets them diffuse to rest, by a sparse solve with the
graph's Laplacian. So it reaches across the whole mesh, and means the same on a finer one.
After Sharp et al., "DiffusionNet: Discretization Agnostic Learning on Surfaces" (2022).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.sparse import coo_matrix, diags
from scipy.sparse.linalg import splu
from torch import Tensor, nn

from physzoo.models.fields.graph_layout import Layout
from physzoo.system.domains import Graph

STIFFNESS = 15.0  # about the lowest eigenvalue of the Laplacian on a held shape of unit size
SIGNALS = 6  # that each layer diffuses in each of two ways


class Meshes:
    """Graphs side by side. Diffusion is either pinned at the `held` nodes, or free and damped."""

    def __init__(self, graphs: Sequence[Graph], unit: float, held: np.ndarray | None) -> None:
        firsts = np.cumsum([0, *(len(graph.positions) for graph in graphs)])
        edges = np.concatenate([graph.edges + first for graph, first in zip(graphs, firsts)])
        layout = Layout(Graph(edges, np.concatenate([graph.positions for graph in graphs])), unit)
        moves = 1.0 - (layout.rim > 0 if held is None else held)
        links = coo_matrix(
            (layout.conductance, (layout.receivers, layout.senders)), (layout.nodes,) * 2
        )
        laplacian = (diags(layout.gather(layout.conductance)) - links) / STIFFNESS
        pinned = diags(moves) @ laplacian @ diags(moves) + diags(1e-3 * layout.volume + 1 - moves)
        self.solvers = [splu(m.tocsc()) for m in (pinned, laplacian + diags(layout.volume))]
        one_way = slice(layout.count)
        self.near, self.far = map(
            torch.tensor, (layout.receivers[one_way], layout.senders[one_way])
        )
        self.offsets = torch.tensor(layout.offsets[one_way], dtype=torch.float32)
        self.conductance, self.volume, self.moves = (
            torch.tensor(values[:, None], dtype=torch.float32)
            for values in (layout.conductance[one_way] / STIFFNESS, layout.volume, moves)
        )

    def diffuse(self, sources: Tensor) -> Tensor:
        pinned, free = sources.chunk(2, 1)
        parts = zip((pinned * self.moves, free), self.solvers)
        return torch.cat([_Solve.apply(part, solver) for part, solver in parts], 1)


class _Solve(torch.autograd.Function):
    """The matrix is symmetric, so the gradient takes the same solve."""

    @staticmethod
    def forward(context: Any, right: Tensor, solver: Any) -> Tensor:
        context.solver = solver
        return torch.from_numpy(solver.solve(right.detach().double().numpy())).to(right)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _Solve.apply(gradient, context.solver), None


class SteadyNetwork(nn.Module):
    """From (nodes, inputs) to (nodes, outputs)."""

    def __init__(self, inputs: int, outputs: int, dimensions: int, width: int, depth: int) -> None:
        super().__init__()
        count = 2 * SIGNALS
        self.encoder = _perceptron(inputs, width, width)
        self.senders = nn.ModuleList(
            nn.Linear(width, (3 + dimensions) * count) for _ in range(depth)
        )
        self.updates = nn.ModuleList(_perceptron(width + count, width, width) for _ in range(depth))
        self.decoder = nn.Linear(width + depth * count, outputs)

    def forward(self, field: Tensor, meshes: Meshes) -> Tensor:
        hidden, spread = self.encoder(field), []
        for sender, update in zip(self.senders, self.updates):
            sent = sender(hidden).unflatten(1, (-1, 2 * SIGNALS))
            near, far = (sent[:, 1:].index_select(0, ends) for ends in (meshes.near, meshes.far))
            mean = (near[:, 1:] + far[:, 1:]) / 2
            # Down a gradient with a learned conductivity, and along a learned velocity.
            carried = (mean[:, 1:] * meshes.offsets[..., None]).sum(1)
            flux = meshes.conductance * (mean[:, 0] * (far[:, 0] - near[:, 0]) + carried)
            sources = (meshes.volume * sent[:, 0]).index_add(0, meshes.near, flux)
            spread.append(meshes.diffuse(sources.index_add(0, meshes.far, -flux)))
            hidden = hidden + update(torch.cat([hidden, spread[-1]], 1))
        return self.decoder(torch.cat([hidden, *spread], 1))


def _perceptron(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, outputs))
