"""`lnn`: a Lagrangian network, for any number of joints.

    L = vᵀ M(q) v / 2 - V(q)        d/dt (M v) - dL/dq = G(q) u - friction(v)

M is positive definite everywhere. With u = 0 the flow conserves the learned energy when
`friction=False`, and never gains any otherwise; a step does so up to the integrator's error.
Channels that are not joints act like inputs. Their rates come from a small network, beside a term
that is exact for a function of the pose plus a constant, such as a hand's distance from a target.
Lutter et al., "Deep Lagrangian Networks" (2019); Cranmer et al., "Lagrangian Neural Networks"
(2020).
"""

import torch
from torch import Tensor, nn

from physzoo.models.energy.basis import Basis, MassMatrix
from physzoo.models.energy.forces import Friction, InputMap, scaled_inputs
from physzoo.models.flow import Flow
from physzoo.models.layers import Network, joint_columns, refuse_domain
from physzoo.numerics.matrices import solve_positive
from physzoo.system.channels import Velocity
from physzoo.system.kinematics import Kinematics
from physzoo.system.system import System


class Lagrangian(Flow):
    family = "lnn"

    def __init__(
        self,
        system: System,
        *,
        friction: bool = True,
        width: int = 4,
        integrator: str = "auto",
        adjoint: bool = False,
    ) -> None:
        super().__init__(
            system, friction=friction, width=width, integrator=integrator, adjoint=adjoint
        )
        refuse_domain(system, self.family)
        self.q, self.v = joint_columns(system, self.family, Velocity)
        joints = len(self.q)
        self.kinematics = Kinematics(system)
        self.rest = [i for i in self.kinematics.learned if i not in self.v]
        self.order = [(self.v + self.rest).index(i) for i in self.kinematics.learned]
        self.driving = [k for k, i in enumerate(self.geometry.sources) if i not in self.q + self.v]
        self.basis = Basis(system, self.q, width)
        self.mass = MassMatrix(self.basis.size, joints)
        self.potential = nn.Parameter(torch.zeros(self.basis.size))
        drives = len(system.inputs) + len(self.driving)
        self.input_map = InputMap(self.basis.first_order, joints, drives)
        self.friction = Friction(joints) if friction else None
        seen = self.geometry.embedded_size + len(system.inputs)
        self.rest_rates = Network(seen, len(self.rest), 4, 1) if self.rest else None
        self.pose_map = nn.Parameter(torch.zeros(len(self.rest), self.basis.size))

    def derivative(self, x: Tensor, u: Tensor) -> Tensor:
        # Velocities are divided by their typical size, which makes M and V of order one.
        scales, v = self.scales, x[:, self.v]
        speed = scales.spread[self.v]
        pace = v / speed
        features, slope = self.basis(x[:, self.q], scales)
        mass, factor = self.mass(features)
        by_feature = self.mass.kinetic_slope(factor, pace) - self._potential()
        force = (by_feature[:, None] @ slope)[:, 0] * speed
        feature_rates = (slope @ v[..., None])[..., 0]
        force = force - self.mass.rate_times(factor, feature_rates, pace)

        drives = torch.cat([scaled_inputs(u, scales), scales.state(x)[:, self.driving]], 1)
        frequency = scales.rate[self.v] / speed
        force = force + frequency * self.input_map(features, drives)
        if self.friction is not None:
            force = force - self.friction(pace, frequency)

        parts = [solve_positive(mass, force) * speed]
        if self.rest_rates is not None:
            rates = self.rest_rates(torch.cat([scales.state(x), scales.inputs(u)], 1))
            carried = feature_rates @ self.basis.magnified(self.pose_map, scales, 1).T
            reach = scales.spread * (scales.rate > 0)  # a channel that never moved never will
            parts.append(rates * scales.rate[self.rest] + carried * reach[self.rest])
        return self.kinematics(x, torch.cat(parts, 1)[:, self.order])

    def energy(self, x: Tensor) -> Tensor:
        """The learned energy (batch,). Motion fixes it only up to a factor and an offset."""
        pace = (x / self.scales.spread)[:, self.v]
        features = self.basis(x[:, self.q], self.scales)[0]
        momentum = (self.mass(features)[0] @ pace[..., None])[..., 0]
        return 0.5 * (momentum * pace).sum(1) + features @ self._potential()

    def inertia(self, x: Tensor) -> Tensor:
        speed = self.scales.spread[self.v]
        return self.mass(self.basis(x[:, self.q], self.scales)[0])[0] / speed / speed[:, None]

    def _potential(self) -> Tensor:
        return self.basis.magnified(self.potential, self.scales, 2)
