"""The weak form: both sides of x' = f(x, u), averaged under a bump that slides along the runs.

The averages take out the noise that differences amplify, and leave an equation's constants as they
are. Messenger and Bortz, "Weak SINDy: Galerkin-Based Data-Driven Model Selection" (2021).
"""

from collections.abc import Iterable

import numpy as np

PHASE = 1.0  # radians of typical motion under a bump; a longer one blurs the terms into each other
SHORTEST, LONGEST = 5, 200  # steps: fewer leave the noise in, and more only cost time


class WeakForm:
    """Up to `most` windows of `length` steps, `stride` apart, over steps of `dt` (steps,).

    No window holds a step whose `dt` is infinite, as that from one run to the next is.
    """

    def __init__(
        self, dt: np.ndarray, length: int, stride: int = 1, most: int | None = None
    ) -> None:
        from scipy.sparse import csr_array

        breaks = np.r_[0, np.cumsum(np.isinf(dt))]
        starts = np.flatnonzero(breaks[length:] == breaks[:-length])[::stride]
        if most is not None and most < len(starts):
            starts = starts[np.linspace(0, len(starts) - 1, most).astype(int)]
        self.dt, self.steps = dt, starts[:, None] + np.arange(length)  # (windows, length)
        weights = np.hanning(length + 2)[1:-1] * dt[self.steps]
        self.shares = weights / weights.sum(1, keepdims=True)
        entries = self.shares.ravel(), self.steps.ravel(), length * np.arange(len(starts) + 1)
        self.matrix = csr_array(entries, (len(starts), len(dt)))

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Return the averages (windows, ...) of each step's mean value (steps, ...)."""
        return (self.matrix @ values.reshape(len(values), -1)).reshape(
            len(self.steps), *values.shape[1:]
        )

    def rate(self, x: np.ndarray) -> np.ndarray:
        """Return the averages of the derivative of `x` (steps, ...), the values at step starts."""
        return self.mean((np.diff(x, axis=0, append=x[-1:]).T / self.dt).T)


def steps_of(times: Iterable[np.ndarray]) -> np.ndarray:
    """Return the step after each row of runs that are laid end to end; infinite after a last."""
    return np.concatenate([np.diff(t, append=np.inf) for t in times])


def bump_length(dt: np.ndarray, phase: float) -> int:
    """Return the steps under a bump, if each covers `phase` radians. A typical run holds four."""
    runs = np.cumsum(np.isinf(dt))
    room = int(np.median(np.bincount(runs)[runs]) - 1) // 4 + 1
    return min(int(np.clip(PHASE / max(phase, 1e-9), SHORTEST, LONGEST)), room)
