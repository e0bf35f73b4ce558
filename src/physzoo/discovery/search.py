"""The search: screen one equation at a time, fit the best proposals in full, keep the best."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from physzoo.discovery.candidates import EVERY, Candidate, Term
from physzoo.discovery.likelihood import Fit, Likelihood
from physzoo.discovery.screen import Screen
from physzoo.discovery.whitening import Breakdown

ROUNDS = 5
TRIALS = 5  # proposals fitted in full after each screen
PLAUSIBLE = 8.0  # a proposal whose score is worse by more than this is not fitted
# Terms far smaller than their derivative are rarely real, and far larger ones only cancel.
USUAL_SIZES = (0.01, 5.0)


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
        self.fits = {fit.candidate.key: fit for fit in starts}
        self.channels: Sequence[int] = ()

    def run(self, channels: Sequence[int], grown: bool) -> None:
        self.channels, settled = channels, set()
        # Two wrong equations can make up for each other, so all are screened at once as well.
        together = [EVERY] if len(channels) > 1 else []
        for channel in [*channels, *together] * ROUNDS:
            if channel in settled or (grown and channel != EVERY and self._is_plain(channel)):
                continue
            before = self.best
            self._improve(channel, grown)
            settled = (
                settled | {channel} if self.best.candidate.key == before.candidate.key else set()
            )

    def beats(self, other: "Search") -> bool:
        """Whether the best fit here is better than that of a search in another form."""
        both = Search(self.likelihood, self.offer, (), [self.best], self.phase, self.most)
        both.fits[frozenset({(EVERY, "", "")})] = other.best
        return both.best is self.best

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
        scored = [
            (fit.deviance / redundancy + fit.candidate.price(per_constant) + _oddity(fit), fit)
            for fit in self.fits.values()
        ]
        return sorted(scored, key=lambda pair: pair[0])

    def attempt(self, candidate: Candidate, near: Fit, hopeless: float = math.inf) -> Fit | None:
        try:
            fit = self.likelihood.fit(candidate, near, hopeless)
        except Breakdown:
            return None
        if candidate.key not in self.fits or fit.deviance < self.fits[candidate.key].deviance:
            self.fits[candidate.key] = fit
        return fit

    def _improve(self, channel: int, grown: bool) -> None:
        best, redundancy = self.best, self.redundancy
        try:
            screen = Screen(self.likelihood, best, channel, self.kept, self.phase)
            if channel == EVERY and len(self.channels) > 1:
                terms = [term for each in self.channels for term in self.offer(each, False)]
                most = len(best.candidate.terms) + 2
            else:
                terms, most = self.offer(channel, grown), self.most
            proposals = screen.proposals(terms, redundancy, self.per_constant, most)
        except Breakdown:
            return
        fresh = [
            (change, candidate)
            for change, candidate in proposals
            if candidate.key not in self.fits or change < -PLAUSIBLE
        ]
        chosen = [c for change, c in fresh[:TRIALS] if change < min(fresh[0][0], 0) + 2 * PLAUSIBLE]
        if best.shares.max() > 0.01:
            # The screen underrates what a larger equation gains once the drift is gone.
            larger = max((c.size for c in chosen), default=best.candidate.size)
            for extra in (1, 2):
                chosen += [c for _, c in fresh if c.size == larger + extra][:1]
        for candidate in chosen:
            leader = self.best
            saving = leader.candidate.price(self.per_constant) - candidate.price(self.per_constant)
            self.attempt(
                candidate,
                best,
                leader.deviance + redundancy * (saving + _oddity(leader) + PLAUSIBLE),
            )

    def _is_plain(self, channel: int) -> bool:
        """Whether an exact equation is cheaper already than a nonlinear one could be."""
        best = self.best
        terms = [term for term in best.candidate.terms if term.channel == channel]
        is_exact = not best.noise.drift.any()
        return (
            is_exact
            and sum(term.price + self.per_constant for term in terms) < self.per_constant + 5
        )


def _oddity(fit: Fit) -> float:
    sizes = np.maximum(fit.sizes, 1e-12)
    return float(3 * np.abs(np.log(sizes / np.clip(sizes, *USUAL_SIZES))).sum())
