"""Which terms are on offer: the standard ones first, then a library grown to nonlinear shapes."""

import math
from collections.abc import Iterator, Sequence
from itertools import permutations, product

import numpy as np

from physzoo.discovery.candidates import INNER, Shape, Term
from physzoo.discovery.wishes import Wishes
from physzoo.models import terms as classes
from physzoo.models.terms import Prices
from physzoo.system.channels import Angle, Scalar, Velocity
from physzoo.system.equations import quoted, words
from physzoo.system.system import System

A, B = map(quoted, INNER)
LARGEST = 2000  # terms in the grown library of one channel; the dearest are left out
OWN_DISCOUNT = 2.0  # a channel's rate often depends on the channel itself


class Library:
    """Ranges of inner constants follow `x` (steps, channels) and `u` (steps, inputs)."""

    def __init__(self, system: System, x: np.ndarray, u: np.ndarray, wishes: Wishes) -> None:
        self.system, self.wishes = system, wishes
        self._offers: dict[tuple[int, bool], list[Term]] = {}
        values = dict(zip(system.names + system.input_names, [*x.T, *u.T]))
        self.still = [n for n, v in values.items() if np.ptp(v) <= 1e-9 * np.abs(v).max()]
        self.angles = [system.names[i] for i in system.indices(Angle)]
        self.plain = {n: v for n, v in values.items() if n not in self.angles + self.still}
        # An angle may enter as it is only if whole turns cannot have been added to it.
        self.bare = [n for n in self.angles if np.abs(values[n]).max() < math.pi]
        self.standard = classes.standard_terms(system, 3, self.bare)

    def terms(self, channel: int, grown: bool) -> list[Term]:
        if (channel, grown) not in self._offers:
            prices = (self._more() if grown else {}) | self.standard
            if (own := quoted(self.system.names[channel])) in prices:
                prices[own] = max(prices[own] - OWN_DISCOUNT, 0)
            terms = [Term(channel, text, price) for text, price in prices.items()]
            terms += self._shaped(channel) if grown else ()
            terms.sort(key=lambda term: term.price + term.shape.price + 4 * len(term.shape.inner))
            self._offers[channel, grown] = self.wishes.applied(
                channel, self.moving(terms)[:LARGEST]
            )
        return self._offers[channel, grown]

    def moving(self, terms: list[Term]) -> list[Term]:
        """Without the terms of a quantity that never changed: a constant would do as well."""
        return [t for t in terms if not self.still or not words(t.base) & set(self.still)]

    def _more(self) -> Prices:
        """Higher powers, drag, and sines of scalars that could be angles in radians."""
        names = list(self.plain)
        prices = classes.polynomials(names, 5 if len(names) < 3 else 4)
        for power in (4, 5):
            prices |= classes.priced((f"{quoted(n)}**{power}" for n in names), 2 * power - 2)
        signed = [quoted(n) for n, v in self.plain.items() if v.min() < 0 < v.max()]
        prices |= classes.priced((f"{n}*abs({n})" for n in signed), 6)
        radians = [
            c.name
            for c in self.system.state
            if isinstance(c, Scalar) and c.unit in ("", "rad") and c.name in self.plain
            if np.ptp(self.plain[c.name]) > 0.3 and np.abs(self.plain[c.name]).max() < 100
        ]
        waves = classes.trigonometric(self.angles + radians, names, 1)
        return {text: price + 5 for text, price in waves.items()} | prices

    def _shaped(self, channel: int) -> Iterator[Term]:
        names = list(self.plain)
        speeds = [self.system.names[i] for i in self.system.indices(Velocity)]
        choice = 2 * math.log(max(len(names), 1))  # the price of picking one quantity
        for name, values in self.plain.items():
            others = [other for other in names if other != name]
            for shape, powers, is_factor in _shapes(quoted(name), values, name in speeds):
                shape = shape._replace(price=shape.price + choice)
                for power, price in powers.items():
                    yield Term(channel, classes.product([name] * power), price, shape)
                    for other in others if is_factor else ():
                        base = classes.product(sorted([other, *[name] * power], key=names.index))
                        yield Term(channel, base, price + choice, shape)
        levels = [c for c in self.system.state if isinstance(c, Scalar) and c.name in names]
        for a, b in permutations(levels, 2):  # flow through an orifice
            if a.unit == b.unit and (self.plain[a.name] > self.plain[b.name]).all():
                yield Term(channel, f"sqrt({quoted(a.name)} - {quoted(b.name)})", 8 + 2 * choice)


def _shapes(x: str, values: np.ndarray, is_speed: bool) -> Iterator[tuple[Shape, dict, bool]]:
    """Each shape of the quantity `x`; the powers of x that may stand before it, with their prices;
    and whether another quantity may too."""
    low, high, size = values.min(), values.max(), float(np.abs(values).max())
    span, plain, once = float(high - low), {0: 0.0}, {0: 0.0, 1: 2.0}
    knees = [size * share for share in (0.02, 0.06, 0.15, 0.35, 0.8, 2.0)]

    def family(
        text: str, price: float, powers: dict, *grids: Sequence[float], is_factor: bool = True
    ) -> Iterator[tuple[Shape, dict, bool]]:
        reach = (0.0, span / 4 if f"- {B}" in text else 0.0)[: len(grids)]
        for inner in product(*grids):
            yield Shape(text, tuple(map(float, inner)), reach, price), powers, is_factor

    yield from family(f"1/({A} + {x}**2)", 5, {0: 0, 1: 1, 2: 0}, [k**2 for k in knees[1:]])
    rates = [sign * rate / span for sign in (-1, 1) for rate in (1, 2.5, 6)]
    yield from family(f"exp({A}*{x})", 5, once, [k for k in rates if abs(k) * size < 50])
    slopes, middles = [k / span for k in (-10, -4, 4, 10)], np.linspace(low, high, 7)[1::2].tolist()
    yield from family(f"1/(1 + exp({A}*({x} - {B})))", 6, plain, slopes, middles)
    for wave in ("sin", "cos"):
        numbers = [k / span for k in (2, 3.5, 5, 7, 9, 12, 15)]
        yield from family(f"{wave}({A}*{x})", 8, plain, numbers, is_factor=False)
    if low < 0.05 * size and high > -0.05 * size:
        slopes = [1 / k for k in knees[:5]]
        yield from family(f"tanh({A}*{x})", 4 if is_speed else 7, plain, slopes, is_factor=False)
    if low > -0.01 * size:
        yield from family(f"1/({A} + {x})", 4, {0: 1, 1: 0, 2: 4}, knees)
    if low > 0 or high < 0:
        yield from family(f"1/{x}", 6, plain)
        yield from family(f"1/{x}**2", 9, plain)
    if low > 0:
        yield from family(f"sqrt({x})", 6, plain)
        yield from family(f"log({A}*{x})", 5, {0: 0, 1: 0}, [1 / size, 2 / (low + high)])
        yield from family(f"abs({x})**{A}", 5, plain, [-2.5, -0.5, 0.4, 0.8, 1.3, 1.8, 2.6])
        yield from family(f"1/(1 + ({A}/{x})**{B})", 6, plain, knees[2:5], [2.5, 5])
        yield from family(f"exp(-{A}/{x})", 8, plain, [size * k for k in (0.3, 1, 4, 12)])
