"""The linear model that the families are measured against.  z' = A z + B u + c

z is the state, and two hidden entries unless all channels are coordinates with their velocities.
It is fitted as the families are, so what they gain over it is owed to their form.
"""

import torch
from torch import Tensor, nn

from physzoo.dynamics import integrators
from physzoo.dynamics.interface import Dynamics
from physzoo.dynamics.state import State
from physzoo.system.channels import Momentum, Velocity
from physzoo.system.system import System


class Linear(Dynamics):
    family = "linear"

    def __init__(self, system: System) -> None:
        super().__init__(system)
        self.coordinates, self.velocities = system.pairs(Velocity)
        self.hidden = 0 if 2 * len(system.pairs(Velocity, Momentum)[0]) == system.size else 2
        size = system.size + self.hidden
        self.learned = [i for i in range(size) if i not in self.coordinates]
        self.order = [(self.coordinates + self.learned).index(i) for i in range(size)]
        weight = 0.1 * torch.randn(size, size + len(system.inputs) + 1) - 0.5 * torch.eye(
            size, size + len(system.inputs) + 1
        )
        self.weight = nn.Parameter(weight[self.learned])
        self.double()

    @property
    def memory(self) -> int:
        return 4 * self.hidden

    def initial(self, x: Tensor) -> State:
        return State(super().initial(x).x, x.new_zeros(len(x), self.hidden))

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        z = integrators.rk4(self._slope, state.flat(), u, dt[:, None])
        return State.from_flat(z, self.system)

    def _slope(self, z: Tensor, u: Tensor) -> Tensor:
        scales, size = self.scales, self.system.size
        x = (z[:, :size] - scales.center) / scales.spread
        seen = torch.cat([x, z[:, size:], scales.inputs(u), torch.ones_like(x[:, :1])], 1)
        rates = torch.cat([scales.rate, (scales.rate / scales.spread).max().expand(self.hidden)])
        slope = seen @ self.weight.T * rates[self.learned]
        return torch.cat([z[:, self.velocities], slope], 1)[:, self.order]
