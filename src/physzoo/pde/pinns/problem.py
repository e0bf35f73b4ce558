"""A differential equation and its conditions, read from text such as "u_t + u*u_x = nu*u_xx"."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from physzoo.errors import PhyszooError, unknown
from physzoo.models.known import checked_numbers
from physzoo.pde.pinns.region import Region
from physzoo.system.equations import MAX_LENGTH, Expression

MAX_AXES, MAX_ORDER, MAX_FIELDS, MAX_CONDITIONS = 3, 4, 16, 64
TIME, BOUNDARY = "t", "boundary"

Texts = str | Sequence[str]
Jet = tuple[int, tuple[int, ...]]  # a field, and the axes along which it is differentiated


class Relation(NamedTuple):
    """`left = right`: everywhere, where `axis` has the value `at`, or on an `edge`."""

    left: Expression
    right: Expression
    axis: int | None = None
    at: float = 0.0
    edge: str | None = None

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
        region: Mapping[str, str] | None = None,
    ) -> None:
        self.axes, self.box = _box(over)
        self.periodic = [self.axis(name) for name in _texts(periodic, "periodic")]
        self.constants = checked_numbers(constants, "constants")
        self.region = Region({} if region is None else region, self.axes, self.constants)
        self.space = [i for i, name in enumerate(self.axes) if name != TIME]
        self.normals = {f"normal{axis}": axis for axis in self.space}
        self.guesses, self.unknown_fields = dict[str, float](), dict[str, float]()
        even = self._read_unknowns(checked_numbers(guesses, "unknown"))
        if not isinstance(conditions, Mapping | None):
            raise PhyszooError('conditions maps a place to what holds there: {"t=0": "u = 1"}.')
        texts = _texts(equations, "equations")
        placed = [(at, text) for at, v in (conditions or {}).items() for text in _texts(v, at)]
        self.fields: list[str] = []
        self.jets: dict[str, Jet] = {}
        self._find_jets(texts, is_new_field=True)
        solved = [name for name in self.fields if name not in self.unknown_fields]
        self.fields = [*solved, *self.unknown_fields]
        self.jets = {name: (column, ()) for column, name in enumerate(self.fields)}
        placed = [(at, self._with_normals(text)) for at, text in placed]
        self._find_jets([*texts, *even, *(text for _, text in placed)], is_new_field=False)
        if not 1 <= len(texts) == len(solved) <= MAX_FIELDS - len(self.unknown_fields):
            raise PhyszooError(
                f"There must be one equation for each of 1 to {MAX_FIELDS} fields, but there are "
                f"{len(texts)} for {solved}. Write a derivative as u_{self.axes[0]}."
            )
        if len(placed) > MAX_CONDITIONS:
            raise PhyszooError(f"There may be at most {MAX_CONDITIONS} conditions.")
        self.names = [*self.axes, *self.jets, *self.constants, *self.guesses]
        for name in self.names:
            if self.names.count(name) > 1:
                raise PhyszooError(f"The name {name!r} is used for two things.")
        self.equations = [self._relation(text) for text in texts]
        self.names += self.normals
        self.conditions = [self._relation(text, *self._place(at)) for at, text in placed]
        used = {name for each in self.equations + self.conditions for name in each.names}
        used |= {self.fields[self.jets[name][0]] for name in used & self.jets.keys()}
        for name in (self.guesses | self.unknown_fields).keys() - used:
            raise PhyszooError(f"No equation or condition uses the unknown {name!r}.")
        self.equations += map(self._relation, even)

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
        if self.guesses or self.unknown_fields:
            raise PhyszooError("An unknown constant or field needs measurements.")
        is_shaped = self.region.edges or any(condition.edge for condition in self.conditions)
        for axis, name in enumerate(self.axes):
            if is_shaped and name != TIME:  # its sides are counted once they have been drawn
                continue
            orders = [self.order(field, axis) for field in range(len(self.fields))]
            needed = sum(orders) if len(self.axes) == 1 or name == TIME else max(orders)
            given = sum(condition.axis == axis for condition in self.conditions)
            if given < needed and axis not in self.periodic:
                raise PhyszooError(
                    f"The equations need {needed} condition(s) on {name}, and have {given}. Add "
                    f'one such as {{"{name}={self.box[0, axis]:g}": "{self.fields[0]} = 0"}}, '
                    "make the axis periodic, or give measurements."
                )

    def _read_unknowns(self, guesses: Mapping[str, float]) -> list[str]:
        """Return the equations by which a field such as "k(x)" is even along the other axes."""
        even = []
        for title, guess in guesses.items():
            if match := re.fullmatch(r"\s*(\w+)\s*\((.*)\)\s*", title):
                own = [self.axis(name.strip()) for name in match[2].split(",")]
                even += [f"{match[1]}_{a}" for i, a in enumerate(self.axes) if i not in own]
                self.unknown_fields[match[1]] = guess
            else:
                self.guesses[title] = guess
        return even

    def _with_normals(self, text: str) -> str:
        """Write out a derivative such as u_n, along the outward normal."""
        for field in self.fields if "n" not in self.axes else ():
            parts = (f"{name}*{field}_{self.axes[axis]}" for name, axis in self.normals.items())
            text = re.sub(rf"(?<![\w.]){field}_n(?!\w)", f"({' + '.join(parts)})", text)
        return text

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

    def _relation(
        self, text: str, axis: int | None = None, at: float = 0.0, edge: str | None = None
    ) -> Relation:
        left, sign, right = text.partition("=")
        sides = (Expression(side, self.names) for side in (left, right if sign else "0"))
        relation = Relation(next(sides), next(sides), axis, at, edge)
        if not self.jets_of(relation):
            raise PhyszooError(f"{text!r} names no field. Write it as {self.fields[0]} = ...")
        return relation

    def _place(self, text: str) -> tuple[int | None, float, str | None]:
        if text == BOUNDARY or text in self.region.edges:
            return None, 0.0, text
        name, sign, value = str(text).partition("=")
        if not sign:
            named = ", ".join(f'"{name}"' for name in (*self.region.edges, BOUNDARY))
            raise PhyszooError(
                f'A condition is placed as "{self.axes[0]}=0" or {named}, not as {text!r}.'
            )
        axis = self.axis(name.strip())
        with np.errstate(all="ignore"):
            at = float(Expression(value, self.constants).numpy(self.constants))
        low, high = self.box[:, axis]
        if not low - 1e-9 * (high - low) <= at <= high + 1e-9 * (high - low):
            raise PhyszooError(f"The place {text!r} is outside {low:g} to {high:g}.")
        return axis, float(low if abs(at - low) <= 1e-9 * (high - low) else min(at, high)), None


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
