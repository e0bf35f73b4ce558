"""`lnn`: a Lagrangian network, for any number of joints.

    L = vᵀ M(q) v / 2 - V(q)        d/dt (M v) - dL/dq = G(q) u - friction(v)

M is positive definite everywhere. With u = 0 the flow conserves the learned energy when
`friction=False`, and never gains any otherwise; a step does so up to the integrator's error.
Channels that are not joints act like inputs. Their rates come from a small network, beside a term
that is exact for a function of the pose plus a constant, such as a hand's distance from a target.
Lutter et al., "Deep Lagrangian Networks" (2019); Cranmer et al., "Lagrangian Neural Networks"
(2020).
"""

from functools import partial

import torch
from torch import Tensor, nn

from physzoo.errors import unknown
from physzoo.models.energy.basis import Basis, MassMatrix
from physzoo.models.energy.chain import Chain
from physzoo.models.energy.forces import Friction, InputMap, scaled_inputs
from physzoo.models.energy.identification import fit_chain
from physzoo.models.flow import Flow
from physzoo.models.interface import Learner
from physzoo.models.layers import Network, joint_columns, refuse_domain
from physzoo.numerics.integrators import ADAPTIVE
from physzoo.numerics.matrices import solve_positive
from physzoo.system.channels import Angle, Velocity
from physzoo.system.kinematics import Kinematics
from physzoo.system.system import System

STRUCTURES = ("auto", "basis", "chain")
FEW_JOINTS = 4  # the weights of "basis" grow with the fourth power of the joints


class Lagrangian(Flow):
    """The `structure` of M and V is a trigonometric "basis" with `width` tanh units, or a "chain"
    of rigid links with springs. "auto" takes the chain for more than four joints.
    """

    family = "lnn"
    remembers = False

    def __init__(
        self,
        system: System,
        *,
        friction: bool = True,
        structure: str = "auto",
        width: int = 4,
        integrator: str = "auto",
        adjoint: bool = False,
    ) -> None:
        options = {"friction": friction, "structure": structure, "width": width}
        super().__init__(system, integrator=integrator, adjoint=adjoint, **options)
        if structure not in STRUCTURES:
            raise unknown("structure", structure, STRUCTURES)
        refuse_domain(system, self.family)
        self.q, self.v = joint_columns(system, self.family, Velocity)
        joints = len(self.q)
        self.kinematics = Kinematics(system)
        self.rest = [i for i in self.kinematics.learned if i not in self.v]
        self.order = [(self.v + self.rest).index(i) for i in self.kinematics.learned]
        self.driving = [k for k, i in enumerate(self.geometry.sources) if i not in self.q + self.v]
        is_chain = structure == "chain" or (structure == "auto" and joints > FEW_JOINTS)
        self.basis = Basis(system, self.q, 0 if is_chain else width)
        self.chain = Chain([i in system.indices(Angle) for i in self.q]) if is_chain else None
        if not is_chain:
            self.mass = MassMatrix(self.basis.size, joints)
            self.potential = nn.Parameter(torch.zeros(self.basis.size))
        drives = len(system.inputs) + len(self.driving)
        self.input_map = InputMap(0 if is_chain else self.basis.first_order, joints, drives)
        self.friction = Friction(joints) if friction else None
        seen = self.geometry.embedded_size + len(system.inputs)
        self.rest_rates = Network(seen, len(self.rest), 4, 1) if self.rest else None
        self.pose_map = nn.Parameter(torch.zeros(len(self.rest), self.basis.size))

    def derivative(self, x: Tensor, u: Tensor) -> Tensor:
        scales = self.scales
        parts = [solve_positive(*self.balance(x, u)) * scales.spread[self.v]]
        if self.rest_rates is not None:
            rates = self.rest_rates(torch.cat([scales.state(x), scales.inputs(u)], 1))
            feature_rates = (self.basis(x[:, self.q], scales)[1] @ x[:, self.v, None])[..., 0]
            carried = feature_rates @ self.basis.magnified(self.pose_map, scales, 1).T
            reach = scales.spread * (scales.rate > 0)  # a channel that never moved never will
            parts.append(rates * scales.rate[self.rest] + carried * reach[self.rest])
        return self.kinematics(x, torch.cat(parts, 1)[:, self.order])

    def balance(self, x: Tensor, u: Tensor, relaxed: bool = False) -> tuple[Tensor, Tensor]:
        """Return M (batch, joints, joints) and f (batch, joints) of M w' = f.

        w is the velocities over their typical size, which makes M and V of order one.
        """
        scales, speed = self.scales, self.scales.spread[self.v]
        mass, force, _, features = self._mechanics(x, relaxed)
        drives = torch.cat([scaled_inputs(u, scales), scales.state(x)[:, self.driving]], 1)
        frequency = scales.rate[self.v] / speed
        force = force + frequency * self.input_map(features, drives)
        if self.friction is not None:
            force = force - self.friction(x[:, self.v] / speed, frequency)
        return mass, force

    def leave_bounds(self) -> None:
        if self.friction is not None:
            self.friction.leave_bounds()

    def energy(self, x: Tensor) -> Tensor:
        """The learned energy (batch,). Motion fixes it only up to a factor and an offset."""
        pace, (mass, _, potential, _) = (x / self.scales.spread)[:, self.v], self._mechanics(x)
        return 0.5 * ((mass @ pace[..., None])[..., 0] * pace).sum(1) + potential

    def inertia(self, x: Tensor) -> Tensor:
        speed = self.scales.spread[self.v]
        return self._mechanics(x)[0] / speed / speed[:, None]

    def learner(self) -> Learner:
        if self.chain is None or self.facts["integrator"] in ADAPTIVE:
            return super().learner()
        return partial(fit_chain, self, self.chain, self.balance)

    def _mechanics(self, x: Tensor, relaxed: bool = False) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return M, the force of the Lagrangian alone, V, and the features of the input map."""
        scales, q, v = self.scales, x[:, self.q], x[:, self.v]
        speed = scales.spread[self.v]
        if self.chain is not None:
            # The chain's units of length and time are those that make its weights of order one.
            length = torch.where(self.chain.hinges, 1.0, scales.spread[self.q])
            origin = torch.where(self.chain.hinges, 0.0, scales.center[self.q])
            typical = (speed / length).mean()
            frequency = (speed / scales.spread[self.q]).mean()
            mass, bias, height = self.chain((q - origin) / length, v / length / frequency, relaxed)
            gain, ratio = speed / length / typical, frequency / typical
            force = -bias * (gain * frequency * ratio)
            return gain[:, None] * mass * gain, force, height * ratio**2, torch.ones_like(q[:, :1])
        features, slope = self.basis(q, scales)
        potential, pace = self.basis.magnified(self.potential, scales, 2), v / speed
        mass, factor = self.mass(features)
        force = ((self.mass.kinetic_slope(factor, pace) - potential)[:, None] @ slope)[:, 0] * speed
        force = force - self.mass.rate_times(factor, (slope @ v[..., None])[..., 0], pace)
        return mass, force, features @ potential, features
