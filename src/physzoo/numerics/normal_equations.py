"""The linear algebra of one Levenberg-Marquardt step: dense, or with a Schur complement."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class NormalEquations:
    """The unknowns are P weights, then any number of blocks of n that touch only the weights.

    Such a block is a window's first state. A Schur complement eliminates them all. The damping of
    the weights is a share of their mean curvature, or of `unit` (P,) if that is given.
    """

    curvature: Tensor  # (P, P)
    gradient: Tensor  # (P + blocks · n,)
    block_curvature: Tensor = field(default_factory=lambda: torch.zeros(0, 0, 0))  # (blocks, n, n)
    coupling: Tensor = field(default_factory=lambda: torch.zeros(0, 0, 0))  # (blocks, n, P)
    unit: Tensor | None = None

    def solver(self, damping: float) -> Callable[[Tensor], Tensor]:
        own, through, reduced = self.reduced(float(damping))
        unit = self.curvature.diagonal().mean() if self.unit is None else self.unit
        reduced.diagonal().add_(float(damping) * unit)
        factor = torch.linalg.cholesky_ex(reduced)[0]

        def solve(gradient: Tensor) -> Tensor:
            if not len(own):
                return -torch.cholesky_solve(gradient[:, None], factor)[:, 0]
            by_weight, by_block = self.parts(gradient)
            right = by_block.flatten() @ through.flatten(0, 1) - by_weight
            change = torch.cholesky_solve(right[:, None], factor)[:, 0]
            blocks = through @ change + (own @ by_block[..., None])[..., 0]
            return torch.cat([change, -blocks.flatten()])

        return solve

    def promised(self, step: Tensor) -> float:
        change = step[: len(self.curvature)]
        rise = step @ self.gradient + change @ self.curvature @ change / 2
        if len(step) > len(change):
            blocks = self.parts(step)[1]
            own = (self.block_curvature @ blocks[..., None])[..., 0] / 2
            rise += (blocks * (own + self.coupling @ change)).sum()
        return -float(rise)

    def parts(self, vector: Tensor) -> tuple[Tensor, Tensor]:
        """Split a step or a gradient into the weights' (P,) and the blocks' (blocks, n)."""
        size = len(self.curvature)
        return vector[:size], vector[size:].view(self.block_curvature.shape[:2])

    def variances(self) -> Tensor:
        """Return that of each weight, (P,), with the blocks unknown."""
        reduced = self.reduced(0.0)[2]
        reduced.diagonal().mul_(1 + 1e-12)
        return torch.linalg.inv_ex(reduced)[0].diagonal()

    def reduced(self, damping: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return the blocks' inverses, how they follow the weights, and the Schur complement."""
        own, size = self.block_curvature.to(self.curvature), len(self.curvature)
        if not len(own):
            return own, own.new_zeros(0, own.shape[1], size), self.curvature.clone()
        own = own + torch.diag_embed(damping * own.diagonal(dim1=1, dim2=2))
        through = torch.linalg.solve_ex(own, self.coupling)[0]
        reduction = self.coupling.flatten(0, 1).T @ through.flatten(0, 1)
        return torch.linalg.inv_ex(own)[0], through, self.curvature - reduction
