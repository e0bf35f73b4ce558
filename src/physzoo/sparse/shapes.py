"""Terms with constants inside them, such as exp(k x), on grids of those that suit the data."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations, permutations, product

import numpy as np

from physzoo.sparse.library import monomial
from physzoo.sparse.terms import INNER, Shape, Term
from physzoo.system.channels import Scalar, Velocity
from physzoo.system.equations import quoted
from physzoo.system.system import System

A, B = map(quoted, INNER)


def shaped_terms(
    system: System, channel: int, plain: Mapping[str, np.ndarray], amounts: Collection[str]
) -> Iterator[Term]:
    """Yield the terms for one equation. `plain` holds the values of each quantity on offer."""
    names = list(plain)
    speeds = [system.names[i] for i in system.indices(Velocity)]
    choice = 2 * math.log(max(len(names), 1))  # the prior cost of picking one quantity
    for name, values in plain.items():
        others = [other for other in names if other != name]
        for shape, powers, as_factor in _shapes(quoted(name), values, name in speeds):
            shape = shape._replace(cost=shape.cost + choice)
            for power, cost in powers.items():
                yield Term(channel, monomial([name] * power), cost, shape)
                for other in others if as_factor < math.inf else ():
                    base = monomial(sorted([other, *[name] * power], key=names.index))
                    yield Term(channel, base, cost + choice + as_factor, shape)
    amounts = [name for name in names if name in amounts]
    for a, b in combinations(amounts if len(amounts) <= 3 else (), 2):  # competing saturation
        size, ratio = plain[a].max(), plain[a].max() / plain[b].max()
        text = f"1/({A} + {quoted(a)} + {B}*{quoted(b)})"
        for inner in product((0.1 * size, size), (0.3 * ratio, 2 * ratio)):
            shape = Shape(text, tuple(map(float, inner)), (0.0, 0.0), 6 + choice, "pair")
            for factors in ([a], [b], [a, b]):
                yield Term(channel, monomial(factors), 2, shape)
    levels = [c for c in system.state if isinstance(c, Scalar) and c.name in names]
    for upper, lower in permutations(levels, 2):  # flow through an orifice
        a, b = upper.name, lower.name
        if upper.unit == lower.unit and (plain[a] > plain[b]).all():
            yield Term(channel, f"sqrt({quoted(a)} - {quoted(b)})", 8 + 2 * choice)


def _shapes(x: str, values: np.ndarray, is_speed: bool) -> Iterator[tuple[Shape, dict, float]]:
    """Each shape of the quantity `x`; the powers of x that may stand before it, with their costs;
    and the prior cost of another quantity standing there too."""
    low, high, size = values.min(), values.max(), float(np.abs(values).max())
    span, plain, once = float(high - low), {0: 0.0}, {0: 0.0, 1: 2.0}
    knees = [size * share for share in (0.02, 0.06, 0.15, 0.35, 0.8, 2.0)]

    def family(
        kind: str, cost: float, powers: dict, *grids: Sequence[float], as_factor: float = math.inf
    ) -> Iterator[tuple[Shape, dict, float]]:
        reach = (0.0, span / 4 if "- {B}" in kind else 0.0)[: len(grids)]
        text = kind.format(A=A, B=B, x=x, size=x if low > 0 else f"abs({x})")
        for inner in product(*grids):
            yield Shape(text, tuple(map(float, inner)), reach, cost, kind), powers, as_factor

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
