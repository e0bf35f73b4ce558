"""A linear state-space model by regression alone: where every fit with hidden state starts.

A long ARX model says what the past tells of the future, and the state is the largest part of that.
This holds under feedback too. Chiuso, "The role of vector autoregressive modeling in
predictor-based subspace identification" (2007).
"""

from typing import NamedTuple

import numpy as np

from physzoo.models.linear.arx import Signals, flat
from physzoo.numerics.matrices import ridge, triangular

FEWEST_LAGS, MOST_LAGS, MOST_CAUSES = 8, 40, 400
CLEAN = 0.01  # of its spread: a channel that errs by less in a step counts as much more
FASTEST_DECAY = 0.2  # in one step; a flow cannot forget at once, as a map can


class Realisation(NamedTuple):
    """ξ[k+1] = step (ξ, u, 1) + gain e        y = output (ξ, u, 1) + e"""

    step: np.ndarray
    output: np.ndarray
    gain: np.ndarray
    states: np.ndarray  # (rows, order) along the data, uncorrelated and of unit variance
    innovations: np.ndarray  # (rows, p)
    y: np.ndarray
    pace: np.ndarray  # (order,) the usual change in one step
    strengths: np.ndarray  # (order,) how much each state tells of the future outputs, at most 1

    def turned_to(self, other: "Realisation") -> "Realisation":
        """Return the same model, with ξ rotated to lie as near to the other's as it can."""

        def outputs_ahead(each: Realisation) -> np.ndarray:
            rows, a = [each.output[:, :order]], each.step[:, :order]
            a = a / max(np.abs(np.linalg.eigvals(a)).max(), 1)
            for _ in range(2 * order):
                rows.append(rows[-1] @ a)
            return np.vstack(rows)

        order = len(self.step)
        left, _, right = np.linalg.svd(outputs_ahead(other).T @ outputs_ahead(self))
        turn, both = left @ right, np.eye(self.step.shape[1])
        both[:order, :order] = turn.T
        return self._replace(
            step=turn @ self.step @ both, output=self.output @ both, gain=turn @ self.gain
        )

    def on_outputs(self, continuous: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the change of (y, h) in a step, over (y, h, u, 1), and the gain from e to h.

        h is what ξ holds beside y. With `continuous`, the change is the rate of the nearest flow.
        """
        size, order = len(self.output), len(self.step)
        basis = np.vstack([self.output[:, :order], np.linalg.svd(self.output[:, :order])[2][size:]])
        a, drive = np.hsplit(basis @ self.step, [order])
        a, offset = (
            a @ np.linalg.pinv(basis, 1e-3),
            np.r_[self.output[:, -1], np.zeros(order - size)],
        )
        drive[:, -1] += offset - a @ offset
        update = np.linalg.pinv(self.step[:, :order], 0.1) @ self.gain
        gain = (basis @ update)[size:]
        if not continuous:
            return np.hstack([a - np.eye(order), drive]), gain
        values, vectors = np.linalg.eig(a)
        values = values.astype(complex)
        turn = np.where(values.imag == 0, 0.0, np.angle(values).clip(-2, 2))
        sizes = np.where((values.imag == 0) & (values.real < 0), 0.0, np.abs(values))
        rates = np.log(sizes.clip(FASTEST_DECAY, 1 - 1e-9)) + 1j * turn
        inverse = np.linalg.pinv(vectors)
        flow, hold = ((vectors * part @ inverse).real for part in (rates, rates / np.expm1(rates)))
        return np.hstack([flow, hold @ drive]), gain


class Subspace:
    """With `feedthrough`, a row's inputs act on its outputs. `lags` are those of the ARX model."""

    def __init__(
        self, signals: Signals, feedthrough: bool, least_order: int = 1, lags: int | None = None
    ) -> None:
        self.feedthrough, size = feedthrough, signals.y[0].shape[1]
        width = size + signals.u[0].shape[1]
        most = signals.usable_lags(min(MOST_LAGS, MOST_CAUSES // width), 0.2)
        if lags is None:
            y, u = signals.lagged(most)
            lags = _lags(u[:, 0] * feedthrough, np.concatenate([y, u], 2)[:, 1:], y[:, 0])
            lags = max(3 * lags // 2, least_order // size + 2, FEWEST_LAGS)
        y, u = signals.lagged((lags := min(lags, most)) + 1)
        rows = np.concatenate([y, u], 2)
        self.y, self.u = y[:, 1], u[:, 1]
        now, later = flat(rows[:, 2:]), flat(rows[:, 1:-1])
        weights = ridge(np.hstack([now, self.u * feedthrough]), self.y)[: lags * width]
        # What the past gives the outputs i steps ahead: directly, and through those between.
        parts = [np.pad(weights[i * width :], ((0, i * width), (0, 0))) for i in range(lags)]
        for i in range(lags):
            for j in range(i):
                parts[i] = parts[i] + parts[i - 1 - j] @ weights[j * width : j * width + size]
        if size > 1:  # a channel that is nearly free of noise must not be lost among the larger
            parts[0] = parts[0] * (CLEAN / (self.y - now @ weights).std(0).clip(1e-5, CLEAN))
        future, center = np.hstack(parts), now.mean(0)
        predicted = (now - center) @ future
        _, sizes, directions = np.linalg.svd(triangular(predicted) / len(now) ** 0.5, False)
        kept = sizes > 1e-8 * sizes[0] + 1e-12
        basis = future @ directions[kept].T / sizes[kept]
        # A smooth input's past can ring far louder than the outputs, as its future undoes that.
        self.strengths = (sizes[kept] / min(sizes[0], (lags * size) ** 0.5)).clip(max=1)
        self.states, self.next_states = (now - center) @ basis, (later - center) @ basis

    def realised(self, order: int) -> Realisation:
        """States that the data do not show stay at zero."""
        missing = (0, max(order - len(self.strengths), 0))
        now, later = (
            np.pad(x[:, :order], ((0, 0), missing)) for x in (self.states, self.next_states)
        )
        one = np.ones((len(now), 1))
        seen = np.hstack([now, self.u * self.feedthrough, one])
        output = _regress(seen, self.y)
        errors = self.y - seen @ output
        deviations = errors.std(0) + 1e-12
        weights = _regress(np.hstack([now, self.u, one, errors / deviations]), later)
        step, gain = np.hsplit(weights.T, [seen.shape[1]])
        pace, strengths = (later - now).std(0), np.pad(self.strengths[:order], missing)
        return Realisation(step, output.T, gain / deviations, now, errors, self.y, pace, strengths)


def _lags(present: np.ndarray, past: np.ndarray, y: np.ndarray) -> int:
    """Return the ARX order by Akaike's criterion."""
    causes = flat(np.ones((len(y), 1)), present, past)
    both = np.vstack([np.hstack([causes, y]), 1e-7 * np.eye(causes.shape[1] + y.shape[1])])
    triangle = triangular(both)[:, causes.shape[1] :]

    def criterion(lags: int) -> float:
        count = 1 + present.shape[1] + lags * past.shape[2]
        rest = triangle[count:]
        return len(y) * np.linalg.slogdet(rest.T @ rest)[1] + 2 * count * y.shape[1]

    return min(range(1, past.shape[1] + 1), key=criterion)


def _regress(causes: np.ndarray, effects: np.ndarray) -> np.ndarray:
    return np.linalg.lstsq(causes, effects, rcond=1e-9)[0]
