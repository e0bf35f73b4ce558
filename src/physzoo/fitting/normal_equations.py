"""The linear least-squares problem behind one Levenberg-Marquardt step.

The unknowns are P parameters, and each window's first state (n) in units of its spread. First
states touch one window each, so a Schur complement eliminates them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Step = tuple[Tensor, Tensor]  # of the parameters (P,) and the first states (windows, n)


@dataclass
class NormalEquations:
    """There are no windows if first states are fixed."""

    curvature: Tensor  # (P, P)
    start_curvature: Tensor  # (windows, n, n)
    coupling: Tensor  # (windows, n, P)
    gradient: Step

    def solver(self, damping: float) -> Callable[[Step], Step]:
        """From a gradient to the damped Newton step against it."""
        inverse, through, reduced = self._reduced(damping)
        reduced.diagonal().add_(damping * self.curvature.diagonal().mean())
        factor = torch.linalg.cholesky_ex(reduced)[0]

        def solve(gradient: Step) -> Step:
            right = gradient[1].flatten() @ through.flatten(0, 1) - gradient[0]
            change = torch.cholesky_solve(right[:, None], factor)[:, 0]
            return change, -(through @ change + (inverse @ gradient[1][..., None])[..., 0])

        return solve

    def promised(self, step: Step) -> float:
        """The fall of the objective along `step`, if the residuals were linear."""
        change, starts = step
        own = (self.start_curvature @ starts[..., None])[..., 0] / 2
        rise = change @ (self.gradient[0] + self.curvature @ change / 2)
        return -float(rise + (starts * (self.gradient[1] + own + self.coupling @ change)).sum())

    def variances(self) -> Tensor:
        """Of each parameter, (P,), with the first states unknown."""
        reduced = self._reduced(0.0)[2]
        reduced.diagonal().mul_(1 + 1e-12)
        return torch.linalg.inv_ex(reduced)[0].diagonal()

    def _reduced(self, damping: float) -> tuple[Tensor, Tensor, Tensor]:
        own = self.start_curvature
        own = own + torch.diag_embed(damping * own.diagonal(dim1=1, dim2=2))
        inverse = torch.linalg.inv_ex(own)[0]
        through = torch.linalg.solve_ex(own, self.coupling)[0]
        reduction = self.coupling.flatten(0, 1).T @ through.flatten(0, 1)
        return inverse, through, self.curvature - reduction
