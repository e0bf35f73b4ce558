"""The classes of terms that `sindy`, `pde` and `discover` choose from, with their prior costs."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import combinations, combinations_with_replacement

from physzoo.system.channels import Angle, AngularVelocity, Velocity
from physzoo.system.equations import quoted
from physzoo.system.system import System

Costs = dict[str, float]  # a term's text -> its prior cost

LARGEST_CLASS = 250  # terms; a class that would be larger is left out
# By the number of a grid's axes.
DERIVATIVES = {
    1: ("x", "xx", "xxx", "xxxx"),
    2: ("x", "y", "xx", "xy", "yy", "xxxx", "xxyy", "yyyy"),
}
ROTATION = (  # the rows of a rotation matrix, over the columns of its quaternion
    *("(1 - 2*({y}**2 + {z}**2))", "(2*({x}*{y} - {w}*{z}))", "(2*({x}*{z} + {w}*{y}))"),
    *("(2*({x}*{y} + {w}*{z}))", "(1 - 2*({x}**2 + {z}**2))", "(2*({y}*{z} - {w}*{x}))"),
    *("(2*({x}*{z} - {w}*{y}))", "(2*({y}*{z} + {w}*{x}))", "(1 - 2*({x}**2 + {y}**2))"),
)


def standard_terms(system: System, degree: int = 3, bare: Collection[str] = ()) -> Costs:
    """Return polynomials, friction, sines of the angles, and the rotations of rigid bodies.

    An angle enters only through sines and cosines, unless it is named in `bare`. An attitude
    enters only through its rotation matrix, which is the same for q and -q.
    """
    angles, plain = [system.names[i] for i in system.indices(Angle)], plain_names(system)
    speeds = [quoted(system.names[i]) for i in system.indices(Velocity, AngularVelocity)]
    terms = polynomials(plain, degree) | term_class(map(quoted, bare), 3)
    terms |= term_class((f"{v}*abs({v})" for v in speeds), 2)
    terms |= term_class((f"sign({v})" for v in speeds), 2)
    if degree >= 2:
        terms |= trigonometric(angles, plain, degree - 1)
    else:
        terms |= term_class((f"{f}({quoted(q)})" for q in angles for f in ("sin", "cos")), 0)
    for start, _ in system.bodies:
        parts = dict(zip("wxyz", map(quoted, system.names[start:])))
        entries = [entry.format(**parts) for entry in ROTATION]
        terms |= term_class(entries, 0)
        for factors in (map(quoted, system.input_names), speeds) if degree >= 2 else ():
            terms |= term_class((f"{a}*{b}" for a in factors for b in entries), 2)
    return terms


def plain_names(system: System) -> list[str]:
    """Return the channels and inputs that may enter a polynomial: no angle and no attitude."""
    turning = system.indices(Angle) + [start + i for start, _ in system.bodies for i in range(4)]
    return [name for i, name in enumerate(system.names + system.input_names) if i not in turning]


def energy_terms(system: System, bare: Collection[str]) -> Costs:
    """Return the terms of a Lagrangian of rigid links: trigonometric polynomials of the angles."""
    names, speeds = ([quoted(system.names[i]) for i in part] for part in system.pairs(Velocity))
    turning = [quoted(system.names[i]) for i in system.indices(Angle)]
    angles, straight = [q for q in names if q in turning], [q for q in names if q not in turning]

    def waves(angles: Sequence[str]) -> Costs:
        phases = [
            *angles,
            *(f"{a} {sign} {b}" for a, b in combinations(angles, 2) for sign in "-+"),
        ]
        phases += [" + ".join(angles)] * (len(angles) > 2)
        costs = term_class((f"cos({p})" for p in phases), 0) | term_class(
            (f"sin({p})" for p in phases), 2
        )
        return costs | term_class((f"sin({a})**2" for a in angles), 3)

    energy = waves(angles) | term_class(straight + [f"{s}**2" for s in straight], 2)
    energy |= term_class((quoted(name) + power for name in bare for power in ("", "**2")), 5)
    energy |= term_class(
        (f"{s}*{f}({a})" for s in straight for a in angles for f in ("sin", "cos")), 4
    )
    for i, j in combinations_with_replacement(range(len(names)), 2):
        own = names[i] if i == j else None  # no inertia depends on its own coordinate
        factors = waves([a for a in angles if a != own])
        factors |= term_class((s + power for s in straight if s != own for power in ("", "**2")), 4)
        pair = f"{speeds[i]}**2" if i == j else f"{speeds[i]}*{speeds[j]}"
        energy |= {f"{pair}*{factor}": cost + 1 for factor, cost in factors.items()}
        energy |= {} if i == j else {pair: 1.0}
    return energy


def grid_equation_terms(system: System) -> Costs:
    """Return reaction terms, and each derivative on a grid, alone and times channels."""
    terms = polynomials(system.names, 3) | term_class(map(quoted, system.input_names), 0)
    terms |= term_class((f"sin({quoted(name)})" for name in system.names), 6)
    axes = "xy"[: len(system.sites)]

    def of_each(*alongs: str) -> list[list[str]]:
        return [[quoted(f"{name}_{along}") for along in alongs] for name in system.names]

    slopes = [text for own in of_each(*axes) for text in own]
    if axes == "x":
        classes = [(len(d), [own[0] for own in of_each(d)]) for d in DERIVATIVES[1]]
    else:  # most media have no special direction
        laplacians = ["({} + {})".format(*own) for own in of_each("xx", "yy")]
        plates = ["({} + 2*{} + {})".format(*own) for own in of_each("xxxx", "xxyy", "yyyy")]
        classes = [(1, slopes), (2, laplacians), (4, plates)]
        terms |= term_class((text for own in of_each("xx", "xy", "yy") for text in own), 1)
        terms |= term_class(("({}**2 + {}**2)".format(*own) for own in of_each("x", "y")), 3)
    for order, same in classes:
        terms |= term_class(same, max(order - 2, 0))
        for degree in (1, 2)[: 1 + (axes == "x" or order == 1)]:
            factors = monomials(system.names, degree)
            rarity = 2 * (degree + order - 2) + 1
            terms |= term_class((f"{a}*{b}" for a in factors for b in same), rarity)
    names = [f"{name}_{axis}" for name in system.names for axis in axes]
    return terms | term_class(monomials(names, 2), 3)


def derivative_names(system: System) -> dict[str, tuple[int, str]]:
    """Return u_x, u_xx and so on, each with its state column and its derivative."""
    alongs = DERIVATIVES[len(system.sites)]
    return {f"{name}_{d}": (c, d) for c, name in enumerate(system.names) for d in alongs}


def polynomials(names: Sequence[str], degree: int) -> Costs:
    terms = {"1": 1.0}
    for order in range(1, degree + 1):
        if order == 1 or math.comb(len(names) + order - 1, order) <= LARGEST_CLASS:
            terms |= term_class(monomials(names, order), 2 * (order - 1))
    return terms


def monomials(names: Sequence[str], order: int) -> list[str]:
    return [monomial(chosen) for chosen in combinations_with_replacement(names, order)]


def monomial(names: Iterable[str]) -> str:
    powers = (quoted(name) + f"**{count}" * (count > 1) for name, count in Counter(names).items())
    return "*".join(powers) or "1"


def trigonometric(angles: Sequence[str], others: Sequence[str], degree: int) -> Costs:
    """Sines and cosines, alone, in pairs, and times monomials of `others` up to `degree`."""
    names = list(map(quoted, angles))
    sines, cosines = [f"sin({q})" for q in names], [f"cos({q})" for q in names]
    phases = [f"{a} {sign} {b}" for a, b in combinations(names, 2) for sign in "-+"]
    mixed = [f"{f}({phase})" for phase in phases for f in ("sin", "cos")]
    terms = term_class(sines, 0) | term_class(cosines, 1) | term_class(mixed, 1)
    pairs = [f"{a}*{b}" for a, b in combinations(sines + cosines, 2)]
    terms |= term_class(pairs + [f"{sine}**2" for sine in sines], 2)
    for order in range(1, degree + 1):
        for waves in (sines + cosines, mixed):
            if len(waves) * math.comb(len(others) + order - 1, order) <= LARGEST_CLASS:
                factors = monomials(others, order)
                terms |= term_class((f"{a}*{b}" for a in factors for b in waves), 2 + 2 * order)
    return terms


def term_class(texts: Iterable[str], rarity: float) -> Costs:
    """One class of terms, which share its probability."""
    texts = list(texts)
    if len(texts) > LARGEST_CLASS and rarity:
        return {}
    return dict.fromkeys(texts, rarity + 2 * math.log(max(len(texts), 1)))
