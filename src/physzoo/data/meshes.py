"""Users' meshes as graphs."""

from collections.abc import Mapping
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from itertools import combinations
from pathlib import Path

import numpy as np

from physzoo.errors import PhyszooError, require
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


def read_mesh(path: str | Path) -> Graph:
    """The nodes and edges of a mesh in any format that meshio reads. Nodes keep the file's order.

    A flat mesh that was stored with a constant third coordinate comes back with two.
    """
    meshio, path = require("meshio", "fields"), expanded(path)
    if not path.is_file():
        raise PhyszooError(f"{path} is not a file.")
    if path.stat().st_size > MAX_BYTES:
        raise PhyszooError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB.")
    printed = StringIO()
    try:
        # meshio prints its complaints and exits, and its parsers raise whatever they run into.
        with redirect_stdout(printed), redirect_stderr(printed):
            mesh = meshio.read(path)
        positions, cells = np.asarray(mesh.points, float), mesh.cells_dict
    except (Exception, SystemExit) as error:
        reason = " ".join(printed.getvalue().split()) or repr(error)
        raise PhyszooError(f"{path} cannot be read as a mesh: {reason[:200]}") from error
    while (
        positions.ndim == 2
        and positions.shape[1] > 1
        and (positions[:, -1] == positions[:1, -1]).all()
    ):
        positions = positions[:, :-1]
    try:
        return graph_of_cells(positions, cells)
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
