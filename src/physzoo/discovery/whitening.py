"""Candidate equations, linearised along a path, as a regression with white errors.

Each step has a defect  d = x₁ - x₀ - ∫ f dt  by the Hermite-Simpson rule. Noise in the measurements
enters it through A = ∂d/∂x₀ and B = ∂d/∂x₁, and an error of the model enters it directly, so the
defects have a banded covariance. Dividing by its Cholesky factor gives the integral form with the
best weights. With no error of the model, that is the likelihood of one simulated run through all
the data, and it stays well conditioned on chaos.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from physzoo.discovery.candidates import Candidate, Explicit
from physzoo.discovery.track import Track
from physzoo.numerics.banded import BandedCholesky
from physzoo.numerics.jacobian import jacobian
from physzoo.sparse.terms import NUDGE, Points, Shape, Term

STIFFEST = 5.0  # a channel's own rate times a step; the rule means nothing beyond it


class Noise(NamedTuple):
    level: np.ndarray  # (channels,) a factor on the variance of the measurements
    process: np.ndarray  # (channels,) the variance that the model's error adds in unit time
    floor: np.ndarray  # (steps, channels) variance of a defect that no model is asked to explain


class Breakdown(ArithmeticError):
    """A candidate is not finite along the path, or far too stiff for its steps."""


class Defects:
    def __init__(
        self, form: Explicit, track: Track, candidate: Candidate, path: np.ndarray
    ) -> None:
        self.form, self.track, self.candidate, self.path = form, track, candidate, path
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


class Whitener:
    """Measurements have `variance` (rows, channels), and steps `process` (steps, channels)."""

    def __init__(self, linear: Defects, variance: np.ndarray, process: np.ndarray) -> None:
        self.linear, self.variance, self.process = linear, variance, process
        a, b, left = linear.a, linear.b, linear.track.left
        before, after = a * variance[left, None], b * variance[left + 1, None]
        below = before[1:] @ b[:-1].mT * (np.diff(left) == 1)[:, None, None]
        self.cholesky = BandedCholesky(before @ a.mT + after @ b.mT, below, process)
        if self.cholesky.failed:
            raise Breakdown
        self.log_determinant = self.cholesky.log_determinant - linear.volume
        if not np.isfinite(self.log_determinant):
            raise Breakdown

    def __call__(self, columns: np.ndarray) -> np.ndarray:
        """From (count, steps, channels) to white rows, (steps · channels, count)."""
        rows = columns.reshape(len(columns), self.process.size).T
        return self.cholesky.solve_lower(rows) if len(columns) else rows

    def blame(self, white: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest errors of measurements and of steps behind white residuals, over their
        variances: (rows, channels, count) and (steps, channels, count)."""
        linear, left = self.linear, self.linear.track.left
        steps = self.cholesky.solve_lower(white, transposed=True)
        steps = np.ascontiguousarray(steps).reshape(*self.process.shape, -1)
        rows = np.zeros((*self.variance.shape, white.shape[1]))
        rows[left] = linear.a.mT @ steps
        rows[left + 1] += linear.b.mT @ steps
        return rows, steps


def regress(design: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Least squares on columns scaled to one length, so that units do not matter."""
    lengths = np.sqrt(np.einsum("ij,ij->j", design, design))
    if not (np.isfinite(lengths).all() and np.isfinite(target).all()):
        raise Breakdown
    lengths[lengths == 0] = 1
    return (np.linalg.lstsq(design / lengths, target, rcond=1e-11)[0].T / lengths).T
