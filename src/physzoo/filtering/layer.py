"""The step of `Filtered`: any model, corrected by PhyFilter's estimate of what it misses.

    x[k+1] = F(x[k], u[k]) + h estimate exp(-t / fade)

`observe` feeds the filter the mean residual since the last measurement; `step` leaves the filter
as it is, t after that measurement. The filter lives in `hidden`, so `initial` resets it.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from physzoo.dynamics.state import State, per_sample
from physzoo.errors import PhyszooError
from physzoo.filtering import gate
from physzoo.filtering.phyfilter import PhyFilter, positive, readout, update
from physzoo.models.interface import Dynamics, Learner
from physzoo.models.wrapper import Wrapper
from physzoo.system.channels import Quaternion, Velocity

DELAY = 10  # samples: the default filter's mean delay, whatever its order
# Over a longer gap, counted in the model's steps, its own motion has scrambled the residual.
LONGEST_GAP = 6


class FilterLayer(Wrapper):
    family = "filtered"
    direct: Tensor
    kinematic: Tensor
    bounds: Tensor

    def __init__(
        self,
        model: Dynamics,
        *,
        bandwidth: float | Sequence[float] | None = None,
        order: int = 2,
        terms: int = 1,
        fade: float | None = None,
        channels: Sequence[str] | None = None,
    ) -> None:
        super().__init__(model)
        system = self.system
        coordinates, velocities = system.pairs(Velocity)
        exact = coordinates + system.indices(Quaternion)
        if channels is None:
            channels = [name for i, name in enumerate(system.names) if i not in exact]
        channels = [channels] if isinstance(channels, str) else list(channels)
        self.columns = [system.index(name) for name in channels]
        if not channels or len(set(channels)) < len(channels):
            raise PhyszooError(f"Name each channel to filter once, not {channels}.")
        checked = PhyFilter(1.0 if bandwidth is None else bandwidth, order, terms)
        if np.size(checked.bandwidth) not in (1, len(channels)):
            raise PhyszooError(f"bandwidth needs one value, or one for each of {channels}.")
        if np.ndim(np.asarray(fade)):
            raise PhyszooError(f"fade must be one time, not {fade!r}.")
        self.options = {
            "bandwidth": None if bandwidth is None else checked.bandwidth,
            "order": int(order),
            "terms": int(terms),
            "fade": None if fade in (None, math.inf) else positive(fade, "fade"),
            "channels": channels,
        }
        self.gate = gate.Gate(order, terms, order / DELAY) if bandwidth is None else None
        self._width = int(order) + (gate.SIZE if self.gate else 0)
        direct = np.eye(system.size)[self.columns]
        kinematic = np.zeros_like(direct)
        kinematic[:, coordinates] = direct[:, velocities]
        kinematic[:, self.columns] = 0
        for name, value in dict(direct=direct, kinematic=kinematic, bounds=system.bounds).items():
            self.register_buffer(name, model.tensor(value), persistent=False)

    @property
    def filter(self) -> PhyFilter:
        bandwidth, order = self.options["bandwidth"], self.options["order"]
        if bandwidth is None and "step" not in self.facts:
            raise PhyszooError("A model that was never fitted has no sample rate: give bandwidth.")
        bandwidth = bandwidth or order / (DELAY * self.facts["step"])
        return PhyFilter(bandwidth, order, self.options["terms"])

    def initial(self, x: Tensor) -> State:
        inner = self.model.initial(x)
        shape = (*inner.x.shape[:-1], len(self.columns), self._width + 2)
        own = inner.x.new_zeros(shape)
        # The clock of a channel that starts as a guess is stopped, at -1, until it is measured.
        elapsed = torch.where(x[..., self.columns].isnan(), -1.0, own[..., -1])
        return joined(inner, own[..., :-2], own[..., -2], elapsed)

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        inner, stages, added, elapsed = self._split(state)
        inner, h = self.model.advance(inner, u, dt, generator), per_sample(dt, state.x)
        push = h * self._estimate(stages)
        if self.options["fade"] is not None:
            push = push * (-(elapsed.clamp(min=0) + h / 2) / self.options["fade"]).exp()
        elapsed = torch.where(elapsed < 0, elapsed, elapsed + h)
        return joined(self.pushed(inner, push, dt), stages, added + push, elapsed)

    def observe(self, state: State, x: Tensor) -> State:
        inner, stages, added, elapsed = self._split(state)
        missing = x[..., self.columns].isnan()
        measured = torch.where(x.isnan(), inner.x, x)
        surprise = self.geometry.difference(measured, inner.x)
        valid = ~missing & (elapsed > 0) & self.is_informative(measured, inner.x, elapsed)
        residual = (surprise[..., self.columns] + added) / torch.where(valid, elapsed, 1.0)
        updated = self._updated(stages, residual, surprise, elapsed)
        return joined(
            self.model.observe(inner, x),
            torch.where(valid[..., None], updated, stages),
            torch.where(missing, added, 0.0),
            torch.where(missing, elapsed, 0.0),
        )

    def inner(self, state: State) -> State:
        return self._split(state)[0]

    def learner(self) -> Learner:
        """The model is fitted alone: the filter would hide what it has to learn."""
        from physzoo.fitting.learning import learn

        return lambda data, fitting: learn(self.model, data, fitting)

    def correction(self, state: State) -> Tensor:
        """The estimate of the rate that the model misses, (batch, *sites, channels)."""
        return self._estimate(self._split(state)[1]) @ self.direct

    def pushed(self, state: State, push: Tensor, dt: Tensor) -> State:
        """`state` after the filtered channels gained `push` in `dt`. Coordinates follow suit."""
        share = 1.0 if self.facts.get("integrator") == "semi-implicit" else 0.5
        lead = share * per_sample(dt, push) * (push @ self.kinematic)
        x = self.geometry.retract(state.x, push @ self.direct + lead)
        return self.model.with_outputs(State(x, state.hidden))

    def is_informative(self, measured: Tensor, predicted: Tensor, elapsed: Tensor) -> Tensor:
        """Whether a step tells of the model's error, and not of a limit's contact force."""
        low, high = self.bounds
        touching = (measured <= low) | (measured >= high) | (predicted <= low) | (predicted >= high)
        step = max(self.facts.get("longest_step", math.inf), self.facts.get("step", 0.0))
        return ~touching.any(-1, keepdim=True) & (elapsed < LONGEST_GAP * step)

    def _estimate(self, stages: Tensor) -> Tensor:
        order = self.options["order"]
        estimate = readout(stages[..., :order], self.options["terms"])
        return self.gate(estimate, stages[..., order:]) if self.gate else estimate

    def _updated(self, kept: Tensor, residual: Tensor, surprise: Tensor, elapsed: Tensor) -> Tensor:
        order = self.options["order"]
        stages = update(kept[..., :order], residual, self._phase(elapsed))
        if not self.gate:
            return stages
        scatter = (residual - kept[..., 0]) * elapsed / self.facts["step"]
        noise = surprise / math.sqrt(2)  # a surprise holds that of two rows
        share = (noise / self.scales.spread).abs().amax(-1, keepdim=True)
        passed = share * self.scales.rate[self.columns]
        jitter = noise @ self.kinematic.T / self.facts["step"] ** 2
        noises = self.gate.updated(kept[..., order:], scatter, passed, jitter)
        return torch.cat([stages, noises], -1)

    def _phase(self, elapsed: Tensor) -> Tensor:
        return elapsed.clamp(min=0) * self.tensor(np.asarray(self.filter.bandwidth))

    def _split(self, state: State) -> tuple[State, Tensor, Tensor, Tensor]:
        """The model's state; the stages, then the gate's; the push and time since a measurement."""
        shape = (*state.x.shape[1:-1], len(self.columns), self._width + 2)
        size = math.prod(shape)
        own = state.hidden[:, -size:].unflatten(1, shape)
        return State(state.x, state.hidden[:, :-size]), own[..., :-2], own[..., -2], own[..., -1]


def joined(inner: State, stages: Tensor, added: Tensor, elapsed: Tensor) -> State:
    own = torch.cat([stages, added[..., None], elapsed[..., None]], -1)
    return State(inner.x, torch.cat([inner.hidden, own.flatten(1)], 1))
