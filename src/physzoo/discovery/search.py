"""The search: screen one equation at a time, fit the best proposals in full, keep the best."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from physzoo.discovery.candidates import EVERY, Candidate, Explicit
from physzoo.discovery.likelihood import Fit, Likelihood
from physzoo.discovery.plausibility import oddity
from physzoo.discovery.screen import Screen
from physzoo.estimation.whitening import Breakdown
from physzoo.sparse.terms import Term

ROUNDS = 5  # of a greedy improvement, at most
TRIALS = 6  # proposals fitted in full after each screen
PLAUSIBLE = 8.0  # a proposal whose score is worse by more than this is not fitted
WIDE = 12  # equations, beyond which a full fit for each proposal would take minutes
NARROW = 6  # subsets that the beam carries along there
IDLE = 1e-5  # of the largest term, below which another does nothing
SHARP = 50  # a constant over its standard error


class Search:
    """`offer(channel, grown)` lists the terms for one equation. Those in `kept` always stay."""

    def __init__(
        self,
        likelihood: Likelihood,
        offer: Callable[[int, bool], Sequence[Term]],
        kept: Sequence[Term],
        starts: Sequence[Fit],
        phase: float,
        most: int,
    ) -> None:
        self.likelihood, self.offer, self.kept = likelihood, offer, kept
        self.phase, self.most = phase, most
        self.fits: dict[frozenset, Fit] = {}
        self.costs: dict[frozenset, float] = {}  # all but the information criterion's share
        for fit in starts:
            self._enter(fit)
        self.channels: Sequence[int] = ()
        self.screened: set[tuple[frozenset, int, bool]] = set()

    def run(self, channels: Sequence[int], grown: bool) -> None:
        self.channels = channels
        # Two wrong equations can make up for each other, so all are screened at once as well.
        together = [EVERY] if len(channels) > 1 else []
        for channel in [*channels, *together] * ROUNDS:
            best, wide = self.best, grown and channel != EVERY
            if (best.candidate.key, channel, wide) not in self.screened:
                self.screened.add((best.candidate.key, channel, wide))
                if not (wide and self._is_plain(channel)):
                    self._improve(channel, wide)

    def sweep(self, channels: Sequence[int]) -> None:
        """Take each equation's best proposal, and fit them together, until none changes."""
        self.channels = channels
        for _ in range(ROUNDS):
            best, parts = self.best, []
            with suppress(Breakdown):
                for channel in channels:
                    screen = Screen(self.likelihood, best, channel, self.kept, self.phase)
                    offered = self.offer(channel, False), self.redundancy, self.per_constant
                    found = screen.proposals(*offered, self.most, widest=NARROW)
                    pairs = zip(*(found[0][1] if found else best.candidate))
                    parts += [pair for pair in pairs if pair[0].channel == channel]
                candidate = Candidate(tuple(t for t, _ in parts), np.array([v for _, v in parts]))
                if candidate.key not in self.fits:
                    self._enter(self.likelihood.fit(candidate, best))
            if self.best is best:
                return

    def doubt(self) -> bool:
        """Whether an answer that seemed exact turns out to leave more than noise."""
        best = self.best
        if not best.noise.process.any() and best.shares.max() < 0.5:
            with suppress(Breakdown):
                fit = self.likelihood.doubted(best)
                if fit.noise.process.any() and fit.deviance < best.deviance - 1.5 * PLAUSIBLE:
                    self._enter(fit)
                    self.screened.clear()
                    return True
        return False

    def moved(self, likelihood: Likelihood, count: int) -> "Search | None":
        """The best `count` fits on other rows, unless they break down there."""
        fits: list[Fit] = []
        form = self.likelihood.form
        with suppress(Breakdown):
            smooth = likelihood.of(Explicit(form.system, {}))
            near = smooth.start(self.best.candidate.only([]))
            likelihood = smooth.of(form)
            for _, fit in self.ranked()[:count]:
                fits.append(likelihood.fit(fit.candidate, fits[0] if fits else near))
        if not fits:
            return None
        phase = self.phase * likelihood.step / self.likelihood.step
        search = Search(likelihood, self.offer, self.kept, fits, phase, self.most)
        search.channels = self.channels
        search.doubt()
        return search

    def look_again(self) -> None:
        """Screen all equations at once, until that finds nothing better."""
        if len(self.channels) > WIDE:
            return self.sweep(self.channels)
        channel = EVERY if len(self.channels) > 1 else self.channels[0]
        for _ in range(ROUNDS):
            best = self.best
            self._improve(channel, False)
            if self.best is best:
                return

    def beats(self, other: "Search", margin: float = 0.0) -> bool:
        """Whether the best fit here is better than that of another search, over as many rows."""
        count = int(self.likelihood.counts.sum())
        fits = [
            (
                search,
                replace(
                    search.best,
                    deviance=search.best.deviance * count / search.likelihood.counts.sum(),
                ),
            )
            for search in (self, other)
        ]
        closer = min(fits, key=lambda pair: pair[1].deviance)[0]
        mine, theirs = (s.score(fit, closer.redundancy, closer.per_constant) for s, fit in fits)
        return mine + margin <= theirs

    @property
    def redundancy(self) -> float:
        """That of the closest fit, as every fit must be judged on the same evidence."""
        return min(self.fits.values(), key=lambda fit: fit.deviance).redundancy

    @property
    def per_constant(self) -> float:
        return math.log(max(self.likelihood.counts.max() / self.redundancy, 50))

    @property
    def best(self) -> Fit:
        return self.ranked()[0][1]

    def ranked(self) -> list[tuple[float, Fit]]:
        """Every fit with -2 log of its posterior, best first."""
        redundancy, per_constant = self.redundancy, self.per_constant
        scored = [(self.score(fit, redundancy, per_constant), fit) for fit in self.fits.values()]
        return sorted(scored, key=lambda pair: pair[0])

    def score(self, fit: Fit, redundancy: float, per_constant: float) -> float:
        cost = self.costs[fit.candidate.key] + per_constant * fit.candidate.size
        return fit.deviance / redundancy + cost

    def _enter(self, fit: Fit) -> None:
        key, likelihood = fit.candidate.key, self.likelihood
        if key not in self.fits or fit.deviance < self.fits[key].deviance:
            self.fits[key] = fit
            self.costs[key] = fit.candidate.cost(0) + oddity(likelihood.form, likelihood.track, fit)

    def _improve(self, channel: int, grown: bool) -> None:
        """Try other terms in one equation of the best fit."""
        best, redundancy = self.best, self.redundancy
        try:
            screen = Screen(self.likelihood, best, channel, self.kept, self.phase)
            if channel == EVERY and len(self.channels) > 1:
                terms = [term for each in self.channels for term in self.offer(each, False)]
                most = len(best.candidate.terms) + 2
            else:
                terms, most = list(self.offer(channel, grown)), self.most
            proposals = screen.proposals(terms, redundancy, self.per_constant, most)
        except Breakdown:
            return
        fresh = [
            (change, candidate)
            for change, candidate in proposals
            if (candidate.key not in self.fits or change < -PLAUSIBLE) and self._is_short(candidate)
        ]
        chosen = [
            c for change, c in fresh[:TRIALS] if change < min(fresh[0][0], 0) + 1.5 * PLAUSIBLE
        ]
        for candidate in chosen:
            allowed = self.ranked()[0][0] + PLAUSIBLE - candidate.cost(self.per_constant)
            with suppress(Breakdown):
                self._enter(fit := self.likelihood.fit(candidate, best, self.redundancy * allowed))
                self._prune(fit)

    def _prune(self, fit: Fit) -> None:
        """Once a shape's inner constants are right, the terms that stood in for it go to zero."""
        kept = {term.key for term in self.kept}
        is_used = fit.sizes > IDLE * fit.sizes.max(initial=0)
        is_used |= np.array([term.key in kept for term in fit.candidate.terms], bool)
        candidate = fit.candidate.only(np.flatnonzero(is_used))
        if candidate.shapes and candidate.key not in self.fits:
            self._enter(self.likelihood.fit(candidate, fit))

    def _is_short(self, candidate: Candidate) -> bool:
        """Whether each equation has at most `most` terms. A Lagrangian counts as one."""
        is_one = list(self.channels) == [EVERY]
        counts = Counter(EVERY if is_one else term.channel for term in candidate.terms)
        return max(counts.values(), default=0) <= self.most

    def _is_plain(self, channel: int) -> bool:
        """Whether no nonlinear shape could do better than the equation that there is."""
        best = self.best
        terms = [term for term in best.candidate.terms if term.channel == channel]
        if best.noise.process.any() or any(term.shape.kind for term in terms):
            return False
        if sum(term.cost + self.per_constant for term in terms) < self.per_constant + 5:
            return True
        # Powers that stand in for a shape are nearly dependent, so their constants are vague.
        deviations = np.sqrt(np.diag(self.likelihood.covariance(best)))
        pairs = zip(*best.candidate, deviations)
        return (
            all(abs(value) > SHARP * gap for t, value, gap in pairs if t.channel == channel)
            and len(terms) < 5
        )
