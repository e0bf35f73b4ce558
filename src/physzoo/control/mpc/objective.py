"""What a predictive controller is asked for: a cost, constraints, and the parameters of both."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from physzoo.control.barriers import inequalities_of, limits_of, typical_states
from physzoo.control.formulas import Formula, Given
from physzoo.control.observer import input_range
from physzoo.data.arrays import real_numbers
from physzoo.errors import PhyszooError, unknown
from physzoo.models.interface import Dynamics

SAMPLES = 64  # around the data, which show the sizes of the cost and the constraints
VIOLATED = 1e-3  # of a constraint's usual size
# In usual costs, for a jump by half its range of an input that the cost leaves free. Such an input
# would pass on all the sensors' noise. A charge on changes moves no steady state.
SMOOTHING = 0.01
FLATTEST = 0.02  # the least usual cost, as a share of how much the cost varies
TERMINALS = ("lqr", None)


class ControlObjective:
    """Its functions take states (batch, *sites, channels), inputs, the inputs before those, and
    the values of `names`, (batch, parameters). Their results are scaled to be of order one.

    `labels` names each constraint. An input's own limits and those on its rate are not among them.
    """

    def __init__(
        self,
        model: Dynamics,
        dt: float,
        cost: Given,
        terminal: Given | None,
        constraints: Given | Sequence[Given],
        parameters: Mapping[str, Any] | Iterable[str],
        rates: Mapping[str, float],
    ) -> None:
        system, self.model, self.dt = model.system, model, dt
        self.declared = dict(
            parameters if isinstance(parameters, Mapping) else dict.fromkeys(parameters)
        )
        self.names, taken = list(self.declared), system.names + system.input_names
        for name in self.names:
            if not isinstance(name, str) or name in taken:
                raise PhyszooError(f"A parameter needs a name that no channel has, not {name!r}.")
        self.bounds, self.changes = system.input_bounds, dt * _rates(rates, system.input_names)
        self.middle, self.reach = input_range(model).mean(0), np.ptp(input_range(model), axis=0) / 2
        # A channel or a parameter that has the name of an input's rate keeps it.
        moves = [f"{name}_rate" for name in system.input_names]
        moves = [" " + name if name in (*taken, *self.names) else name for name in moves]
        x, u, before, values = self.samples = self._samples()

        def formula(given: Given, setting: str, count: int | None = None) -> Formula:
            over_sites = torch.mean if count else torch.amin
            found = Formula(
                given,
                system,
                setting,
                reads_inputs=True,
                parameters=self.names + moves,
                over_sites=over_sites,
            )
            return found.checked(count, x, u, self._given(u, before, values))

        self._cost = formula(cost, "cost", 1)
        self.has_tail = terminal == "lqr"
        self._terminal = None if terminal in TERMINALS else formula(terminal, "terminal", 1)  # type: ignore[arg-type]
        listed: list[Any] = (
            list(constraints) if isinstance(constraints, list | tuple) else [constraints]
        )
        self._constraints = [formula(each, f"constraint {i + 1}") for i, each in enumerate(listed)]
        reads = {name for each in (self._cost, *self._constraints) for name in each.reads}
        if (
            any(each.names <= set(self.names) for each in self._cost.expressions)
            and terminal in TERMINALS
        ):
            raise PhyszooError(f"The cost {cost!r} depends on no channel and no input.")
        self._smoothing = SMOOTHING * self._is_free() / model.tensor(self.reach).square()
        is_limited = np.isfinite(self.changes).any()
        self.reads_before = bool(reads.intersection(moves) or is_limited or self._smoothing.any())

        limits = limits_of(model)
        self._sides, self._columns = np.nonzero(np.isfinite(limits))
        self._limits, self._inequalities = (
            limits[self._sides, self._columns],
            inequalities_of(model),
        )
        self.labels = [
            repr(each.expressions[0].text) if each.expressions else each.setting
            for each in self._constraints
            for _ in range(each(x, u, self._given(u, before, values)).shape[1])
        ]
        self.labels += [
            f"the {('lower', 'upper')[side]} limit of {system.names[column]}"
            for side, column in zip(self._sides, self._columns)
        ] + ["a constraint of the model"] * len(self._inequalities)
        self._units = model.tensor(1.0)
        with torch.no_grad():
            self._unit, self._units = self._usual_cost(), _sizes(self.constraints(*self.samples))

    def cost(self, x: Tensor, u: Tensor, before: Tensor, values: Tensor) -> Tensor:
        own = self._cost(x, u, self._given(u, before, values))[:, 0]
        return own / self._unit + (u - before).square() @ self._smoothing

    def terminal(self, x: Tensor, u: Tensor, values: Tensor) -> Tensor:
        """The user's own, or zero."""
        if self._terminal is None:
            return x.new_zeros(len(x))
        return self._terminal(x, u, self._given(u, u, values))[:, 0] / self._unit

    def constraints(self, x: Tensor, u: Tensor, before: Tensor, values: Tensor) -> Tensor:
        """(batch, labels), each to be kept at zero or more: on a field, at its worst site."""
        signs = x.new_tensor(1 - 2 * self._sides)
        gaps = signs * (x[..., self._columns] - x.new_tensor(self._limits))
        gaps = torch.cat([gaps, *(each(x).to(x)[..., None] for each in self._inequalities)], -1)
        given = self._given(u, before, values)
        parts = [each(x, u, given) for each in self._constraints]
        worst = gaps if x.ndim == 2 else gaps.flatten(1, -2).amin(1)
        return torch.cat([*parts, worst], 1) / self._units

    def allowed(self, u: Tensor, before: Tensor) -> Tensor:
        """The nearest inputs within their limits, and within those of their rates."""
        (low, high), change = u.new_tensor(self.bounds), u.new_tensor(self.changes)
        if np.isfinite(self.changes).any():
            u = u.clamp(before - change, before + change)
        return u.clamp(low, high)

    def schedule_of(self, name: str, value: Any, stages: int) -> np.ndarray:
        """Return a parameter's value at each of the `stages`. The last that is given is held."""
        if name not in self.declared:
            raise unknown("parameter", name, self.names)
        values = real_numbers(value, f"The parameter {name}")
        if values.ndim > 1 or not values.size or not np.isfinite(values).all():
            raise PhyszooError(
                f"The parameter {name} must be a finite number, or one for each step from now on; "
                f"not {value!r:.100}."
            )
        return values.take(np.arange(stages), mode="clip")

    def defaults(self, stages: int) -> np.ndarray:
        """Return the declared values, (stages, parameters); NaN where there is none."""
        values = np.full((stages, len(self.names)), np.nan)
        for column, (name, value) in zip(values.T, self.declared.items()):
            column[:] = np.nan if value is None else self.schedule_of(name, value, stages)
        return values

    @torch.no_grad()
    def _is_free(self) -> Tensor:
        """Whether the cost takes no notice of each input."""
        x, u, before, values = self.samples
        trials = [torch.where(own, u.flip(0), u) for own in torch.eye(u.shape[1]).bool()]
        usual, *costs = (
            self._cost(x, own, self._given(own, before, values)).nan_to_num()
            for own in (u, *trials)
        )
        return torch.stack([(cost == usual).all() for cost in costs])

    def _usual_cost(self) -> float:
        """By its curvature, which stays the same however far a goal lies; else by its slope."""
        (x, u, before, values), middle = self.samples, self.model.tensor(self.middle)
        center = self.model.scales.center

        def cost(side: int) -> Tensor:
            own, earlier = (middle + side * (each - middle) for each in (u, before))
            here = self.model.geometry.normalised(center + side * (x - center))
            return self._cost(here, own, self._given(own, earlier, values))

        bend = ((cost(1) + cost(-1)) / 2 - cost(0)).abs().nan_to_num(0, 0).mean()
        return max(float(bend), FLATTEST * float(_sizes(cost(1))))

    def _given(self, u: Tensor, before: Tensor, values: Tensor) -> Tensor:
        return torch.cat([values, (u - before) / self.dt], 1)

    def _samples(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """A parameter that has no value yet is taken as 1."""
        draws = np.random.default_rng(1).uniform(-1, 1, (2, SAMPLES, len(self.reach)))
        u = self.middle + self.reach * draws[0]
        before = u + np.minimum(self.changes, self.reach / 10) * draws[1]
        values = np.nan_to_num(self.defaults(1), nan=1)
        tensor = self.model.tensor
        x = typical_states(self.model, 1.0, SAMPLES)
        return x, tensor(u), tensor(before), tensor(np.tile(values, (SAMPLES, 1)))


def _rates(rates: Mapping[str, float], inputs: Sequence[str]) -> np.ndarray:
    if not isinstance(rates, Mapping):
        raise PhyszooError(
            f"rates must map inputs to their largest change a second, not {rates!r}."
        )
    for name, rate in rates.items():
        if name not in inputs:
            raise unknown("input in rates:", name, inputs)
        if not (isinstance(rate, Real) and float(rate) > 0):
            raise PhyszooError(f"The largest rate of {name} must be positive, not {rate!r}.")
    return np.array([rates.get(name, np.inf) for name in inputs], float)


def _sizes(samples: Tensor) -> Tensor:
    """How much each column varies. Where a function is not defined, it is not counted."""
    middle = samples.nanmedian(0).values
    sizes = (samples - middle).abs().nan_to_num(torch.nan, torch.nan).nanmean(0)
    return torch.where(sizes > 0, sizes, 1)
