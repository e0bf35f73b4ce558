"""Which trial is kept, and which are worth another fold. Trials come in the order of preference."""

import math

import numpy as np

from physzoo.fitting.scores import CLEARLY
from physzoo.fitting.trials import Trial

SAME = 0.02  # in the logarithm of an error: two fits that differ by less are as good as one
MOST_DOUBT = 0.05  # likewise: folds of a short log scatter so much that any model would pass
PHYSICS = 0.4  # likewise: what a black box must gain, as it fails on runs unlike the held-out ones
BEHIND = 0.9  # likewise: on one or two folds, a lead that further folds seldom reverse


def relative_errors(trials: list[Trial]) -> dict[Trial, float]:
    """Return errors that can be compared, though some trials were dropped after a few folds."""
    fullest = min(trials, key=lambda trial: (-len(trial.folds), np.log(trial.errors).mean()))
    level = np.log(fullest.errors).mean()
    return {trial: math.exp(level + trial.excess(fullest).mean()) for trial in trials}


def chosen(trials: list[Trial], margin: float = 1.0) -> Trial:
    """Return the first whose error lies within one standard error of the least, or that `margin`.

    Breiman et al., "Classification and Regression Trees" (1984).
    """
    errors = relative_errors(trials)
    best = min(trials, key=errors.__getitem__)

    def is_level(trial: Trial) -> bool:
        excess = trial.excess(best)
        doubt = -math.log(CLEARLY)
        if len(excess) > 1:
            doubt = min(excess.std(ddof=1) / len(excess) ** 0.5, MOST_DOUBT)
        # Where noise is most of an error, a small share of it may be all that a model misses.
        doubt *= trial.is_complete or not best.is_complete
        is_sounder = trial.folds[0].is_physical and not best.folds[0].is_physical
        return bool(excess.mean() <= max(doubt, SAME, math.log(margin), PHYSICS * is_sounder))

    return next(filter(is_level, trials))


def contending(trials: list[Trial], margin: float = 1.0) -> list[Trial]:
    """Return those that are near the best, and that beat each earlier one on some fold."""

    def is_beaten(place: int) -> bool:
        excesses = [trials[place].excess(other) for other in trials]
        excesses[place:] = [each - math.log(margin) for each in excesses[place:]]
        is_behind = any(each.mean() > BEHIND / max(len(each) - 1, 1) ** 0.5 for each in excesses)
        return is_behind or any((each > -SAME).all() for each in excesses[:place])

    return [trial for place, trial in enumerate(trials) if not is_beaten(place)]
