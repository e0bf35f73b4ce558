"""`nss` in innovations form: a linear model, and beside it a nonlinear part that starts at zero.

    ξ[k+1] = A ξ + B u + a + f(ξ, u) + K e        y = C ξ + D u + c + g(ξ, u) + e

f and g are tanh networks; with `degree` above 1, f also holds the monomials of (ξ, u), which
extrapolate where a network flattens out. Both are bounded, so under bounded inputs a free run stays
bounded if A is stable. Schoukens, "Improved Initialization of State-Space Artificial Neural
Networks" (2021); Paduart et al., "Identification of nonlinear systems using polynomial nonlinear
state space models" (2010).
"""

import torch
from torch import Tensor, nn

from physzoo.models.layers import Monomials, whole_number
from physzoo.models.linear.innovations import InnovationsForm
from physzoo.system.system import System

MONOMIAL_WEIGHT = 0.3  # narrows their prior, beside that of the network
REACH = 8.0  # deviations, beyond which the monomials grow no further


class NonlinearCore(InnovationsForm):
    family = "nss"
    is_nonlinear = True

    def __init__(
        self,
        system: System,
        *,
        order: int | None = None,
        stable: bool = True,
        degree: int = 1,
        width: int = 10,
    ) -> None:
        width = whole_number(width, "width", 0, 1000)
        super().__init__(system, order, stable, degree=degree, width=width)
        seen = self.order + len(system.inputs)
        self.monomials = Monomials(seen, degree)
        self.units = nn.Parameter(torch.randn(seen + 1, width))
        self.readers = nn.Parameter(torch.randn(seen + 1, (width + 1) // 2))
        self.bends = nn.Parameter(torch.zeros(width + self.monomials.count, self.order))
        self.warps = nn.Parameter(torch.zeros(self.readers.shape[1], system.size))

    @torch.no_grad()
    def shuffle(self) -> None:
        self.units.normal_()
        self.readers.normal_()

    def nonlinear_change(self, state: Tensor, inputs: Tensor) -> Tensor:
        seen = self._seen(state, inputs)
        terms = self.monomials(seen.clamp(-REACH, REACH)) * MONOMIAL_WEIGHT
        return torch.cat([tanh_layer(seen, self.units), terms], 1) @ self.bends

    def nonlinear_output(self, state: Tensor, inputs: Tensor) -> Tensor:
        return (
            tanh_layer(self._seen(state, inputs * self.has_feedthrough), self.readers) @ self.warps
        )

    def _seen(self, state: Tensor, inputs: Tensor) -> Tensor:
        """States that tell little of the outputs are shown small."""
        return torch.cat([state * self.strengths**0.25, inputs], 1)


def tanh_layer(seen: Tensor, weights: Tensor) -> Tensor:
    """Under weights of order one, a unit bends once over the range of the data."""
    return (0.7 * seen @ weights[:-1] / len(weights) ** 0.5 + 0.5 * weights[-1]).tanh()
