"""`node`: a neural ordinary differential equation.  x' = f(x, u)

Where the system declares a velocity, q' = v holds exactly and only the rest is learned. It takes
any step size, and guarantees nothing else. Chen et al., "Neural Ordinary Differential Equations"
(2018).
"""

import torch
from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.models.flow import Flow
from physzoo.models.layers import Network, refuse_domain
from physzoo.models.neural.gradient_matching import match_rates
from physzoo.system.kinematics import Kinematics
from physzoo.system.system import System

# Most inputs act nearly linearly. Shown small, they bend the network only where the data insist.
INPUT_WEIGHT = 0.3


class NeuralODE(Flow):
    family = "node"

    def __init__(
        self,
        system: System,
        *,
        width: int = 16,
        depth: int = 2,
        integrator: str = "auto",
        adjoint: bool = False,
    ) -> None:
        super().__init__(system, width=width, depth=depth, integrator=integrator, adjoint=adjoint)
        refuse_domain(system, self.family)
        self.kinematics = Kinematics(system)
        self.learned = self.kinematics.learned
        inputs = self.geometry.embedded_size + len(system.inputs)
        self.network = Network(inputs, len(self.learned), width, depth)

    def derivative(self, x: Tensor, u: Tensor) -> Tensor:
        slope = self.network(self._seen(x, u))
        return self.kinematics(x, slope * self.scales.rate[self.learned])

    def adapt(self, data: Trajectories) -> None:
        super().adapt(data)
        match_rates(self, self.network, self._seen, self.learned, data, self.lateness)

    def _seen(self, x: Tensor, u: Tensor, dt: Tensor | None = None) -> Tensor:
        return torch.cat([self.scales.state(x), INPUT_WEIGHT * self.scales.inputs(u)], 1)
