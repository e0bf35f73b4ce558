"""`nss`: a neural state-space model, for systems whose state is not all measured.

    z = (s, h)        z' = f(z, u)  or  z[k+1] = z[k] + dt f(z[k], u[k])        y = s + g(z, u)

s has one entry for each channel and h is hidden. g serves sensors that saturate and inputs that act
at once; it is left out if all channels are coordinates and their velocities, or `readout=False`.
f starts as the linear model of a subspace regression. The encoder is recurrent: it runs the model
along a history and corrects h by a fitted gain at each row. Nothing is guaranteed, not stability.
Schoukens, "Improved Initialization of State-Space Artificial Neural Networks" (2021).
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.state import State
from physzoo.models.flow import is_staggered
from physzoo.models.interface import Dynamics, discrete_steps
from physzoo.models.latent.encoder import Encoder
from physzoo.models.latent.nonlinear_core import NonlinearCore
from physzoo.models.layers import Monomials, Network, refuse_domain, whole_number
from physzoo.models.linear.signals import FEWEST_ROWS, signals_of
from physzoo.models.linear.subspace import Subspace
from physzoo.models.neural.gradient_matching import match_rates
from physzoo.numerics import integrators
from physzoo.system.channels import Scalar, Velocity
from physzoo.system.kinematics import Kinematics
from physzoo.system.system import System

MONOMIAL_WEIGHT = 0.1  # narrows their prior, beside that of the network
EXPLAINED = 0.005  # of the rates: an error this small leaves nothing for a hidden state


class StateSpace(Dynamics):
    """`hidden` is the size of h. With `degree` above 1, f also sees the monomials of z, which
    extrapolate where a tanh network flattens out. With `width=0` there is no such network. With
    `order`, the family takes the innovations form of `nonlinear_core` instead.
    """

    family = "nss"
    pace: Tensor  # (size,) the typical rate of each entry of z

    def __init__(
        self,
        system: System,
        *,
        hidden: int | None = None,
        continuous: bool = True,
        readout: bool | None = None,
        degree: int = 1,
        width: int = 12,
        depth: int = 1,
    ) -> None:
        lone = system.size - 2 * len(system.pairs(Velocity)[0]) - 7 * len(system.bodies)
        hidden = max(2, lone) if hidden is None else whole_number(hidden, "hidden", 1, 1000)
        readout = lone > 0 if readout is None else readout
        options = {"readout": readout, "degree": degree, "width": width, "depth": depth}
        super().__init__(system, hidden=hidden, continuous=continuous, **options)
        refuse_domain(system, self.family)
        self.size, self.is_mechanical = system.size + hidden, lone == 0
        plain = System(list(map(Scalar, system.names)))  # a map learns its coordinates' steps too
        self.kinematics = Kinematics(system if continuous else plain, hidden)
        self.learned = self.kinematics.learned
        own = self.geometry.embedded_size + hidden
        self.monomials, seen = Monomials(own, degree), own + len(system.inputs)
        self.network = Network(seen, len(self.learned), width, depth)
        self.polynomial = torch.nn.Parameter(torch.zeros(self.monomials.count, len(self.learned)))
        self.readout = Network(seen, system.size, (width + 1) // 2, 1) if readout else None
        self.encoder = Encoder(self.geometry.embedded_size, system.size, hidden)
        self.register_buffer("pace", torch.ones(self.size))
        with torch.no_grad():
            self.network.output.weight.mul_(0.1)
            if self.readout is not None:
                self.readout.output.weight.zero_()

    @classmethod
    def variant(cls, options: Mapping[str, Any]) -> type[Dynamics]:
        return NonlinearCore if options.keys() & {"order", "stable"} else cls

    def initial(self, x: Tensor) -> State:
        x = super().initial(x).x
        offsets = torch.zeros_like(x if self.readout is not None else x[:, :0])
        return State(x, torch.cat([self.encoder.start(self.scales.state(x)), offsets], 1))

    def observe(self, state: State, x: Tensor) -> State:
        surprise, hidden = -self.scales.error(state.x, x), self.options["hidden"]
        corrected = state.hidden[:, :hidden] + self.encoder.correction(surprise)
        offsets = state.hidden[:, hidden:]
        if self.readout is not None:
            offsets = offsets + self.encoder.share * surprise
        return State(super().observe(state, x).x, torch.cat([corrected, offsets], 1))

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        # `hidden` holds h, then the last value of g, so that s follows whatever is done to x.
        hidden, spread, s = self.options["hidden"], self.scales.spread, state.x
        if self.readout is not None:
            s = s - spread * state.hidden[:, hidden:]
        z = torch.cat([s, state.hidden[:, :hidden]], 1)
        if self.options["continuous"]:
            z = integrators.rk4(self._slope, z, u, dt[:, None])
        else:
            z = z + dt[:, None] * self._slope(z, u)
        x, h = z[:, :-hidden], z[:, -hidden:]
        if self.readout is not None:
            offsets = self.readout(self._seen(z, u))
            x, h = x + spread * offsets, torch.cat([h, offsets], 1)
        if not self.options["continuous"]:
            return State(self.geometry.turned(state.x, x, dt[:, None]), h)
        return State(self.geometry.normalised(x), h)

    @property
    def memory(self) -> int:
        return 0 if self.facts.get("whole_state") else 2 * self.options["hidden"] + 4

    @property
    def latent_states(self) -> int:
        offsets = self.system.size * (self.readout is not None)
        return self.options["hidden"] + offsets if self.memory else 0

    def features(self, state: State) -> Tensor:
        return super().features(state) if self.memory else self.scales.state(state.x)

    @torch.no_grad()
    def adapt(self, data: Trajectories) -> None:
        super().adapt(data)
        if not self.options["continuous"]:
            discrete_steps(self, data)
        scales, hidden = self.scales, self.options["hidden"]
        units = torch.cat([scales.spread, scales.spread.new_ones(hidden)])
        frequency = (scales.rate / scales.spread).max().clamp(min=1e-3 / self.facts["step"])
        self.pace.copy_(frequency * units)
        self.facts["whole_state"] = self._is_whole_state(data)
        if not self.memory:  # h would only hide the errors of f from the fit, so it stays at zero
            self.pace[-hidden:] = 0
        # The linear model goes into the network's linear path. Angles are left to the fit.
        embedded, others = self.geometry.embedded_size, self.geometry.others.tolist()
        # Coordinates with their velocities are a whole state already.
        is_long = max(map(len, data.t)) > FEWEST_ROWS and data.rows > 16 * self.size
        others = [column for column in others if data.measured[column]]
        weight = self.network.output.weight
        if self.is_mechanical or not (
            others and is_long
        ):  # h starts as a fading memory that nothing reads
            for layer in (*self.network.hidden[:1], self.network.output):
                layer.weight[:, embedded : embedded + hidden] = 0
            weight[-hidden:, embedded : embedded + hidden] = -torch.eye(hidden)
            return
        signals, order = signals_of(data, scales, columns=others), len(others) + hidden
        linear = Subspace(signals, False, order).realised(order)
        change, gain = linear.on_outputs(self.options["continuous"])
        entries = others + list(range(self.system.size, self.size))
        kept = [place for place, entry in enumerate(entries) if entry in self.learned]
        rows = [self.learned.index(entries[place]) for place in kept]
        columns = [self.geometry.sources.index(column) for column in others]
        columns += range(embedded, embedded + hidden + len(self.system.inputs))
        slopes = self.tensor(change[kept]) / (frequency * self.facts["step"])
        weight[torch.tensor(rows)[:, None], torch.tensor(columns)] = slopes[:, :-1]
        self.network.output.bias[rows] = slopes[:, -1]
        self.encoder.gain[:, others] = self.tensor(gain)
        self.settle(data)

    def settle(self, data: Trajectories) -> None:
        if self.memory:
            self.encoder.fit(self, data)

    def _is_whole_state(self, data: Trajectories) -> bool:
        """Whether all channels are measured joints, and a network of them gives their rates."""
        if not self.is_mechanical or self.readout is not None or not data.measured.all():
            return False
        velocities = Kinematics(self.system).learned
        probe = Network(
            self.geometry.embedded_size + len(self.system.inputs), len(velocities), 16, 1
        )

        def seen(x: Tensor, u: Tensor, dt: Tensor) -> Tensor:
            return self._seen(x, u)

        lateness = 0.0 if is_staggered(data) else 0.5
        errors = match_rates(self, probe.to(self.pace), seen, velocities, data, lateness)
        self.facts.pop("matched", None)
        return errors is not None and bool(errors.max() < EXPLAINED)

    def _seen(self, z: Tensor, u: Tensor) -> Tensor:
        size = self.system.size
        return torch.cat([self.scales.state(z[:, :size]), z[:, size:], self.scales.inputs(u)], 1)

    def _slope(self, z: Tensor, u: Tensor) -> Tensor:
        seen = self._seen(z, u)
        slope = self.network(seen)
        if self.monomials.count:
            slope = slope + self.monomials(seen) @ (MONOMIAL_WEIGHT * self.polynomial)
        return self.kinematics(z, slope * self.pace[self.learned])
