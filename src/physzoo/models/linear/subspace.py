"""A linear state-space model by subspace regression: where a fit with hidden state starts from.

The hidden state is what the past says about the future that the present row does not.
Larimore, "Canonical Variate Analysis in Identification, Filtering, and Adaptive Control" (1990).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from physzoo.data.trajectories import Trajectories
from physzoo.models.interface import Dynamics

MAX_ROWS = 20_000
FASTEST_DECAY = 0.2  # in one step; a flow cannot forget at once, as a map can


class LinearMap(NamedTuple):
    """(y, h)[k+1] = transition (y, h)[k] + drive (u[k], 1). A surprise e in y moves h by gain e."""

    transition: np.ndarray
    drive: np.ndarray
    gain: np.ndarray

    def continuous(self) -> "LinearMap":
        """The flow, with the step as its unit of time, that comes closest to this map."""
        values, vectors = np.linalg.eig(self.transition)
        values = values.astype(complex)
        turn = np.where(values.imag == 0, 0.0, np.angle(values).clip(-2, 2))
        size = np.where((values.imag == 0) & (values.real < 0), 0.0, np.abs(values))
        rates = np.log(size.clip(FASTEST_DECAY, 1 - 1e-9)) + 1j * turn
        inverse = np.linalg.pinv(vectors)
        gains = rates / np.expm1(rates)
        flow, hold = ((vectors * part @ inverse).real for part in (rates, gains))
        return LinearMap(flow, hold @ self.drive, self.gain)


def of_runs(
    model: Dynamics, data: Trajectories, columns: list[int], hidden: int
) -> LinearMap | None:
    """Identify these state columns, in the model's scales. None if the runs are too short."""
    scales, filled = model.scales, data.filled()
    outputs = [((model.tensor(x) - scales.center) / scales.spread)[:, columns] for x in filled.x]
    inputs = [scales.inputs(model.tensor(u)) for u in filled.u]
    y, u = ([part.cpu().numpy() for part in parts] for parts in (outputs, inputs))
    attempts = (identify(y, u, hidden, lags) for lags in (hidden + 10, hidden + 1))
    return next((linear for linear in attempts if linear is not None), None)


def identify(
    outputs: Sequence[np.ndarray], inputs: Sequence[np.ndarray], hidden: int, lags: int
) -> LinearMap | None:
    """From runs of scaled outputs (T, n) and inputs (T, m). None if they are too short."""
    pieces = [
        sliding_window_view(np.hstack([y, u]), 2 * lags + 2, axis=0).swapaxes(1, 2)
        for y, u in zip(outputs, inputs)
        if len(y) >= 2 * lags + 2
    ]
    size, count = outputs[0].shape[1], sum(map(len, pieces))
    if count < 8 * lags * (size + inputs[0].shape[1]):
        return None
    windows = np.concatenate([piece[:: count // MAX_ROWS + 1] for piece in pieces])
    y, u, one = windows[..., :size], windows[..., size:], np.ones((len(windows), 1))

    def past(now: int) -> np.ndarray:
        return _flat(y[:, now - lags : now + 1], u[:, now - lags : now], one)

    known = _flat(u[:, lags : 2 * lags], past(lags))
    weights = _regress(known, _flat(y[:, lags + 1 : 2 * lags + 1]))[lags * u.shape[2] :]
    present = _flat(y[:, lags], one)
    overlap = _regress(present, past(lags) @ weights)

    def news(now: int) -> np.ndarray:
        return past(now) @ weights - _flat(y[:, now], one) @ overlap

    _, sizes, directions = np.linalg.svd(news(lags) / len(one) ** 0.5, full_matrices=False)
    whiten = np.zeros((directions.shape[1], hidden))
    kept = min(hidden, int((sizes > 1e-6 * sizes[0] + 1e-12).sum()))
    whiten[:, :kept] = directions[:kept].T / sizes[:kept]
    before, after = (_flat(y[:, now], news(now) @ whiten) for now in (lags, lags + 1))
    causes = _flat(before, u[:, lags], one)
    model = _regress(causes, after)
    surprises = after - causes @ model
    gain = _regress(surprises[:, :size], surprises[:, size:]).T
    return LinearMap(model[: size + hidden].T, model[size + hidden :].T, gain)


def _flat(*parts: np.ndarray) -> np.ndarray:
    return np.hstack([part.reshape(len(part), -1) for part in parts])


def _regress(causes: np.ndarray, effects: np.ndarray) -> np.ndarray:
    return np.linalg.lstsq(causes, effects, rcond=1e-7)[0]
