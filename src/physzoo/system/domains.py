"""Where a state lives when it has a value at many sites."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cache, cached_property
from numbers import Integral
from typing import Any

import numpy as np

from physzoo.errors import PhyszooError, unknown

Attributes = Mapping[str, Any]  # by name, one number for each site or edge


@dataclass(frozen=True, eq=False)
class Grid:
    """`shape` evenly spaced points over a box whose sides are `extent` long.

    `periodic` is one flag, or one for each axis. `maps` are fields that never change, such as a
    terrain. `mask` is True where the field does not exist, as on land.
    """

    shape: tuple[int, ...]
    extent: tuple[float, ...]
    periodic: bool | tuple[bool, ...] = True
    _: KW_ONLY
    maps: Attributes = field(default_factory=dict, repr=False)
    mask: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(map(int, np.atleast_1d(self.shape))))
        object.__setattr__(self, "extent", tuple(map(float, np.atleast_1d(self.extent))))
        if not self.shape or len(self.shape) != len(self.extent):
            raise PhyszooError(f"A grid of shape {self.shape} needs one extent for each axis.")
        if min(self.shape) < 2 or not all(0 < length < np.inf for length in self.extent):
            raise PhyszooError(
                "A grid needs two or more points and a positive extent on each axis."
            )
        flags = tuple(map(bool, np.ravel(self.periodic)))
        if len(flags) not in (1, len(self.shape)):
            raise PhyszooError(f"periodic is one flag, or one for each of {len(self.shape)} axes.")
        object.__setattr__(self, "periodic", flags if len(set(flags)) > 1 else flags[0])
        if self.mask is not None:
            mask = np.array(self.mask)
            if mask.shape != self.shape or mask.dtype != bool or mask.all():
                raise PhyszooError(
                    f"mask must be flags shaped {self.shape}, True only where there is no field."
                )
            object.__setattr__(self, "mask", mask if mask.any() else None)
        object.__setattr__(self, "maps", _checked(self.maps, self.shape, "map", self.mask))

    @property
    def sites(self) -> tuple[int, ...]:
        return self.shape

    @property
    def attributes(self) -> Attributes:
        return self.maps

    @property
    def wraps(self) -> tuple[bool, ...]:
        """Whether each axis is periodic."""
        return tuple(np.broadcast_to(np.array(self.periodic), len(self.shape)).tolist())

    @property
    def places(self) -> list[np.ndarray]:
        """Along each axis. A periodic one leaves out its last point."""
        sides = zip(self.extent, self.shape, self.wraps)
        return [np.linspace(0, length, points, not wraps) for length, points, wraps in sides]

    def resized(self, shape: tuple[int, ...]) -> "Grid":
        """The same box at another resolution, with its maps and mask interpolated."""

        def resampled(values: np.ndarray) -> np.ndarray:
            for old, new, wraps in zip(self.shape, shape, self.wraps):
                values = np.tensordot(values, resampling(old, new, wraps), (0, 1))
            return values

        maps = {name: resampled(values) for name, values in self.maps.items()}
        mask = None if self.mask is None else resampled(1.0 * self.mask) > 0.5
        return replace(self, shape=shape, maps=maps, mask=mask)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Grid) and self.to_dict() == other.to_dict())

    def __hash__(self) -> int:
        return hash((self.shape, self.extent, self.periodic))

    def to_dict(self) -> dict[str, Any]:
        found = {"kind": "grid", "shape": list(self.shape), "extent": list(self.extent)}
        found |= {"periodic": np.array(self.periodic).tolist()} | _listed(maps=self.maps)
        return found | ({} if self.mask is None else {"mask": self.mask.tolist()})


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes at `positions` (N, d), joined by undirected `edges` (E, 2).

    `attributes` are numbers that belong to the nodes, such as masses, and `edge_attributes` those
    of the edges, such as stiffnesses.
    """

    edges: np.ndarray
    positions: np.ndarray
    _: KW_ONLY
    attributes: Attributes = field(default_factory=dict)
    edge_attributes: Attributes = field(default_factory=dict)
    mask = None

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
        for name, shape in (("attributes", self.sites), ("edge_attributes", edges.shape[:1])):
            object.__setattr__(self, name, _checked(getattr(self, name), shape, "attribute"))

    @property
    def sites(self) -> tuple[int, ...]:
        return (len(self.positions),)

    @cached_property
    def links(self) -> np.ndarray:
        """Each edge once, sorted, with its lower node first; none joins a node to itself."""
        pairs = np.unique(np.sort(self.edges, 1), axis=0)
        return pairs[pairs[:, 0] != pairs[:, 1]]

    def link_numbers(self, edges: np.ndarray) -> np.ndarray:
        """Return the place in `links` of each of these edges, which must be among them."""
        digits = [len(self.positions), 1]
        return np.searchsorted(self.links @ digits, np.sort(edges, 1) @ digits)

    @cached_property
    def link_attributes(self) -> dict[str, np.ndarray]:
        """For each of `links`. An edge that is listed twice has the mean of its values."""
        is_link = self.edges[:, 0] != self.edges[:, 1]
        places = (
            self.link_numbers(self.edges[is_link]) if self.edge_attributes else self.edges[:0, 0]
        )
        return {
            name: np.bincount(places, values[is_link]) / np.bincount(places)
            for name, values in self.edge_attributes.items()
        }

    def renumbering(self, other: "Graph") -> np.ndarray | None:
        """Return this graph's node for each of `other`'s, if only their numbers differ."""
        if self.positions.shape != other.positions.shape:
            return None
        nodes = np.empty(len(self.positions), np.int64)
        nodes[np.lexsort(other.positions.T)] = np.lexsort(self.positions.T)
        renumbered = Graph(nodes[other.edges], other.positions[np.argsort(nodes)])
        return nodes if renumbered == Graph(self.edges, self.positions) else None

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Graph)
            and np.array_equal(self.links, other.links)
            and np.array_equal(self.positions, other.positions)
            and _listed(nodes=self.attributes, links=self.link_attributes)
            == _listed(nodes=other.attributes, links=other.link_attributes)
        )

    def __hash__(self) -> int:
        return hash(self.links.tobytes())

    def to_dict(self) -> dict[str, Any]:
        found = {
            "kind": "graph",
            "edges": self.edges.tolist(),
            "positions": self.positions.tolist(),
        }
        return found | _listed(attributes=self.attributes, edge_attributes=self.edge_attributes)


@dataclass(frozen=True, eq=False)
class Particles:
    """`count` particles, whose places are the system's Position channels.

    `box` gives the sides of a periodic box. `attributes` are numbers such as masses or charges.
    """

    count: int
    _: KW_ONLY
    box: tuple[float, ...] | None = None
    attributes: Attributes = field(default_factory=dict)
    mask = None

    def __post_init__(self) -> None:
        if not isinstance(self.count, Integral) or self.count < 2:
            raise PhyszooError(f"Particles needs a whole number, 2 or more, not {self.count!r}.")
        object.__setattr__(self, "count", int(self.count))
        if self.box is not None:
            object.__setattr__(self, "box", tuple(map(float, np.ravel(self.box))))
            if not all(0 < side < np.inf for side in self.box):
                raise PhyszooError(f"The sides of a box must be positive, not {self.box}.")
        object.__setattr__(self, "attributes", _checked(self.attributes, self.sites, "attribute"))

    @property
    def sites(self) -> tuple[int, ...]:
        return (self.count,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Particles) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash((self.count, self.box))

    def to_dict(self) -> dict[str, Any]:
        found = {"kind": "particles", "count": self.count, "box": self.box and list(self.box)}
        return found | _listed(attributes=self.attributes)


Domain = Grid | Graph | Particles
DOMAINS: dict[str, type[Domain]] = {"grid": Grid, "graph": Graph, "particles": Particles}


def domain_from_dict(description: Mapping[str, Any]) -> Domain:
    """The reverse of each kind's `to_dict`."""
    fields = dict(description)
    if (kind := str(fields.pop("kind", "grid"))) not in DOMAINS:
        raise unknown("kind", kind, DOMAINS)
    try:
        return DOMAINS[kind](**fields)
    except PhyszooError:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        raise PhyszooError(f"This does not describe a domain: {error}") from error


@cache
def resampling(old: int, new: int, wraps: bool) -> np.ndarray:
    """The matrix (new, old) that takes an axis to another number of points."""
    from scipy.interpolate import make_interp_spline
    from scipy.signal import resample

    if wraps:
        return resample(np.eye(old), new)
    spline = make_interp_spline(np.linspace(0, 1, old), np.eye(old), min(3, old - 1))
    return spline(np.linspace(0, 1, new))


def _checked(given: Any, shape: tuple[int, ...], kind: str, mask: Any = None) -> dict[str, Any]:
    """Under a mask, a value may be missing, and takes the mean of the others."""
    if not isinstance(given, Mapping):
        raise PhyszooError(f'Each {kind} needs a name, as in {{"depth": values}}.')
    found = {}
    for name in sorted(given, key=str):
        values = np.array(given[name])
        if values.shape == shape and values.dtype.kind in "biuf":
            found[str(name)] = values = values.astype(float)
            if mask is not None and np.isnan(values[mask]).any():
                values[mask] = values[~mask].mean()
        if str(name) not in found or not np.isfinite(values).all():
            raise PhyszooError(f"The {kind} {name!r} must be finite numbers shaped {shape}.")
    return found


def _listed(**groups: Attributes) -> dict[str, Any]:
    return {
        group: {name: values.tolist() for name, values in named.items()}
        for group, named in groups.items()
        if named
    }
