"""The outputs as a function of the state, y = h(x, u): equations where given, or else a network."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from physzoo.dynamics.scales import Scales
from physzoo.errors import PhyszooError, unknown
from physzoo.models.constants import Bounds, Constants
from physzoo.models.interface import Dynamics
from physzoo.models.known import parsed, values_by_name
from physzoo.models.layers import Network
from physzoo.numerics.jacobian import jacobian
from physzoo.numerics.matrices import placed, solve_positive
from physzoo.system.system import System

WIDTH = 8  # of the network for outputs with no equation
NEWTON_STEPS = 6  # enough for an angle from the far side of its circle
NUDGE, RIDGE = 1e-6, 1e-8  # in spreads


class Sensor(Constants):
    """Its equations may also read the constants of `model`, whose system is the state alone."""

    model: Dynamics
    scales: Scales

    def __init__(
        self,
        model: Dynamics,
        system: System,
        scales: Scales,
        texts: Mapping[str, Any],
        guesses: Mapping[str, float],
        fixed: Mapping[str, float],
        bounds: Bounds,
    ) -> None:
        super().__init__()
        self.__dict__.update(model=model, scales=scales)  # saved elsewhere
        self.size, self.names = model.system.size, [channel.name for channel in system.outputs]
        shared, state = model.named_constants(), replace(system, outputs=())
        own = {name: guess for name, guess in guesses.items() if name not in shared}
        self.declare(own, fixed, bounds, system.names + system.input_names)
        for name in texts.keys() - set(self.names):
            raise unknown("output", name, self.names)
        self.equations = {name: parsed(t, state, [*guesses, *fixed]) for name, t in texts.items()}
        for name, equation in self.equations.items():
            if equation.names.isdisjoint(state.names):
                raise PhyszooError(
                    f"The output {name!r} = {equation.text} names no state. Write it in terms of "
                    f"{', '.join(state.names)}."
                )
        used = {name for equation in self.equations.values() for name in equation.names}
        for name in own.keys() - used:
            raise PhyszooError(f"No equation uses the constant {name!r}.")
        self.read = [column for column, name in enumerate(state.names) if name in used]
        self.reads_inputs = not used.isdisjoint(state.input_names)
        self.learned = [name for name in self.names if name not in texts]
        seen = model.geometry.embedded_size
        self.network = Network(seen, len(self.learned), WIDTH, 1) if self.learned else None

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        """Return the outputs (batch, ..., outputs) at the states `x`, after the inputs `u`."""
        u = u.reshape(len(u), *[1] * (x.ndim - 2), u.shape[1])
        values = values_by_name(self.model.system, x, u) | self.model.named_constants()
        values |= self.numbers(self.constant_values())
        found = {name: equation(values) for name, equation in self.equations.items()}
        if self.network is not None:
            columns = [self.size + self.names.index(name) for name in self.learned]
            scaled = self.network(self.model.scales.state(x))
            learned = self.scales.center[columns] + self.scales.spread[columns] * scaled
            found |= dict(zip(self.learned, learned.unbind(-1)))
        return torch.stack([found[name] for name in self.names], -1)

    def inverted(self, x: Tensor, row: Tensor, u: Tensor) -> Tensor:
        """Return the states near `x` (batch, states) that give the measured outputs in `row`.

        Only columns that the equations read and that `row` lacks are moved, by Newton's method in
        a fixed number of steps, so that it can be compiled and exported.
        """
        if not self.read or x.ndim > 2:
            return x
        readings, spread = row[:, None, self.size :], self.scales.spread
        is_given = x.new_tensor([name in self.equations for name in self.names]) > 0
        is_used, (low, high) = ~readings.isnan() & is_given, x.new_tensor(self.model.system.bounds)
        reach = torch.where(row[:, self.read].isnan(), spread[self.read], 0)[:, None]

        def moved(steps: Tensor) -> Tensor:
            nothing = x.new_zeros(steps.shape[0] * steps.shape[1], self.size)
            change = placed(nothing, self.read, (steps * reach).flatten(0, 1))
            return self.model.geometry.retract(x[:, None], change.unflatten(0, steps.shape[:2]))

        def residuals(steps: Tensor) -> Tensor:
            return torch.where(is_used, self(moved(steps), u) - readings, 0) / spread[self.size :]

        for _ in range(NEWTON_STEPS):
            values, slopes = jacobian(residuals, torch.zeros_like(reach[:, 0]), NUDGE)
            curvature = slopes.mT @ slopes + RIDGE * torch.eye(len(self.read)).to(x)
            step = -solve_positive(curvature, (values[:, None] @ slopes)[:, 0])
            # A step of one spread leaves a ridge, where Newton's is tiny or huge.
            unit = step / (step.square().sum(1, keepdim=True) + 1e-30).sqrt()
            trials = torch.stack([step, step / 3, step / 10, unit, unit / 5], 1)
            best, lowest = x, values.square().sum(1, keepdim=True)
            costs = residuals(trials).square().sum(2, keepdim=True)
            for trial, cost in zip(moved(trials).unbind(1), costs.unbind(1)):
                is_better = (cost < lowest) & ((trial >= low) & (trial <= high)).all(1, True)
                best = torch.where(is_better, trial, best)
                lowest = torch.where(is_better, cost, lowest)
            x = best
        return x
