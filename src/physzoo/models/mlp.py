"""`mlp`: the black box.  x[k+1] = x[k] + dt f(x[k], u[k], dt)

It guarantees nothing. It is made fair: inputs are normalised, angles enter by cosine and sine, and
it predicts the increment. It is discrete, so it takes only the step sizes it has seen and their
multiples. After Nagabandi et al., "Neural Network Dynamics for Model-Based Deep RL" (2018).
"""

import torch
from torch import Tensor

from physzoo.dynamics.interface import Discrete
from physzoo.dynamics.state import State
from physzoo.models.layers import Network, refuse_domain
from physzoo.system.system import System


class MLP(Discrete):
    family = "mlp"

    def __init__(self, system: System, *, width: int = 16, depth: int = 2) -> None:
        super().__init__(system, width=width, depth=depth)
        refuse_domain(system, self.family)
        inputs = self.geometry.embedded_size + len(system.inputs) + 1
        self.network = Network(inputs, system.size, width, depth)

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        scales, length = self.scales, dt[:, None]
        stretch = length / self.facts.get("step", 1.0) - 1
        slope = self.network(torch.cat([scales.state(state.x), scales.inputs(u), stretch], 1))
        return State(self.geometry.retract(state.x, length * scales.rate * slope), state.hidden)
