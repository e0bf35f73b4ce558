"""The linear Kalman smoother behind `Estimator`, the likelihood of a fit, and `discover`.

Along a path, each step of a model leaves a defect  d = A δ₀ + B δ₁ + w,  where δ is the noise of a
row and w the process noise. The defects so have a banded covariance. Dividing by its Cholesky
factor gives the Kalman filter's innovations, and solving back gives the smoother's errors. It needs
no process noise, stays well conditioned on chaos and on unstable plants, and runs in LAPACK.
"""

from dataclasses import dataclass

import numpy as np

from physzoo.numerics.banded import BandedCholesky


class Breakdown(ArithmeticError):
    """A model is not finite along the path, or far too stiff for its steps."""


@dataclass
class LinearSteps:
    """Steps that are linearised along a path. Runs lie end to end."""

    a: np.ndarray  # (steps, n, n): the defect's Jacobian by the row where the step starts
    b: np.ndarray  # (steps, n, n): by the next row
    left: np.ndarray  # (steps,) the row where each step starts
    defect: np.ndarray  # (steps, n), at the measurements
    volume: float = 0.0  # Σ log det B², which turns a density of defects into one of rows


class Whitener:
    """Measurements have `variance` (rows, channels), and steps `process` (steps, channels)."""

    def __init__(self, linear: LinearSteps, variance: np.ndarray, process: np.ndarray) -> None:
        self.linear, self.variance, self.process = linear, variance, process
        a, b, left = linear.a, linear.b, linear.left
        before, after = a * variance[left, None], b * variance[left + 1, None]
        below = before[1:] @ b[:-1].mT * (np.diff(left) == 1)[:, None, None]
        self.cholesky = BandedCholesky(before @ a.mT + after @ b.mT, below, process)
        if self.cholesky.failed:
            raise Breakdown
        self.log_determinant = self.cholesky.log_determinant - linear.volume
        if not np.isfinite(self.log_determinant):
            raise Breakdown

    def __call__(self, columns: np.ndarray) -> np.ndarray:
        """From (count, steps, channels) to white rows, (steps · channels, count)."""
        rows = columns.reshape(len(columns), self.process.size).T
        return self.cholesky.solve_lower(rows) if len(columns) else rows

    def blame(self, white: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest errors of measurements and of steps behind white residuals, over their
        variances: (rows, channels, count) and (steps, channels, count)."""
        linear, left = self.linear, self.linear.left
        steps = self.cholesky.solve_lower(white, transposed=True)
        steps = np.ascontiguousarray(steps).reshape(*self.process.shape, -1)
        rows = np.zeros((*self.variance.shape, white.shape[1]))
        rows[left] = linear.a.mT @ steps
        rows[left + 1] += linear.b.mT @ steps
        return rows, steps

    def noise(self, white: np.ndarray) -> np.ndarray:
        """Return the likeliest noise of each row, (rows, channels), behind one white residual."""
        return self.variance * self.blame(white[:, None])[0][..., 0]

    def filtered_noise(self, white: np.ndarray) -> np.ndarray:
        """Return what `noise` does, but for each row from that row and those before it alone."""
        linear, size = self.linear, self.process.shape[1]
        steps = np.linalg.solve(self.cholesky.diagonal_blocks(size).mT, white.reshape(-1, size, 1))
        rows = np.zeros_like(self.variance)
        rows[linear.left + 1] = (linear.b.mT @ steps)[..., 0]
        return self.variance * rows


def regress(design: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Least squares on columns scaled to one length, so that units do not matter."""
    lengths = np.sqrt(np.einsum("ij,ij->j", design, design))
    if not (np.isfinite(lengths).all() and np.isfinite(target).all()):
        raise Breakdown
    lengths[lengths == 0] = 1
    return (np.linalg.lstsq(design / lengths, target, rcond=1e-11)[0].T / lengths).T
