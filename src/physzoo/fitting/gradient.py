"""The learner for large models: Adam on `model.loss`, over longer and longer windows."""

import math

import numpy as np

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.descent import Plan, WindowProblem, descend
from physzoo.dynamics.effort import Effort
from physzoo.dynamics.interface import Dynamics

# Single steps are cheap and teach the most, but only where a row holds the whole state.
MEASURED = Plan(((1, 0.75, 256), (4, 0.15, 64), (16, 0.1, 32)), updates=3000, rate=1e-2)
HIDDEN = Plan(((8, 0.5, 64), (32, 0.5, 32)), updates=1000, rate=1e-2)
QUICK_MEASURED = Plan(((1, 0.9, 256), (4, 0.1, 64)), updates=300, rate=5e-3)
QUICK_HIDDEN = Plan(((12, 1.0, 32),), updates=100, rate=6e-3)


def fit_gradient(
    model: Dynamics, data: Trajectories, effort: Effort, plan: Plan | None = None
) -> None:
    problem = WindowProblem([model], [data], effort)
    _, loss = descend(problem, plan or _plan(model, data, effort), effort)
    if math.isfinite(loss):
        model.facts["loss"] = loss


def _plan(model: Dynamics, data: Trajectories, effort: Effort) -> Plan:
    has_gaps = np.mean([np.isnan(x).mean() for x in data.x]) > 0.2
    if model.memory or has_gaps:
        return QUICK_HIDDEN if effort.quick else HIDDEN
    return QUICK_MEASURED if effort.quick else MEASURED
