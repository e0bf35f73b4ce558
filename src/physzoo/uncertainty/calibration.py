"""What a fitted model needs in order to predict from noisy rows, and to say how far it errs."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from physzoo.data.sentinels import without_sentinels
from physzoo.data.trajectories import Trajectories
from physzoo.data.windows import padded
from physzoo.dynamics.stepper import Stepper
from physzoo.dynamics.threads import threads_for
from physzoo.estimation.forecasts import Forecasts, affordable, aligned, pace, spread_origins
from physzoo.estimation.history import SMOOTHED_STEPS, can_smooth
from physzoo.estimation.noise import tuned_levels
from physzoo.estimation.prediction import ranges
from physzoo.models.interface import Dynamics
from physzoo.uncertainty.bands import LEVELS

PASTS = (1, 10, 100)  # rows of history after which errors are measured
HALF_NORMAL = 0.755  # the deviation of the size of a normal error, over its mean
Trial = tuple[Stepper, Trajectories]  # a model, and runs on which to measure its errors
FAR = 10.0  # spreads; the width of a band whose free runs diverged


def calibrate(model: Dynamics, data: Trajectories) -> None:
    """Tune the state estimate and measure the bands, in place, on runs that were not fitted."""
    data = without_sentinels(aligned(model, data))[0].split_at_gaps()
    with threads_for(model):
        stepper = Stepper(model)
        tune_estimation(stepper, data)
        model.facts["bands"] = measured_bands([(stepper, data)], None)
    model.facts.setdefault("range", ranges(model, data))


def tune_estimation(stepper: Stepper, data: Trajectories, thorough: bool = True) -> None:
    model = stepper.model
    if can_smooth(model) and not model.facts.get("estimation", {}).get("fitted"):
        past = int(np.clip(8 / pace(model), 30, SMOOTHED_STEPS))
        count, steps = affordable(stepper, 40, int(np.clip(4 / pace(model), 8, 1000)))
        forecasts = Forecasts(model, data, spread_origins(data, count, past, steps), past, steps)
        model.facts["estimation"] = tuned_levels(stepper, forecasts, thorough and not model.cost)


@torch.no_grad()
def measured_bands(held: Sequence[Trial], fitted: Trial | None) -> dict[str, Any]:
    """`facts["bands"]`: quantiles of the size of free-run errors, in bins of the horizon.

    A few held-out runs may all be easy ones, so no band is narrower than the fitted runs ask for.
    """
    from scipy.optimize import isotonic_regression

    groups = [group for group in (held, [fitted] if fitted else []) if group]
    stepper, model = groups[0][0][0], groups[0][0][0].model
    rows = sum(group[0][1].rows for group in groups)
    step, spread = model.facts.get("step", 1.0), model.scales.spread.cpu().numpy()
    count, steps = affordable(stepper, 48, int(np.clip(300 / pace(model), 300, 2500)))
    edges = step * np.r_[0, 1.5 ** np.arange(1, 40)]
    histories = PASTS if can_smooth(model) else PASTS[:1]
    table = np.full((len(histories), len(LEVELS), len(edges) - 1, len(spread)), np.nan)
    for widths, past in zip(table, histories):
        samples: list[tuple[np.ndarray, np.ndarray]] = []
        for group in groups:
            found, bins = list[np.ndarray](), list[np.ndarray]()
            for own, part in group:
                each = max(count // (1 + len(samples)) // len(group), count // 3)
                origins = spread_origins(part, each, past, steps // 4)
                forecasts = Forecasts(own.model, part, origins, past, steps)
                units = own.model.scales.spread.cpu().numpy() / spread
                found.extend(np.minimum(np.abs(forecasts.errors(own)), FAR) * units)
                dt = forecasts.dt.cpu().numpy()
                bins.extend(np.where(dt > 0, np.searchsorted(edges, dt.cumsum(1)) - 1, -1))
            samples.append((padded(found, np.nan), padded(bins, -1)))
        for place in np.unique(np.concatenate([bins[bins >= 0] for _, bins in samples])):
            sizes = [
                errors[bins == place].reshape(-1, len(spread))
                for errors, bins in samples
                if (bins == place).any(1).mean() >= 0.2
            ]
            if sizes and (samples[0][1] == place).any(1).mean() >= 0.2:
                widths[:, place] = np.fmax(_quantiles(sizes[0]), _quantiles(np.concatenate(sizes)))
                apart = rows * step / edges[place + 1]
                with warnings.catch_warnings(action="ignore"):  # of channels never measured
                    widths[:, place] *= _allowance(samples, place, min(apart, count))
    places = np.flatnonzero(~np.isnan(table).all((0, 1, 3)))
    table, times = table[:, :, places], np.sqrt(np.maximum(edges[:-1], step / 1.5) * edges[1:])
    for index in np.ndindex(*table.shape[:2], len(spread)):
        line = table[index[0], index[1], :, index[2]]
        if (known := np.flatnonzero(~np.isnan(line))).size:
            rising = isotonic_regression(np.log(line[known] + 1e-12)).x
            line[:] = np.exp(np.interp(np.arange(len(line)), known, rising))
    widths = np.where(np.isnan(table), np.array(None), table * spread)
    return {
        "pasts": list(histories),
        "times": times[places].tolist(),
        "widths": widths.tolist(),
        "held_out": bool(held),
    }


def _allowance(samples: list[tuple[np.ndarray, np.ndarray]], place: int, runs: float) -> np.ndarray:
    """Student's widening, (levels, channels), for errors whose size few free runs have shown.

    It applies to the part that differs between free runs; noise is seen in every row.
    """
    from scipy.special import ndtri, stdtrit

    means = []
    for errors, bins in samples:
        steps = (bins == place).any(0)
        chosen = (bins[:, steps] == place).reshape(len(bins), -1, *(1,) * (errors.ndim - 2))
        own = np.where(chosen, errors[:, steps], np.nan)
        means.append(np.nanmean(own.reshape(len(own), -1, own.shape[-1]), 1))
    sizes = np.concatenate(means)
    varying = np.nan_to_num(np.nanstd(sizes, 0) / np.nanmean(sizes, 0) / HALF_NORMAL).clip(max=1)
    upper = (1 + np.array(LEVELS)[:, None]) / 2
    return 1 + varying * (stdtrit(max(runs, 3), upper) / ndtri(upper) - 1)


def _quantiles(errors: np.ndarray) -> np.ndarray:
    """(levels, channels), and NaN for a channel with no measurement."""
    columns = (column[~np.isnan(column)] for column in errors.T)
    nothing = np.full(len(LEVELS), np.nan)
    return np.stack([np.quantile(c, LEVELS) if len(c) else nothing for c in columns], 1)
