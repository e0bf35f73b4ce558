"""The step that `pde`, `fno` and `gnn` share, in three parts, each fitted to what the last leaves.

    z' = Σ weights · terms(z) + loads · (u, 1)     the sparse PDE, integrated over the step
    z += Σ responses · mean(probes · z)            a linear map among a few patterns of the field
    z += gain · network(z, u, history)             a network, for all the rest

`z` is the state in standard deviations, and time is in steps.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from physzoo.data.trajectories import Trajectories
from physzoo.data.windows import Batch
from physzoo.dynamics.state import State, per_sample
from physzoo.errors import PhyszooError
from physzoo.models.fields.graph_space import GraphSpace
from physzoo.models.fields.grid_space import GridSpace
from physzoo.models.fields.history import SPANS, History, history_size
from physzoo.models.fields.network import HISTORY, FieldNetwork
from physzoo.models.fields.particle_space import ParticleSpace
from physzoo.models.fields.space import Space
from physzoo.models.interface import Dynamics
from physzoo.numerics.integrators import rk4
from physzoo.system.channels import Velocity
from physzoo.system.domains import Graph, Grid, Particles
from physzoo.system.system import System


class FieldStep(Dynamics):
    """Without the options `path` and `network`, it has terms and no network.

    `facts["uses"]` names the extras that the network reads.
    """

    space: Space
    network: FieldNetwork | None
    free: Tensor  # (*sites, channels): 0 where the data never moved, as on a wall
    probes: Tensor  # (patterns, *sites, channels)
    responses: Tensor  # (patterns + inputs + 1, *sites, channels)
    gain: Tensor  # (channels,)

    def __init__(self, system: System, **options: Any) -> None:
        super().__init__(system, **options)
        self.has_terms = options.get("path", True) and not isinstance(system.domain, Particles)
        self.wanted, self.is_alone = options.get("network", False), False
        columns = [system.index(name) for name in options.get("conserve", ())]
        self.conserved = [column in columns for column in range(system.size)]
        self.coordinates, self.velocities = system.pairs(Velocity)
        shape = (*system.sites, system.size)
        self.facts["parts"] = 1
        self.register_buffer("free", torch.ones(shape))
        self.register_buffer("probes", torch.zeros(0, *shape))
        self.register_buffer("responses", torch.zeros(0, *shape))
        self.register_buffer("gain", torch.ones(system.size))
        self.register_module("network", None)
        self.register_load_state_dict_post_hook(_lay_out_again)
        self.lay_out()
        self.weights = nn.Parameter(torch.zeros(len(self.space.terms), system.size))
        self.loads = nn.Parameter(torch.zeros(len(system.inputs) + 1, *shape))

    def lay_out(self) -> None:
        system, domain = self.system, self.system.domain
        if isinstance(domain, Graph):
            self.space = GraphSpace(system, domain, self.scales, self.free, self.facts)
        elif isinstance(domain, Grid):
            self.space = GridSpace(domain, system.names, self.free, self.facts)
        elif isinstance(domain, Particles):
            self.space = ParticleSpace(system, domain, self.scales, self.facts)
        self.space.to(self.free)

    def adapt(self, data: Trajectories) -> None:
        super().adapt(data)
        self.lay_out()
        if isinstance(self.space, GraphSpace) and data.system.domain == self.system.domain:
            self.space.adapt(data, self.conserved)
            self.lay_out()

    def allowed(self) -> Tensor:
        """Return which terms may drive which channel, (terms, channels)."""
        allowed = torch.full(self.weights.shape, bool(self.has_terms), device=self.free.device)
        if isinstance(self.space, GraphSpace):
            allowed[:, self.conserved] &= allowed.new_tensor(self.space.conserving())[:, None]
        return allowed

    def admissible(self, change: Tensor) -> Tensor:
        """Return the part of a correction that the model's guarantees permit."""
        if isinstance(self.space, GraphSpace) and any(self.conserved):
            mean = (change * self.space.measure).sum(1, keepdim=True) / self.space.measure.sum()
            change = change - mean * change.new_tensor(self.conserved)
        return change * self.free

    def physics_loss(self, batch: Batch) -> dict[str, Tensor]:
        """The terms of `loss` that come from known equations."""
        return {}

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return super().loss(batch) | self.physics_loss(batch)

    def new_network(self, inputs: int) -> FieldNetwork:
        raise PhyszooError(f"{self.family} holds no network. Fit fno or gnn for one.")

    def released_network(self, inputs: int) -> FieldNetwork:
        """The network of models that 0.2.0 saved."""
        return self.new_network(inputs)

    def add_network(self, is_released: bool = False) -> None:
        size, self.is_alone = self.system.size, not (self.has_terms or is_released)
        inputs = size * (1 if self.is_alone else 3) + len(self.system.inputs)
        if is_released:
            self.network = self.released_network(inputs)
        else:
            remembered = (2 + size * len(SPANS)) * (not isinstance(self.space, ParticleSpace))
            self.network = self.new_network(inputs + remembered)
        self.network.to(self.free.device)

    @property
    def uses(self) -> list[str]:
        return self.facts.get("uses", []) if self.network is not None else []

    @property
    def memory(self) -> int:
        return self.facts["history"] if HISTORY in self.uses else 0

    def initial(self, x: Tensor) -> State:
        is_noisy = self.network is not None and self.facts.get("noisy", False)
        hidden = x.new_zeros(len(x), history_size(self.free.numel(), self.memory > 0, is_noisy))
        hidden[:, :1] = 1
        return State(self.unmasked(super().initial(x).x), hidden)

    def observe(self, state: State, x: Tensor) -> State:
        seen = self.unmasked(super().observe(state, x).x)
        if not state.hidden.shape[1]:
            return State(seen, state.hidden)
        change, is_measured = (seen - state.x) / self.usual_change, ~x.isnan().flatten(1).all(1)
        return State(seen, History.of(state.hidden, seen).corrected(change, is_measured).flat())

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        z, drive, h = self.scaled(state.x), self.drive(u), dt / self.facts.get("step", 1.0)
        length, seen = per_sample(h, z), []
        change: Any = 0.0
        if not self.is_alone:
            force = torch.tensordot(drive, self.loads, 1)
            change = self.space.integrate(z, self.weights, force, h, self.facts["parts"]) - z
            if len(self.responses):
                amounts = z.flatten(1) @ self.probes.flatten(1).T / z[0].numel()
                response = torch.tensordot(torch.cat([amounts, drive], 1), self.responses, 1)
                change = change + length * self.admissible(response)
            if self.network is not None:
                pace = self.usual_change / self.scales.spread
                seen = [change / length / pace, force / pace]
        if self.network is not None:
            inputs = drive[:, :-1].reshape(len(z), *(1,) * (z.ndim - 2), drive.shape[1] - 1)
            seen.append(inputs.expand(*z.shape[:-1], -1))
            if state.hidden.shape[1]:
                seen += History.of(state.hidden, z).features(self.facts["noisy"])
            change = change + self._learned(self.network, z, torch.cat(seen, -1), length)
        change, hidden = change * self.free * self.scales.spread, state.hidden
        if hidden.shape[1]:
            hidden = History.of(hidden, z).after(change / self.usual_change / length).flat()
        return State(state.x + change, hidden)

    def _learned(self, network: FieldNetwork, z: Tensor, seen: Tensor, length: Tensor) -> Tensor:
        is_flow, scales, q, v = (
            self.is_alone and network.is_flow,
            self.scales,
            self.coordinates,
            self.velocities,
        )

        def rate(z: Tensor, _: None = None) -> Tensor:
            found = self.gain * network(torch.cat([z, seen], -1), self.space, self.uses).to(z)
            if is_flow and q:
                speeds = z[..., v] * scales.spread[v] + scales.center[v]
                found[..., q] = speeds * (self.facts["step"] / scales.spread[q])
            return self.admissible(found)

        if not is_flow:
            return length * rate(z)
        end = z
        for _ in range(parts := self.facts["parts"]):
            end = rk4(rate, end, None, length / parts)
        return end - z

    @property
    def usual_change(self) -> Tensor:
        """Of each channel in a step."""
        return self.facts.get("step", 1.0) * self.scales.rate + 1e-12 * self.scales.spread

    def unmasked(self, x: Tensor) -> Tensor:
        """A network sees the same at every masked site. Terms need a smooth field there."""
        mask = self.system.domain and self.system.domain.mask
        if mask is None or not self.is_alone:
            return x
        return torch.where(torch.as_tensor(mask, device=x.device)[..., None], self.scales.center, x)

    def scaled(self, x: Tensor) -> Tensor:
        return (x - self.scales.center) / self.scales.spread

    def drive(self, u: Tensor) -> Tensor:
        """What the loads multiply: the inputs, then one."""
        return torch.cat([u / self.scales.input_spread, u.new_ones(len(u), 1)], 1)

    def _load_from_state_dict(self, weights: Mapping[str, Tensor], prefix: str, *rest: Any) -> None:
        """Which parts exist, and how large they are, was decided by the fit."""
        for name in ("probes", "responses"):
            setattr(self, name, self.free.new_zeros(len(weights[prefix + name]), *self.free.shape))
        names = [key for key in weights if key.startswith(prefix + "network.")]
        if not names:
            self.network, self.is_alone = None, False
        elif self.network is None:
            self.add_network(is_released=not any(key.endswith(".center") for key in names))
        super()._load_from_state_dict(weights, prefix, *rest)


def _lay_out_again(model: FieldStep, _: Any) -> None:
    """The terms depend on the scales, which are loaded after the model's own weights."""
    model.lay_out()
