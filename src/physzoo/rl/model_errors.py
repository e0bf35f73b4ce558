"""How far a model's free runs miss, in the terms that an agent decides by."""

import numpy as np
from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.stepper import stepper_for
from physzoo.estimation.forecasts import LOST, Forecasts, spread_origins
from physzoo.models.interface import Dynamics

ORIGINS, PAST = 128, 20


def relative_errors(
    model: Dynamics, data: Trajectories, steps: int, usual: Trajectories | None = None
) -> np.ndarray:
    """Return the error after each of up to `steps`, over that of assuming that nothing moves.

    It is the mean over the channels that do move, of a ratio of mean absolute errors. So it does
    not depend on a model's scales, and one impact does not outweigh all the rest. Where the `usual`
    runs move more, their motion counts, or a rest would make any error look large.
    """
    forecasts = _forecasts(model, data, steps)[0]
    errors = np.abs(forecasts.errors(stepper_for(model, ORIGINS * steps)))
    errors, moved = _means(np.minimum(errors, LOST)), _moved(model, data, steps)
    if usual is not None:
        typical = _moved(model, usual, steps)[: len(moved)]
        moved[: len(typical)] = np.maximum(moved[: len(typical)], typical)
    # A channel that seldom moves, such as a set point, counts for no more than its share.
    ratios = np.minimum(errors / np.maximum(moved, 1e-12), 2) * (moved > 0)
    return ratios.sum(1) / np.maximum((moved > 0).sum(1), 1)


def _forecasts(model: Dynamics, data: Trajectories, steps: int) -> tuple[Forecasts, Tensor]:
    """And the row that each begins at."""
    past = PAST if model.memory or model.lag or not data.measured.all() else 1
    origins = spread_origins(data, ORIGINS, past, steps)
    last = model.tensor(np.stack([data.x[run][row] for run, row in origins]))
    return Forecasts(model, data, origins, past, steps), last


def _moved(model: Dynamics, data: Trajectories, steps: int) -> np.ndarray:
    forecasts, last = _forecasts(model, data, steps)
    change = model.geometry.difference(last[:, None].expand_as(forecasts.x), forecasts.x)
    return _means((change / model.scales.spread).abs().numpy(force=True))


def _means(values: np.ndarray) -> np.ndarray:
    """From (origins, steps, *sites, channels) to (steps, channels); 0 where all are NaN."""
    axes = (0, *range(2, values.ndim - 1))
    return np.nansum(values, axes) / np.maximum((~np.isnan(values)).sum(axes), 1)
