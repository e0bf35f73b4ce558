"""Whether a model's innovations are noise, or hold something that it could have predicted."""

from itertools import combinations_with_replacement

import numpy as np

LAGS, MOST_PRODUCTS = 8, 45
SIGNIFICANT = 4.0  # deviations of the likelihood ratio; a true model passes it once in thousands


def is_white(errors: np.ndarray, x: np.ndarray, u: np.ndarray) -> bool:
    """Test one-step `errors` (windows, T, channels) against what was known before each step.

    `x` and `u` (windows, T, ·) are the rows at the steps' starts. NaN is left out.
    """
    known = np.nan_to_num(np.concatenate([x, u], 2))
    lags = min(LAGS, known.shape[1] // 4)
    known = (known - known.mean((0, 1))) / (known.std((0, 1)) + 1e-300)
    earlier = np.concatenate([np.roll(known, lag, 1) for lag in range(lags + 1)], 2)[:, lags:]
    now, errors = known[:, lags:], errors[:, lags:]
    pairs = list(combinations_with_replacement(range(now.shape[2]), 2))[:MOST_PRODUCTS]
    curved = np.concatenate([np.prod(now[..., pairs], 3), now**3, now[..., :1] ** 0], 2)
    for causes in (earlier, curved):
        ratio, freedom = 0.0, 0
        for error in np.moveaxis(errors, 2, 0):
            seen = ~np.isnan(error)
            if seen.sum() > 3 * causes.shape[2] and error[seen].any():
                weights, _, rank, _ = np.linalg.lstsq(causes[seen], error[seen], 1e-8)
                rest = np.mean((error[seen] - causes[seen] @ weights) ** 2)
                ratio += (seen.sum() - rank / 2) * np.log(np.mean(error[seen] ** 2) / rest)
                freedom += int(rank)
        if not freedom or ratio > freedom + SIGNIFICANT * (2 * freedom) ** 0.5:
            return False
    return True
