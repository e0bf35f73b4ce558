"""Users' meshes as graphs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from io import StringIO
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from physzoo.errors import PhyszooError, require, unknown
from physzoo.io.files import expanded
from physzoo.system.domains import Graph

MAX_BYTES = 2**30


def _ring(*corners: int) -> list[tuple[int, int]]:
    return list(zip(corners, corners[1:] + corners[:1]))


# kind of cell: the pairs of corners that its edges join
EDGES = {
    "vertex": [],
    "line": [(0, 1)],
    "triangle": _ring(0, 1, 2),
    "quad": _ring(0, 1, 2, 3),
    "tetra": list(combinations(range(4), 2)),
    "hexahedron": _ring(0, 1, 2, 3) + _ring(4, 5, 6, 7) + [(i, i + 4) for i in range(4)],
    "wedge": _ring(0, 1, 2) + _ring(3, 4, 5) + [(i, i + 3) for i in range(3)],
    "pyramid": _ring(0, 1, 2, 3) + [(i, 4) for i in range(4)],
}


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    """Yield meshio, which prints its complaints and exits, and raises whatever it runs into."""
    meshio, printed = require("meshio", "fields"), StringIO()
    if not path.is_file():
        raise PhyszooError(f"{path} is not a file.")
    if path.stat().st_size > MAX_BYTES:
        raise PhyszooError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB.")
    try:
        with redirect_stdout(printed), redirect_stderr(printed):
            yield meshio
    except (Exception, SystemExit) as error:
        reason = " ".join(printed.getvalue().split()) or repr(error)
        raise PhyszooError(f"{path} cannot be read as a mesh: {reason[:200]}") from error


def point_series(source: Path | list[Path]) -> dict[str, np.ndarray]:
    """The data at the nodes, (rows, nodes, ...), of an XDMF series or of a file for each row."""
    rows: list[dict[str, Any]] = []
    for path in source if isinstance(source, list) else [source]:
        with _reading(path) as meshio:
            if isinstance(source, list):
                rows.append(meshio.read(path).point_data)
                continue
            with meshio.xdmf.TimeSeriesReader(path) as series:
                series.read_points_cells()
                steps = map(series.read_data, range(series.num_steps))
                rows += [at_nodes | {"time": time} for time, at_nodes, _ in steps]
    return {name: np.array([row[name] for row in rows]) for name in (rows[0] if rows else ())}


def read_mesh(path: str | Path, attributes: Sequence[str] = ()) -> Graph:
    """The nodes and edges of a mesh in any format that meshio reads. Nodes keep the file's order.

    `attributes` names data at the nodes. A flat mesh that was stored with a constant third
    coordinate comes back with two.
    """
    with _reading(path := expanded(path)) as meshio:
        if path.suffix.lower() in (".xdmf", ".xmf") and b"Temporal" in path.read_bytes():
            with meshio.xdmf.TimeSeriesReader(path) as series:
                mesh = meshio.Mesh(*series.read_points_cells(), series.read_data(0)[1])
        else:
            mesh = meshio.read(path)
        positions, cells = np.asarray(mesh.points, float), mesh.cells_dict
    attributes = [attributes] if isinstance(attributes, str) else attributes
    for name in set(attributes) - mesh.point_data.keys():
        raise unknown(f"array at the nodes of {path}:", name, mesh.point_data)
    while (
        positions.ndim == 2
        and positions.shape[1] > 1
        and (positions[:, -1] == positions[:1, -1]).all()
    ):
        positions = positions[:, :-1]
    try:
        own = {name: np.squeeze(mesh.point_data[name]) for name in attributes}
        return replace(graph_of_cells(positions, cells), attributes=own)
    except PhyszooError as error:
        raise PhyszooError(f"{path}: {error}") from error


def graph_of_cells(positions: np.ndarray, cells: Mapping[str, np.ndarray]) -> Graph:
    """`cells` maps a kind, such as "triangle", to node numbers shaped (cells, corners)."""
    for kind in cells.keys() - EDGES.keys():
        raise PhyszooError(
            f"Cells of kind {kind!r} are not read. Export linear ones: {', '.join(EDGES)}."
        )
    pairs = [corners[:, pair] for kind, corners in cells.items() for pair in EDGES[kind]]
    if not sum(map(len, pairs)):
        raise PhyszooError("The mesh has no cells with edges.")
    return Graph(np.unique(np.sort(np.concatenate(pairs), 1), axis=0), positions)
