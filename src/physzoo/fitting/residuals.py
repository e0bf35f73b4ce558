"""Whether a model's innovations are noise, or hold something that it could have predicted."""

from itertools import combinations_with_replacement

import numpy as np
import torch

from physzoo.data.trajectories import Run
from physzoo.dynamics.stepper import Stepper
from physzoo.estimation.history import Histories, default_settings, latent_states
from physzoo.estimation.smoother import Path

LAGS, MOST_PRODUCTS = 8, 45
SIGNIFICANT = 4.0  # deviations of the likelihood ratio; a true model passes it once in thousands


@torch.no_grad()
def innovations(stepper: Stepper, run: Run) -> np.ndarray:
    """Return the Kalman filter's errors of one step, (T - 1, channels) in their own deviations.

    NaN stands where nothing was measured.
    """
    stepper = next(iter(stepper.parts_apart), stepper)
    model, histories = stepper.model, Histories(stepper.model, [run])
    settings = model.facts.get("estimation") or default_settings(model)
    z, hidden = histories.followed(stepper), latent_states(model, settings)
    smoother, _ = histories.smoother(stepper, z, hidden, len(run.t))
    path = Path(
        smoother, smoother.solve(np.array(settings["noise"]), np.array(settings["drift"]))[0]
    )
    white = smoother.whitened(path)[1].reshape(len(run.t), -1)
    errors, columns = np.full(run.x.shape, np.nan), smoother.chart.columns
    errors[:, smoother.chart.rows] = white[:, [columns.index(row) for row in smoother.chart.rows]]
    return np.where(np.isnan(run.x), np.nan, errors)[1:]


def correlations(errors: np.ndarray, signal: np.ndarray, lags: int) -> np.ndarray:
    """Return that of `errors` (T,) with a `signal` 0 to `lags` rows earlier. NaN is left out."""
    a, b = (np.nan_to_num(part - np.nanmean(part)) for part in (errors, signal))
    sums = np.array([a[lag:] @ b[: len(b) - lag] for lag in range(lags + 1)])
    return sums / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-300)


def predictability(errors: np.ndarray, x: np.ndarray, u: np.ndarray) -> float:
    """Test one-step `errors` (windows, T, channels) against what was known before each step.

    Returns how far the likelihood ratio lies above what chance gives. White errors give 0.
    `x` and `u` (windows, T, ·) are the rows at the steps' starts. NaN is left out.
    """
    known = np.nan_to_num(np.concatenate([x, u], 2))
    lags = min(LAGS, known.shape[1] // 4)
    known = (known - known.mean((0, 1))) / (known.std((0, 1)) + 1e-300)
    earlier = np.concatenate([np.roll(known, lag, 1) for lag in range(lags + 1)], 2)[:, lags:]
    now, errors = known[:, lags:], errors[:, lags:]
    pairs = list(combinations_with_replacement(range(now.shape[2]), 2))[:MOST_PRODUCTS]
    curved = np.concatenate([np.prod(now[..., pairs], 3), now**3, now[..., :1] ** 0], 2)
    excess = 0.0
    for causes in (earlier, curved):
        ratio, freedom = 0.0, 0
        for error in np.moveaxis(errors, 2, 0):
            seen = ~np.isnan(error)
            if seen.sum() > 3 * causes.shape[2] and error[seen].any():
                weights, _, rank, _ = np.linalg.lstsq(causes[seen], error[seen], 1e-8)
                rest = np.mean((error[seen] - causes[seen] @ weights) ** 2)
                ratio += (seen.sum() - rank / 2) * np.log(np.mean(error[seen] ** 2) / rest)
                freedom += int(rank)
        if not freedom:
            return np.inf
        excess = max(excess, ratio - freedom - SIGNIFICANT * (2 * freedom) ** 0.5)
    return excess
