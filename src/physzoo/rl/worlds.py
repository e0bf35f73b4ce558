"""What imagination adds to the model: a clock, and errors drawn for each imagined run."""

import numpy as np
import torch
from torch import Tensor

from physzoo.control.barriers import unstopped
from physzoo.dynamics.state import State
from physzoo.errors import unknown
from physzoo.models.interface import Dynamics
from physzoo.models.wrapper import Wrapper
from physzoo.rl.settings import Settings
from physzoo.system.channels import AngularVelocity, Velocity


class World(Wrapper):
    """`hidden` is the model's, then the factors of `randomize`, those of `loads`, and the clock of
    `primitive`.

    The factors scale each input, and the change in each velocity. The agent never sees those. It
    does see the others, which in the plant are a `Compensator`'s estimates: the inputs' gain less
    one, and the load on each, in its reach. Once they are cancelled, all that is left of them is
    that the inputs saturate elsewhere. A channel that is `invariant` is put back at its centre
    after each step, and a body is turned to face forward.
    """

    family = "world"

    def __init__(self, model: Dynamics, settings: Settings, bounds: np.ndarray) -> None:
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
        self.heaviest, self.bounds = settings.loads or 0.0, self.tensor(bounds)
        self.loads = (1 + len(self.system.inputs)) * bool(self.heaviest)
        self._sizes = [self.factors, self.loads, self.clocks]

    def initial(self, x: Tensor) -> State:
        return self.around(self.model.initial(x))

    def observe(self, state: State, x: Tensor) -> State:
        inner, own = self.split(state)
        return self._joined(self.model.observe(inner, x), own)

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        inner, own = self.split(state)
        errors, loads, clock = own.split(self._sizes, 1)
        if self.loads:
            low, high = self.bounds
            gain, load = 1 + loads[:, :1], loads[:, 1:] * (high - low) / 2
            u = u.clamp(gain * low + load, gain * high + load)
        if self.factors:
            u = u * (1 + errors[:, : u.shape[1]])
        x, hidden = self.model.advance(inner, u, dt, generator)
        if self.factors:
            shares = errors[:, u.shape[1] :] @ self.velocities
            x = x + (x - inner.x) * shares.reshape(len(x), *[1] * (x.ndim - 2), -1)
        state = State(self.pinned(x), torch.cat([hidden, errors, loads, clock + dt[:, None]], 1))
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
        first = z.shape[1] - sum(self._sizes)
        own, errors, loads, clock = z.split([first, *self._sizes], 1)
        if self.factors:
            errors = self.spread * (2 * torch.rand_like(errors) - 1)
        if self.loads:  # each is absent from half the runs; a gain is only ever lost
            loads = self.heaviest * torch.rand_like(loads) * (torch.rand_like(loads) < 0.5)
            loads = loads * torch.randn_like(loads).sign().index_fill(1, torch.tensor(0), -1)
        return torch.cat([own, errors, loads, clock], 1)

    def loads_in(self, state: State) -> Tensor:
        return self.split(state)[1].split(self._sizes, 1)[1]

    def loaded(self, state: State, gain: Tensor, load: Tensor) -> State:
        """Return `state` under a gain (batch, 1) and a load on the inputs, within `loads`."""
        if not self.loads:
            return state
        (inner, own), most = self.split(state), self.heaviest
        errors, _, clock = own.split(self._sizes, 1)
        load = (2 * load / self.bounds.diff(dim=0)).clamp(-most, most)
        return self._joined(inner, torch.cat([errors, (gain - 1).clamp(-most, 0), load, clock], 1))

    def around(self, inner: State) -> State:
        """Return the model's state with nothing drawn, and the clock at zero."""
        return self._joined(inner, inner.x.new_zeros(len(inner.x), sum(self._sizes)))

    def split(self, state: State) -> tuple[State, Tensor]:
        """The model's state, and what is added to it."""
        size = state.hidden.shape[1] - sum(self._sizes)
        return State(state.x, state.hidden[:, :size]), state.hidden[:, size:]

    def _joined(self, inner: State, own: Tensor) -> State:
        return State(inner.x, torch.cat([inner.hidden, own], 1))
