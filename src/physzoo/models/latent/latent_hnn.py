"""`latent-hnn`: Hamiltonian motion behind measurements that are not coordinates, such as pixels.

    q = encode(x)        (q, p) follow an `hnn`        x = decode(q, q')

The encoder is linear, and takes the features whose motion is smoothest; a learned mass matrix makes
up for however they bend the true coordinates. Velocities come from a history. The latent step is
symplectic, so the latent energy does not drift; of x, nothing is guaranteed. The latents are lines,
not circles: a joint must swing and not go round.
After Toth et al., "Hamiltonian Generative Networks" (2020).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.state import State
from physzoo.errors import PhyszooError
from physzoo.models.energy.hnn import Hamiltonian
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics, Learner
from physzoo.models.latent.hamiltonian_core import HamiltonianCore
from physzoo.models.latent.slow_features import slow_coordinates
from physzoo.models.layers import whole_number
from physzoo.system.channels import Angle, Input, Momentum, Position, Velocity
from physzoo.system.system import System

MAX_VALUES = 128 * 128
MEMORY = 8  # rows over which the velocity is averaged
MOVING_UNITS = 8  # of the decoder's, which are also multiplied by each velocity


class LatentHamiltonian(Dynamics):
    """`latents` counts coordinates and velocities together.

    `readout` names physical channels that are decoded and never encoded: they need be measured
    only in training. When a constraint moves one of them, the latents follow.
    `hidden` holds the latents, how many rows they rest on, and the steps since the last of those.
    With `order`, the family takes the innovations form of `hamiltonian_core` instead.
    """

    family = "latent-hnn"
    encoder: Tensor
    velocity_encoder: Tensor  # zero unless one row tells the velocities
    slopes: Tensor
    offsets: Tensor
    decoder: Tensor
    feedback: Tensor

    def __init__(
        self,
        system: System,
        *,
        latents: int | None = None,
        readout: Sequence[str] = (),
        width: int = 4,
        units: int = 48,
    ) -> None:
        if latents is None:
            coordinates = system.indices(Position, Angle) if system.domain is None else []
            latents = 2 * max(len(coordinates), 1)
        if whole_number(latents, "latents", 2, 16) % 2:
            raise PhyszooError(
                f"latents must be even, a velocity for each coordinate: not {latents}."
            )
        readout = [readout] if isinstance(readout, str) else list(readout)
        super().__init__(system, latents=latents, readout=readout, width=width, units=units)
        sites, self.joints = math.prod(system.sites), latents // 2
        self.values = sites * system.size
        if self.values > MAX_VALUES:
            raise PhyszooError(f"latent-hnn takes at most {MAX_VALUES} values a row. Downsample.")
        labels, rates = [system.index(name) for name in readout], system.indices(Velocity, Momentum)
        self.labels = [i for i in range(self.values) if i % system.size in labels]
        self.sensed = [i for i in range(self.values) if i % system.size not in labels]
        self.still = [i for i in self.sensed if i % system.size not in rates]
        if len(self.still) < self.joints:
            raise PhyszooError(
                f"{latents} latents need {self.joints} or more measured values that are neither "
                f"velocities nor readouts, and this system has {len(self.still)}."
            )
        names = [f"latent {index}" for index in range(self.joints)]
        state = [*map(Position, names), *(Velocity(f"{name} rate", of=name) for name in names)]
        inputs = [Input(f"input {index}") for index in range(len(system.inputs))]
        self.flow = Hamiltonian(System(state, inputs), width=width, integrator="gauss")

        directions = torch.randn(self.joints, whole_number(units, "units", MOVING_UNITS, 4096))
        steepness = torch.linspace(0.3, 4 / self.joints, units)
        self.register_buffer("slopes", steepness * directions / directions.norm(dim=0))
        self.register_buffer(
            "offsets", steepness * 2.5 * (2 * (torch.arange(units) * 0.618 % 1) - 1)
        )
        features = 1 + latents + units + self.joints * MOVING_UNITS
        self.register_buffer("decoder", torch.zeros(features, self.values))
        self.register_buffer("encoder", torch.zeros(len(self.still) + 1, self.joints))
        self.register_buffer("velocity_encoder", torch.zeros(len(self.sensed) + 1, self.joints))
        self.register_buffer("feedback", torch.zeros(len(self.labels), latents))

    @classmethod
    def variant(cls, options: Mapping[str, Any]) -> type[Dynamics]:
        return HamiltonianCore if options.keys() & {"order", "stable"} else cls

    @property
    def memory(self) -> int:
        return MEMORY

    def encode(self, x: Tensor) -> Tensor:
        """The latents (batch, latents) that one row tells; velocities it does not tell are 0."""
        values = self._scaled(x)
        parts = (self.still, self.encoder), (self.sensed, self.velocity_encoder)
        return torch.cat([values[:, read] @ weight[:-1] + weight[-1] for read, weight in parts], 1)

    def decode(self, z: Tensor) -> Tensor:
        """x (batch, *sites, channels) from latents (batch, latents)."""
        values = (self._features(z) @ self.decoder).view(len(z), *self.system.sites, -1)
        return self.geometry.retract(self.scales.center, self.scales.spread * values)

    def initial(self, x: Tensor) -> State:
        z = self.encode(super().initial(x).x)
        clock = x.new_tensor([1.0, 0.0]).expand(len(x), 2)
        return State(torch.where(x.isnan(), self.decode(z), x), torch.cat([z, clock], 1))

    def observe(self, state: State, x: Tensor) -> State:
        """Fits a line to the last rows' surprises, by an alpha-beta filter whose gains fall."""
        measured = super().observe(state, x).x
        q, v, rows, steps = state.hidden.split([self.joints, self.joints, 1, 1], 1)
        seen_q, seen_v = self.encode(measured).chunk(2, 1)
        rows = (rows + 1).clamp(2, MEMORY)
        surprise, share = seen_q - q, 2 / (rows * (rows + 1))
        elapsed = steps.clamp(min=1e-3) * self.facts.get("step", 1.0)
        v = v + 3 * share * surprise / elapsed
        v = torch.where((self.velocity_encoder != 0).any(0), seen_v, v)
        hidden = torch.cat([q + (2 * rows - 1) * share * surprise, v, rows, 0 * steps], 1)
        is_new = (steps > 0) & ~x.flatten(1)[:, self.still].isnan().all(1, keepdim=True)
        return State(measured, torch.where(is_new, hidden, state.hidden))

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        z, rows, steps = state.hidden.split([2 * self.joints, 1, 1], 1)
        for _ in range(2 if self.labels else 0):
            moved = self.scales.error(state.x, self.decode(z)).flatten(1)[:, self.labels]
            z = z + moved @ self.feedback
        z = self.flow.advance(State(z, z[:, :0]), u, dt).x
        x = self.decode(z)
        x = torch.where(self.geometry.is_angle, state.x + self.geometry.difference(x, state.x), x)
        steps = steps + dt[:, None] / self.facts.get("step", 1.0)
        return State(x, torch.cat([z, rows, steps], 1))

    def features(self, state: State) -> Tensor:
        return self.flow.scales.state(state.hidden[:, :-2])

    @torch.no_grad()
    def adapt(self, data: Trajectories) -> None:
        super().adapt(data)
        runs = [self._scaled(self.tensor(x)) for x in data.filled().x]
        weights = slow_coordinates([run[:, self.still].cpu().numpy() for run in runs], self.joints)
        self.encoder.copy_(self.tensor(weights))
        encoded = self._encoded(data)
        self.flow.adapt(encoded)
        self.facts["longest_step"] = self.flow.facts["longest_step"]

        z, values = self.tensor(np.concatenate(encoded.filled().x)), torch.cat(runs)
        self.decoder.copy_(_ridge(self._features(z), values))
        self.feedback.copy_(_ridge(values[:, self.labels], z - z.mean(0)))
        causes, v = torch.cat([values[:, self.sensed], z[:, :1] ** 0], 1), z[:, self.joints :]
        slopes = _ridge(causes, v)
        is_told = ((causes @ slopes - v).var(0) < 0.2 * v.var(0)) & (len(v) > 4 * causes.shape[1])
        self.velocity_encoder.copy_(slopes * is_told)

    def learner(self) -> Learner:
        return self._learn

    def _learn(self, data: Trajectories, fitting: FitOptions) -> None:
        assert fitting.learn is not None
        held = fitting.held_out and self._encoded(fitting.held_out)
        # Penalties speak of x, so they bind to this model, whose only weights are the flow's.
        terms = [penalty.bind(self, data) for penalty in fitting.penalties]
        bound = tuple(SimpleNamespace(bind=lambda *_, term=term: term) for term in terms)
        fitting.learn(
            self.flow, self._encoded(data), replace(fitting, penalties=bound, held_out=held)
        )
        self.facts["longest_step"] = self.flow.facts["longest_step"]

    @torch.no_grad()
    def _encoded(self, data: Trajectories) -> Trajectories:
        """The runs as latent coordinates, with their velocities unmeasured."""
        runs = []
        for given, filled in zip(data.x, data.filled().x):
            z = self.encode(self.tensor(filled)).cpu().numpy()
            z[:, self.joints :] = np.nan
            z[np.isnan(given.reshape(len(z), -1)[:, self.still]).all(1)] = np.nan
            runs.append(z)
        return Trajectories(self.flow.system, data.t, runs, data.u)

    def _scaled(self, x: Tensor) -> Tensor:
        return self.scales.error(x, self.scales.center.expand_as(x)).flatten(1)

    def _features(self, z: Tensor) -> Tensor:
        q, v = self.flow.scales.state(z).chunk(2, 1)
        units = (q @ self.slopes + self.offsets).tanh()
        moving = (v[:, :, None] * units[:, None, :MOVING_UNITS]).flatten(1)
        return torch.cat([torch.ones_like(q[:, :1]), q, v, units, moving], 1)


def _ridge(causes: Tensor, effects: Tensor) -> Tensor:
    ridge = 1e-6 * len(causes) * torch.eye(causes.shape[1]).to(causes)
    return torch.linalg.solve(causes.T @ causes + ridge, causes.T @ effects)
