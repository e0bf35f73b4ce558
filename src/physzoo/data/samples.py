"""Fields that do not move, such as the samples that an operator learns from."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from physzoo.data.field_files import MESH_STEPS, Stored, opened, sources_of, stored_as, with_titles
from physzoo.data.meshes import read_mesh
from physzoo.errors import PhyszooError
from physzoo.io.files import expanded
from physzoo.system.domains import Domain, Graph, Grid


def read_samples(
    paths: Sequence[str | Path], titles: Sequence[str], domain: Domain | None
) -> tuple[list[np.ndarray], Grid | Graph | list[Graph]]:
    """Return each sample's arrays as (*sites, titles), and the domain or each sample's own.

    A file of arrays holds one sample or many. A mesh file holds one, and its mesh.
    """
    sources: list[Path] = []
    for path in map(expanded, paths):
        is_mesh = path.suffix.lower() in MESH_STEPS
        for _, source in [(path, path)] if is_mesh else sources_of(path):
            sources += source if isinstance(source, list) else [source]
    fields, graphs = list[np.ndarray](), list[Graph]()
    for path in sources:
        is_mesh = path.suffix.lower() in MESH_STEPS
        if is_mesh and domain is None:
            graphs.append(read_mesh(path))
        elif not isinstance(domain, Grid | Graph):
            raise PhyszooError(f"Say where the arrays of {path} lie: on a grid, or on a mesh.")
        with opened(str(path), [path] if is_mesh else path) as arrays:
            named, sites = with_titles(arrays, titles), (domain or graphs[-1]).sites
            own = [_samples(t, stored_as(named, t, "Check its name."), sites) for t in titles]
            if len(set(map(len, own))) > 1:
                raise PhyszooError(f"its arrays hold {list(map(len, own))} samples.")
        fields += list(np.stack(own, -1))
    return fields, domain if isinstance(domain, Grid | Graph) else graphs


def _samples(title: str, stored: Stored, sites: tuple[int, ...]) -> np.ndarray:
    shape = tuple(length for length in stored.shape if length != 1)
    if sites not in (shape, shape[1:]) or not math.prod(shape):
        shown = ", ".join(map(str, sites))
        raise PhyszooError(f"{title!r} is shaped {stored.shape}, not (samples, {shown}).")
    return stored.whole().reshape(-1, *sites)
