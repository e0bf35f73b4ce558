"""Quick proposals for one equation, by regression around the best fit so far."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from physzoo.discovery.candidates import EVERY, Candidate
from physzoo.discovery.defects import Defects
from physzoo.discovery.likelihood import Fit, Likelihood
from physzoo.estimation.whitening import Breakdown, regress
from physzoo.numerics.least_squares import LeastSquares, LevenbergMarquardt
from physzoo.numerics.normal_equations import NormalEquations
from physzoo.sparse.subsets import Subsets
from physzoo.sparse.terms import Shape, Term

ROWS = 450  # neighbouring rows are summed down to about this many; the terms are smooth
CHUNK = 256  # columns
PER_SIZE = 8  # subsets of each size whose inner constants are fitted
SLACK = 22.0  # once only noise is left, a subset may cost this much more than the present one


class Screen:
    """A regression for the terms of `channel`, in which the other terms' constants are free.

    The terms in `kept` stay too.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        fit: Fit,
        channel: int,
        kept: Sequence[Term],
        phase: float,
        sharpen: float = 10,
    ) -> None:
        self.channel, candidate = channel, fit.candidate
        stays = {term.key for term in kept}
        own = [
            channel in (term.channel, EVERY) and term.key not in stays for term in candidate.terms
        ]
        self.is_exact = not fit.noise.process.any()
        self.own = candidate.only(np.flatnonzero(own))
        self.others = candidate.only(np.flatnonzero(np.logical_not(own)))
        self.linear = Defects(likelihood.form, likelihood.track, candidate, fit.path)
        steps, size = self.linear.defect.shape
        rows = [channel, *(q for q, v in likelihood.form.velocities.items() if v == channel)]
        mine = np.isin(np.arange(size), rows) | (channel == EVERY)
        # A better equation would leave less process noise.
        process = fit.noise.process * np.where(mine, 1 / sharpen, 1)
        self.whitener = likelihood.whitener(self.linear, fit.noise._replace(process=process))
        self.is_noisy = self.is_exact and fit.shares[mine].max() < 0.01
        self.block = int(max(1, min(round(steps * size / ROWS), 0.8 / max(phase, 1e-9))))
        self.count = max(int(likelihood.counts.sum()), 1)

        self.basis = np.zeros((len(range(0, steps, self.block)) * size, 0))
        residual = self.linear.defect[None]
        lost = np.sum(self.whitener(residual) ** 2) - np.sum(self.reduced(residual) ** 2)
        floor = fit.noise.floor.ravel() / self.whitener.cholesky.factor[0] ** 2
        self.rest = max(lost, 0) * (fit.shares[mine].max() < 0.5) + floor.sum()
        fixed = self.reduced(self.linear.design(self.others))
        lengths = np.linalg.norm(fixed, axis=0)
        directions, strengths, _ = np.linalg.svd(fixed / np.where(lengths > 0, lengths, 1), False)
        self.basis = directions[:, strengths > 1e-10]
        explained = np.tensordot(self.own.values, self.linear.columns(self.own.terms), 1)
        self.target = self.reduced(residual + explained)[:, 0]

    def reduced(self, columns: np.ndarray) -> np.ndarray:
        """From (count, steps, channels) to the rows of this regression, (rows, count)."""
        white = self.whitener(columns).T.reshape(columns.shape)
        sums = white[:, :: self.block].copy()  # sums over blocks of steps stay white
        for first in range(1, self.block):
            part = white[:, first :: self.block]
            sums[:, : part.shape[1]] += part
        white = sums.reshape(len(columns), len(self.basis)).T / math.sqrt(self.block)
        return white - self.basis @ (self.basis.T @ white)

    def proposals(
        self,
        library: Sequence[Term],
        redundancy: float,
        per_constant: float,
        most: int,
        widest: int = 100,
    ) -> list[tuple[float, Candidate]]:
        """Whole candidates of up to `most` terms here, best first, with the change in score."""
        terms = list(dict.fromkeys([*self.own.terms, *library]))
        self.evidence, self.per_constant = self.count / redundancy, per_constant
        problem, terms = self._problem(terms)
        if not terms:
            return []
        width = int(min(max(40_000 / len(terms), 24), widest))
        present = frozenset(i for i, term in enumerate(terms) if term in self.own.terms)
        if self.is_exact:
            problem.budget = problem.costs[list(present)].sum() + SLACK
        problem.best(most, width, present)

        sizes: Counter[int] = Counter()
        found: dict[frozenset, tuple[float, Candidate]] = {}
        ranked = problem.ranked()
        for chosen in ranked:
            if sizes[len(chosen)] >= PER_SIZE or len(chosen) > most:
                continue
            # Fitting the inner constants can take a subset far beyond its first score.
            least = problem.scores[chosen]
            if any(terms[i].shape.inner for i in chosen):
                least = problem.costs[list(chosen)].sum() + problem.score(0)
                least = max(least, problem.scores[chosen] - 15) if self.is_noisy else least
            if least > problem.scores[ranked[0]] + SLACK and (sizes[len(chosen)] or self.is_exact):
                continue
            sizes[len(chosen)] += 1
            try:
                score, candidate = self.solved([terms[i] for i in sorted(chosen)])
            except Breakdown:
                continue
            if score < found.get(candidate.key, (math.inf,))[0]:
                found[candidate.key] = score, candidate
        now = self.solved(self.own.terms)[0]
        return sorted(((score - now, c) for score, c in found.values()), key=lambda pair: pair[0])

    def lookalikes(self, library: Sequence[Term], margin: float) -> dict[Term, list[Term]]:
        """For each present term, those that could take its place and raise the deviance by less
        than `margin`."""
        present = self.own.key | self.others.key
        library = [term for term in library if term.key not in present and not term.shape.inner]
        offered = np.nan_to_num(
            self.reduced(self.linear.columns(library)), nan=0, posinf=0, neginf=0
        )
        design = self.reduced(self.linear.design(self.own))
        misfit = np.sum((self.target - design @ regress(design, self.target)) ** 2) + self.rest
        result = {}
        for place, term in enumerate(self.own.terms):
            rest, both = np.delete(design, place, 1), np.column_stack([self.target, offered])
            left = both - rest @ regress(rest, both)
            lengths = np.sum(left[:, 1:] ** 2, 0)
            lengths[lengths <= 1e-20 * np.sum(offered**2, 0)] = np.inf
            swapped = left[:, :1] - left[:, 1:] * (left[:, 0] @ left[:, 1:] / lengths)
            rise = self.count * np.log((np.sum(swapped**2, 0) + self.rest) / misfit)
            result[term] = [
                library[i] for i in np.flatnonzero((rise < margin) & (lengths < np.inf))
            ]
        return result

    def room(self, library: Sequence[Term], redundancy: float) -> dict[Term, float]:
        """How much each absent term could add to a step and go unseen (95%), as the others would
        make up for it. The result is over the size of a step."""
        library = [term for term in library if term.key not in self.own.key | self.others.key]
        columns, design = self.linear.columns(library), self.reduced(self.linear.design(self.own))
        both = np.column_stack([self.target, np.nan_to_num(self.reduced(columns))])
        left = both - design @ regress(design, both)
        lengths = np.linalg.norm(left[:, 1:], axis=0) + 1e-300
        largest = (np.abs(left[:, 0] @ left[:, 1:]) / lengths + 2 * math.sqrt(redundancy)) / lengths
        steps = np.linalg.norm(self.linear.rates * self.linear.track.dt[:, None], axis=0) + 1e-300
        return dict(zip(library, largest * (np.linalg.norm(columns, axis=1) / steps).max(1)))

    def solved(self, terms: Sequence[Term]) -> tuple[float, Candidate]:
        """Return the score of these terms with their best constants, and the whole candidate."""
        problem = InnerConstants(self)
        point = problem.at(Candidate(tuple(terms), np.ones(len(terms))))
        solver = LevenbergMarquardt(1e-6)  # a damped step along a valley gains too little to go on
        steps = solver.steps(problem, point) if problem.free(point.part) else iter(())
        for better, gain in islice(steps, 24 if len(terms) <= 3 else 5):
            point = better
            if gain < problem.negligible:
                break
        best = point.part
        whole = Candidate(self.others.terms + best.terms, np.r_[self.others.values, best.values])
        return problem.objective(point) + whole.cost(self.per_constant), whole

    def _problem(self, terms: list[Term]) -> tuple[Subsets, list[Term]]:
        tied, taken = self.others.shapes, self.others.key
        terms = [term for term in terms if term.key not in taken]
        wanted, groups = list(terms), np.full((len(terms), 3), -1)
        groups[:, 0] = np.arange(len(terms))
        for group, term in zip(groups, terms):
            for which in range(0 if term.shape in tied else len(term.shape.inner)):
                group[1 + which] = len(wanted)
                wanted.append(term._replace(shape=term.shape.nudged(which)))
        design = np.empty((len(self.target), len(wanted)), order="F")
        for first in range(0, len(wanted), CHUNK):
            design[:, first : first + CHUNK] = self.reduced(
                self.linear.columns(wanted[first : first + CHUNK])
            )
        for columns in groups.T[1:]:
            design[:, columns[columns >= 0]] -= design[:, groups[columns >= 0, 0]]
        design[:, ~np.isfinite(np.einsum("ij,ij->j", design, design))] = 0
        alone = self.others.cost(self.per_constant)
        shared = {term.key[1:] for term in self.others.terms}
        costs = [
            Candidate((*self.others.terms, term), np.zeros(0)).cost(self.per_constant) - alone
            if term.key[1:] in shared or term.shape in tied
            else term.cost + term.shape.cost + self.per_constant * (1 + len(term.shape.inner))
            for term in terms
        ]
        places: dict[tuple, int] = {}
        kinds = np.array([places.setdefault(term.key, len(places)) for term in terms], int)
        return Subsets(
            design, self.target, np.array(costs), self.evidence, self.rest, groups, kinds
        ), terms


class Solved(NamedTuple):
    part: Candidate  # with the best constants before its terms
    design: np.ndarray
    residuals: np.ndarray
    misfit: float


class InnerConstants(LeastSquares[Solved]):
    """The constants inside a screen's shapes, by variable projection."""

    negligible = 0.5  # of the score; a proposal that is worth it is fitted in full later

    def __init__(self, screen: Screen) -> None:
        self.screen = screen

    def free(self, part: Candidate) -> list[Shape]:
        return [shape for shape in part.shapes if shape not in self.screen.others.shapes]

    def at(self, part: Candidate) -> Solved:
        design = self.screen.reduced(self.screen.linear.columns(part.terms))
        part = Candidate(part.terms, regress(design, self.screen.target))
        residuals = design @ part.values - self.screen.target
        return Solved(part, design, residuals, residuals @ residuals + self.screen.rest)

    def objective(self, point: Solved) -> float:
        return self.screen.evidence * math.log(point.misfit + 1e-300)

    def linearised(self, point: Solved) -> NormalEquations:
        part, design, residuals, misfit = point
        inner = self.screen.linear.design(part, self.free(part))[len(part.terms) :]
        rows = self.screen.reduced(inner)
        rows -= design @ regress(design, rows)
        weighted = 2 * self.screen.evidence / (misfit + 1e-300) * rows.T
        return NormalEquations(*map(torch.from_numpy, (weighted @ rows, weighted @ residuals)))

    def moved(self, point: Solved, step: torch.Tensor) -> Solved:
        steps = np.nan_to_num(step.numpy())  # most are logarithms, so a long one would overflow
        steps /= max(1, np.abs(steps).max() / 1.5)
        return self.at(point.part.moved(steps, self.free(point.part)))
