"""How far to trust measurements and model when estimating a state: what forecasts best."""

import warnings
from typing import Any

import numpy as np
import torch

from physzoo.dynamics.stepper import Stepper
from physzoo.estimation.forecasts import Forecasts
from physzoo.estimation.history import MAX_UNKNOWNS, can_smooth, default_settings
from physzoo.estimation.smoother import Path
from physzoo.system.channels import Velocity

MEDIAN_SQUARE = 0.455  # of a normal deviate
GAIN = 0.99  # a change must lower the error to this share


@torch.no_grad()
def tuned_levels(stepper: Stepper, forecasts: Forecasts, thorough: bool = True) -> dict[str, Any]:
    """Settings for `facts["estimation"]`."""
    model, histories, size = stepper.model, forecasts.histories, stepper.model.system.size
    n = size + model.latent_states * (size + model.latent_states <= MAX_UNKNOWNS)
    settings = default_settings(model, n - size)
    followed = histories.followed(stepper)
    if followed.shape[1] < 3 or not can_smooth(model):
        return settings
    smoother, rows = histories.smoother(stepper, followed, n - size)
    each, last = torch.arange(len(rows)), histories.last - rows[:, 0]
    seen = ~smoother.batch.x.isnan().cpu().numpy()
    measured = seen.any((0, 1))
    noise = np.sqrt(np.mean(smoother.noise_seen() ** 2, 0))
    if seen[..., measured].mean() < 0.5:  # too sparse for noise to show in the steps
        noise = np.maximum(noise, 1e-2)
    levels = np.r_[np.where(measured, noise, noise.max()).clip(min=1e-6), settings["drift"]]

    def score(z: torch.Tensor) -> float:
        return forecasts.score(stepper, z)

    def tried(levels: np.ndarray) -> float:
        return score(smoother.one_step(path, levels[:size], levels[size:])[each, last])

    path = Path(smoother, smoother.solve(levels[:size], levels[size:])[0])
    lowest = tried(levels)
    # A model's own errors can hide the noise from its steps, but not from high differences.
    rough = np.diff((smoother.batch.x / model.scales.spread).cpu().numpy(), 4, 1) ** 2 / 70
    with warnings.catch_warnings(action="ignore"):  # of channels never measured
        rough = np.r_[np.sqrt(np.nanmedian(rough, (0, 1)) / MEDIAN_SQUARE), np.zeros(n)]
    if (rough > 3 * levels).any():
        other, first = np.fmax(levels, rough), path
        path = Path(smoother, smoother.solve(other[:size], other[size:])[0])
        if (error := tried(other)) < GAIN * lowest:
            levels, lowest = other, error
        else:
            path = first
    places = np.arange(size + n)
    groups = [places >= size]
    if thorough:
        coordinates = np.isin(places - size, model.system.pairs(Velocity)[0])
        singles = [places == column for column in np.flatnonzero(measured)[:8]]
        groups += [coordinates, places >= 2 * size, *singles, places >= size]
    for group in filter(np.any, groups):
        for factor in (0.2, 5.0):
            before = lowest
            for _ in range(5):
                trial = np.where(group, factor * levels, levels)
                if not (error := tried(trial)) < GAIN * lowest:
                    break
                levels, lowest = trial, error
            if lowest < before:
                break
    z, cost = smoother.solve(levels[:size], levels[size:])
    return {
        "noise": levels[:size].tolist(),
        "drift": levels[size:].tolist(),
        "cost": float(np.clip(np.nan_to_num(np.quantile(cost.clip(max=1e12), 0.9)), 1, 1e12)),
        "always": bool(score(z[each, last]) < 0.97 * score(histories.ends(followed))),
        "tuned": True,
    }
