"""Fits contact parameters to long free runs by an evolution strategy, which needs no slopes.

One bounce that comes out otherwise changes all that follows, so the error is rough at every small
scale and smooth only on the whole. Hansen, "The CMA Evolution Strategy: A Tutorial" (2016).
"""

from collections.abc import Callable

import numpy as np
import torch

from physzoo.budget import is_spent
from physzoo.estimation.forecasts import LOST, telling_channels
from physzoo.fitting.physical_stages import RUN_SECONDS, PhysicalStages
from physzoo.fitting.shooting import Shooting
from physzoo.numerics.matrices import array
from physzoo.system.channels import Angle, Position, Quaternion

GENERATIONS, MOST_WEIGHTS = 30, 20
DEVIATION = 0.7  # of the first generation, in those of the prior


def evolve_contacts(
    stages: PhysicalStages, shooting: Shooting, steps: int, tick: Callable[[], object]
) -> None:
    """Move those that `shooting` depends on most to the centre of the last generation. The best
    sample would be partly luck."""
    from cmaes import CMA

    model, weights, kinds = stages.model, stages.core.weights, stages.core.kinds
    evidence = stages.evidence(shooting) * (stages.active & kinds.is_contact)
    chosen = np.argsort(-evidence)[: min((evidence > 0).sum(), MOST_WEIGHTS)].copy()
    if len(chosen) < 2:
        return
    runs = stages.cutter.shooting(stages.anchor, steps, RUN_SECONDS / model.cost)
    telling = telling_channels(stages.data)
    # Distances count together, in their own unit, and so do angles.
    groups = [
        [i for i in model.system.indices(kind) if telling[i]]
        for kind in (Position, Angle, Quaternion)
    ]
    groups = list(filter(None, groups)) or np.argwhere(telling).tolist()

    def error(values: np.ndarray) -> float:
        weights[chosen] = model.tensor(np.where(kinds.is_absent[chosen], abs(values), values))
        errors = runs.errors(runs.starts).clamp(-LOST, LOST) * model.scales.spread
        sizes = torch.stack([errors[..., group].norm(dim=2).mean() for group in groups])
        prior = values @ values / 2 / runs.starts.numel()  # a run tells about as much as one state
        return float((sizes + 1e-12).log().mean()) + prior

    start = array(weights)[chosen]
    search = CMA(start.copy(), DEVIATION, seed=stages.fitting.seed % 2**32)
    for _ in range(GENERATIONS):
        if is_spent():
            break
        trials = [search.ask() for _ in range(search.population_size)]
        search.tell([(trial, error(trial)) for trial in trials])
        tick()
    error(min(start, search.mean, key=error))
