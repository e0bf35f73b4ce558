"""A differential equation and its conditions, read from text such as "u_t + u*u_x = nu*u_xx"."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from physzoo.errors import PhyszooError, unknown
from physzoo.models.known import checked_numbers
from physzoo.system.equations import MAX_LENGTH, Expression

MAX_AXES, MAX_ORDER, MAX_FIELDS, MAX_CONDITIONS = 3, 4, 16, 64
TIME = "t"

Texts = str | Sequence[str]
Jet = tuple[int, tuple[int, ...]]  # a field, and the axes along which it is differentiated


class Relation(NamedTuple):
    """`left = right`, everywhere or where `axis` has the value `at`."""

    left: Expression
    right: Expression
    axis: int | None = None
    at: float = 0.0

    @property
    def names(self) -> set[str]:
        return self.left.names | self.right.names

    def __call__(self, values: Mapping[str, Tensor]) -> Tensor:
        return self.left(values) - self.right(values)


class Problem:
    """A field is any name whose derivative, such as `u_xx`, stands in an equation."""

    def __init__(
        self,
        equations: Texts,
        over: Mapping[str, Sequence[float]],
        conditions: Mapping[str, Texts] | None,
        periodic: Texts,
        constants: Mapping[str, float] | None,
        guesses: Mapping[str, float] | None,
    ) -> None:
        self.axes, self.box = _box(over)
        self.periodic = [self.axis(name) for name in _texts(periodic, "periodic")]
        self.constants = checked_numbers(constants, "constants")
        self.guesses = checked_numbers(guesses, "unknown")
        if not isinstance(conditions, Mapping | None):
            raise PhyszooError('conditions maps a place to what holds there: {"t=0": "u = 1"}.')
        texts = _texts(equations, "equations")
        placed = [(at, text) for at, v in (conditions or {}).items() for text in _texts(v, at)]
        self.fields: list[str] = []
        self.jets: dict[str, Jet] = {}
        self._find_jets(texts, is_new_field=True)
        self._find_jets([text for _, text in placed], is_new_field=False)
        if not 1 <= len(texts) == len(self.fields) <= MAX_FIELDS:
            raise PhyszooError(
                f"There must be one equation for each of 1 to {MAX_FIELDS} fields, but there are "
                f"{len(texts)} for {self.fields}. Write a derivative as u_{self.axes[0]}."
            )
        if len(placed) > MAX_CONDITIONS:
            raise PhyszooError(f"There may be at most {MAX_CONDITIONS} conditions.")
        self.names = [*self.axes, *self.jets, *self.constants, *self.guesses]
        for name in self.names:
            if self.names.count(name) > 1:
                raise PhyszooError(f"The name {name!r} is used for two things.")
        self.equations = [self._relation(text) for text in texts]
        self.conditions = [self._relation(text, *self._place(at)) for at, text in placed]
        for name in self.guesses:
            if not any(name in each.names for each in self.equations + self.conditions):
                raise PhyszooError(f"No equation or condition uses the unknown {name!r}.")

    def axis(self, name: str) -> int:
        if name not in self.axes:
            raise unknown("axis", name, self.axes)
        return self.axes.index(name)

    def jets_of(self, relation: Relation) -> list[Jet]:
        return sorted({self.jets[name] for name in relation.names & self.jets.keys()})

    def order(self, field: int, axis: int) -> int:
        """The most that the equations differentiate `field` along `axis`."""
        jets = [jet for equation in self.equations for jet in self.jets_of(equation)]
        return max(along.count(axis) for each, along in [*jets, (field, ())] if each == field)

    def is_initial_value(self) -> bool:
        """Whether the state at the start decides all that follows."""
        if TIME not in self.axes or self.axis(TIME) in self.periodic:
            return False
        time = self.axis(TIME)
        places = {condition.at for condition in self.conditions if condition.axis == time}
        return places == {self.box[0, time]}

    def check_determined(self) -> None:
        """Without measurements, too few conditions would leave the answer to chance."""
        if self.guesses:
            raise PhyszooError("An unknown constant needs measurements.")
        for axis, name in enumerate(self.axes):
            orders = [self.order(field, axis) for field in range(len(self.fields))]
            needed = sum(orders) if len(self.axes) == 1 or name == TIME else max(orders)
            given = sum(condition.axis == axis for condition in self.conditions)
            if given < needed and axis not in self.periodic:
                raise PhyszooError(
                    f"The equations need {needed} condition(s) on {name}, and have {given}. Add "
                    f'one such as {{"{name}={self.box[0, axis]:g}": "{self.fields[0]} = 0"}}, '
                    "make the axis periodic, or give measurements."
                )

    def _find_jets(self, texts: list[str], is_new_field: bool) -> None:
        pattern = rf"(?<![\w.])([^\W\d]\w*)_([{''.join(self.axes)}]+)(?!\w)"
        for match in re.finditer(pattern, " ".join(texts)):
            name, field, along = match[0], *match.groups()
            if name in self.constants or name in self.guesses:
                continue
            if len(along) > MAX_ORDER:
                raise PhyszooError(f"{name} is a derivative of order above {MAX_ORDER}.")
            if field not in self.fields and is_new_field:
                self.jets[field] = (len(self.fields), ())
                self.fields.append(field)
            if field in self.fields:
                self.jets[name] = (self.fields.index(field), tuple(sorted(map(self.axis, along))))

    def _relation(self, text: str, axis: int | None = None, at: float = 0.0) -> Relation:
        left, sign, right = text.partition("=")
        sides = (Expression(side, self.names) for side in (left, right if sign else "0"))
        relation = Relation(next(sides), next(sides), axis, at)
        if not self.jets_of(relation):
            raise PhyszooError(f"{text!r} names no field. Write it as {self.fields[0]} = ...")
        return relation

    def _place(self, text: str) -> tuple[int, float]:
        name, sign, value = str(text).partition("=")
        if not sign:
            raise PhyszooError(f'A condition is placed as "{self.axes[0]}=0", not as {text!r}.')
        axis = self.axis(name.strip())
        with np.errstate(all="ignore"):
            at = float(Expression(value, self.constants).numpy(self.constants))
        low, high = self.box[:, axis]
        if not low - 1e-9 * (high - low) <= at <= high + 1e-9 * (high - low):
            raise PhyszooError(f"The place {text!r} is outside {low:g} to {high:g}.")
        return axis, float(low if abs(at - low) <= 1e-9 * (high - low) else min(at, high))


def _box(over: Any) -> tuple[list[str], np.ndarray]:
    try:
        axes, box = list(over), np.array([*over.values()], float).T
        is_valid = box.shape == (2, len(axes)) and 0 < (box[1] - box[0]).prod() < math.inf
        is_valid &= bool((box[0] < box[1]).all()) and all(len(a) == 1 and a.isalpha() for a in axes)
    except (AttributeError, TypeError, ValueError):
        is_valid = False
    if not is_valid or len(axes) > MAX_AXES:
        raise PhyszooError(
            f'over maps 1 to {MAX_AXES} single letters to ranges, as in {{"t": (0, 1)}}, not '
            f"{over!r}."
        )
    return axes, box


def _texts(given: Any, option: str) -> list[str]:
    texts = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(text, str) for text in texts) or sum(map(len, texts)) > MAX_LENGTH:
        raise PhyszooError(
            f"{option} takes text, or a list of it, of {MAX_LENGTH} characters at most."
        )
    return texts
