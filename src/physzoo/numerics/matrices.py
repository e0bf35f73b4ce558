"""Small operations on matrices and vectors of weights. Those in torch can be traced."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def triangle(diagonal: Tensor, lower: Tensor) -> Tensor:
    """The lower triangular matrix with this diagonal, and `lower` under it row by row."""
    size = len(diagonal)
    rows, columns = torch.tril_indices(size, size, -1, device=lower.device)
    below = lower.new_zeros(size * size).index_copy(0, rows * size + columns, lower)
    return below.view(size, size) + torch.diag_embed(diagonal)


def solve_positive(matrix: Tensor, right: Tensor) -> Tensor:
    """M⁻¹ `right` (batch, n). A sample that is not finite stays so, and spares the others."""
    return torch.cholesky_solve(right[..., None], torch.linalg.cholesky_ex(matrix)[0])[..., 0]


def placed(x: Tensor, columns: list[int], values: Tensor) -> Tensor:
    """`x` with `values` in these columns."""
    return x.index_copy(1, x.new_tensor(columns, dtype=torch.long), values)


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
