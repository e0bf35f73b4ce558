"""Candidate equations, linearised along a path, for the smoother to weigh.

Each step has a defect  d = x₁ - x₀ - ∫ f dt  by the Hermite-Simpson rule. It is linear in the
constants before the terms, so a whole library is screened by regression on whitened columns.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from physzoo.discovery.candidates import Candidate, Explicit
from physzoo.discovery.track import Track
from physzoo.estimation.whitening import Breakdown, LinearSteps
from physzoo.numerics.jacobian import jacobian
from physzoo.sparse.terms import NUDGE, Points, Shape, Term

STIFFEST = 5.0  # a channel's own rate times a step; the rule means nothing beyond it


class Defects(LinearSteps):
    def __init__(
        self, form: Explicit, track: Track, candidate: Candidate, path: np.ndarray
    ) -> None:
        self.form, self.track, self.candidate, self.path = form, track, candidate, path
        self.left = track.left
        size, dt, left = path.shape[1], track.dt[:, None], track.left
        unit, nudges = np.eye(size), 0.1 * NUDGE * (path.std(0) + 1e-3 * np.abs(path).max(0))
        nudges = np.where(nudges > 0, nudges, NUDGE)

        def field(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            rates, by = jacobian(partial(form.field, candidate, u=track.u[:, None]), x, nudges)
            return rates, by * dt[..., None]

        ends = np.stack([path[left], path[left + 1]])
        (first, last), (by_first, by_last) = field(ends)
        middle = ends.mean(0) + dt / 8 * (first - last)
        central, by_middle = field(middle)
        early, mid, late = track.rule.T
        self.rates = early * first + mid * central + late * last
        by_middle = mid[:, None] * by_middle
        self.a = -unit - early[:, None] * by_first - by_middle @ (unit / 2 + by_first / 8)
        self.b = unit - late[:, None] * by_last - by_middle @ (unit / 2 - by_last / 8)
        self.offset = np.nan_to_num(track.measured - path)
        self.defect = ends[1] - ends[0] - dt * self.rates
        self.defect += np.einsum("kij,kj->ki", self.a, self.offset[left])
        self.defect += np.einsum("kij,kj->ki", self.b, self.offset[left + 1])
        stiffness = np.abs(np.einsum("kii->ki", by_first)).mean(0).max()
        if not (np.isfinite(self.defect).all() and stiffness < STIFFEST):
            raise Breakdown
        # B's determinants turn a density of defects into one of measurements.
        self.volume = 2 * float(np.linalg.slogdet(self.b)[1].sum())
        self.points = Points(form.system, np.stack([ends[0], middle, ends[1]]), track.u)
        self.weights = track.rule[..., None] * track.dt

    def columns(self, terms: Sequence[Term]) -> np.ndarray:
        """What each term adds to each step, (terms, steps, channels)."""
        return self.form.columns(self.candidate, terms, self.points, self.weights)

    def design(self, candidate: Candidate, shapes: Sequence[Shape] | None = None) -> np.ndarray:
        """The columns of a candidate's terms, then of the constants inside its shapes."""
        columns = self.columns(candidate.terms)
        parts = [columns]
        for shape in candidate.shapes if shapes is None else shapes:
            users = [i for i, term in enumerate(candidate.terms) if term.shape == shape]
            for which in range(len(shape.inner)):
                nudged = [candidate.terms[i]._replace(shape=shape.nudged(which)) for i in users]
                change = (self.columns(nudged) - columns[users]) / NUDGE
                parts.append(np.tensordot(candidate.values[users], change, 1)[None])
        return np.concatenate(parts)
