"""Mends first guesses at constants that are off by orders of magnitude.

A fit moves each constant in steps of its guess's size, so it cannot come back from such a guess.
Here the residuals are cheap, as no simulation lies behind them, and every decade can be tried.
"""

from collections.abc import Callable

import numpy as np

DECADES = 10.0 ** np.arange(-20, 21)  # factors that are tried on a guess that is far off
NEAR = 10.0  # times the guess, or a part of it: so far a fit finds its own way
CLEARLY = 0.8  # of the squared residual near the guesses, which far values must get below
EVALUATIONS = 30


def mended(
    residuals: Callable[[np.ndarray], np.ndarray], guesses: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return better values and the size of a step in each, or None if the guesses will do.

    `residuals` of the constants are of order one where the equations explain nothing.
    """
    from scipy.optimize import least_squares

    def bounded(values: np.ndarray) -> np.ndarray:
        """Large ones count by their logarithm, so that one wild term does not hide another."""
        return np.arcsinh(np.nan_to_num(residuals(values), nan=1e300, posinf=1e300, neginf=-1e300))

    def cost(values: np.ndarray) -> float:
        return float(np.mean(bounded(values) ** 2)) + 1e-8

    def solved(start: np.ndarray, low: float, high: float) -> np.ndarray:
        def relative(shares: np.ndarray) -> np.ndarray:
            return bounded(shares * start)

        first = np.ones(len(start))
        return (
            start * least_squares(relative, first, "2-point", (low, high), max_nfev=EVALUATIONS).x
        )

    with np.errstate(all="ignore"):
        far = first = np.where(guesses != 0, guesses, 1.0)
        near = solved(first, 1 / NEAR, NEAR)
        if cost(near) < 1e-3:
            return None
        for place in [*range(len(far))] * min(len(far), 2):
            factors = np.where(
                np.arange(len(far)) == place, np.r_[1, DECADES, -DECADES][:, None], 1
            )
            costs = np.array([cost(far * factor) for factor in factors])
            # Of values that do equally well, as all do that are too small, the nearest is taken.
            far = (
                far
                * factors[np.argmin(costs * (1 + 1e-3 * np.abs(np.log10(abs(factors[:, place])))))]
            )
        far = min((solved(start, -np.inf, np.inf) for start in (near, far)), key=cost)
        if not cost(far) < CLEARLY * cost(near):
            return None
        # A constant that came out near zero must still be free to move as far as would matter.
        nudges = 1e-6 * np.abs(far) + 1e-12 * np.abs(first)
        changes = [bounded(far + nudge) - bounded(far) for nudge in np.diag(nudges)]
        telling = nudges / np.sqrt(np.mean(np.square(changes), 1))
    return far, np.maximum(np.abs(far), np.fmin(0.1 * telling, np.abs(first)))
