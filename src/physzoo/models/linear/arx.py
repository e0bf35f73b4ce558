"""ARX regressions, which tell when a plant's inputs act: late, or within the same row.

Signals are runs of scaled outputs (T, p) and inputs (T, m) on an even clock.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MOST_ROWS = 12_000  # of a regression
LAGS = 12  # enough to whiten the errors of most plants, and few enough for a short log
LONGEST_DELAY = 300  # rows
SMOOTH_GAIN = 0.05  # in the criterion, for each row
DECISIVE = 10.0  # a difference in the information criterion, after Kass and Raftery (1995)


class Signals(NamedTuple):
    y: list[np.ndarray]
    u: list[np.ndarray]

    def lagged(
        self, lags: int, most: int = MOST_ROWS, outputs: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return outputs and inputs (rows, 1 + lags, channels) from each row backwards.

        `outputs` gives those fewer lags. Rows are left out at random: any stride could fall in
        step with the inputs.
        """
        rows = np.flatnonzero(np.concatenate([np.arange(len(y)) >= lags for y in self.y]))
        rows = np.sort(np.random.default_rng(0).permutation(rows)[:most])[:, None]
        y, u = map(np.concatenate, self)
        return y[rows - np.arange((outputs or lags) + 1)], u[rows - np.arange(lags + 1)]

    def usable_lags(self, most: int, share: float) -> int:
        """Return how many lags leave most rows usable, and that `share` of a weight a row."""
        lengths, width = np.array(list(map(len, self.y))), self.y[0].shape[1] + self.u[0].shape[1]
        typical = lengths @ lengths / lengths.sum()
        return int(max(min(most, typical / 4, share * lengths.sum() / width), 1))


def flat(*parts: np.ndarray) -> np.ndarray:
    return np.hstack(
        [part.reshape(len(part), np.prod(part.shape[1:], dtype=int)) for part in parts]
    )


class _Regressions:
    """Of some `effects` on any subset of the `causes` and a constant."""

    def __init__(self, causes: np.ndarray, effects: np.ndarray) -> None:
        both = np.hstack([causes, effects])
        both -= both.mean(0)
        self.rows, self.effects = len(both), np.arange(causes.shape[1], both.shape[1])
        self.products = both.T @ both / len(both) + 1e-12 * np.eye(both.shape[1])

    def given(self, columns: np.ndarray) -> None:
        """Put these causes in every later regression."""
        cross = self.products[columns]
        self.products = self.products - cross.T @ np.linalg.solve(cross[:, columns], cross)
        self.products += 1e-12 * np.eye(len(self.products))

    def criterion(self, columns: Sequence[int] | np.ndarray) -> float:
        """Return the Bayesian information criterion."""
        own = np.asarray(columns, int)
        whole, causes = (
            np.linalg.slogdet(self.products[np.ix_(part, part)])[1]
            for part in (np.r_[own, self.effects], own)
        )
        return self.rows * (whole - causes) + np.log(self.rows) * len(own) * len(self.effects)


def delays(signals: Signals) -> list[int]:
    """Return for each input how many rows pass before it first acts, beyond the usual one."""
    lags, longest = signals.usable_lags(LAGS, 0.1), signals.usable_lags(LONGEST_DELAY, np.inf)
    y, u = signals.lagged(longest, MOST_ROWS // 3, lags)
    found = []
    for place in range(u.shape[2]):
        others = flat(y[:, 1 : lags + 1], np.delete(u[:, : lags + 1], place, 2))
        fits = _Regressions(np.hstack([u[..., place], others]), y[:, 0])
        fits.given(longest + 1 + np.arange(others.shape[1]))

        def best(firsts: range, fits: _Regressions = fits) -> tuple[float, int]:
            return min(
                (fits.criterion(range(first, last + 1)), first)
                for first in firsts
                for last in range(first, min(first + lags, longest) + 1)
            )

        # Wide windows find the neighbourhood, and narrow ones its first row.
        near = min(range(max(longest - lags, 1)), key=lambda d: fits.criterion(range(d, d + lags)))
        late, first = best(range(max(near - lags, 1), min(near + lags, longest) + 1))
        # Among so many lags, heavy tails lend some false evidence. So a later one needs more.
        # A smooth input's first lags follow from its later ones, and can be left out at no cost.
        is_smooth = np.diff(u[:, :3, place], 2).var() < np.diff(u[:, :2, place]).var()
        is_late = late + DECISIVE + first + is_smooth * SMOOTH_GAIN * len(y) < min(
            best(range(2))[0], fits.criterion([])
        )
        found.append(int(first - 1) * bool(is_late))
    return found


def act_at_once(signals: Signals) -> bool:
    """Return whether a row's inputs act on that row's outputs.

    Feedback ties the two within a row as well, but the other way round. The direction that is
    taken is the one in which outputs and inputs together have the shorter description.
    """
    lags = signals.usable_lags(LAGS, 0.1)
    y, u = signals.lagged(lags, MOST_ROWS // 3)
    if not u.size:
        return False

    def shortest(effects: np.ndarray, causes: np.ndarray, first: int) -> float:
        """Each effect follows from those before it, and from the causes from lag `first`."""
        total, counts = 0.0, sorted({0, *(n for n in (1, 2, 3, 5, 8) if n < lags), lags})
        for place in range(effects.shape[2]):
            parts = effects[:, 0, :place], flat(effects[:, 1:]), flat(causes[:, first:])
            fits = _Regressions(np.hstack(parts), effects[:, 0, place, None])
            start = place + parts[1].shape[1]
            total += min(
                fits.criterion(np.r_[: place + own * effects.shape[2], start : start + other])
                for own in counts
                for other in {0, *((n + 1 - first) * causes.shape[2] for n in counts)}
            )
        return total

    at_once, later = shortest(y, u, 0), shortest(y, u, 1)
    feedback = shortest(u, y, 1) - shortest(u, y, 0)
    return bool(later - at_once > max(DECISIVE, feedback - np.log(len(y))))


def is_fed_back(signals: Signals, has_inertia: bool = False) -> bool:
    """Return whether earlier outputs tell of the inputs, beyond what the inputs' own past does.

    A plant with inertia has no feedthrough, so the output of an input's own row is earlier too.
    """
    lags = signals.usable_lags(LAGS, 0.1)
    y, u = signals.lagged(lags, MOST_ROWS // 3)
    if not u.size:
        return False
    earlier, own = flat(y if has_inertia else y[:, 1:]), flat(u[:, 1:])
    fits = _Regressions(np.hstack([earlier, own]), u[:, 0])
    fits.given(earlier.shape[1] + np.arange(own.shape[1]))
    closed = min(fits.criterion(range(count * y.shape[2])) for count in range(1, lags + 1))
    return closed + DECISIVE < fits.criterion([])
