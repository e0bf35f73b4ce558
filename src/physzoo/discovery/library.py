"""Which terms are on offer: the standard ones first, then a library grown to nonlinear shapes."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, permutations, product

import numpy as np

from physzoo.discovery.candidates import INNER, Shape, Term
from physzoo.discovery.plausibility import is_amount
from physzoo.discovery.term_constraints import TermConstraints
from physzoo.sparse import terms as classes
from physzoo.sparse.terms import Prices
from physzoo.system.channels import Angle, Scalar, Velocity
from physzoo.system.equations import quoted, words
from physzoo.system.system import System

A, B = map(quoted, INNER)
LARGEST = 2000  # terms in the grown library of one channel; the dearest are left out
OWN_DISCOUNT = 2.0
WAVE = Shape(price=4.0, kind="wave")  # paid once, for taking any scalar as an angle


class Library:
    """Ranges of inner constants follow `x` (steps, channels) and `u` (steps, inputs)."""

    def __init__(
        self, system: System, x: np.ndarray, u: np.ndarray, constraints: TermConstraints
    ) -> None:
        self.system, self.constraints = system, constraints
        self._offers: dict[tuple[int, bool], list[Term]] = {}
        values = dict(zip(system.names + system.input_names, [*x.T, *u.T]))
        self.still = [n for n, v in values.items() if np.ptp(v) <= 1e-9 * np.abs(v).max()]
        self.angles = [system.names[i] for i in system.indices(Angle)]
        self.plain = {n: v for n, v in values.items() if n not in self.angles + self.still}
        # An angle may enter as it is only if whole turns cannot have been added to it.
        self.bare = [n for n in self.angles if np.abs(values[n]).max() < math.pi]
        self.amounts = {c.name for c, v in zip(system.columns, x.T) if is_amount(c, v)}
        self.standard = classes.standard_terms(system, 3, self.bare)

    def terms(self, channel: int, grown: bool) -> list[Term]:
        if (channel, grown) not in self._offers:
            prices = (self._more() if grown else {}) | self.standard
            terms = [Term(channel, text, price) for text, price in prices.items()]
            if grown:
                waves = self._waves().items()
                terms += [Term(channel, *wave, WAVE) for wave in waves if wave[0] not in prices]
                terms += self._shaped(channel)
            terms = [term._replace(price=term.price + self._bias(term)) for term in terms]
            terms.sort(key=lambda term: term.price + term.shape.price + 4 * len(term.shape.inner))
            self._offers[channel, grown] = self.constraints.applied(
                channel, self.moving(terms)[:LARGEST]
            )
        return self._offers[channel, grown]

    def moving(self, terms: list[Term]) -> list[Term]:
        """Without the terms of a quantity that never changed: a constant would do as well."""
        return [t for t in terms if not self.still or not words(t.base) & set(self.still)]

    def _bias(self, term: Term) -> float:
        """A channel's rate often holds the channel itself, and an amount's its products."""
        name = self.system.names[term.channel]
        if term.shape.text != "1":
            return 0.0
        if term.base == quoted(name):
            return -min(term.price, OWN_DISCOUNT)
        if name not in self.amounts or term.base in ("1", *map(quoted, self.plain)):
            return 0.0
        return -0.5 if name in words(term.base) else 1.0

    def _more(self) -> Prices:
        """Higher powers and drag."""
        names = list(self.plain)
        prices = classes.polynomials(names, 5 if len(names) < 3 else 4)
        for power in (4, 5):
            prices |= classes.priced((f"{quoted(n)}**{power}" for n in names), 2 * power - 2)
        signed = [quoted(n) for n, v in self.plain.items() if v.min() < 0 < v.max()]
        return prices | classes.priced((f"{n}*abs({n})" for n in signed), 6)

    def _waves(self) -> Prices:
        """Sines of scalars that could be angles in radians."""
        radians = [
            c.name
            for c in self.system.state
            if isinstance(c, Scalar) and c.unit in ("", "rad") and c.name in self.plain
            if np.ptp(self.plain[c.name]) > 0.3 and np.abs(self.plain[c.name]).max() < 100
        ]
        waves = classes.trigonometric(self.angles + radians, list(self.plain), 1)
        return {
            text: price + (5 if words(text) & set(radians) <= self.amounts else 3)
            for text, price in waves.items()
        }

    def _shaped(self, channel: int) -> Iterator[Term]:
        names = list(self.plain)
        speeds = [self.system.names[i] for i in self.system.indices(Velocity)]
        choice = 2 * math.log(max(len(names), 1))  # the price of picking one quantity
        for name, values in self.plain.items():
            others = [other for other in names if other != name]
            for shape, powers, as_factor in _shapes(quoted(name), values, name in speeds):
                shape = shape._replace(price=shape.price + choice)
                for power, price in powers.items():
                    yield Term(channel, classes.product([name] * power), price, shape)
                    for other in others if as_factor < math.inf else ():
                        base = classes.product(sorted([other, *[name] * power], key=names.index))
                        yield Term(channel, base, price + choice + as_factor, shape)
        amounts = [name for name in names if name in self.amounts]
        for a, b in combinations(amounts if len(amounts) <= 3 else (), 2):  # competing saturation
            size, ratio = self.plain[a].max(), self.plain[a].max() / self.plain[b].max()
            text = f"1/({A} + {quoted(a)} + {B}*{quoted(b)})"
            for inner in product((0.1 * size, size), (0.3 * ratio, 2 * ratio)):
                shape = Shape(text, tuple(map(float, inner)), (0.0, 0.0), 6 + choice, "pair")
                for factors in ([a], [b], [a, b]):
                    yield Term(channel, classes.product(factors), 2, shape)
        levels = [c for c in self.system.state if isinstance(c, Scalar) and c.name in names]
        for upper, lower in permutations(levels, 2):  # flow through an orifice
            a, b = upper.name, lower.name
            if upper.unit == lower.unit and (self.plain[a] > self.plain[b]).all():
                yield Term(channel, f"sqrt({quoted(a)} - {quoted(b)})", 8 + 2 * choice)


def _shapes(x: str, values: np.ndarray, is_speed: bool) -> Iterator[tuple[Shape, dict, float]]:
    """Each shape of the quantity `x`; the powers of x that may stand before it, with their prices;
    and the price of another quantity standing there too."""
    low, high, size = values.min(), values.max(), float(np.abs(values).max())
    span, plain, once = float(high - low), {0: 0.0}, {0: 0.0, 1: 2.0}
    knees = [size * share for share in (0.02, 0.06, 0.15, 0.35, 0.8, 2.0)]

    def family(
        kind: str, price: float, powers: dict, *grids: Sequence[float], as_factor: float = math.inf
    ) -> Iterator[tuple[Shape, dict, float]]:
        reach = (0.0, span / 4 if "- {B}" in kind else 0.0)[: len(grids)]
        text = kind.format(A=A, B=B, x=x, size=x if low > 0 else f"abs({x})")
        for inner in product(*grids):
            yield Shape(text, tuple(map(float, inner)), reach, price, kind), powers, as_factor

    squares = [k**2 for k in knees[1:]]
    yield from family("1/({A} + {x}**2)", 5, {0: 0, 1: 1, 2: 0}, squares, as_factor=1)
    rates = [k / span for k in (-6, -2.5, -1, 1, 2.5, 6) if abs(k) * size < 50 * span]
    yield from family("exp({A}*{x})", 5, once, rates, as_factor=2)
    slopes, middles = (
        [k / span for k in (-10, -3, 3, 10)],
        [low + span * k for k in (-0.2, 0.2, 0.5, 0.8, 1.2)],
    )
    yield from family("1/(1 + exp({A}*({x} - {B})))", 6, plain, slopes, middles, as_factor=2)
    numbers = [k / span for k in (2, 3.5, 5, 7, 9, 12, 15)]
    for wave in ("sin({A}*{x})", "cos({A}*{x})"):
        yield from family(wave, 9 if low < 0 else 12, plain, numbers)
    if low < 0.05 * size and high > -0.05 * size:
        yield from family("tanh({A}*{x})", 4 if is_speed else 7, plain, [1 / k for k in knees[:5]])
    if low > -0.02 * size:
        yield from family("1/({A} + {x})", 4, {0: 1, 1: 0, 2: 4}, knees, as_factor=0)
        yield from family("sqrt({size})", 7, plain, as_factor=3)
        powers = [-2.5, -0.5] * bool(low > 0) + [0.4, 0.8, 1.3, 1.8, 2.6]
        yield from family("{size}**{A}", 5, plain, powers, as_factor=3)
        yield from family(
            "1/(1 + ({size}/{A})**{B})", 6, plain, knees[2:5], [-5, -2.5, 2.5, 5], as_factor=2
        )
    if low > 0 or high < 0:
        yield from family("1/{x}", 7, plain, as_factor=1)
        yield from family("1/{x}**2", 10, plain, as_factor=2)
    if low > 0:
        yield from family(
            "log({A}*{x})", 6, {0: 0, 1: 0}, [1 / size, 2 / (low + high)], as_factor=4
        )
        yield from family(
            "exp(-{A}/{x})", 8, plain, [size * k for k in (0.3, 1, 4, 12)], as_factor=0
        )
