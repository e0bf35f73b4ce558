"""What imagination adds to the model: a clock, and errors drawn for each imagined run."""

import torch
from torch import Tensor

from physzoo.control.barriers import unstopped
from physzoo.dynamics.state import State
from physzoo.errors import unknown
from physzoo.models.interface import Dynamics, Wrapper
from physzoo.rl.settings import Settings
from physzoo.system.channels import AngularVelocity, Velocity


class World(Wrapper):
    """`hidden` is the model's, then the factors of `randomize`, then the clock of `primitive`.

    The factors scale each input, and the change in each velocity. The agent never sees them.
    A channel that is `invariant` is put back at its centre after each step, and a body is
    turned to face forward.
    """

    family = "world"

    def __init__(self, model: Dynamics, settings: Settings) -> None:
        # A policy that is to keep clear of the limits must not learn to lean on them.
        super().__init__(unstopped(model) if settings.safety else model)
        self.spread, self.clocks = settings.randomize, int(settings.primitive is not None)
        velocities = torch.eye(self.system.size)[self.system.indices(Velocity, AngularVelocity)]
        self.velocities = self.tensor(velocities)
        free, names = settings.invariant or (), self.system.names
        bodies = {self.system.columns[start].name: start for start, _ in self.system.bodies}
        for name in (name for name in free if name not in (*names, *bodies)):
            raise unknown("channel in invariant:", name, (*names, *bodies))
        self.is_pinned = self.tensor([name in free for name in names]).bool()
        self.headings = [start for name, start in bodies.items() if name in free]
        self.has_pins = bool(free)
        self.factors = (len(self.system.inputs) + len(velocities)) * bool(self.spread)

    def initial(self, x: Tensor) -> State:
        return self._joined(self.model.initial(x), x.new_zeros(len(x), self.factors + self.clocks))

    def observe(self, state: State, x: Tensor) -> State:
        inner, own = self.split(state)
        return self._joined(self.model.observe(inner, x), own)

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        inner, own = self.split(state)
        errors, clock = own.split([self.factors, self.clocks], 1)
        if self.factors:
            u = u * (1 + errors[:, : u.shape[1]])
        x, hidden = self.model.advance(inner, u, dt, generator)
        if self.factors:
            shares = errors[:, u.shape[1] :] @ self.velocities
            x = x + (x - inner.x) * shares.reshape(len(x), *[1] * (x.ndim - 2), -1)
        state = State(self.pinned(x), torch.cat([hidden, errors, clock + dt[:, None]], 1))
        return self.with_outputs(state) if self.factors or self.has_pins else state

    def pinned(self, x: Tensor, center: Tensor | None = None) -> Tensor:
        for start in self.headings:
            x = self.geometry.facing_forward(x, start)
        center = self.scales.center if center is None else center
        return torch.where(self.is_pinned, center, x) if self.has_pins else x

    @property
    def memory(self) -> int:
        return max(self.model.memory, self.clocks)

    def inner(self, state: State) -> State:
        return self.split(state)[0]

    def drawn(self, z: Tensor) -> Tensor:
        """Flat states, each with its own member of an ensemble and its own factors."""
        z = self.draw(State.from_flat(z, self.system)).flat()
        if self.factors:
            end = z.shape[1] - self.clocks
            errors = self.spread * (2 * torch.rand_like(z[:, end - self.factors : end]) - 1)
            z = torch.cat([z[:, : end - self.factors], errors, z[:, end:]], 1)
        return z

    def split(self, state: State) -> tuple[State, Tensor]:
        """The model's state, and what is added to it."""
        size = state.hidden.shape[1] - self.factors - self.clocks
        return State(state.x, state.hidden[:, :size]), state.hidden[:, size:]

    def _joined(self, inner: State, own: Tensor) -> State:
        return State(inner.x, torch.cat([inner.hidden, own], 1))
