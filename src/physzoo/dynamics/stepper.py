"""Many steps of any model, fast: free runs, their sensitivities, and steps to train through."""

from collections.abc import Callable
from functools import cached_property
from typing import cast
from weakref import WeakKeyDictionary, proxy

import torch
from torch import Tensor

from physzoo.compile.graph import ValueRead
from physzoo.compile.kernel import Eager, compiled, differenced
from physzoo.dynamics.process import Process
from physzoo.dynamics.state import State
from physzoo.errors import DivergenceError

MAX_STEPS = 20_000_000  # in one call, over all samples
WORTH_COMPILING = 50  # steps
_steppers: "WeakKeyDictionary[Process, tuple[object, Stepper]]" = WeakKeyDictionary()


class Stepper:
    """Steps flat states, `State.flat()`, through a compiled `model.advance`.

    It is a snapshot of the model. With `tuned`, it follows changes to the trainable parameters and
    differentiates by them.
    """

    def __init__(self, model: Process, *, tuned: bool = False, compile: bool = True) -> None:
        self.model, self.tuned = model, model if tuned else None
        self.compile = compile and model.system.domain is None
        shape = (1, *model.system.sites, model.system.size)
        with torch.no_grad():
            self._rest = model.initial(model.scales.center.expand(shape))
        self.size = self._rest.flat().shape[1]
        self._inputs = len(model.system.inputs)

    def step(self, z: Tensor, u: Tensor, dt: float, parts: int | None = None) -> Tensor:
        """`z` (batch, size) after `dt`, differentiable in `z` and `u`."""
        parts = parts or int(self.model.substeps(z.new_tensor(dt)))
        length = z.new_full((len(z), 1), dt / parts)
        for _ in range(parts):
            z = self.kernel(torch.cat([z, u, length], 1))
        return z

    def rollout(self, z: Tensor, u: Tensor, dt: Tensor, measured: Tensor | None = None) -> Tensor:
        """The state after each step, (batch, T, size), for `u` (batch, T, inputs), `dt` (batch, T).

        `measured` (batch, T, *sites, channels) is observed after each step; NaN is skipped.
        """
        sequence, ends = self._subdivide(u, dt)
        if measured is None:
            return _at(self._scan(z, sequence), ends)
        rows = measured.flatten(2)
        spread = rows.new_full((len(z), sequence.shape[1], rows.shape[2]), torch.nan)
        spread[torch.arange(len(z))[:, None], ends] = rows
        return _at(self._observing.scan(z, torch.cat([sequence, spread], 2)), ends)

    def sensitivities(self, z: Tensor, u: Tensor, dt: Tensor) -> tuple[Tensor, Tensor]:
        """A rollout, and its derivative (batch, T, size, size + P) by `z` and tuned parameters."""
        sequence, ends = self._subdivide(u, dt)
        states = self.kernel.scan(z, sequence)
        before = torch.cat([z[:, None], states[:, :-1]], 1)
        return _at(states, ends), _at(self.chained(before, sequence), ends)

    def chained(self, before: Tensor, sequence: Tensor, repeats: int = 1) -> Tensor:
        """That derivative for undivided steps `sequence` (u, dt), taken from the states `before`.

        Each step stands for `repeats` steps with the same slopes.
        """
        # Time goes first, so that each step of the recursion works on contiguous memory.
        points = torch.cat([before, sequence], 2).transpose(0, 1)
        slopes = self.kernel.jacobian(points.flatten(0, 1), self.size).unflatten(
            0, points.shape[:2]
        )
        if repeats > 1:
            single = slopes[..., : self.size].contiguous()
            power, total = single, torch.eye(self.size).to(single)
            for _ in range(repeats - 1):
                power, total = power @ single, total + power
            slopes = total @ slopes
            slopes[..., : self.size] = power
        transitions = slopes[1:, ..., : self.size].clone()
        slopes[1:, ..., : self.size] = 0
        steps = slopes.unbind(0)
        for transition, earlier, later in zip(transitions.unbind(0), steps, steps[1:]):
            later.baddbmm_(transition, earlier)
        return slopes.transpose(0, 1)

    @cached_property
    def kernel(self) -> Eager:
        """From (z, u, dt) side by side to the next z. A step of zero leaves z as it is."""
        return self._build(self._advance, self._rest.x.new_zeros(1, 0))

    @cached_property
    def parts_apart(self) -> "list[Stepper]":
        return [Stepper(part, compile=self.compile) for part in self.model.parts_apart]

    @cached_property
    def _observing(self) -> Eager:
        def observe(z: Tensor, measured: Tensor) -> Tensor:
            state = State.from_flat(z, self.model.system)
            observed = self.model.observe(state, measured.reshape(state.x.shape))
            return state.where(measured.isnan().all(1), observed).flat()

        return self.kernel.then(observe, self._rest.x.flatten(1))

    def _scan(self, z: Tensor, sequence: Tensor) -> Tensor:
        own = self.model.free_run(z, sequence)
        return self.kernel.scan(z, sequence) if own is None else own

    def _advance(self, row: Tensor) -> Tensor:
        z, u = row[:, : self.size], row[:, self.size : self.size + self._inputs]
        dt = row[:, self.size + self._inputs]
        length = torch.where(dt > 0, dt, self.model.facts.get("step", 1.0))
        advanced = self.model.advance(State.from_flat(z, self.model.system), u, length)
        return torch.where(dt[:, None] > 0, advanced.flat(), z)

    def _build(self, function: Callable[[Tensor], Tensor], extra: Tensor) -> Eager:
        if not self.compile:
            return Eager(function, self.tuned)
        given = self.model.scales.input_center[None], extra.new_zeros(1, 1), extra
        example = torch.cat([self._rest.flat(), *given], 1)
        kernel = compiled(function, example, self.tuned)
        if isinstance(kernel.reason, ValueRead) and is_foreign(self.model):
            name = f"The step of {self.model.family}"
            return Eager(differenced(function, name, example, self.tuned), self.tuned)
        return kernel

    def _subdivide(self, u: Tensor, dt: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs and lengths of all substeps, padded with zeros; and where each step ends."""
        counts = self.model.substeps(dt).clamp(min=1)
        ends = counts.cumsum(1) - 1
        sequence, total = torch.cat([u, (dt / counts)[..., None]], 2), int(ends.max()) + 1
        if total == dt.shape[1]:
            return sequence, ends
        if total * len(dt) > MAX_STEPS:
            raise DivergenceError(
                f"This takes {total} integration steps: the model is too stiff for so long a run, "
                "or the unit of time differs from the one it was fitted with."
            )
        places = torch.arange(total, device=dt.device).repeat(len(dt), 1)
        padded = torch.cat([sequence, torch.zeros_like(sequence[:, :1])], 1)
        return _at(padded, torch.searchsorted(ends, places)), ends


class Predictor(Stepper):
    """Its inputs end with a row that is observed before each step, unless that is NaN.

    Its sensitivities are therefore those of the model's own observer.
    """

    def _advance(self, row: Tensor) -> Tensor:
        first, last = self.size + self._inputs, self.size + self._inputs + self.model.system.size
        state = State.from_flat(row[:, : self.size], self.model.system)
        z = self.model.observe(state, row[:, first:last]).flat()
        return super()._advance(torch.cat([z, row[:, self.size : first], row[:, last:]], 1))

    @cached_property
    def kernel(self) -> Eager:
        return self._build(self._advance, self._rest.x)

    def _subdivide(self, u: Tensor, dt: Tensor) -> tuple[Tensor, Tensor]:
        sequence, ends = super()._subdivide(u, dt)
        if sequence.shape[1] > dt.shape[1]:  # a row is seen only before the first part of its step
            is_first = torch.zeros_like(sequence[..., 0]).scatter(1, ends, 1).roll(1, 1) > 0
            is_first[:, 0] = True
            sequence[..., self._inputs : -1].masked_fill_(~is_first[..., None], torch.nan)
        return sequence, ends


def is_foreign(model: Process) -> bool:
    """Whether it holds a family from outside the package, whose step may read anything."""
    parts = (part for part in model.modules() if isinstance(part, Process))
    return any(not type(part).__module__.startswith("physzoo.") for part in parts)


def _at(values: Tensor, steps: Tensor) -> Tensor:
    """`values[b, steps[b, k]]`, without a copy when that is all of them."""
    if steps.shape[1] == values.shape[1] and (steps.diff() == 1).all() and not steps[:, 0].any():
        return values
    return values[torch.arange(len(values), device=values.device)[:, None], steps]


def stepper_for(model: Process, steps: int) -> Stepper:
    """A stepper for the model as it is now. Its kernels are kept until the model changes."""
    if steps < WORTH_COMPILING or model.system.domain is not None:
        return Stepper(model, compile=False)
    version = fingerprint(model)
    if _steppers.get(model, (None,))[0] != version:
        _steppers[model] = version, Stepper(cast(Process, proxy(model)))
    return _steppers[model][1]


def fingerprint(model: Process) -> object:
    """Changes when the model does, and so tells when a compiled snapshot is out of date."""
    if is_foreign(model):
        return object()
    weights = (tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
    return hash((repr(model.config()), model.scales.center.device, *weights))
