"""`Projected`: after each step, the state is moved back inside the system's limits."""

import torch
from torch import Tensor

from physzoo.dynamics.interface import Dynamics, Wrapper
from physzoo.dynamics.state import State
from physzoo.errors import PhyszooError
from physzoo.system.channels import Momentum, Velocity


class Projected(Wrapper):
    """A coordinate that reaches a limit stops there: its velocity may point only away from it."""

    family = "projected"
    bounds: Tensor

    def __init__(self, model: Dynamics) -> None:
        super().__init__(model)
        self.register_buffer("bounds", model.tensor(self.system.bounds), persistent=False)
        partner = dict(zip(*reversed(self.system.pairs(Velocity, Momentum))))
        self.coordinate = [partner.get(i, i) for i in range(self.system.size)]
        is_rate = torch.tensor([i in partner for i in range(self.system.size)])
        self.register_buffer("is_rate", is_rate.to(self.bounds.device), persistent=False)

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        x, hidden = self.model.advance(state, u, dt, generator)
        low, high = self.bounds
        at_low, at_high = (x <= low)[..., self.coordinate], (x >= high)[..., self.coordinate]
        blocked = self.is_rate & ((at_low & (x < 0)) | (at_high & (x > 0)))
        return State(torch.where(blocked, 0.0, x).clamp(low, high), hidden)


def unprojected(model: Dynamics) -> Dynamics:
    """The model without its outer projections, which would hide every violation ahead."""
    if not isinstance(model, Dynamics):
        raise PhyszooError(f"A model is needed here, not {model!r}.")
    return unprojected(model.model) if isinstance(model, Projected) else model
