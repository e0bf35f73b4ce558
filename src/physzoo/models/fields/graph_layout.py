"""What a graph's positions say about its edges. Nothing here changes under translation."""

import numpy as np

from physzoo.system.domains import Graph


class Layout:
    """Edges run both ways: edge `k + count` is the reverse of edge `k`. Lengths are in `unit`.

    On a triangle mesh in the plane, `conductance` and `mass` are an edge's entries in the linear
    finite-element matrices, and `volume` is a third of a node's triangles. On any other graph they
    are those of a network of thin rods.
    """

    def __init__(self, graph: Graph, unit: float | None = None) -> None:
        pairs = graph.links
        self.nodes, self.count = len(graph.positions), len(pairs)
        self.receivers, self.senders = np.concatenate([pairs, pairs[:, ::-1]]).T
        offsets = graph.positions[self.senders] - graph.positions[self.receivers]
        lengths = np.linalg.norm(offsets, axis=1)
        self.unit = unit or (float(np.median(lengths[lengths > 0])) if lengths.any() else 1.0)
        self.offsets = offsets / self.unit
        self.lengths = np.where(lengths > 0, lengths / self.unit, 1.0)
        self.degree = self.gather(np.ones(2 * self.count)).clip(1)

        cotangents, areas = self._triangles()
        has_face = areas > 0
        self.is_mesh = self.count > 0 and (has_face | self.reverse(has_face)).mean() > 0.95
        if self.is_mesh:
            self.conductance = (cotangents + self.reverse(cotangents)) / 2
            volume, self.mass = self.gather(areas / 3), (areas + self.reverse(areas)) / 12
            self.rim = self.gather(self.lengths / 2 * (has_face != self.reverse(has_face)))
        else:
            self.conductance, volume = 1 / self.lengths, self.gather(self.lengths / 2)
            self.rim, self.mass = (self.degree == 1).astype(float), self.lengths / 6
        self.volume = np.where(volume > 0, volume, 1.0)
        dual = self.gather(self.conductance * self.lengths**2) / (4 if self.is_mesh else 2)
        self.cell = np.maximum(dual, 0.3 * self.volume)  # the Voronoi cell, unless it folds over

    def gather(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.receivers, values, self.nodes)

    def reverse(self, values: np.ndarray) -> np.ndarray:
        return np.roll(values, self.count, 0)

    def _triangles(self) -> tuple[np.ndarray, np.ndarray]:
        """For the triangle on the left of each edge: the far angle's cotangent, and the area."""
        cotangents, areas = np.zeros((2, 2 * self.count))
        if self.offsets.shape[1] != 2 or not 3 <= self.count <= 3 * self.nodes - 3:
            return cotangents, areas
        # A face's next side is the edge that follows this one anticlockwise around its node.
        order = np.lexsort((np.arctan2(*self.offsets.T[::-1]), self.receivers))
        sorted_nodes = self.receivers[order]
        is_last = np.append(sorted_nodes[1:] != sorted_nodes[:-1], True)
        following = np.empty_like(order)
        following[order] = order[
            np.where(
                is_last, np.searchsorted(sorted_nodes, sorted_nodes), np.arange(len(order)) + 1
            )
        ]
        keys = self.receivers * self.nodes + self.senders
        closed = np.isin(self.senders * self.nodes + self.senders[following], keys)
        side, other = self.offsets, self.offsets[following]
        cross = side[:, 0] * other[:, 1] - side[:, 1] * other[:, 0]
        faces = closed & (cross > 1e-9 * self.lengths**2)
        cotangents[faces] = (other * (other - side)).sum(1)[faces] / cross[faces]
        areas[faces] = cross[faces] / 2
        return cotangents, areas
