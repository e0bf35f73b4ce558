"""What `hnn` and `phnn` share: z' = (J - R) grad H + G u, with J skew and R = L Lᵀ."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.errors import PhyszooError
from physzoo.models.energy.basis import Basis
from physzoo.models.energy.energies import Energy, GivenEnergy, LearnedEnergy
from physzoo.models.energy.forces import Friction, InputMap, scaled_inputs
from physzoo.models.interface import Dynamics, InertiaSource
from physzoo.models.layers import Network, refuse_domain
from physzoo.numerics.matrices import placed
from physzoo.system.channels import Quaternion
from physzoo.system.system import System

TYPICAL_STATES = 2000  # by which the energy is scaled


class EnergyFlow(Dynamics):
    """Between coordinates and momenta J is canonical. If there are other channels, a small network
    gives the entries of J, R and G that join them to each other and to the momenta.
    """

    frequency: Tensor  # (momenta and other channels,) the unit of their rates
    size: Tensor  # (channels,) the typical size of each column of z

    def __init__(
        self,
        system: System,
        given: str | Callable[..., Tensor] | None,
        dissipates: bool,
        **options: Any,
    ) -> None:
        super().__init__(system, **options)
        refuse_domain(system, self.family)
        if system.indices(Quaternion):
            raise PhyszooError(f"{self.family} cannot keep a quaternion's length. Use node.")
        self.hamiltonian: Energy = (
            LearnedEnergy(system, self.scales, options["width"])
            if given is None
            else GivenEnergy(system, self.scales, given)
        )
        self.q, self.p, self.rest = self.hamiltonian.q, self.hamiltonian.p, self.hamiltonian.rest
        self.dissipates, self.driven = dissipates, self.p + self.rest
        inputs, count = len(system.inputs), len(self.driven)
        if self.q:
            self.basis = Basis(system, self.q, 0)
            self.input_map = InputMap(self.basis.first_order, len(self.q), inputs)
        self.friction = Friction(len(self.q)) if dissipates and self.q else None
        if self.rest:
            entries = len(self.rest) * ((1 + dissipates) * count + inputs)
            self.coupling = Network(self.geometry.embedded_size, entries, 4, 1)
        self.register_buffer("frequency", torch.ones(count))
        self.register_buffer("size", torch.ones(system.size))

    def leave_bounds(self) -> None:
        if self.friction is not None:
            self.friction.leave_bounds()

    def energy(self, x: Tensor) -> Tensor:
        """H (batch,). Motion fixes a learned one only up to a factor and an offset."""
        return self.hamiltonian.unit * self.hamiltonian(self.hamiltonian.canonical(x))[0]

    def inertia(self, x: Tensor) -> Tensor | None:
        return self.hamiltonian.mass_matrix(x) if self.q else None

    @property
    def inertia_source(self) -> InertiaSource:
        energy = self.hamiltonian
        is_given = isinstance(energy, GivenEnergy) or not energy.has_velocities
        return "given" if self.q and is_given else "motion"

    def field(self, z: Tensor, u: Tensor) -> Tensor:
        unforced, forced = self.rates(z, self.hamiltonian(z)[1], u)
        return unforced + forced

    def rates(self, z: Tensor, gradient: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """(J - R) `gradient`, whose product with `gradient` is never positive; and G u."""
        unforced, forced = torch.zeros_like(z), torch.zeros_like(z)
        drives, joints = scaled_inputs(u, self.scales), len(self.q)
        if joints:
            speed, frequency, pace = (
                self.hamiltonian.speed,
                self.frequency[:joints],
                gradient[:, self.p],
            )
            force = -speed * gradient[:, self.q]
            if self.friction is not None:
                force = force - self.friction(pace, frequency)
            unforced = placed(unforced, self.q + self.p, torch.cat([speed * pace, force], 1))
            features = self.basis(z[:, self.q], self.scales)[0]
            forced = placed(forced, self.p, frequency * self.input_map(features, drives))
        if self.rest:
            count, size = len(self.driven), self.size[self.driven]
            seen = self.geometry.embed(
                z, placed((z - self.scales.center) / self.size, self.p, z[:, self.p])
            )
            rows = self.coupling(seen).unflatten(1, (len(self.rest), -1))
            weight = self.frequency.sqrt() * size
            fitting = (weight * gradient[:, self.driven])[..., None]
            half = torch.cat([z.new_zeros(len(z), joints, count), rows[..., :count]], 1)
            flow = (half - half.mT) @ fitting
            if self.dissipates:
                root = rows[..., count : 2 * count] + 0.3 * torch.eye(count).to(z)[joints:]
                flow = flow - root.mT @ (root @ fitting)
            unforced = unforced + placed(torch.zeros_like(z), self.driven, weight * flow[..., 0])
            pushed = rows[..., (1 + self.dissipates) * count :] @ drives[..., None]
            forced = placed(forced, self.rest, (self.frequency * size)[joints:] * pushed[..., 0])
        return unforced, forced

    @torch.no_grad()
    def adapt(self, data: Trajectories) -> None:
        super().adapt(data)
        scales, states = self.scales, np.concatenate(data.filled().x)
        self.hamiltonian.adapt(self.tensor(states[:: len(states) // TYPICAL_STATES + 1]))
        self.frequency.copy_((scales.rate / scales.spread)[self.driven])
        self.size.copy_(scales.spread)
        self.size[self.p] = 1.0
