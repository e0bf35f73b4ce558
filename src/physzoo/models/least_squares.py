"""Levenberg-Marquardt steps on a flat vector of weights."""

from collections.abc import Callable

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
        gram, cost = _gram(jacobian), float(values @ values)
        size = float(gram.diagonal().mean())
        for _ in range(12):
            damped = gram.clone()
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


def _gram(jacobian: Tensor) -> Tensor:
    """NumPy sees that the product is symmetric, and does half the work."""
    if jacobian.device.type != "cpu":
        return jacobian.T @ jacobian
    values = jacobian.numpy()
    return torch.from_numpy(values.T @ values)
