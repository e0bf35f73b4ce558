"""Prediction bands: the errors that free runs made on held-out data, by history and horizon."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from physzoo.data.trajectories import checked_states, checked_times
from physzoo.dynamics.process import Process
from physzoo.errors import PhyszooError
from physzoo.estimation.prediction import predict

LEVELS = (0.5, 0.8, 0.9, 0.95, 0.99)  # that are calibrated; others are interpolated
SETTLED = 3.0  # radians of the fastest typical motion


class Band(NamedTuple):
    """Each is shaped like the result of `predict`. A channel never measured has NaN for bounds."""

    x: np.ndarray
    low: np.ndarray
    high: np.ndarray


def band(
    model: Process, t: ArrayLike, past: ArrayLike, u: ArrayLike | None = None, level: float = 0.9
) -> Band:
    """`model.predict`, and the bounds that should hold a share `level` of later measurements."""
    x, times = predict(model, t, past, u), checked_times(t)
    known = len(checked_states(model.system, past))
    widths = np.zeros((len(x), model.system.size))
    widths[known:] = half_widths(model, times[known:] - times[known - 1], known, level)
    widths = widths.reshape(len(x), *(1,) * len(model.system.sites), -1)
    return Band(x, x - widths, x + widths)


def half_widths(model: Process, ahead: np.ndarray, past: int, level: float) -> np.ndarray:
    """(len(ahead), channels), at the times `ahead` after the last of `past` measured rows."""
    if "bands" not in model.facts:
        raise PhyszooError("This model has no bands. Find them with calibrate(model, data).")
    if not LEVELS[0] <= level <= LEVELS[-1]:
        raise PhyszooError(f"level must lie from {LEVELS[0]} to {LEVELS[-1]}, not {level!r}.")
    found = model.facts["bands"]
    logs = np.log(np.array(found["widths"], float))  # (pasts, levels, times, channels)
    logs = _between(np.log(past), np.log(found["pasts"]), logs)
    logs = _between(_odds(level), _odds(np.array(LEVELS)), logs)
    times, wanted = np.log(found["times"]), np.log(ahead)
    widths = np.stack([np.interp(wanted, times, column) for column in logs.T], 1)
    # Past the longest horizon seen, errors grow as they last did, up to the size of the motion.
    earlier = max(len(times) - 4, 0)
    growth = (logs[-1] - logs[earlier]) / max(times[-1] - times[earlier], 1e-9)
    widths += np.maximum(wanted - times[-1], 0)[:, None] * growth.clip(0, 2)
    # Runs too short to show the motion show mostly noise, which hides how errors grow.
    frequency = max(float((model.scales.rate / model.scales.spread).max()), 1e-300)
    unseen = np.maximum(np.minimum(wanted, np.log(SETTLED / frequency)) - times[-1], 0)
    widths += unseen[:, None] * (1 - growth.clip(0, 1))
    ceiling = np.log(4 * level**2 * model.scales.spread.cpu().numpy())
    return np.exp(np.minimum(widths, np.maximum(ceiling, logs[-1])))


def _between(point: float | np.ndarray, grid: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Linear interpolation along the first axis."""
    weights = [np.interp(point, grid, unit) for unit in np.eye(len(grid))]
    return np.tensordot(weights, table, 1)


def _odds(level: float | np.ndarray) -> np.ndarray:
    return np.log(-np.log1p(-level))
