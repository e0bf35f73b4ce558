"""Outputs, for any family.  x' = f(x, u)        y = h(x, u)

The family models the state, and a `Sensor` gives the outputs. Where the state is not measured, its
first guess comes from inverting the outputs' equations along each run. A small family is then
fitted together with the sensor by simulation; any other learns from that guess.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from physzoo.compile.kernel import compiled, trainable
from physzoo.data.trajectories import Trajectories, guesses
from physzoo.dynamics.scales import Scales
from physzoo.dynamics.state import State
from physzoo.errors import PhyszooError
from physzoo.models.adapter import Adapter
from physzoo.models.constants import Bounds, checked_bounds
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics, Learner
from physzoo.models.known import checked_numbers, saved_form
from physzoo.models.neural.gradient_matching import RateMatching
from physzoo.models.sensor import Sensor
from physzoo.numerics.matrices import array
from physzoo.system.system import System

MOST_ROWS = 2000  # to which the sensor alone is fitted


class Sensed(Adapter):
    """`outputs` maps outputs to equation text, over the state, the inputs, `constants` (first
    guesses, within `bounds`) and `fixed`. `typical` gives a usual value of an unmeasured channel.

    If an equation reads an input, `hidden` ends with the inputs of the last step.
    """

    def __init__(
        self,
        model: Dynamics,
        system: System,
        *,
        outputs: Mapping[str, Any] | None = None,
        constants: Mapping[str, float] | None = None,
        fixed: Mapping[str, float] | None = None,
        bounds: Bounds | None = None,
        typical: Mapping[str, float] | None = None,
    ) -> None:
        if not isinstance(outputs, Mapping | None):
            raise PhyszooError('outputs maps each output to text, as in {"up": "-l*cos(q)"}.')
        numbers = {"constants": constants, "fixed": fixed, "typical": typical}
        options: dict[str, Any] = {name: checked_numbers(n, name) for name, n in numbers.items()}
        options |= {"outputs": saved_form(outputs)}
        options |= {"bounds": checked_bounds(bounds, options["constants"])}
        super().__init__(model, system, **options)
        del self.__dict__["scales"]
        self.scales, self.states = Scales(system), model.system.size
        given = (options[name] for name in ("outputs", "constants", "fixed", "bounds"))
        self.sensor = Sensor(model, system, self.scales, *given)
        self.kept = len(system.inputs) * self.sensor.reads_inputs
        for name in options["typical"]:
            model.system.index(name)

    @property
    def derived(self) -> list[int]:
        return self.system.derived

    @property
    def constants(self) -> dict[str, float]:
        """The fitted value of each learnable constant."""
        return {name: value.item() for name, value in self.named_constants().items()}

    def named_constants(self) -> dict[str, Tensor]:
        found = self.model.named_constants() | self.sensor.numbers(self.sensor.constant_values())
        return {name: found[name] for name in self.options["constants"]}

    def initial(self, x: Tensor) -> State:
        u = self.scales.input_center.expand(len(x), -1)
        start = self.sensor.inverted(self.model.initial(x[..., : self.states]).x, x, u)
        known = torch.where(self._is_told(x), start, x[..., : self.states])
        return self._joined(self.model.initial(known), u, x)

    def observe(self, state: State, x: Tensor) -> State:
        inner, u = self.model.observe(self.inner(state), x[..., : self.states]), self._last(state)
        return self._joined(inner._replace(x=self.sensor.inverted(inner.x, x, u)), u, x)

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        return self._joined(self.model.advance(self.inner(state), u, dt, generator), u)

    def with_outputs(self, state: State) -> State:
        return self._joined(self.inner(state), self._last(state))

    def with_held_inputs(self, state: State, u: Tensor) -> State:
        return self._joined(self.inner(state), u, state.x) if self.kept else state

    def draw(self, state: State, generator: torch.Generator | None = None) -> State:
        return super().draw(state, generator)._replace(x=state.x)

    def features(self, state: State) -> Tensor:
        outputs = ((state.x - self.scales.center) / self.scales.spread)[..., self.states :]
        return torch.cat([self.model.features(self.inner(state)), outputs.flatten(1)], 1)

    def inner(self, state: State) -> State:
        hidden = state.hidden[:, : state.hidden.shape[1] - self.kept]
        return State(state.x[..., : self.states], hidden)

    def energy(self, x: Tensor) -> Tensor | None:
        return self.model.energy(x[..., : self.states])

    def inertia(self, x: Tensor) -> Tensor | None:
        return self.model.inertia(x[..., : self.states])

    def guessed(self, data: Trajectories, smooth: bool = False) -> list[np.ndarray]:
        return guesses(self.system, list(self._inverted(data)), smooth)

    @torch.no_grad()
    def adapt(self, data: Trajectories) -> None:
        self.measure_scales(data)
        self._fit_sensor(data)
        self.model.adapt(self.state_runs(data))
        self._take_scales()

    def adapt_integrator(self, data: Trajectories) -> bool:
        return self.model.adapt_integrator(self.state_runs(data))

    def settle(self, data: Trajectories) -> None:
        if self.model.memory and self.model.learner() == "second-order":
            self.model.settle(self.state_runs(data))

    def learner(self) -> Learner:
        return "second-order" if self.model.learner() == "second-order" else self._learn

    def learn_together(self, data: Sequence[Trajectories], fitting: FitOptions) -> None:
        self.model.learn_together(list(map(self._state_alone, data)), fitting)

    def _learn(self, data: Trajectories, fitting: FitOptions) -> None:
        assert fitting.learn is not None
        if not fitting.warm:
            self.measure_scales(data)
            self._fit_sensor(data)
        completed, held = self._inverted(data), fitting.held_out
        held = held and self.state_runs(held)
        estimation = self.facts.pop("estimation", None)  # it has other columns than the family
        fitting.learn(self.model, self._state_alone(completed), replace(fitting, held_out=held))
        self.facts |= {"estimation": estimation} if estimation else {}
        self._take_scales()
        errors = self._fit_sensor(data).tolist()
        self.facts["error"] = self.facts.get("error", [0.0] * self.states)[: self.states] + errors

    def state_runs(self, data: Trajectories) -> Trajectories:
        """Return the runs of the state alone, as far as it is measured or the outputs tell it."""
        return self._state_alone(self._inverted(data))

    def measure_scales(self, data: Trajectories, of_state: bool = True) -> None:
        """Take the scales by which the first inversion goes; or keep the state's as they are."""
        if not of_state:
            self.scales.measure(data)
            return self._take_scales()
        if not (data.measured[: self.states].any() or self.sensor.read):
            raise PhyszooError(
                "No state channel is measured, and nothing ties the outputs to them. Give their "
                'equations, as in outputs={"up": "-l*cos(q)"}, or declare no state.'
            )
        for scales, runs in ((self.scales, data), (self.model.scales, self._state_alone(data))):
            scales.measure(runs)
            scales.assume(self.system, self.options["typical"])

    def _take_scales(self) -> None:
        for name in ("center", "spread", "rate"):
            self.scales.get_buffer(name)[: self.states] = self.model.scales.get_buffer(name)

    @torch.no_grad()
    def _fit_sensor(self, data: Trajectories) -> Tensor:
        """Fit it, along with the states that are not measured. Return each output's error."""
        x = np.concatenate([x[1:, ..., : self.states] for x in self._inverted(data).filled().x])
        x = np.where(np.isnan(x), array(self.model.scales.center), x)
        y = np.concatenate([x[1:] for x in data.x])
        u = np.concatenate([u[:-1] for u in data.u]).repeat(x[0, ..., 0].size, 0)
        table = np.hstack([x.reshape(len(u), -1), y.reshape(len(u), -1), u])
        rows = self.tensor(table[:: len(table) // MOST_ROWS + 1])
        sizes = [self.states, self.system.size, len(self.system.inputs)]
        spread = self.scales.spread[self.states :]

        def residuals(rows: Tensor) -> Tensor:
            x, row, u = rows.split(sizes, 1)
            y = row[:, self.states :]
            return torch.where(y.isnan(), 0, (self.sensor(x, u) - y) / spread)

        invert = compiled(
            lambda rows: self.sensor.inverted(*rows.split(sizes, 1)), rows, self.sensor
        )
        kernel, weights = compiled(residuals, rows, self.sensor), trainable(self.sensor)
        is_free = rows[:, None, self.states : 2 * self.states].isnan()
        is_free &= torch.isin(torch.arange(self.states), torch.tensor(self.sensor.read)).to(is_free)

        def told() -> Tensor:
            return torch.cat([invert(rows), rows[:, self.states :]], 1)

        def slopes(gains: Tensor) -> Tensor:
            """What moving the unmeasured states could undo tells nothing of the sensor."""
            found = kernel.jacobian(told(), self.states).nan_to_num()
            by_state, by_weight = found[..., : self.states] * is_free, found[..., self.states :]
            by_weight = by_weight - by_state @ torch.linalg.pinv(by_state) @ by_weight
            return (by_weight * gains[..., None]).flatten(0, 1)

        if sum(map(torch.numel, weights)):
            targets = torch.zeros_like(rows[:, : len(spread)])
            RateMatching(weights, lambda: kernel(told()), slopes, targets).solve()
        return kernel(told()).square().mean(0).sqrt() * spread

    @torch.no_grad()
    def _inverted(self, data: Trajectories) -> Trajectories:
        """Return the runs with the states that the outputs tell, each found from the one before."""
        is_missing = any(np.isnan(x[..., self.sensor.read]).any() for x in data.x)
        if not is_missing or self.system.domain is not None:
            return data
        sizes = [self.states, self.system.size, len(self.system.inputs)]

        def follow(values: Tensor) -> Tensor:
            x, row, u = values.split(sizes, 1)
            return self.sensor.inverted(
                self.model.geometry.completed(row[:, : sizes[0]], x), row, u
            )

        given = [self.tensor(np.hstack([x, np.vstack([u[:1], u[:-1]])])) for _, x, u in data]
        rows = pad_sequence(given, batch_first=True)
        start = self.scales.center[: self.states].expand(len(rows), -1)
        found = compiled(follow, torch.cat([start, rows[:, 0]], 1)).scan(start, rows)
        rows = rows[..., : self.system.size]
        rows[..., : self.states] = torch.where(self._is_told(rows), found, rows[..., : self.states])
        x = [array(run[: len(t)]) for run, t in zip(rows, data.t)]
        return Trajectories(data.system, data.t, x, data.u, data.labels)

    def _is_told(self, rows: Tensor) -> Tensor:
        """Which state columns the measured outputs in `rows` tell of."""
        told = torch.zeros_like(rows[..., : self.states]) > 0
        for name, equation in self.sensor.equations.items():
            reads = rows.new_tensor([n in equation.names for n in self.model.system.names]) > 0
            told = told | (reads & ~rows[..., self.system.index(name), None].isnan())
        return told

    def _state_alone(self, data: Trajectories) -> Trajectories:
        x = [x[..., : self.states] for x in data.x]
        return Trajectories(replace(data.system, outputs=()), data.t, x, data.u, data.labels)

    def _last(self, state: State) -> Tensor:
        usual = self.scales.input_center.expand(len(state.x), -1)
        return state.hidden[:, -self.kept :] if self.kept else usual

    def _joined(self, inner: State, u: Tensor, row: Tensor | None = None) -> State:
        """Outputs that were measured in `row` stand in place of the sensor's."""
        outputs = self.sensor(inner.x, u)
        if row is not None:
            outputs = torch.where(row[..., self.states :].isnan(), outputs, row[..., self.states :])
        hidden = torch.cat([inner.hidden, u[:, : self.kept]], 1)
        return State(torch.cat([inner.x, outputs], -1), hidden)
