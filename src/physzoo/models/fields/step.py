"""The step that `pde`, `fno` and `gnn` share, in three parts, each fitted to what the last leaves.

    z' = Σ weights · terms(z) + loads · (u, 1)     the sparse PDE, integrated over the step
    z += Σ responses · mean(probes · z)            a linear map among a few patterns of the field
    z += gain · network(z, u)                      a network, for all the rest

`z` is the state in standard deviations, and time is in steps.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.state import State, per_sample
from physzoo.errors import PhyszooError
from physzoo.models.fields.graph_space import GraphSpace
from physzoo.models.fields.grid_space import GridSpace
from physzoo.models.fields.space import Space
from physzoo.models.interface import Dynamics
from physzoo.system.domains import Graph, Grid
from physzoo.system.system import System


class FieldStep(Dynamics):
    """Without the options `path` and `network`, it has terms and no network."""

    space: Space
    network: nn.Module | None
    free: Tensor  # (*sites, channels): 0 where the data never moved, as on a wall
    probes: Tensor  # (patterns, *sites, channels)
    responses: Tensor  # (patterns + inputs + 1, *sites, channels)
    gain: Tensor  # (channels,)

    def __init__(self, system: System, **options: Any) -> None:
        super().__init__(system, **options)
        self.has_terms, self.wanted = options.get("path", True), options.get("network", False)
        columns = [system.index(name) for name in options.get("conserve", ())]
        self.conserved = [column in columns for column in range(system.size)]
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

    def new_network(self, inputs: int) -> nn.Module:
        """Return a map from a field (batch, *sites, inputs) and the space to a field of zeros."""
        raise PhyszooError(f"{self.family} holds no network. Fit fno or gnn for one.")

    def add_network(self) -> None:
        inputs = 3 * self.system.size + len(self.system.inputs)
        self.network = self.new_network(inputs).to(self.free.device)

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        z, drive, h = self.scaled(state.x), self.drive(u), dt / self.facts.get("step", 1.0)
        force, length = torch.tensordot(drive, self.loads, 1), per_sample(h, z)
        change = self.space.integrate(z, self.weights, force, h, self.facts["parts"]) - z
        if len(self.responses):
            amounts = torch.cat([z.flatten(1) @ self.probes.flatten(1).T / z[0].numel(), drive], 1)
            change = change + length * self.admissible(torch.tensordot(amounts, self.responses, 1))
        if self.network is not None:
            pace = self.facts["step"] * self.scales.rate / self.scales.spread + 1e-12
            inputs = drive[:, :-1].reshape(len(z), *(1,) * (z.ndim - 2), drive.shape[1] - 1)
            seen = [z, change / length / pace, force / pace, inputs.expand(*z.shape[:-1], -1)]
            correction = self.network(torch.cat(seen, -1).float(), self.space).to(z)
            change = change + length * self.admissible(self.gain * correction)
        return State(state.x + change * self.free * self.scales.spread, state.hidden)

    def scaled(self, x: Tensor) -> Tensor:
        return (x - self.scales.center) / self.scales.spread

    def drive(self, u: Tensor) -> Tensor:
        """What the loads multiply: the inputs, then one."""
        return torch.cat([u / self.scales.input_spread, u.new_ones(len(u), 1)], 1)

    def _load_from_state_dict(self, weights: Mapping[str, Tensor], prefix: str, *rest: Any) -> None:
        """Which parts exist, and how large they are, was decided by the fit."""
        for name in ("probes", "responses"):
            setattr(self, name, self.free.new_zeros(len(weights[prefix + name]), *self.free.shape))
        if not any(key.startswith(prefix + "network.") for key in weights):
            self.network = None
        elif self.network is None:
            self.add_network()
        super()._load_from_state_dict(weights, prefix, *rest)


def _lay_out_again(model: FieldStep, _: Any) -> None:
    """The terms depend on the scales, which are loaded after the model's own weights."""
    model.lay_out()
