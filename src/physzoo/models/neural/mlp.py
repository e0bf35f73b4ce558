"""`mlp`: the black box.  x[k+1] = x[k] + dt f(x[k], u[k], dt)

It guarantees nothing. It is made fair: inputs are normalised, angles enter by cosine and sine, and
it predicts the increment. It is discrete, so it takes only the step sizes it has seen and their
multiples. After Nagabandi et al., "Neural Network Dynamics for Model-Based Deep RL" (2018).
"""

from functools import partial

import torch
from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.state import State
from physzoo.models.interface import Discrete
from physzoo.models.layers import Network, refuse_domain
from physzoo.models.neural.gradient_matching import match_rates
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
        change = dt[:, None] * self.scales.rate * self.network(step_inputs(self, state.x, u, dt))
        return State(self.geometry.turned(state.x, state.x + change, dt[:, None]), state.hidden)

    def adapt(self, data: Trajectories) -> None:
        super().adapt(data)
        match_increments(self, self.network, data)


def step_inputs(model: Discrete, x: Tensor, u: Tensor, dt: Tensor) -> Tensor:
    """What a network is shown of one step, (batch, embedded size + inputs + 1), of order one."""
    stretch = dt[:, None] / model.facts.get("step", 1.0) - 1
    return torch.cat([model.scales.state(x), model.scales.inputs(u), stretch], 1)


def match_increments(model: Discrete, network: Network, data: Trajectories) -> Tensor | None:
    seen = partial(step_inputs, model)
    return match_rates(model, network, seen, range(model.system.size), data, lateness=0.0)
