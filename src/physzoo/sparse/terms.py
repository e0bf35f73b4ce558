"""A term of a sparse equation, as equation text with a prior cost.

The cost is -2 log of the term's prior probability: a term from a large or unusual class needs more
evidence than one from a small, common class.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from physzoo.system.equations import Expression, substituted
from physzoo.system.system import System

INNER = ("§0", "§1")  # the names of a shape's constants
NUDGE = 1e-6  # for finite differences


class Shape(NamedTuple):
    """A nonlinear factor, such as exp(k x), with the constants inside it.

    A constant moves in steps of its `reach`; where that is zero, it moves by factors.
    """

    text: str = "1"
    inner: tuple[float, ...] = ()
    reach: tuple[float, ...] = ()
    cost: float = 0.0
    kind: str = ""  # the same for one function of different quantities

    def moved(self, steps: Iterable[float]) -> "Shape":
        inner = (
            value + reach * step if reach else value * math.exp(step)
            for value, reach, step in zip(self.inner, self.reach, steps)
        )
        return self._replace(inner=tuple(map(float, inner)))

    def nudged(self, which: int) -> "Shape":
        return self.moved(NUDGE * (place == which) for place in range(len(self.inner)))


class Term(NamedTuple):
    """`base * shape`, in the equation of the state column `channel`."""

    channel: int
    base: str
    cost: float
    shape: Shape = Shape()

    @property
    def key(self) -> tuple[int, str, str]:
        """What stays the same when constants change."""
        return self.channel, self.base, self.shape.text

    def text(self, inner: Sequence[str]) -> str:
        shape = substituted(self.shape.text, dict(zip(INNER, inner)))
        return shape if self.base == "1" else times(self.base, shape)


class Points:
    """Values of equation text at states `x` (..., channels) under inputs `u` (..., inputs)."""

    def __init__(self, system: System, x: np.ndarray, u: np.ndarray) -> None:
        self.x, self.u = x, u
        self.names = (*system.names, *system.input_names, *INNER)
        columns = [x[..., i] for i in range(x.shape[-1])] + [u[..., i] for i in range(u.shape[-1])]
        self.values: dict[str, Any] = dict(zip(self.names, columns))
        self._known: dict[tuple[str, tuple[float, ...]], np.ndarray] = {}

    def __call__(self, text: str, inner: tuple[float, ...] = ()) -> np.ndarray:
        if (text, inner) not in self._known:
            self.values.update(zip(INNER, inner))
            self._known[text, inner] = _parsed(text, self.names).numpy(self.values)
        return self._known[text, inner]

    def term(self, term: Term) -> np.ndarray:
        if term.shape.text == "1":
            return self(term.base)
        return self(term.base) * self(term.shape.text, term.shape.inner)


def written(terms: Iterable[tuple[float, str]]) -> str:
    """A sum of constants times terms, as equation text."""
    text = ""
    for value, term in terms:
        number = repr(abs(float(value)))
        if term == "1" or term.startswith("1/"):
            part = number + term[1:]
        else:
            part = term if float(number) == 1 else f"{number}*{term}"
        text += f" {'-' if value < 0 else '+'} {part}"
    return "0" if not text else text[3:] if text[1] == "+" else f"-{text[3:]}"


def times(constant: str, text: str) -> str:
    return constant + text[1:] if text == "1" or text.startswith("1/") else f"{constant}*{text}"


@lru_cache(maxsize=20_000)
def _parsed(text: str, names: tuple[str, ...]) -> Expression:
    return Expression(text, names)
