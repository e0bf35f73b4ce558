"""The models that `auto` measures the families against, and returns where they do better.

    linear:  z' = A z + B u + c        persistence:  x' = 0

z is the state, and two hidden entries unless all channels are coordinates with their velocities.
The linear model is fitted as the families are, so what they gain over it is owed to their form.
"""

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.state import State
from physzoo.models.fit_options import FitOptions
from physzoo.models.flow import limit_step
from physzoo.models.interface import Dynamics, Learner
from physzoo.models.layers import refuse_domain
from physzoo.models.linear import subspace
from physzoo.numerics import integrators
from physzoo.system.channels import Momentum, Velocity
from physzoo.system.kinematics import Kinematics
from physzoo.system.system import System


class Persistence(Dynamics):
    family = "persistence"
    steps_outputs = True

    def __init__(self, system: System) -> None:
        super().__init__(system)

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        return state

    def learner(self) -> Learner:
        return _learn_nothing


def _learn_nothing(data: Trajectories, fitting: FitOptions) -> None:
    pass


class Linear(Dynamics):
    family = "linear"
    steps_outputs = True

    def __init__(self, system: System) -> None:
        super().__init__(system)
        refuse_domain(system, self.family)
        self.hidden = 0 if 2 * len(system.pairs(Velocity, Momentum)[0]) == system.size else 2
        size = system.size + self.hidden
        self.kinematics = Kinematics(system, self.hidden)
        self.learned = self.kinematics.learned
        weight = 0.1 * torch.randn(size, size + len(system.inputs) + 1) - 0.5 * torch.eye(
            size, size + len(system.inputs) + 1
        )
        self.weight = nn.Parameter(weight[self.learned])

    @property
    def memory(self) -> int:
        return 4 * self.hidden

    @property
    def latent_states(self) -> int:
        return self.hidden

    def initial(self, x: Tensor) -> State:
        return State(super().initial(x).x, x.new_zeros(len(x), self.hidden))

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        z = integrators.rk4(self._slope, state.flat(), u, dt[:, None])
        x, hidden = State.from_flat(z, self.system)
        return State(self.geometry.normalised(x), hidden)

    @torch.no_grad()
    def adapt(self, data: Trajectories) -> None:
        super().adapt(data)
        if not self.hidden:
            return limit_step(self, order=4)
        if start := subspace.of_runs(self, data, list(range(self.system.size)), self.hidden):
            slopes = self.tensor(np.hstack(start.continuous()[:2])) / self.facts["step"]
            units = torch.cat([self.scales.spread, slopes.new_ones(self.hidden)])
            scaled = slopes * (units / self._rates())[:, None]
            self.weight.copy_(scaled.nan_to_num(0, 0, 0)[self.learned])
            self.facts["stable_start"] = True

    def _rates(self) -> Tensor:
        scales = self.scales
        return torch.cat([scales.rate, (scales.rate / scales.spread).max().expand(self.hidden)])

    def _slope(self, z: Tensor, u: Tensor) -> Tensor:
        scales, size = self.scales, self.system.size
        x = self.geometry.aligned(z[:, :size], scales.center)
        x = (x - scales.center) / scales.spread
        seen = torch.cat([x, z[:, size:], scales.inputs(u), torch.ones_like(x[:, :1])], 1)
        slope = seen @ self.weight.T * self._rates()[self.learned]
        return self.kinematics(z, slope)
