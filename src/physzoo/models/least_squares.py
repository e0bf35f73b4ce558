"""Levenberg-Marquardt steps on a flat vector of weights."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


class Marquardt:
    """The damping carries over from step to step, so the residuals may be redrawn in between."""

    def __init__(self, damping: float = 1e-2) -> None:
        self.damping = damping

    def step(
        self,
        weights: Tensor,
        values: Tensor,
        jacobian: Tensor,
        residuals: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, float]:
        """Better weights, or the same if there are none, and their sum of squares.

        `values` and `jacobian` are `residuals(weights)` and its derivative.
        """
        curvature, cost = gram(jacobian), float(values @ values)
        size = float(curvature.diagonal().mean())
        for _ in range(12):
            damped = curvature.clone()
            damped.diagonal().add_(self.damping * size)
            factor, failed = torch.linalg.cholesky_ex(damped)
            if not failed:
                move = -torch.cholesky_solve((values @ jacobian)[:, None], factor)[:, 0]
                # A network's valleys are curved. Following the bend allows much longer steps
                # (Transtrum and Sethna, 2012).
                bend = 200 * (residuals(weights + 0.1 * move) - values - 0.1 * jacobian @ move)
                turn = -torch.cholesky_solve((bend @ jacobian)[:, None], factor)[:, 0]
                if turn.norm() < 1.5 * move.norm():
                    moved = weights + move + turn / 2
                    reached = float(residuals(moved).square().sum())
                    if reached < cost:
                        self.damping = max(self.damping / 4, 1e-15)
                        return moved, reached
            self.damping = min(self.damping * 4, 1e3)
        return weights, cost


def gram(rows: Tensor) -> Tensor:
    """rowsᵀ rows. NumPy sees that the product is symmetric, and takes half the time."""
    if not rows.is_cpu:
        return rows.T @ rows
    values = rows.numpy()
    with np.errstate(all="ignore"):
        return torch.from_numpy(values.T @ values)
