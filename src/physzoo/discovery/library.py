"""Which terms are on offer: the standard ones first, then a library grown to nonlinear shapes."""

import math

import numpy as np

from physzoo.discovery.plausibility import is_amount
from physzoo.discovery.term_constraints import TermConstraints
from physzoo.sparse.library import (
    LARGEST_CLASS,
    Costs,
    monomials,
    plain_names,
    polynomials,
    standard_terms,
    term_class,
    trigonometric,
)
from physzoo.sparse.shapes import shaped_terms
from physzoo.sparse.terms import Shape, Term
from physzoo.system.channels import Angle, Scalar
from physzoo.system.equations import quoted, words
from physzoo.system.system import System

LARGEST = 2000  # terms in the grown library of one channel; the dearest are left out
OWN_DISCOUNT = 2.0  # taken off the prior cost of a term, at most
WAVE = Shape(cost=4.0, kind="wave")  # paid once, for taking any scalar as an angle


class Library:
    """Ranges of inner constants follow `x` (steps, channels) and `u` (steps, inputs)."""

    def __init__(
        self, system: System, x: np.ndarray, u: np.ndarray, constraints: TermConstraints
    ) -> None:
        self.system, self.constraints = system, constraints
        self._offers: dict[tuple[int, bool], list[Term]] = {}
        values = dict(zip(system.names + system.input_names, [*x.T, *u.T]))
        self.angles, plain = [system.names[i] for i in system.indices(Angle)], plain_names(system)
        still = {name for name, v in values.items() if np.ptp(v) <= 1e-9 * np.abs(v).max()}
        self.still = [name for name in values if name in still & {*self.angles, *plain}]
        self.plain = {name: values[name] for name in plain if name not in still}
        # An angle may enter as it is only if whole turns cannot have been added to it.
        self.bare = [n for n in self.angles if np.abs(values[n]).max() < math.pi]
        self.amounts = {c.name for c, v in zip(system.columns, x.T) if is_amount(c, v)}
        self.standard = standard_terms(system, 3, self.bare)
        if math.comb(len(plain) + 1, 2) > LARGEST_CLASS:  # which `sindy` does without
            self.standard |= dict.fromkeys(monomials(plain, 2), 2 + 4 * math.log(len(plain)))

    def terms(self, channel: int, grown: bool) -> list[Term]:
        if (channel, grown) not in self._offers:
            costs = (self._more() if grown else {}) | self.standard
            terms = [Term(channel, text, cost) for text, cost in costs.items()]
            if grown:
                waves = self._waves().items()
                terms += [Term(channel, *wave, WAVE) for wave in waves if wave[0] not in costs]
                terms += shaped_terms(self.system, channel, self.plain, self.amounts)
            terms = [term._replace(cost=term.cost + self._bias(term)) for term in terms]
            terms.sort(key=lambda term: term.cost + term.shape.cost + 4 * len(term.shape.inner))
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
            return -min(term.cost, OWN_DISCOUNT)
        if name not in self.amounts or term.base in ("1", *map(quoted, self.plain)):
            return 0.0
        return -0.5 if name in words(term.base) else 1.0

    def _more(self) -> Costs:
        """Higher powers and drag."""
        names = list(self.plain)
        costs = polynomials(names, 5 if len(names) < 3 else 4)
        for power in (4, 5):
            costs |= term_class((f"{quoted(n)}**{power}" for n in names), 2 * power - 2)
        signed = [quoted(n) for n, v in self.plain.items() if v.min() < 0 < v.max()]
        return costs | term_class((f"{n}*abs({n})" for n in signed), 6)

    def _waves(self) -> Costs:
        """Sines of scalars that could be angles in radians."""
        radians = [
            c.name
            for c in self.system.state
            if isinstance(c, Scalar) and c.unit in ("", "rad") and c.name in self.plain
            if np.ptp(self.plain[c.name]) > 0.3 and np.abs(self.plain[c.name]).max() < 100
        ]
        waves = trigonometric(self.angles + radians, list(self.plain), 1)
        return {
            text: cost + (5 if words(text) & set(radians) <= self.amounts else 3)
            for text, cost in waves.items()
        }
