"""What a hard constraint is, and the kinds that are given by a formula."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from physzoo.compile.functions import UserFunction
from physzoo.dynamics.scales import Scales
from physzoo.errors import PhyszooError
from physzoo.numerics.jacobian import jacobian
from physzoo.system.channels import Angle, Momentum, Position, Velocity
from physzoo.system.equations import Expression
from physzoo.system.system import System

Formula = str | Callable[[Tensor], Tensor]

NUDGE = 1e-5  # of a coordinate's spread: the central difference that gives a formula's normal


class Metric:
    """A system's states, with the distance  Σ weight · change²  that a projection minimises.

    A velocity has its coordinate's weight, as a mass would give it, and a momentum the inverse.
    """

    def __init__(self, system: System, scales: Scales, weights: Mapping[str, float]) -> None:
        self.system, self._scales = system, scales
        self.partner = dict(zip(*system.pairs(Velocity, Momentum)))
        self.weights = np.ones(system.size)
        for name, weight in weights.items():
            self.weights[system.index(name)] = numbers(
                weight, f"The weight of {name!r}", (), 1e-300
            )
        self._functions: list[tuple[Callable[[Tensor], Tensor], UserFunction]] = []
        self.speed = np.ones(system.size)  # a coordinate's velocity for each unit of its partner
        for coordinate, partner in self.partner.items():
            if isinstance(system.columns[partner], Momentum):
                self.speed[coordinate] = 1 / self.weights[coordinate]
            if system.names[partner] not in weights:
                self.weights[partner] = self.weights[coordinate] * self.speed[coordinate] ** 2

    @property
    def spread(self) -> np.ndarray:
        return np.array([float(value) for value in self._scales.spread])  # also under torch.func

    def function(self, given: Callable[[Tensor], Tensor]) -> UserFunction:
        """Return a constraint's function of states. It is examined when first asked for."""
        if not any(known is given for known, _ in self._functions):
            example = torch.ones(2, self.system.size, dtype=torch.float64)
            real(given(example), "A constraint's function", example.shape[:1])
            function = UserFunction(given, "A constraint's function", [example], sizes=self._sizes)
            self._functions.append((given, function))
        return next(function for known, function in self._functions if known is given)

    def _sizes(self) -> list[Tensor]:
        return [self._scales.spread]

    def indices(self, names: Sequence[str]) -> list[int]:
        return [self.system.index(name) for name in names]

    def placed(self, values: Tensor, columns: list[int]) -> Tensor:
        """`values` (batch, columns) in their places among all channels, with zeros elsewhere."""
        places = torch.tensor(columns, device=values.device)
        return values.new_zeros(len(values), self.system.size).index_copy(1, places, values)


@dataclass(frozen=True)
class Constraint:
    """A constraint is a value: its fields are saved with the model."""

    def to_dict(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        plain = {k: np.asarray(v).tolist() if np.ndim(v) else v for k, v in values.items()}
        return {"kind": type(self).__name__, **plain}


@dataclass(frozen=True)
class Pointwise(Constraint, ABC):
    """`value` is zero, or not negative, for each state; on a field, at each site.

    If it reads only coordinates that have velocities, those are corrected too.
    """

    @property
    def equal(self) -> bool:
        return False

    @abstractmethod
    def columns(self, space: Metric) -> list[int]:
        """The state columns that it reads."""

    @abstractmethod
    def value(self, x: Tensor, before: Tensor, space: Metric) -> Tensor:
        """(batch,) at `x` (batch, channels), which one step made from `before`."""

    def has_closed_form(self, space: Metric) -> bool:
        return False

    def nearest(self, x: Tensor, space: Metric) -> Tensor:
        """The closest state that meets this constraint alone, if it has a closed form."""
        raise NotImplementedError

    def implied(self) -> list["Pointwise"]:
        """Smooth constraints that follow from this one, and guide a solver where it has a kink."""
        return []

    def gradient(self, x: Tensor, space: Metric) -> Tensor:
        """The gradient of `value` by its columns, (batch, columns)."""
        columns = self.columns(space)

        def values(shifts: Tensor) -> Tensor:
            before = x[:, None].expand(-1, len(shifts), -1)
            points = before + space.placed(shifts, columns)
            return self.value(points.flatten(0, 1), before.flatten(0, 1), space).view(len(x), -1, 1)

        none, steps = x.new_zeros(len(columns)), NUDGE * space.spread[columns]
        return jacobian(values, none, steps, central=True)[1][:, 0]

    def partners(self, space: Metric) -> list[int]:
        """The velocities or momenta of its columns; none unless each column has one."""
        columns = self.columns(space)
        return [space.partner[i] for i in columns] if space.partner.keys() >= {*columns} else []

    def rate_gradient(self, x: Tensor, space: Metric) -> Tensor:
        """The row (batch, channels) whose product with `x` is the rate of `value`."""
        gradient = self.gradient(x, space) * x.new_tensor(space.speed[self.columns(space)])
        return space.placed(gradient, self.partners(space))


@dataclass(frozen=True)
class Contact(Pointwise):
    """An impact returns the share `restitution` of the normal velocity.

    The tangential impulse stays in the Coulomb cone: at most `friction` times the normal one.
    """

    _: KW_ONLY
    restitution: float = 0.0
    friction: float = 0.0

    def __post_init__(self) -> None:
        numbers(self.friction, "friction", (), 0)
        if numbers(self.restitution, "restitution", (), 0) > 1:
            raise PhyszooError(f"restitution must be from 0 to 1, not {self.restitution}.")


@dataclass(frozen=True)
class _Written(Pointwise):
    """`formula` is equation text, or a function from float64 states (batch, channels) to (batch,).

    `channels` names what a function reads. Text is saved; a function must be given again at load.
    """

    formula: Formula
    channels: Sequence[str] | None = None

    def columns(self, space: Metric) -> list[int]:
        if callable(self.formula):
            space.function(self.formula)
            return space.indices(named(self.channels or space.system.names))
        if not isinstance(self.formula, str):
            raise PhyszooError(f"A constraint needs text or a function, not {self.formula!r}.")
        names = _parsed(self.formula, space.system.names).names
        if not names:
            raise PhyszooError(f"The constraint {self.formula!r} reads no channel.")
        return sorted(space.indices(list(names)))

    def value(self, x: Tensor, before: Tensor, space: Metric) -> Tensor:
        if isinstance(self.formula, str):
            names = space.system.names
            return _parsed(self.formula, names)(dict(zip(names, x.unbind(1))))
        return real(space.function(self.formula)(x), "A constraint's function", x.shape[:1])


@dataclass(frozen=True)
class Inequality(_Written, Contact):
    """`formula` >= 0."""


@dataclass(frozen=True)
class Surface(Inequality):
    """No penetration of a fixed body, given its signed distance: `formula` >= 0.

    Unless `channels` says otherwise, a function is taken to read every position and angle.
    """

    def columns(self, space: Metric) -> list[int]:
        every, coordinates = super().columns(space), space.system.indices(Position, Angle)
        return (
            coordinates if callable(self.formula) and not self.channels and coordinates else every
        )


@dataclass(frozen=True)
class Equality(_Written):
    """`formula` = 0, such as a rod's length less its value."""

    @property
    def equal(self) -> bool:
        return True


@dataclass(frozen=True)
class Invariant(Equality):
    """`formula`, such as an energy, stays at `level`; by default, where the run started."""

    level: float | None = None

    def value(self, x: Tensor, before: Tensor, space: Metric) -> Tensor:
        if self.level is None:
            return super().value(x, x, space) - super().value(before, before, space)
        return super().value(x, x, space) - float(numbers(self.level, "level", ()))


def numbers(values: Any, name: str, shape: tuple[int, ...], least: float = -np.inf) -> np.ndarray:
    """`values` as finite floats of this shape; one number stands for all."""
    try:
        result = np.broadcast_to(np.asarray(values, dtype=float), shape).copy()
    except (TypeError, ValueError):
        result = np.array(np.nan)
    if not (np.isfinite(result) & (result >= least)).all():
        count = f"one finite number or {np.prod(shape)}" if shape else "a finite number"
        bound = "" if least < 0 else ", above zero" if least else ", not below zero"
        raise PhyszooError(f"{name} must be {count}{bound}, not {values!r}.")
    return result


def real(values: Any, name: str, *shapes: tuple[int, ...]) -> Tensor:
    """What a user's function returned, if it is a tensor of real numbers in one of `shapes`."""
    if isinstance(values, Tensor) and values.is_floating_point() and values.shape in shapes:
        return values
    is_tensor = isinstance(values, Tensor)
    found = f"{values.dtype} shaped {tuple(values.shape)}" if is_tensor else type(values).__name__
    raise PhyszooError(
        f"{name} must return a tensor of real numbers shaped (batch,), not {found}. "
        "Give a signed distance, such as 0.5 - x[:, 0], and no comparison."
    )


def named(channels: str | Sequence[str]) -> list[str]:
    names = [channels] if isinstance(channels, str) else list(channels)
    if not names or len(set(names)) < len(names):
        raise PhyszooError(f"A constraint must name each of its channels once, not {channels!r}.")
    return names


@cache
def _parsed(text: str, names: tuple[str, ...]) -> Expression:
    return Expression(text, names)
