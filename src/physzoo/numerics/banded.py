"""Block tridiagonal systems, as sums over the steps of a run give, by LAPACK's banded Cholesky."""

import numpy as np


class BandedCholesky:
    """L, for which L Lᵀ has the blocks `diagonal` (T, n, n) and under them `below` (T - 1, m, n).

    `below` may leave out its last rows where they are zero. `shift` (T, n) joins the diagonal.
    Right-hand sides are (T · n,) or (T · n, count).
    """

    def __init__(self, diagonal: np.ndarray, below: np.ndarray, shift: np.ndarray | float) -> None:
        from scipy.linalg import lapack

        (steps, size, _), rows = diagonal.shape, below.shape[1]
        columns = np.zeros((steps, 2 * size + rows, size))
        columns[:, :size], columns[:-1, size : size + rows] = diagonal, below
        across = np.arange(size)[:, None]
        band = columns[:, across + np.arange(size + rows), across]
        band[..., 0] = band[..., 0] * (1 + 1e-14) + shift  # so that rounding leaves it definite
        self._lapack = lapack
        self.factor, info = lapack.dpbtrf(band.reshape(-1, size + rows).T, lower=1, overwrite_ab=1)
        self.failed = bool(info) or not np.isfinite(self.factor[0]).all()

    @property
    def log_determinant(self) -> float:
        return 2 * float(np.log(self.factor[0]).sum())

    def diagonal_blocks(self, size: int) -> np.ndarray:
        """Return those of L, (T, n, n)."""
        rows, columns = np.tril_indices(size)
        band = self.factor.T.reshape(-1, size, len(self.factor))
        blocks = np.zeros((len(band), size, size))
        blocks[:, rows, columns] = band[:, columns, rows - columns]
        return blocks

    def solve(self, right: np.ndarray) -> np.ndarray:
        return self._lapack.dpbtrs(self.factor, right, lower=1)[0]

    def solve_lower(self, right: np.ndarray, *, transposed: bool = False) -> np.ndarray:
        """Return L⁻¹ `right`, or L⁻ᵀ `right`."""
        return self._lapack.dtbtrs(self.factor, right, uplo="L", trans="NT"[transposed])[0]
