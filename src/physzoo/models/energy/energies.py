"""The Hamiltonians of `hnn` and `phnn`, learned or given, in canonical coordinates.

z has the columns of x, but each velocity or momentum is replaced by p, the canonical momentum times
the joint's typical speed over the typical energy. So q' = speed dH/dp and p' = -speed dH/dq.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor, nn

from physzoo.dynamics.scales import Scales
from physzoo.errors import PhyszooError
from physzoo.models.energy.basis import Basis, MassMatrix
from physzoo.models.known import of_state
from physzoo.numerics.matrices import placed, solve_positive, triangle
from physzoo.system.channels import Angle, Momentum, Velocity
from physzoo.system.system import System


class Energy(nn.Module, ABC):
    """Columns `q` are coordinates, `p` their velocities or momenta, and `rest` the others."""

    speed: Tensor  # (joints,)
    unit: Tensor  # () the typical energy
    scales: Scales

    def __init__(self, system: System, scales: Scales) -> None:
        super().__init__()
        self.__dict__["scales"] = scales  # the model's, and saved with it
        self.q, self.p = system.pairs(Velocity, Momentum)
        self.has_velocities = bool(system.indices(Velocity))
        if self.has_velocities and system.indices(Momentum):
            raise PhyszooError(
                "Declare a Velocity for every joint or a Momentum; not some of each."
            )
        self.rest = [i for i in range(system.size) if i not in self.q + self.p]
        self.register_buffer("speed", torch.ones(len(self.q)))
        self.register_buffer("unit", torch.ones(()))

    @abstractmethod
    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """H (batch,) in units of `unit`, and its gradient (batch, channels)."""

    @abstractmethod
    def mass(self, z: Tensor) -> Tensor:
        """M (batch, joints, joints), for which p = M v / speed. It reads no velocity."""

    def adapt(self, x: Tensor) -> None:
        """Set the units from the scales and from typical states."""
        scales = self.scales
        if self.has_velocities:
            self.speed.copy_(scales.spread[self.p])
        elif self.q:
            self.speed.copy_(scales.rate[self.q].where(scales.rate[self.q] > 0, 1.0))
            self.unit.copy_((self.speed * scales.spread[self.p]).mean())

    def mass_matrix(self, x: Tensor) -> Tensor:
        """The mass matrix (batch, joints, joints) in the user's units.

        With measured momenta it is the inverse of how the velocities change with them.
        """
        if self.has_velocities:
            return self.mass(x) * (self.unit / self.speed / self.speed[:, None])
        sizes = self.scales.spread[self.p]

        def velocities(momenta: Tensor) -> Tensor:
            z = self.canonical(placed(x, self.p, momenta.expand(len(x), -1)))
            return self(z)[1][:, self.p] * self.speed

        slopes = torch.stack([velocities(p) - velocities(-p) for p in torch.diag(sizes)], 2)
        mobility = (slopes / sizes + (slopes / sizes).mT) / 4
        units = torch.eye(len(sizes)).to(x).expand_as(mobility).unbind(1)
        return torch.stack([solve_positive(mobility, unit) for unit in units], 1)

    def canonical(self, x: Tensor) -> Tensor:
        if not self.has_velocities:
            return placed(x, self.p, x[:, self.p] * (self.speed / self.unit))
        return placed(x, self.p, (self.mass(x) @ (x[:, self.p] / self.speed)[..., None])[..., 0])

    def physical(self, z: Tensor) -> Tensor:
        if not self.has_velocities:
            return placed(z, self.p, z[:, self.p] * (self.unit / self.speed))
        return placed(z, self.p, solve_positive(self.mass(z), z[:, self.p]) * self.speed)


class LearnedEnergy(Energy):
    """H = pᵀ M(q)⁻¹ p / 2 + V(q) + |A r|² / 2 + W, where r is the rest.

    W reads q and r, and also p if momenta are measured: they need not be linear in the velocities.
    """

    def __init__(self, system: System, scales: Scales, width: int) -> None:
        super().__init__(system, scales)
        if self.q:
            self.basis = Basis(system, self.q, width)
            self.inertia = MassMatrix(self.basis.size, len(self.q))
            self.potential = nn.Parameter(torch.zeros(self.basis.size))
        self.free = self.rest + ([] if self.has_velocities else self.p)
        if self.free:
            self.wide = Basis(system, self.q + self.free, 2 * width)
            self.remainder = nn.Parameter(torch.zeros(self.wide.size))
        self.stores = [i for i in self.rest if i not in system.indices(Angle)]
        count = len(self.stores)
        self.log_diagonal = nn.Parameter(torch.zeros(count))
        self.lower = nn.Parameter(torch.zeros(count * (count - 1) // 2))

    def mass(self, z: Tensor) -> Tensor:
        return self.inertia(self.basis(z[:, self.q], self.scales)[0])[0]

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        scales, value, gradient = self.scales, torch.zeros_like(z[:, 0]), torch.zeros_like(z)
        if self.q:
            features, slope = self.basis(z[:, self.q], scales)
            mass, factor = self.inertia(features)
            pace = solve_positive(mass, z[:, self.p])
            potential = self.basis.magnified(self.potential, scales, 2)
            value = 0.5 * (pace * z[:, self.p]).sum(1) + features @ potential
            by_q = (potential - self.inertia.kinetic_slope(factor, pace))[:, None] @ slope
            gradient = placed(gradient, self.q + self.p, torch.cat([by_q[:, 0], pace], 1))
        if self.stores:
            root = triangle(self.log_diagonal.exp(), self.lower) / scales.spread[self.stores]
            stored = (z - scales.center)[:, self.stores] @ root.T
            value = value + 0.5 * stored.square().sum(1)
            gradient = placed(gradient, self.stores, stored @ root)
        if self.free:
            columns = self.wide.columns
            stretch = placed(torch.ones_like(z[:1]), self.p, self.unit / self.speed[None])[
                :, columns
            ]
            features, slope = self.wide(z[:, columns] * stretch, scales)
            value = value + features @ self.remainder
            extra = (self.remainder[:, None] * slope).sum(1) * stretch
            gradient = gradient + placed(torch.zeros_like(z), columns, extra)
        return value, gradient


class GivenEnergy(Energy):
    """The user's energy of x. Where x holds velocities, it must be quadratic in them."""

    function: Callable[[Tensor], Tensor]

    def __init__(self, system: System, scales: Scales, given: str | Callable[..., Tensor]) -> None:
        super().__init__(system, scales)
        self.__dict__["function"] = of_state(given, system, "energy")

    def adapt(self, x: Tensor) -> None:
        super().adapt(x)
        energy = self.function(x)
        if not energy.isfinite().all():
            raise PhyszooError("The given energy is not finite on all of the data.")
        size = energy.std()
        if self.has_velocities:
            self.unit.fill_(1.0)
            kinetic = energy - self.function(self._moving(x, 0 * self.speed))
            mass, pace = self.mass(x), x[:, self.p] / self.speed
            misfit = kinetic - 0.5 * (pace[:, None] @ mass @ pace[..., None])[:, 0, 0]
            if (
                misfit.abs().max() > 1e-6 * kinetic.abs().max()
                or torch.linalg.cholesky_ex(mass)[1].any()
            ):
                raise PhyszooError(
                    "The given energy must be a potential plus a positive quadratic form in all "
                    "the velocities. For any other, declare Momentum channels."
                )
            size = mass.diagonal(dim1=1, dim2=2).mean()
        if size > 0 and (self.has_velocities or not self.q):
            self.unit.copy_(size)

    def mass(self, z: Tensor) -> Tensor:
        moves, joints = torch.diag(self.speed), len(self.q)
        still = self.function(self._moving(z, 0 * self.speed))
        alone = [self.function(self._moving(z, move)) for move in moves]
        entries = [
            self.function(self._moving(z, moves[i] + moves[j])) - alone[i] - alone[j] + still
            for i, j in product(range(joints), repeat=2)
        ]
        return torch.stack(entries, 1).unflatten(1, (joints, joints)) / self.unit

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        x = self.physical(z)
        gradient = self._gradient(x)
        if self.has_velocities:  # at fixed p, the kinetic energy's slope has the other sign
            gradient = 2 * self._gradient(self._moving(x, 0 * self.speed)) - gradient
            by_p = x[:, self.p] / self.speed
        else:
            by_p = gradient[:, self.p] * (self.unit / self.speed)
        return self.function(x) / self.unit, placed(gradient, self.p, by_p)

    def _gradient(self, x: Tensor) -> Tensor:
        return torch.func.grad(lambda at: self.function(at).sum())(x) / self.unit

    def _moving(self, x: Tensor, velocities: Tensor) -> Tensor:
        return placed(x, self.p, velocities.expand(len(x), -1))
