"""`hnn`: a Hamiltonian network.  q' = dH/dp        p' = -dH/dq + G(q) u

It takes momenta as they are, and velocities through a learned mass matrix, p = M(q) v. Its step is
symplectic, so with u = 0 the learned energy wobbles and does not drift. It has no friction: damped
motion needs phnn or lnn. Channels that are not joints trade energy with them without loss, and the
step is symplectic only if there are none. Greydanus et al., "Hamiltonian Neural Networks" (2019).
"""

import torch
from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.state import State
from physzoo.errors import unknown
from physzoo.models.energy.ports import EnergyFlow
from physzoo.models.flow import is_staggered, limit_step
from physzoo.models.layers import joint_columns, refuse_domain
from physzoo.numerics import integrators
from physzoo.numerics.matrices import placed
from physzoo.system.channels import Momentum, Velocity
from physzoo.system.system import System

INTEGRATORS = ("auto", "gauss", "semi-implicit")


class Hamiltonian(EnergyFlow):
    """The integrator "auto" is Gauss-Legendre, of order four, unless the data were made by a
    semi-implicit Euler step. Then it is the symplectic Euler step.
    """

    family = "hnn"

    def __init__(self, system: System, *, width: int = 4, integrator: str = "auto") -> None:
        if integrator not in INTEGRATORS:
            raise unknown("integrator", integrator, INTEGRATORS)
        refuse_domain(system, self.family)
        joint_columns(system, self.family, Velocity, Momentum)
        super().__init__(system, None, False, width=width, integrator=integrator)
        self.facts["integrator"] = "gauss" if integrator == "auto" else integrator

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        start = z = self.hamiltonian.canonical(state.x)
        if self.facts["integrator"] == "gauss":
            z = integrators.gauss(self.field, start, u, dt[:, None])
        else:
            for _ in range(integrators.GAUSS_SWEEPS):
                z = start + dt[:, None] * self.field(placed(z, self.q, start[:, self.q]), u)
        return State(self.hamiltonian.physical(z), state.hidden)

    def adapt(self, data: Trajectories) -> None:
        super().adapt(data)
        if self.options["integrator"] == "auto":
            self.facts["integrator"] = "semi-implicit" if is_staggered(data) else "gauss"
        if self.facts["integrator"] == "gauss":
            limit_step(self, order=4)
