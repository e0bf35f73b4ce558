"""The terms that sparse equations are made of, as equation text.

Each has a price, -2 log of its prior probability: a term from a large or unusual class needs more
evidence than one from a small, common class.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import combinations, combinations_with_replacement

from physzoo.system.channels import Angle, Velocity
from physzoo.system.equations import quoted
from physzoo.system.system import System

Prices = dict[str, float]  # a term's text -> its price

LARGEST_CLASS = 250  # terms; a class that would be larger is left out


def standard_terms(system: System, degree: int = 3, bare: Collection[str] = ()) -> Prices:
    """Polynomials, sines of the angles and of their sums and differences, and friction.

    An angle enters only through sines and cosines, unless it is named in `bare`.
    """
    angles = [system.names[i] for i in system.indices(Angle)]
    plain = [name for name in system.names if name not in angles]
    speeds = [quoted(system.names[i]) for i in system.indices(Velocity)]
    terms = polynomials([*plain, *system.input_names], degree)
    terms |= priced(map(quoted, bare), 3)
    terms |= priced((f"{v}*abs({v})" for v in speeds), 2)
    terms |= priced((f"sign({v})" for v in speeds), 2)
    if degree >= 2:
        terms |= trigonometric(angles, [*plain, *system.input_names], degree - 1)
    else:
        terms |= priced((f"{f}({quoted(q)})" for q in angles for f in ("sin", "cos")), 0)
    return terms


def polynomials(names: Sequence[str], degree: int) -> Prices:
    terms = {"1": 1.0}
    for order in range(1, degree + 1):
        if order == 1 or math.comb(len(names) + order - 1, order) <= LARGEST_CLASS:
            terms |= priced(monomials(names, order), 2 * (order - 1))
    return terms


def monomials(names: Sequence[str], order: int) -> list[str]:
    return [product(chosen) for chosen in combinations_with_replacement(names, order)]


def product(names: Iterable[str]) -> str:
    powers = (quoted(name) + f"**{count}" * (count > 1) for name, count in Counter(names).items())
    return "*".join(powers) or "1"


def trigonometric(angles: Sequence[str], others: Sequence[str], degree: int) -> Prices:
    """Sines and cosines, alone, in pairs, and times monomials of `others` up to `degree`."""
    names = list(map(quoted, angles))
    sines, cosines = [f"sin({q})" for q in names], [f"cos({q})" for q in names]
    phases = [f"{a} {sign} {b}" for a, b in combinations(names, 2) for sign in "-+"]
    mixed = [f"{f}({phase})" for phase in phases for f in ("sin", "cos")]
    terms = priced(sines, 0) | priced(cosines, 1) | priced(mixed, 1)
    pairs = [f"{a}*{b}" for a, b in combinations(sines + cosines, 2)]
    terms |= priced(pairs + [f"{sine}**2" for sine in sines], 2)
    for order in range(1, degree + 1):
        for waves in (sines + cosines, mixed):
            if len(waves) * math.comb(len(others) + order - 1, order) <= LARGEST_CLASS:
                factors = monomials(others, order)
                terms |= priced((f"{a}*{b}" for a in factors for b in waves), 2 + 2 * order)
    return terms


def priced(texts: Iterable[str], rarity: float) -> Prices:
    """One class of terms, which share its probability."""
    texts = list(texts)
    if len(texts) > LARGEST_CLASS and rarity:
        return {}
    return dict.fromkeys(texts, rarity + 2 * math.log(max(len(texts), 1)))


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
