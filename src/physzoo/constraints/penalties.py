"""Soft penalties: physics as a preference, for any family. Give them to `fit(penalties=[...])`.

Each is measured on single steps from the data's states and from states around them, so it also
shapes the model where there are no data. With weight 1, a violation that builds up to one spread
over the system's typical time costs as much as a prediction error of one spread.
A penalty guarantees nothing; `Projected`, `hnn` and `phnn` do.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from physzoo.compile.functions import UserFunction
from physzoo.compile.kernel import Eager, compiled
from physzoo.data.trajectories import Trajectories
from physzoo.errors import PhyszooError
from physzoo.models.interface import Dynamics
from physzoo.models.known import check_field, of_state, parsed, saved_form, values_by_name

# States at which a penalty is taken; a field is far dearer.
POINTS, FIELD_POINTS, POINTS_IN_A_BATCH = 512, 16, 64

Quantity = str | Callable[[Tensor], Tensor]  # equation text, or a torch function of x
Violation = Callable[[Tensor, Tensor, Tensor, float], Tensor]  # (x, next x, u, dt) -> (batch, ...)


@dataclass(frozen=True)
class Penalty(ABC):
    """`reach` is how far the extra states lie from the data, in spreads."""

    _: KW_ONLY
    weight: float = 1.0
    reach: float = 0.5

    def __post_init__(self) -> None:
        for name in ("weight", "reach"):
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise PhyszooError(f"A penalty's {name} must be 0 or more, not {value!r}.")

    @abstractmethod
    def violation(self, model: Dynamics, x: Tensor) -> Violation:
        """How far one step breaks the rule, in units that typical states `x` make of order 1."""

    def points(self, model: Dynamics, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """Of these states and inputs, those at which the rule applies."""
        return x, u

    def bind(self, model: Dynamics, data: Trajectories) -> "BoundPenalty":
        return BoundPenalty(self, model, data)


@dataclass(frozen=True)
class InvariantPenalty(Penalty):
    """`quantity` keeps its value over a step, whatever the input."""

    quantity: Quantity

    def violation(self, model: Dynamics, x: Tensor) -> Violation:
        return _change(of_state(self.quantity, model.system, "quantity"), model, x)


@dataclass(frozen=True)
class EnergyPenalty(Penalty):
    """With no input, `energy` does not rise; or, if `conserved`, does not change.

    Without `energy`, it is the model's own.
    """

    energy: Quantity | None = None
    conserved: bool = False

    def violation(self, model: Dynamics, x: Tensor) -> Violation:
        if self.energy is None and model.energy(x) is None:
            raise PhyszooError(
                f'{model.family} has no energy. Give one: EnergyPenalty("w^2/2 - cos(q)").'
            )
        energy: Any = model.energy
        if self.energy is not None:
            energy = of_state(self.energy, model.system, "energy")
        change = _change(energy, model, x)
        return change if self.conserved else lambda *step: change(*step).clamp(min=0)

    def points(self, model: Dynamics, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        return x, torch.zeros_like(u)


@dataclass(frozen=True)
class ResidualPenalty(Penalty):
    """The step follows `equations`, which map channels to the text of their derivatives.

    Or `equations` is a torch function from x and u to x'. Either is compared by the trapezoid rule.
    """

    equations: Mapping[str, Any] | Callable[[Tensor, Tensor], Tensor]

    def violation(self, model: Dynamics, x: Tensor) -> Violation:
        system, known = model.system, saved_form(self.equations)
        columns, field = list(range(system.size)), known
        if callable(known):
            u = x.new_zeros(len(x), len(system.inputs))
            check_field(known, x, u, "equations(x, u)")
            field = UserFunction(known, "equations", [x, u])
        else:
            if not known:
                raise PhyszooError("ResidualPenalty needs at least one equation.")
            columns = [system.index(name) for name in known]
            expressions = [parsed(text, system) for text in known.values()]

            def field(x: Tensor, u: Tensor) -> Tensor:
                values = values_by_name(
                    system, x, u.reshape(len(u), *[1] * (x.ndim - 2), u.shape[1])
                )
                return torch.stack([0 * x[..., 0] + each(values) for each in expressions], -1)

        def residual(before: Tensor, after: Tensor, u: Tensor, dt: float) -> Tensor:
            moved = model.geometry.difference(after, before)[..., columns]
            expected = 0.5 * dt * (field(before, u) + field(after, u))
            return (moved - expected) / model.scales.spread[columns]

        return residual


@dataclass(frozen=True)
class PenetrationPenalty(Penalty):
    """No step makes `gap` negative. Without `gap`, no step crosses the system's limits."""

    gap: Quantity | None = None

    def violation(self, model: Dynamics, x: Tensor) -> Violation:
        gaps = self._gaps(model)
        size = _size(gaps, model, x)
        return lambda before, after, u, dt: gaps(after).clamp(max=0) / size

    def points(self, model: Dynamics, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        inside = (self._gaps(model)(x).reshape(len(x), -1) >= 0).all(1)
        return x[inside], u[inside]

    def _gaps(self, model: Dynamics) -> Callable[[Tensor], Tensor]:
        if self.gap is not None:
            return of_state(self.gap, model.system, "gap")
        sides, columns = (part.tolist() for part in np.nonzero(np.isfinite(model.system.bounds)))
        if not columns:
            raise PhyszooError("PenetrationPenalty needs a gap, or limits on a state channel.")
        limits = model.tensor(model.system.bounds[sides, columns])
        inward = (1 - 2 * model.tensor(sides)) / model.scales.spread[columns]
        return lambda x: (x[..., columns] - limits) * inward


class BoundPenalty:
    """A penalty on one model, at fixed points. It follows the model's weights as they change."""

    def __init__(self, penalty: Penalty, model: Dynamics, data: Trajectories) -> None:
        self.model, random, filled = model, np.random.default_rng(0), data.filled()
        count = POINTS if model.system.domain is None else FIELD_POINTS
        rows = random.integers(data.rows, size=count)
        x, u = (model.tensor(np.concatenate(part)[rows]) for part in (filled.x, filled.u))
        # A field is shifted as a whole, which keeps it smooth. Every other point stays on the data.
        shifts = random.standard_normal((count, *[1] * len(model.system.sites), model.system.size))
        shifts[::2] = 0
        with torch.no_grad():
            around = model.geometry.retract(
                x, penalty.reach * model.scales.spread * model.tensor(shifts)
            )
            self.violation = penalty.violation(model, x)
            x, u = penalty.points(model, around, u)
            self.shape, self.points = x.shape[1:], torch.cat([x.flatten(1), u], 1)
            self.dt = min(model.facts["step"], model.facts["longest_step"])
            self.gain = 1.0
            if len(x):
                self.points = self.points[self.violations(self.points).isfinite().all(1)]
        if not len(self.points):
            raise PhyszooError(f"{type(penalty).__name__} applies at no state near the data.")
        frequency = float((model.scales.rate / model.scales.spread).max())
        self.gain = math.sqrt(penalty.weight) / float(np.clip(self.dt * frequency, 1e-3, 1))

    def violations(self, points: Tensor) -> Tensor:
        """(points, n), weighted."""
        size = math.prod(self.shape)
        x, u = points[:, :size].unflatten(1, self.shape), points[:, size:]
        after = self.model.advance(self.model.initial(x), u, x.new_full((len(x),), self.dt)).x
        values = self.violation(x, after, u, self.dt).reshape(len(x), -1)
        return values * (self.gain / values.shape[1] ** 0.5)

    @torch.no_grad()
    def residuals(self) -> Tensor:
        """Their sum of squares is the weight times the mean squared violation."""
        values = self._kernel(self.points).nan_to_num(1e3, 1e3, -1e3)
        return values.flatten() / len(self.points) ** 0.5

    def jacobian(self) -> Tensor:
        """Of `residuals`, by the model's trainable parameters."""
        slopes = self._kernel.jacobian(self.points, 0).nan_to_num(0, 0, 0)
        return slopes.flatten(0, 1) / len(self.points) ** 0.5

    def loss(self) -> Tensor:
        """A differentiable estimate of that sum of squares, from some of the points."""
        chosen = torch.randperm(len(self.points))[:POINTS_IN_A_BATCH]
        return self.violations(self.points[chosen]).square().sum(1).mean()

    @cached_property
    def _kernel(self) -> Eager:
        return compiled(self.violations, self.points, self.model)


def _change(quantity: Callable[[Tensor], Tensor], model: Dynamics, x: Tensor) -> Violation:
    """On a field, a quantity with a value at each site stands for its mean over the sites."""

    def total(x: Tensor) -> Tensor:
        return quantity(x).reshape(len(x), -1).mean(1)

    size = _size(total, model, x)
    return lambda before, after, u, dt: (total(after) - total(before)) / size


def _size(quantity: Callable[[Tensor], Tensor], model: Dynamics, x: Tensor) -> float:
    """How much the quantity moves when the state does. An invariant does not vary on the data."""
    signs = np.random.default_rng(0).standard_normal((len(x), *[1] * (x.ndim - 2), x.shape[-1]))
    moves = quantity(x + 0.1 * model.scales.spread * model.tensor(signs)) - quantity(x)
    return float(moves.square().nanmean().nan_to_num(0).sqrt() / 0.1) or 1.0
