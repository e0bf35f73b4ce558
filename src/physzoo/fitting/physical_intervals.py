"""Intervals for a description's parameters, and which of them a log determines."""

import numpy as np
import torch

from physzoo.fitting.ard import persistence
from physzoo.fitting.physical_stages import FAINT, PhysicalStages
from physzoo.numerics.matrices import Z95, array

DRAWS = 400  # of the weights, which carry their covariance to the physical values
FINEST = 1e-3  # spreads of noise; under less, the errors of differences would pass for evidence
WIDE = 100.0  # times the prior's variance: a prior that says next to nothing


def record_intervals(stages: PhysicalStages, steps: int) -> None:
    """By Laplace's approximation, in which errors that persist count as fewer rows.

    A parameter is undetermined if, with a prior that says next to nothing, its deviation would be
    over half of that of the description.
    """
    model, own, lateness = stages.core, stages.own, stages.lateness
    stages.active = ~model.kinds.is_switch
    shooting = stages.shooting(steps)
    shooting.prior = torch.zeros_like(shooting.prior)
    curvature = array(shooting.evidence(FINEST)) / persistence(shooting)
    strengths, axes = np.linalg.eigh(curvature)
    weights, random = array(model.weights), np.random.default_rng(0)
    root = axes / np.sqrt(strengths.clip(min=0) + 1)
    root[own][model.kinds.is_switch] = 0
    draws = random.standard_normal((DRAWS, len(root))) @ root.T
    values = np.array([model.values(weights + draw[own]) for draw in np.r_[draws, -draws]])
    low, high = np.quantile(values, [0.025, 0.975], 0)
    fitted = model.values(weights)
    ends = np.c_[np.minimum(low, fitted), np.maximum(high, fitted)].tolist()
    slopes = np.array(
        [model.values(weights + 1e-3 * unit) - fitted for unit in np.eye(len(weights))]
    ).T
    open_ = np.square(slopes @ (axes / np.sqrt(strengths.clip(min=0) + 1 / WIDE))[own]).sum(1)
    is_open = open_ > np.square(slopes).sum(1) / 4
    is_open &= ~model.kinds.is_switch
    model.facts["intervals"] = dict(zip(model.names, ends))
    model.facts["undetermined"] = [name for name, flag in zip(model.names, is_open) if flag]
    model.facts["unseen"] = [n for n, c in zip(model.names, curvature.diagonal()[own]) if c < FAINT]
    if lateness:
        reach = Z95 * float(np.linalg.norm(root[-1]))
        lateness.interval = lateness.rows - reach, lateness.rows + reach
