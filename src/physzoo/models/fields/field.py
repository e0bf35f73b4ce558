"""What `fno` and `gnn` share: a step in three parts, each fitted to what the last one left.

    z' = Σ weights · terms(z) + loads · (u, 1)     the path, integrated over the step
    z += Σ responses · mean(probes · z)            a linear map among a few patterns of the field
    z += gain · network(z, u)                      a neural operator, for all the rest

`z` is the state in units of its spread, and time is in steps. The path is linear in its weights,
so a regression finds it. The other two are kept only if they improve held-out runs.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.state import State, per_sample
from physzoo.errors import PhyszooError
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics, Learner
from physzoo.numerics.adam import Plan
from physzoo.runtime import seeded
from physzoo.system.domains import Graph, Grid
from physzoo.system.system import System


class Space(nn.Module, ABC):
    """The path's terms on one domain. It holds no weights. Fields are (batch, *sites, n)."""

    names: list[str]  # of the terms; the first is the constant
    variants: Sequence[dict[str, Any]] = ({},)  # facts that change the terms; a fit tries each

    @abstractmethod
    def columns(self, z: Tensor) -> Tensor:
        """Every term at `z`, (batch, *sites, terms)."""

    @abstractmethod
    def integrate(self, z: Tensor, weights: Tensor, force: Tensor, h: Tensor, parts: int) -> Tensor:
        """`z` after `h` (batch,), taken in `parts` parts, with the field `force` held."""

    @abstractmethod
    def smooth(self, field: Tensor, level: int) -> Tensor:
        """A local average, wider at each level, under which noise matters less."""

    def stiffness(self, weights: Tensor) -> float:
        """The fastest rate that `integrate` must resolve to stay stable."""
        return 0.0


class FieldModel(Dynamics):
    space: Space
    network: nn.Module | None
    free: Tensor  # (*sites, channels): 0 where the data never moved, as on a wall
    probes: Tensor  # (patterns, *sites, channels)
    responses: Tensor  # (patterns + inputs + 1, *sites, channels)
    gain: Tensor  # (channels,)

    def __init__(self, system: System, **options: Any) -> None:
        super().__init__(system, **options)
        if options["network"] not in ("auto", True, False):
            raise PhyszooError(
                f'network must be "auto", True or False, not {options["network"]!r}.'
            )
        width, depth = options["width"], options["depth"]
        if not (isinstance(width, int) and isinstance(depth, int)) or not (
            2 <= width <= 512 and 1 <= depth <= 32
        ):
            raise PhyszooError(f"A network cannot have width {width} and depth {depth}.")
        shape = (*system.sites, system.size)
        self.facts["parts"] = 1
        self.register_buffer("free", torch.ones(shape))
        self.register_buffer("probes", torch.zeros(0, *shape))
        self.register_buffer("responses", torch.zeros(0, *shape))
        self.register_buffer("gain", torch.ones(system.size))
        self.register_module("network", None)
        self.register_load_state_dict_post_hook(_lay_out_again)
        self.lay_out()
        self.weights = nn.Parameter(torch.zeros(len(self.space.names), system.size))
        self.loads = nn.Parameter(torch.zeros(len(system.inputs) + 1, *shape))

    @abstractmethod
    def new_space(self) -> Space: ...

    @abstractmethod
    def new_network(self, inputs: int) -> nn.Module:
        """From a field (batch, *sites, inputs) and the space to a field; zero at first."""

    @abstractmethod
    def plan(self) -> Plan:
        """How the network is trained."""

    @abstractmethod
    def carry_to(self, other: Self) -> None:
        """Give `other`, on another domain, this model's fields and a step count that suits it."""

    def hold(self, still: Tensor) -> None:
        """Take note of the sites and channels that never moved."""
        self.free = (~still).to(self.free)

    def allowed(self) -> Tensor:
        """Which terms may drive which channel, (terms, channels)."""
        return torch.full(self.weights.shape, bool(self.options["path"]), device=self.free.device)

    def admissible(self, change: Tensor) -> Tensor:
        """The part of a correction that the model's guarantees permit."""
        return change * self.free

    def lay_out(self) -> None:
        self.space = self.new_space().to(self.free)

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

    def learner(self) -> Learner:
        return self._learn

    def _learn(self, data: Trajectories, fitting: FitOptions) -> None:
        self.learn_together([data], fitting)

    def learn_together(self, data: Sequence[Trajectories], fitting: FitOptions) -> None:
        from physzoo.models.fields.fitting import fit_field

        if data[0].system.domain != self.system.domain:
            raise PhyszooError(
                "The data lie on another domain than the model. Fit model.on(data.system.domain)."
            )
        if fitting.penalties and self.options["network"] is not True:
            raise PhyszooError(
                f"Penalties act only on the network of {self.family}, so pass network=True."
            )
        others = map(partial(FieldModel.on, self), (runs.system.domain for runs in data[1:]))
        fit_field([self, *others], data, fitting)

    def on(self, domain: Grid | Graph | None) -> Self:
        """A copy of this model for another resolution or graph."""
        if type(domain) is not type(self.system.domain):
            raise PhyszooError(f"This model runs on a {type(self.system.domain).__name__}.")
        with seeded(0):
            other = type(self)(replace(self.system, domain=domain), **self.options).to(self.free)
        other.facts.update(copy.deepcopy(self.facts))
        other.scales, other.network = copy.deepcopy(self.scales), copy.deepcopy(self.network)
        with torch.no_grad():
            other.weights.copy_(self.weights)
            other.gain.copy_(self.gain)
            self.carry_to(other)
        return other.train(self.training)

    def terms(self) -> dict[str, list[str]]:
        """The names of the terms that the fit kept for each channel."""
        return {
            name: [term for term, weight in zip(self.space.names, column) if weight]
            for name, column in zip(self.system.names, self.weights.T.tolist())
        }

    def _load_from_state_dict(self, weights: Mapping[str, Tensor], prefix: str, *rest: Any) -> None:
        """Which parts exist, and how large they are, was decided by the fit."""
        for name in ("probes", "responses"):
            setattr(self, name, self.free.new_zeros(len(weights[prefix + name]), *self.free.shape))
        if not any(key.startswith(prefix + "network.") for key in weights):
            self.network = None
        elif self.network is None:
            self.add_network()
        super()._load_from_state_dict(weights, prefix, *rest)


def _lay_out_again(model: FieldModel, _: Any) -> None:
    """The terms depend on the scales, which are loaded after the model's own weights."""
    model.lay_out()
