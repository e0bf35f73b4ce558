"""Fills the sites of a field that were never measured, as smoothly as their neighbours allow."""

import math
from typing import Any

import numpy as np

from physzoo.system.domains import Graph, Grid

ORDER = 4  # of the differences on a grid that the filled field keeps small


def inpaint(domain: Grid | Graph, x: np.ndarray) -> None:
    """Fill `x` (rows, *sites, channels) in place, where a site is NaN in every row."""
    for channel in np.moveaxis(x.reshape(len(x), -1, x.shape[-1]), -1, 0):
        dead = np.isnan(channel[0])
        if dead.any() and not dead.all():
            from scipy.sparse import eye_array
            from scipy.sparse.linalg import splu

            rough, known = _roughness(domain).tocsc(), channel[:, ~dead]
            mean, own = known.mean(1, keepdims=True), rough[:, dead]
            normal = own.T @ own + 1e-8 * eye_array(int(dead.sum()))  # a site may have no neighbour
            filled = (
                mean - splu(normal.tocsc()).solve(own.T @ (rough[:, ~dead] @ (known - mean).T)).T
            )
            reach = 0.1 * np.ptp(known)  # a polynomial overshoots in a wide hole
            channel[:, dead] = filled.clip(known.min() - reach, known.max() + reach)


def _roughness(domain: Grid | Graph) -> Any:
    """Return a sparse matrix that is near zero on smooth fields."""
    from scipy import sparse
    from scipy.sparse.csgraph import laplacian

    if isinstance(domain, Graph):
        links = sparse.coo_array((np.ones(len(domain.links)), domain.links.T), domain.sites * 2)
        return laplacian(links + links.T)
    blocks = []
    for axis, size in enumerate(domain.shape):
        rows = np.arange(size + ORDER * domain.wraps[axis]) % size
        line = sparse.eye_array(size, format="csr")[rows]
        for _ in range(min(ORDER, len(rows) - 1)):
            line = line[1:] - line[:-1]
        before, after = math.prod(domain.shape[:axis]), math.prod(domain.shape[axis + 1 :])
        blocks.append(
            sparse.kron(sparse.kron(sparse.eye_array(before), line), sparse.eye_array(after))
        )
    return sparse.vstack(blocks)
