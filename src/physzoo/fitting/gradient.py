"""The learner for large models: Adam on `model.loss`, over longer and longer windows."""

import math

import numpy as np

from physzoo.data.trajectories import Trajectories
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics
from physzoo.models.windows_loss import WindowLoss
from physzoo.numerics.adam import Plan, descend

# Single steps are cheap and teach the most, but only where a row holds the whole state.
MEASURED = Plan(((1, 0.75, 256), (4, 0.15, 64), (16, 0.1, 32)), updates=3000, rate=1e-2)
HIDDEN = Plan(((8, 0.5, 64), (32, 0.5, 32)), updates=1000, rate=1e-2)
QUICK_MEASURED = Plan(((1, 0.9, 256), (4, 0.1, 64)), updates=300, rate=5e-3)
QUICK_HIDDEN = Plan(((12, 1.0, 32),), updates=100, rate=6e-3)


def fit_gradient(
    model: Dynamics, data: Trajectories, fitting: FitOptions, plan: Plan | None = None
) -> None:
    problem = WindowLoss([model], [data], fitting)
    _, loss = descend(problem, fitting.applied_to(plan or _plan(model, data, fitting)))
    if math.isfinite(loss):
        model.facts["loss"] = loss


def _plan(model: Dynamics, data: Trajectories, fitting: FitOptions) -> Plan:
    has_gaps = np.mean([np.isnan(x).mean() for x in data.x]) > 0.2
    if model.memory or has_gaps:
        return QUICK_HIDDEN if fitting.quick else HIDDEN
    return QUICK_MEASURED if fitting.quick else MEASURED
