"""`phnn`: a port-Hamiltonian network.  x' = (J - R) grad H + G u

J is skew and R positive semidefinite, so energy comes in only through the inputs. The step uses a
discrete gradient g, for which H(z1) - H(z0) = g · (z1 - z0), and so it is passive too: with u = 0,
`energy` never rises by more than rounding, for any weights and any step. A learned H need not be
bounded below, so this is not stability. The step is of order two.
Desai et al., "Port-Hamiltonian Neural Networks" (2021); Gonzalez, "Time Integration and Discrete
Hamiltonian Systems" (1996).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.state import State
from physzoo.models.energy.ports import EnergyFlow
from physzoo.models.flow import limit_step
from physzoo.models.known import as_text
from physzoo.system.system import System

MIDPOINT_SWEEPS, SWEEPS = 2, 2  # the midpoint rule comes within h³ of the step, at half the cost


class PortHamiltonian(EnergyFlow):
    """`energy` is H as equation text, or as a torch function from x (batch, channels) to (batch,).
    With it, only friction, the input map and any coupling of non-joints are learned.
    """

    family = "phnn"

    def __init__(
        self, system: System, *, energy: str | Callable[..., Tensor] | None = None, width: int = 4
    ) -> None:
        if energy is not None and (hasattr(energy, "free_symbols") or not callable(energy)):
            energy = as_text(energy)
        super().__init__(system, energy, True, energy=energy, width=width)

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        start, h = self.hamiltonian.canonical(state.x), dt[:, None]
        before = self.hamiltonian(start)[0]
        change = h * self.field(start, u)
        # In a step too long for the model the sweeps would grow without bound.
        bound = self.size * (1 + 3 * (change / self.size).abs().sum(1, keepdim=True))
        for _ in range(MIDPOINT_SWEEPS):
            change = (h * self.field(start + 0.5 * change, u)).clamp(-bound, bound)
        for _ in range(SWEEPS):
            middle, gradient = self._discrete_gradient(start, start + change, before)
            unforced, forced = self.rates(middle, gradient, u)
            change = (h * (unforced + forced)).clamp(-bound, bound)
        z = start + change
        z = self._no_higher(z, start, before + dt * (gradient * forced).sum(1), before)
        return State(self.hamiltonian.physical(z), state.hidden)

    def adapt(self, data: Trajectories) -> None:
        super().adapt(data)
        limit_step(self, order=2)

    def _discrete_gradient(
        self, start: Tensor, end: Tensor, before: Tensor
    ) -> tuple[Tensor, Tensor]:
        middle, change = 0.5 * (start + end), end - start
        gradient, direction = self.hamiltonian(middle)[1], change / self.size.square()
        missing = self.hamiltonian(end)[0] - before - (gradient * change).sum(1)
        # What is missing is cubic in the change, so below this floor it is only rounding.
        length = (change * direction).sum(1) + torch.finfo(change.dtype).eps ** (2 / 3)
        return middle, gradient + (missing / length)[:, None] * direction

    def _no_higher(self, z: Tensor, start: Tensor, allowed: Tensor, before: Tensor) -> Tensor:
        """The sweeps are counted, and may stop short of the solution. Take off the energy that this
        adds; and if even that fails, as in a step far too long for the model, stay at the start.
        """
        after, gradient = self.hamiltonian(z)
        downhill = gradient * self.size.square()
        steepness = (gradient * downhill).sum(1) + torch.finfo(z.dtype).eps
        z = z - (2 * (after - allowed).clamp(min=0) / steepness)[:, None] * downhill
        rounding = 1e3 * torch.finfo(z.dtype).eps * (1 + before.abs())
        ceiling = torch.maximum(allowed, before) + rounding
        return torch.where((self.hamiltonian(z)[0] > ceiling)[:, None], start, z)
