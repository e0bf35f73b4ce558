"""Where a state lives when it has a value at many sites."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from physzoo.errors import PhyszooError


@dataclass(frozen=True)
class Grid:
    """`shape` evenly spaced points over a box whose sides are `extent` long."""

    shape: tuple[int, ...]
    extent: tuple[float, ...]
    periodic: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(map(int, np.atleast_1d(self.shape))))
        object.__setattr__(self, "extent", tuple(map(float, np.atleast_1d(self.extent))))
        if not self.shape or len(self.shape) != len(self.extent):
            raise PhyszooError(f"A grid of shape {self.shape} needs one extent for each axis.")
        if min(self.shape) < 2 or not all(0 < length < np.inf for length in self.extent):
            raise PhyszooError(
                "A grid needs two or more points and a positive extent on each axis."
            )

    @property
    def sites(self) -> tuple[int, ...]:
        return self.shape

    def to_dict(self) -> dict[str, Any]:
        shape, extent = list(self.shape), list(self.extent)
        return {"kind": "grid", "shape": shape, "extent": extent, "periodic": self.periodic}


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes at `positions` (N, d), joined by undirected `edges` (E, 2)."""

    edges: np.ndarray
    positions: np.ndarray

    def __post_init__(self) -> None:
        if np.iscomplexobj(self.positions):
            raise PhyszooError("A graph's positions must be real, with a column for each axis.")
        edges, positions = np.array(self.edges), np.array(self.positions, dtype=float)
        if positions.ndim != 2 or not np.isfinite(positions).all():
            raise PhyszooError("A graph's positions must be finite, shaped (nodes, dimensions).")
        if edges.ndim != 2 or edges.shape[1] != 2 or edges.dtype.kind not in "iu":
            raise PhyszooError("A graph's edges must be whole numbers, shaped (edges, 2).")
        if edges.size and not (edges.min() >= 0 and edges.max() < len(positions)):
            raise PhyszooError(f"A graph's edges must name nodes 0 to {len(positions) - 1}.")
        object.__setattr__(self, "edges", edges.astype(np.int64))
        object.__setattr__(self, "positions", positions)

    @property
    def sites(self) -> tuple[int, ...]:
        return (len(self.positions),)

    @cached_property
    def links(self) -> np.ndarray:
        """Each edge once, sorted, with its lower node first; none joins a node to itself."""
        pairs = np.unique(np.sort(self.edges, 1), axis=0)
        return pairs[pairs[:, 0] != pairs[:, 1]]

    def renumbering(self, other: "Graph") -> np.ndarray | None:
        """Return this graph's node for each of `other`'s, if only their numbers differ."""
        if self.positions.shape != other.positions.shape:
            return None
        nodes = np.empty(len(self.positions), np.int64)
        nodes[np.lexsort(other.positions.T)] = np.lexsort(self.positions.T)
        renumbered = Graph(nodes[other.edges], other.positions[np.argsort(nodes)])
        return nodes if renumbered == self else None

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Graph)
            and np.array_equal(self.links, other.links)
            and np.array_equal(self.positions, other.positions)
        )

    def __hash__(self) -> int:
        return hash(self.links.tobytes())

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "graph", "edges": self.edges.tolist(), "positions": self.positions.tolist()}


DOMAINS: dict[str, type[Grid] | type[Graph]] = {"grid": Grid, "graph": Graph}
