"""Beam search for the few columns that best explain a target.

A term is a group of columns: its own, then one for each constant inside it.
"""

from collections.abc import Collection, Sequence
from itertools import combinations

import numpy as np

DEPENDENT = 1e-13  # a unit column with less than this squared length left adds nothing
CHILDREN = 8  # of one subset, so that the beam does not fill with near copies


class Subsets:
    """Scores are  evidence · log(squared residual + rest) + costs.

    `groups` (terms, 3) holds columns of `design`, and -1 for none; without it, each column is a
    term. Terms of the same `kind` differ only in their inner constants. No subset may cost more
    than `budget`.
    """

    def __init__(
        self,
        design: np.ndarray,
        target: np.ndarray,
        costs: np.ndarray,
        evidence: float,
        rest: float,
        groups: np.ndarray | None = None,
        kinds: np.ndarray | None = None,
    ) -> None:
        if groups is None or kinds is None:
            kinds = np.arange(len(costs))
            groups = np.column_stack([kinds, np.full((len(kinds), 2), -1)])
        lengths = np.linalg.norm(design, axis=0)
        self.design = np.vstack([(design / np.where(lengths > 0, lengths, 1)).T, 0 * target])
        self.target, self.kinds, self.costs, self.budget = target, kinds, costs, np.inf
        self.groups = np.vstack([groups, [-1, -1, -1]])  # the last term is none
        self.evidence, self.rest = evidence, rest + DEPENDENT * (target @ target) + 1e-300
        self.nonlinear = np.flatnonzero(groups[:, 1] >= 0)
        self.scores: dict[frozenset[int], float] = {}
        self._gram: dict[int, np.ndarray] = {}
        self.pairs = [self.groups[self.nonlinear][:, pair].T for pair in combinations(range(3), 2)]
        self.cross = np.array([np.einsum("ij,ij->i", *self.design[pair]) for pair in self.pairs])

    def best(self, most: int, width: int, present: Collection[int] = ()) -> frozenset[int]:
        """Grow subsets from nothing, then replace one or two terms of the best and of `present`."""
        if not len(self.costs):
            return frozenset()
        self.search([[]], most, width)
        for dropped in (1, 2):
            starts = [frozenset(present), *self.ranked()[:3]]
            smaller = {
                frozenset(c) for s in starts for c in combinations(s, max(len(s) - dropped, 0))
            }
            self.search(sorted(map(sorted, smaller | {starts[0]})), dropped + 1, width)
        return next(subset for subset in self.ranked() if len(subset) <= most)

    def search(self, starts: Sequence[Sequence[int]], levels: int, width: int) -> None:
        """Score `starts`, and the best ways to add up to `levels` terms to them."""
        beam = _Beam(self, len(starts))
        for place in range(max(map(len, starts))):
            forced = [start[place] if place < len(start) else -1 for start in starts]
            beam.extend(np.arange(len(starts)), np.array(forced))
        sets = [frozenset(start) for start in starts]
        paid = np.array([self.costs[list(start)].sum() for start in starts])
        self.scores.update(zip(sets, self.score(beam.misfit) + paid))
        for level in range(levels):
            costs = paid[:, None] + self.costs
            scores = self.score(beam.misfit[:, None] - beam.gains()) + costs
            scores[costs > self.budget] = np.inf
            most = min(3 * width if len(sets) == 1 else 3 * CHILDREN, scores.shape[1])
            best = np.argpartition(scores, most - 1, axis=1)[:, :most]
            lowest = np.take_along_axis(scores, best, 1)
            ranks = np.argsort(lowest, axis=None)[: np.isfinite(lowest).sum()]
            chosen: dict[frozenset[int], tuple[int, int]] = {}
            children = np.zeros(len(sets), int)
            kinds = [frozenset(self.kinds[list(terms)].tolist()) for terms in sets]
            for parent, term in zip((ranks // most).tolist(), best.ravel()[ranks].tolist()):
                structure = kinds[parent] | {int(self.kinds[term])}
                is_new = len(structure) > len(kinds[parent]) and structure not in chosen
                if is_new and (children[parent] < CHILDREN or len(sets) == 1):
                    chosen[structure] = parent, term
                    children[parent] += 1
                    if len(chosen) == width:
                        break
            if not chosen:
                return
            parents, terms = np.array(list(chosen.values())).T
            sets = [sets[parent] | {term} for parent, term in chosen.values()]
            paid = paid[parents] + self.costs[terms]
            self.scores.update(zip(sets, scores[parents, terms]))
            cheapest = paid.min() + self.costs.min()
            hopeless = cheapest + self.score(0) > min(self.scores.values()) + 20
            if level + 1 == levels or cheapest > self.budget or hopeless:
                return
            beam.extend(parents, terms)

    def ranked(self) -> list[frozenset[int]]:
        return sorted(self.scores, key=self.scores.__getitem__)

    def gram(self, columns: np.ndarray) -> np.ndarray:
        new = [column for column in set(columns.tolist()) if column not in self._gram]
        self._gram.update(zip(new, self.design[new] @ self.design.T))
        return np.array([self._gram[column] for column in columns.tolist()])

    def score(self, misfit: np.ndarray | float) -> np.ndarray:
        return self.evidence * np.log(np.maximum(misfit, 0) + self.rest)


class _Beam:
    """For each subset, what is left of every column and of the target once it is projected out."""

    def __init__(self, problem: Subsets, count: int) -> None:
        self.problem, design, target = problem, problem.design, problem.target
        self.basis = np.zeros((count, 0, len(design)))  # orthonormal, against each column
        self.overlap = np.tile(design @ target, (count, 1))
        self.length = np.tile(np.einsum("ij,ij->i", design, design), (count, 1))
        self.cross = np.tile(problem.cross, (count, 1, 1))
        self.misfit = np.full(count, target @ target)

    def extend(self, parents: np.ndarray, terms: np.ndarray) -> None:
        problem, each = self.problem, np.arange(len(parents))
        self.overlap, self.length = self.overlap[parents], self.length[parents]
        self.cross, self.misfit = self.cross[parents], self.misfit[parents]
        slots = [columns for columns in problem.groups[terms].T if (columns >= 0).any()]
        old, depth = self.basis, self.basis.shape[1]
        self.basis = np.empty((len(parents), depth + len(slots), old.shape[2]))
        self.basis[:, :depth] = old[parents]
        for columns in slots:
            basis, length = self.basis[:, :depth], self.length[each, columns]
            gain = 1 / np.sqrt(np.where(length > DEPENDENT, length, np.inf))
            row = problem.gram(columns) - (basis[each, :, columns][:, None] @ basis)[:, 0]
            row *= gain[:, None]
            along = self.overlap[each, columns] * gain
            self.overlap -= along[:, None] * row
            self.length -= row * row
            self.misfit -= along**2
            for place, (a, b) in enumerate(problem.pairs):
                self.cross[:, place] -= row[:, a] * row[:, b]
            self.basis[:, depth] = row
            depth += 1

    def gains(self) -> np.ndarray:
        """How much each further term would take off each subset's misfit, (subsets, terms)."""

        def inverse(length: np.ndarray) -> np.ndarray:
            return 1 / np.where(length > DEPENDENT, length, np.inf)

        groups, nonlinear = self.problem.groups[:-1], self.problem.nonlinear
        gains = self.overlap[:, groups[:, 0]] ** 2 * inverse(self.length[:, groups[:, 0]])
        if len(nonlinear):
            c0, c1, c2 = (self.overlap[:, columns] for columns in groups[nonlinear].T)
            d0, d1, d2 = (self.length[:, columns] for columns in groups[nonlinear].T)
            (g01, g02, g12), first = self.cross.swapaxes(0, 1), inverse(d0)
            c1, second = c1 - g01 * first * c0, inverse(d1 - g01**2 * first)
            g12 = g12 - g01 * first * g02
            c2 = c2 - g02 * first * c0 - g12 * second * c1
            third = inverse(d2 - g02**2 * first - g12**2 * second)
            gains[:, nonlinear] += c1**2 * second + c2**2 * third
        return np.where(gains > 1.001 * self.misfit[:, None] + self.problem.rest, 0, gains)
