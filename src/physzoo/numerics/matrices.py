"""Small operations on matrices and vectors of weights. Those in torch can be traced."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

Z95 = 1.96  # deviations to each side, which hold 95% of a normal distribution

STABILISING_STEPS = 50
OVERSHOOT, INSIDE = 1.1, 1e-6  # a step aims this far past the unit circle, so that it arrives


def triangle(diagonal: Tensor, lower: Tensor) -> Tensor:
    """The lower triangular matrix with this diagonal, and `lower` under it row by row."""
    size = len(diagonal)
    rows, columns = torch.tril_indices(size, size, -1, device=lower.device)
    below = lower.new_zeros(size * size).index_copy(0, rows * size + columns, lower)
    return below.view(size, size) + torch.diag_embed(diagonal)


def upper(matrix: Tensor) -> Tensor:
    """The entries of a square matrix on its diagonal and above, row by row."""
    return matrix[tuple(torch.triu_indices(*matrix.shape))]


def symmetric(entries: Tensor) -> Tensor:
    """The matrix whose `upper` entries are these."""
    size = math.isqrt(2 * len(entries))
    places = torch.zeros(size, size, dtype=torch.long)
    places[tuple(torch.triu_indices(size, size))] = torch.arange(len(entries))
    return entries[places.maximum(places.T)]


def convexifying(matrix: Tensor, least: float) -> Tensor:
    """A diagonal whose addition makes a symmetric matrix positive definite: just `least`, if it is
    semidefinite. Gill, Murray and Wright's modified Cholesky factorisation, with no branch."""
    rest, added, bound = matrix, [], matrix.abs().amax() + least
    for _ in range(len(matrix)):
        column = rest[1:, 0]
        pivot = torch.cat([rest[:1, 0].abs(), column * column / bound]).amax() + least
        added.append(pivot - rest[0, 0])
        rest = rest[1:, 1:] - column[:, None] * (column / pivot)
    return torch.stack(added)


def solve_positive(matrix: Tensor, right: Tensor) -> Tensor:
    """M⁻¹ `right` (batch, n). A sample that is not finite stays so, and spares the others."""
    return torch.cholesky_solve(right[..., None], torch.linalg.cholesky_ex(matrix)[0])[..., 0]


def inverted(matrix: Tensor) -> Tensor:
    """Gauss-Jordan without pivoting, for matrices (batch, n, n) whose diagonal is strong."""
    size = matrix.shape[1]
    rows = list(torch.cat([matrix, torch.eye(size).to(matrix).expand_as(matrix)], 2).unbind(1))
    for place in range(size):
        pivot = rows[place] / rows[place][:, place, None]
        rows = [row - row[:, place, None] * pivot for row in rows]
        rows[place] = pivot
    return torch.stack(rows, 1)[..., size:]


def placed(x: Tensor, columns: list[int], values: Tensor) -> Tensor:
    """`x` with `values` in these columns."""
    return x.index_copy(1, x.new_tensor(columns, dtype=torch.long), values)


def triangular(rows: np.ndarray) -> np.ndarray:
    """Return R of the QR decomposition, which stands for the rows in any regression."""
    return np.asarray(np.linalg.qr(rows, "r"))


def gram(rows: Tensor) -> Tensor:
    """Return rowsᵀ rows. NumPy sees that the product is symmetric, and takes half the time."""
    if not rows.is_cpu:
        return rows.T @ rows
    values = rows.numpy()
    with np.errstate(all="ignore"):
        return torch.from_numpy(values.T @ values)


@torch.no_grad()
def assign(parameters: Sequence[Tensor], weights: Tensor) -> None:
    """Copy a flat vector into the `parameters`, which stay the tensors that kernels read."""
    for parameter, values in zip(parameters, weights.split([p.numel() for p in parameters])):
        parameter.copy_(values.view_as(parameter))


def array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().numpy().astype(np.float64, copy=False)


def nearest_stable(matrix: np.ndarray, row_sizes: np.ndarray) -> np.ndarray:
    """Return `matrix` with its eigenvalues in the unit circle, by a small change of its entries.

    Each step is the least change, in units of `row_sizes`, that brings them there to first order.
    """
    from scipy.linalg import eig

    for _ in range(STABILISING_STEPS):
        values, left, right = eig(matrix, left=True)
        is_out = (abs(values) >= 1) & (values.imag >= 0)
        if not is_out.any():
            break
        values, left, right = values[is_out], left[:, is_out].conj(), right[:, is_out]
        turn = values.conj() / abs(values) / (left * right).sum(0)
        slopes = np.einsum("k,i,ik,jk->kij", turn, row_sizes, left, right).real
        excess = OVERSHOOT * (abs(values) - 1) + INSIDE
        change = np.linalg.lstsq(slopes.reshape(len(values), -1), -excess)[0]
        matrix = matrix + row_sizes[:, None] * change.reshape(matrix.shape)
    return pulled_inside(matrix)


def pulled_inside(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix` with its eigenvalues mirrored into the unit circle; itself if they are in."""
    from scipy.linalg import schur

    if np.abs(np.linalg.eigvals(matrix)).max() < 1:
        return matrix
    triangle, basis = schur(matrix)
    for row in np.flatnonzero(np.r_[True, triangle.diagonal(-1) == 0]).tolist():
        size = 1 + (row + 1 < len(matrix) and triangle[row + 1, row] != 0)
        block = triangle[row : row + size, row : row + size]
        if (radius := abs(np.linalg.det(block)) ** (1 / size)) >= 1:
            block *= (1 - INSIDE) / radius**2
    return basis @ triangle @ basis.T


def ridge(causes: np.ndarray, effects: np.ndarray) -> np.ndarray:
    """Ridge regression about the means, with penalties by generalised cross-validation."""
    causes, effects = causes - causes.mean(0), effects - effects.mean(0)
    triangle = triangular(np.hstack([causes, effects]))
    left, sizes, right = np.linalg.svd(triangle[:, : causes.shape[1]], full_matrices=False)
    along = left.T @ triangle[:, causes.shape[1] :]
    rest = np.square(triangle[:, causes.shape[1] :] - left @ along).sum(0)
    penalties = len(causes) * np.logspace(-14, 0, 29)
    kept = sizes**2 / (sizes**2 + penalties[:, None])
    errors = ((1 - kept) ** 2 @ along**2 + rest) / (len(causes) - kept.sum(1, keepdims=True)) ** 2
    return right.T @ (along * sizes[:, None] / (sizes[:, None] ** 2 + penalties[errors.argmin(0)]))
