"""A candidate set of equations: its terms, its vector field and its prior."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from physzoo.sparse.terms import Points, Shape, Term, times
from physzoo.system.channels import Velocity
from physzoo.system.kinematics import Kinematics
from physzoo.system.system import System

EVERY = -1  # in place of a channel: all equations at once
REUSE_COST = 1.0  # of a term that another equation has already: what leaves one enters another
AGAIN_COST = 3.0  # of a shape that is in use already, beside another factor


class Candidate(NamedTuple):
    terms: tuple[Term, ...]
    values: np.ndarray  # the constant before each term

    @property
    def key(self) -> frozenset[tuple[int, str, str]]:
        return frozenset(term.key for term in self.terms)

    @property
    def shapes(self) -> list[Shape]:
        """The shapes that have constants. Terms with equal shapes share those constants."""
        return list(dict.fromkeys(term.shape for term in self.terms if term.shape.inner))

    @property
    def size(self) -> int:
        return len(self.terms) + sum(len(shape.inner) for shape in self.shapes)

    @property
    def constants(self) -> np.ndarray:
        """Those before the terms, then those inside the shapes."""
        return np.array([*self.values, *(value for shape in self.shapes for value in shape.inner)])

    def texts(self) -> list[str]:
        """Each term, with placeholders for its inner constants."""
        places = map(placeholder, range(len(self.terms), self.size))
        inner = {shape: [next(places) for _ in shape.inner] for shape in self.shapes}
        return [term.text(inner.get(term.shape, ())) for term in self.terms]

    def products(self, channel: int) -> list[str]:
        """Each term of one equation, times the placeholder of its constant."""
        pairs = enumerate(zip(self.terms, self.texts()))
        return [times(placeholder(i), text) for i, (term, text) in pairs if term.channel == channel]

    def only(self, chosen: Iterable[int]) -> "Candidate":
        chosen = list(chosen)
        return Candidate(tuple(self.terms[i] for i in chosen), self.values[chosen])

    def moved(self, steps: np.ndarray, shapes: Sequence[Shape] | None = None) -> "Candidate":
        """With the constants inside `shapes`, or inside all, moved by `steps`."""
        remaining, shapes = iter(steps), self.shapes if shapes is None else shapes
        new = {shape: shape.moved([next(remaining) for _ in shape.inner]) for shape in shapes}
        terms = (term._replace(shape=new.get(term.shape, term.shape)) for term in self.terms)
        return Candidate(tuple(terms), self.values)

    def cost(self, per_constant: float) -> float:
        """-2 log of the prior of this choice of terms, and the information criterion's share."""
        total, seen = per_constant * self.size, set()
        for term in sorted(self.terms, key=lambda term: term.cost):
            total += min(term.cost, REUSE_COST) if term.key[1:] in seen else term.cost
            seen.add(term.key[1:])
        total += sum(shape.cost for shape in {term.shape for term in self.terms})
        uses = {(term.base, term.shape) for term in self.terms if term.shape.text != "1"}
        return total + AGAIN_COST * (len(uses) - len({shape for _, shape in uses}))


class Explicit:
    """x' = known + Σ value · term, and the rates that the declaration fixes."""

    def __init__(self, system: System, known: Mapping[int, str], kinematics: bool = True) -> None:
        fixed = Kinematics(system).texts if kinematics else {}
        self.system, self.known = system, {**known, **fixed}
        self.velocities = dict(zip(*system.pairs(Velocity))) if kinematics else {}  # by coordinate
        self.channels = [i for i in range(system.size) if i not in fixed]

    def field(self, candidate: Candidate, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        points, rates = Points(self.system, x, u), np.zeros_like(x)
        for channel, text in self.known.items():
            rates[..., channel] += points(text)
        for term, value in zip(*candidate):
            rates[..., term.channel] += value * points.term(term)
        return rates

    def columns(
        self, candidate: Candidate, terms: Sequence[Term], points: Points, weights: np.ndarray
    ) -> np.ndarray:
        """What each of `terms` adds to each step, (terms, steps, channels), near `candidate`.

        `points` are a step's start, middle and end, and `weights` (channels, 3, steps) theirs.
        """
        columns = np.zeros((len(terms), weights.shape[2], len(weights)))
        for column, term in zip(columns, terms):
            column[:, term.channel] = (weights[term.channel] * points.term(term)).sum(0)
        return columns

    def label(self, channel: int) -> str:
        return f"{self.system.names[channel]}'"

    def derivatives(self, candidate: Candidate) -> dict[str, str]:
        """Each channel's derivative, as text with a placeholder for each constant."""
        result = {}
        for channel, name in enumerate(self.system.names):
            parts = [self.known[channel]] if channel in self.known else []
            result[name] = " + ".join(parts + candidate.products(channel)) or "0"
        return result

    def shown(self, candidate: Candidate) -> dict[str, str]:
        """The equations as a person would read them, by the name of their left side."""
        return {f"{name}'": text for name, text in self.derivatives(candidate).items()}


class Map(Explicit):
    """x[k+1] = known + Σ value · term, as Euler steps of one unit of time."""

    def __init__(self, system: System, known: Mapping[int, str]) -> None:
        super().__init__(system, known, kinematics=False)

    def field(self, candidate: Candidate, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        return super().field(candidate, x, u) - x

    def label(self, channel: int) -> str:
        return f"{self.system.names[channel]}[k+1]"

    def shown(self, candidate: Candidate) -> dict[str, str]:
        return {f"{name}[k+1]": text for name, text in self.derivatives(candidate).items()}


def placeholder(index: int) -> str:
    return f"`§c{index}`"


def with_numbers(
    text: str, constants: Sequence[float] | np.ndarray, digits: int | None = None
) -> str:
    """`text` with the constants in place of their placeholders."""

    def number(match: re.Match[str]) -> str:
        value = float(constants[int(match[2])])
        size = repr(abs(value)) if digits is None else f"{abs(value):.{digits}g}"
        if match[1]:
            return f"{'-' if (value < 0) != (match[1][0] == '-') else '+'} {size}"
        return "-" * (value < 0) + size

    return re.sub(r"([+-] )?`§c(\d+)`", number, text)
