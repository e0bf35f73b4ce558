"""Input delay, for any family.  x' = f(x, u(t - delay))

A delay line in `hidden` keeps the recent inputs, in cells as long as a step of the data. Each step
takes the mean of the delayed input over its own length. That is exact for a delay of whole steps;
for a fraction of a step it gives the right impulse, and errs to second order.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.data.windows import Windows
from physzoo.dynamics.state import State
from physzoo.dynamics.stepper import stepper_for
from physzoo.errors import PhyszooError
from physzoo.models.adapter import Adapter
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics, Learner
from physzoo.numerics.matrices import placed
from physzoo.system.system import System

MAX_LAG = 2000  # steps
ROUNDING = 1e-4  # of a cell, which single precision may leave unfilled after a whole step


class Delayed(Adapter):
    """After the model's own, `hidden` holds each delayed input's cells, the newest first, and the
    share of the newest that has passed."""

    def __init__(self, model: Dynamics, system: System) -> None:
        super().__init__(model, system)
        self.facts["delays"] = system.delays
        self.late = [place for place, delay in enumerate(system.delays) if delay]

    @classmethod
    def around(cls, model: Dynamics, data: Trajectories) -> "Delayed":
        """Return the model of `data`, given one that was fitted to its inputs as they acted."""
        late = cls(model, data.system)
        late.facts["from_rest"] = late._began_at_rest(data)
        return late

    @property
    def lag(self) -> int:
        steps = max(self.system.delays) / self.facts.get("step", 1.0)
        if steps > MAX_LAG:
            raise PhyszooError(
                f"A delay of {max(self.system.delays):g} is over {MAX_LAG} steps of the data. Give "
                "it in seconds, or resample the data."
            )
        return max(math.ceil(steps - ROUNDING), 1)

    @property
    def memory(self) -> int:
        return max(self.model.memory, self.lag)

    def initial(self, x: Tensor) -> State:
        """Earlier inputs were zero if the fitted runs began so, and else at their usual value."""
        before = self.scales.input_center * (not self.facts.get("from_rest", True))
        return self._joined(self.model.initial(x), *self._filled(before.expand(len(x), -1)))

    def with_held_inputs(self, state: State, u: Tensor) -> State:
        return self._joined(self.model.with_held_inputs(self.inner(state), u), *self._filled(u))

    def observe(self, state: State, x: Tensor) -> State:
        return self._around(self.model.observe(self.inner(state), x), state)

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        (inner, cells, phase), scales = self._split(state), self.scales
        width, count = self.facts.get("step", 1.0), self.lag + 1
        h, now = dt[:, None, None] / width, scales.inputs(u)[:, self.late, None]
        # Ages are in cells, back from the start of this step. The part of no age is the input now.
        oldest = u.new_tensor(self.system.delays)[self.late, None] / width
        edges = torch.cat([0 * phase, phase + torch.arange(count).to(u)], 2)
        shares = torch.minimum(torch.maximum(edges, oldest - h), oldest) / h
        mean = now + ((shares[..., 1:] - shares[..., :-1]) * (cells - now)).sum(2, keepdim=True)
        acting = mean[..., 0] * scales.input_spread[self.late] + scales.input_center[self.late]
        inner = self.model.advance(inner, placed(u, self.late, acting), dt, generator)

        taken = torch.minimum(h, 1 - phase)
        newest = cells[..., :1] + (now - cells[..., :1]) * taken / (phase + taken)
        cells, passed = torch.cat([newest, cells[..., 1:]], 2), (phase + h + ROUNDING).floor()
        rest = passed.clamp(max=count)
        for shift in (2**bit for bit in reversed(range(count.bit_length()))):
            shifted = torch.cat([now.expand(-1, -1, shift), cells], 2)[..., :count]
            cells = torch.where(rest >= shift, shifted, cells)
            rest = torch.where(rest >= shift, rest - shift, rest)
        phase = phase + h - passed
        return self._joined(inner, cells, torch.where(phase > ROUNDING, phase, 0))

    def features(self, state: State) -> Tensor:
        inner, cells, _ = self._split(state)
        return torch.cat([self.model.features(inner), cells[..., 1:].flatten(1)], 1)

    def inner(self, state: State) -> State:
        return self._split(state)[0]

    def adapt(self, data: Trajectories) -> None:
        self.model.adapt(data.delayed(self.system.delays))

    def settle(self, data: Trajectories) -> None:
        """The model has settled in its own fit."""

    def learner(self) -> Learner:
        return self._learn

    def learn_together(self, data: Sequence[Trajectories], fitting: FitOptions) -> None:
        self.model.learn_together([runs.delayed(self.system.delays) for runs in data], fitting)
        self.facts["from_rest"] = self._began_at_rest(data[0])

    def _learn(self, data: Trajectories, fitting: FitOptions) -> None:
        """The family learns from the inputs as they acted, in whatever way is its own."""
        assert fitting.learn is not None
        held, delays = fitting.held_out, self.system.delays
        is_long = held is not None and max(t[-2] - t[0] for t in held.t) > max(delays)
        held = held.delayed(delays) if held and is_long else None
        fitting.learn(self.model, data.delayed(delays), replace(fitting, held_out=held))
        if not (fitting.warm and "from_rest" in self.facts):
            self.facts["from_rest"] = self._began_at_rest(data)

    @torch.no_grad()
    def _began_at_rest(self, data: Trajectories) -> bool:
        """Whether the runs' first rows follow better from no input than from their first one."""
        windows, steps = Windows(data, self.guessed(data)), self.lag + 2
        batch = windows.cut(np.flatnonzero(windows.row == 0)[:64], steps).to(self.scales.center)
        errors = []
        for before in (0 * batch.u[:, 0], batch.u[:, 0]):
            z = self.with_held_inputs(self.initial(batch.start), before).flat()
            x = State.from_flat(stepper_for(self, steps).rollout(z, *batch[1:3]), self.system).x
            errors.append(self.scales.error(x, batch.x[:, 1:]).nan_to_num().square().sum())
        return bool(errors[0] < errors[1])

    def _filled(self, u: Tensor) -> tuple[Tensor, Tensor]:
        cells = self.scales.inputs(u)[:, self.late, None].expand(-1, -1, self.lag + 1)
        return cells, u.new_zeros(len(u), 1, 1)

    def _split(self, state: State) -> tuple[State, Tensor, Tensor]:
        size = len(self.late) * (self.lag + 1)
        own, cells, phase = state.hidden.split([state.hidden.shape[1] - size - 1, size, 1], 1)
        return State(state.x, own), cells.unflatten(1, (len(self.late), -1)), phase[..., None]

    def _joined(self, inner: State, cells: Tensor, phase: Tensor) -> State:
        return State(inner.x, torch.cat([inner.hidden, cells.flatten(1), phase[:, 0]], 1))
