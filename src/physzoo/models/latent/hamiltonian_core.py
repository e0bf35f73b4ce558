"""`latent-hnn` in innovations form: a linear model whose energy gains a learned term.

    ξ[k+1] = ξ + (A - 1) grad H + B u + a + K e        H = |ξ|² / 2 + V(ξ)

The skew part of A - 1 moves energy about and its symmetric part takes it away, as J - R do in a
port-Hamiltonian system. V starts at zero, so the model starts as the linear one. The gradient of V
is bounded, so under bounded inputs a free run stays bounded if A is stable. The output is that of
`nonlinear_core`. Van der Schaft and Jeltsema, "Port-Hamiltonian Systems Theory" (2014).
"""

import torch
from torch import Tensor, nn

from physzoo.models.latent.nonlinear_core import NonlinearCore, tanh_layer
from physzoo.system.system import System


class HamiltonianCore(NonlinearCore):
    """V is a weighted sum of log cosh, over `width` units."""

    family = "latent-hnn"

    def __init__(
        self, system: System, *, order: int | None = None, stable: bool = True, width: int = 10
    ) -> None:
        super().__init__(system, order=order, stable=stable, width=width)
        del self.options["degree"]
        self.units = nn.Parameter(torch.randn(self.order + 1, width))
        self.bends = nn.Parameter(torch.zeros(width))

    def nonlinear_change(self, state: Tensor, inputs: Tensor) -> Tensor:
        units = tanh_layer(self._seen(state, inputs[:, :0]), self.units)
        gradient = (units * self.bends) @ self.units[:-1].T * self.strengths**0.25
        return gradient @ self.change[:, : self.order].T
