"""Sparse Lagrangians, for jointed mechanisms whose accelerations are not sparse.

    d/dt ∂L/∂v - ∂L/∂q = Q - ∂R/∂v

L, the dissipation R and the forces Q are each a short sum. Motion fixes them only up to a common
factor, so the first joint's v²/2 has the constant 1.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import combinations

import numpy as np

from physzoo.discovery.candidates import EVERY, Candidate, Explicit, placeholder
from physzoo.discovery.library import Library
from physzoo.discovery.likelihood import Fit, Likelihood
from physzoo.estimation.whitening import Breakdown, regress
from physzoo.models.known import as_text, parsed
from physzoo.sparse.library import energy_terms, term_class
from physzoo.sparse.subsets import Subsets
from physzoo.sparse.terms import Points, Term, times
from physzoo.sparse.weak_form import WeakForm, bump_length
from physzoo.system.channels import Angle, Velocity
from physzoo.system.equations import quoted
from physzoo.system.system import System

ENERGY, DISSIPATION = -2, -3  # in place of a term's channel: it belongs to L, or to R
JOINTS = (2, 3)  # one joint needs no Lagrangian, and four have too many terms
STARTS = 4  # sets of terms, of different sizes, that are refined

# The entries that one term adds to the mass matrix and to the forces, as text.
Parts = tuple[dict[tuple[int, int], str], dict[int, str]]


def is_mechanism(system: System) -> bool:
    joints = len(system.pairs(Velocity)[0])
    return joints in JOINTS and system.size == 2 * joints and bool(system.indices(Angle))


class SparseLagrangian(Explicit):
    def __init__(self, system: System) -> None:
        super().__init__(system, {})
        self.q, self.v = system.pairs(Velocity)
        self.speeds = [quoted(system.names[i]) for i in self.v]
        self.anchor, *self.inertias = (Term(ENERGY, f"{v}**2/2", 0.0) for v in self.speeds)

    def field(self, candidate: Candidate, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        inverse, force = self._dynamics(candidate, Points(self.system, x, u))
        rates = np.empty_like(x)
        rates[..., self.q] = x[..., self.v]
        rates[..., self.v] = np.einsum("ij...,j...->...i", inverse, force)
        return rates

    def columns(
        self, candidate: Candidate, terms: Sequence[Term], points: Points, weights: np.ndarray
    ) -> np.ndarray:
        inverse, force = self._dynamics(candidate, points)
        pushes = self.pushes(terms, points, np.einsum("ij...,j...->i...", inverse, force))
        columns = np.zeros((len(terms), weights.shape[2], len(weights)))
        columns[..., self.v] = np.einsum("ijpk,mjpk->mki", inverse * weights[self.v, None], pushes)
        return columns

    def pushes(
        self, terms: Sequence[Term], points: Points, accelerations: np.ndarray
    ) -> np.ndarray:
        """What each term leaves over in each joint's balance of forces, (terms, joints, ...)."""
        pushes = np.zeros((len(terms), *accelerations.shape))
        for push, term in zip(pushes, terms):
            mass, force = _parts(self.system, term.channel, term.base)
            for (i, j), text in mass.items():
                push[i] -= points(text) * accelerations[j]
            for i, text in force.items():
                push[i] += points(text)
        return pushes

    def label(self, channel: int) -> str:
        if channel in self.v:
            return f"Q[{self.system.names[self.q[self.v.index(channel)]]}]"
        return "L" if channel == ENERGY else "R"

    def shown(self, candidate: Candidate) -> dict[str, str]:
        sums = {channel: candidate.products(channel) for channel in (ENERGY, DISSIPATION, *self.v)}
        sums[ENERGY].insert(0, self.anchor.base)
        return {self.label(channel): " + ".join(parts) for channel, parts in sums.items() if parts}

    def derivatives(self, candidate: Candidate) -> dict[str, str]:
        joints = range(len(self.q))
        sums: dict = {key: [] for i in joints for key in (i, *((i, j) for j in joints))}
        sums[0, 0].append("1")
        for place, term in enumerate(candidate.terms):
            for part in _parts(self.system, term.channel, term.base):
                for key, text in part.items():
                    sums[key].append(
                        times(placeholder(place), text if text == "1" else f"({text})")
                    )
        entries = {key: f"({' + '.join(parts) or 0})" for key, parts in sums.items()}
        mass = [[entries[i, j] for j in joints] for i in joints]
        result = {self.system.names[q]: speed for q, speed in zip(self.q, self.speeds)}
        for j, v in enumerate(self.v):  # Cramer's rule
            swapped = [[*row[:j], entries[i], *row[j + 1 :]] for i, row in enumerate(mass)]
            result[self.system.names[v]] = f"{_determinant(swapped)}/{_determinant(mass)}"
        return {name: result[name] for name in self.system.names}

    def _dynamics(self, candidate: Candidate, points: Points) -> tuple[np.ndarray, np.ndarray]:
        """The inverse mass matrix (joints, joints, ...), NaN unless positive, and the forces."""
        joints, shape = len(self.q), points.x.shape[:-1]
        matrix, forces = np.zeros((joints, joints, *shape)), np.zeros((joints, *shape))
        matrix[0, 0] = 1
        for term, value in zip(*candidate):
            mass, force = _parts(self.system, term.channel, term.base)
            for pair, text in mass.items():
                matrix[pair] += value * points(text)
            for joint, text in force.items():
                forces[joint] += value * points(text)
        for k in range(joints):  # Gauss-Jordan in place; LAPACK is slow on many tiny matrices
            pivot = 1 / np.where(matrix[k, k] > 0, matrix[k, k], np.nan)
            row, column = matrix[k] * pivot, matrix[:, k].copy()
            matrix -= column[:, None] * row
            matrix[k], matrix[:, k] = row, -column * pivot
            matrix[k, k] = pivot
        return matrix, forces


def mechanical_terms(form: SparseLagrangian, library: Library) -> list[Term]:
    """Return the terms on offer for L, for R and for each joint's forces."""
    system, speeds = form.system, form.speeds
    energy = energy_terms(system, library.bare)
    terms = [Term(ENERGY, text, cost) for text, cost in energy.items()]
    for a, b in combinations([v for q, v in zip(form.q, speeds) if q in system.indices(Angle)], 2):
        terms += [
            Term(DISSIPATION, f"({a} - {b})**2/2", 2),
            Term(DISSIPATION, f"abs({a} - {b})", 5),
        ]
    for channel, v in zip(form.v, speeds):
        forces = {v: 0.0, f"sign({v})": 3.0, f"{v}*abs({v})": 3.0}
        forces |= term_class(map(quoted, system.input_names), 0)
        terms += library.constraints.applied(
            channel, [Term(channel, *item) for item in forces.items()]
        )
    return library.moving(terms)


def first_fits(
    likelihood: Likelihood, terms: list[Term], near: Fit, phase: float, most: int
) -> list[Fit]:
    """Starts for the search, from the balance of forces along a smoothed path in weak form."""
    form, track = likelihood.form, likelihood.track
    assert isinstance(form, SparseLagrangian)
    dt, u = np.full(len(near.path), np.inf), np.zeros((len(near.path), track.u.shape[1]))
    dt[track.left], u[track.left] = track.dt, track.u
    change = np.roll(near.path, -1, 0) - near.path
    points, fixed = Points(form.system, near.path + change / 2, u), len(form.v)
    terms = [form.anchor, *form.inertias, *terms]
    pushes = form.pushes(terms, points, change[:, form.v].T / dt)
    pushes = WeakForm(dt, bump_length(dt, phase)).mean(pushes.T).T
    pushes *= near.path[:, form.v].std(0)[:, None]
    # The first joint's mean inertia is held at 1, so that no term can cancel the anchor.
    means = np.array(
        [np.mean(points(_parts(form.system, t.channel, t.base)[0].get((0, 0), "0"))) for t in terms]
    )
    design = pushes.reshape(len(terms), -1).T
    target, design = -design[:, 0], design - design[:, :1] * means
    both = np.column_stack([target, design[:, fixed:]])
    both -= design[:, 1:fixed] @ regress(design[:, 1:fixed], both)
    costs = np.array([term.cost + 4 for term in terms[fixed:]])
    problem = Subsets(both[:, 1:], both[:, 0], costs, 100, 0)
    problem.search([[]], min(6 * fixed, most - fixed + 1), 100)

    fits: list[Fit] = []
    loose, sizes = replace(near, noise=likelihood.loose_noise()), set()
    for chosen in problem.ranked():
        if len(chosen) in sizes or len(fits) == STARTS:
            continue
        sizes.add(len(chosen))
        used = [*range(1, fixed), *(fixed + i for i in sorted(chosen))]
        values = regress(design[:, used], target)
        candidate = Candidate(tuple(terms[i] for i in used), values / (1 - means[used] @ values))
        try:
            fits.append(likelihood.fit(candidate, loose))
        except Breakdown:
            continue
    return fits


@lru_cache(maxsize=4096)
def _parts(system: System, channel: int, text: str) -> Parts:
    import sympy

    symbols = [sympy.Symbol(name, real=True) for name in system.names]
    q, v = ([symbols[i] for i in columns] for columns in system.pairs(Velocity))
    if channel > EVERY:
        return {}, {v.index(symbols[channel]): text}
    term = parsed(text, system).sympy().xreplace({sympy.Symbol(s.name): s for s in symbols})
    momenta = [term.diff(speed) for speed in v]
    mass, force = {}, {i: -momentum for i, momentum in enumerate(momenta)}
    if channel == ENERGY:
        mass = {(i, j): p.diff(speed) for i, p in enumerate(momenta) for j, speed in enumerate(v)}
        for i, p in enumerate(momenta):
            force[i] = term.diff(q[i]) - sum(p.diff(place) * speed for place, speed in zip(q, v))
    return (
        {key: as_text(entry) for key, entry in mass.items() if entry != 0},
        {key: as_text(entry) for key, entry in force.items() if entry != 0},
    )


def _determinant(matrix: list[list[str]]) -> str:
    if len(matrix) == 1:
        return matrix[0][0]
    text = ""
    for j, entry in enumerate(matrix[0]):
        minor = [row[:j] + row[j + 1 :] for row in matrix[1:]]
        text += f" {'+-'[j % 2]} {entry}*{_determinant(minor)}"
    return f"({text[3:]})"
