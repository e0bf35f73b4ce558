"""For a model that is exact in most steps: fits the few in which it is not.

A sample that is small enough to differentiate misses the steps in which some shape touches.
"""

import numpy as np
from torch import Tensor

from physzoo.budget import is_spent
from physzoo.fitting.physical_stages import (
    EXACT,
    FEWEST_POINTS,
    JACOBIAN_SECONDS,
    PhysicalStages,
    window_errors,
)
from physzoo.fitting.shooting import Shooting
from physzoo.fitting.validator import Snapshot

ROUNDS, ITERATIONS = 5, 4
TRIALS = np.linspace(-2.5, 2.5, 21)  # deviations of the prior


def is_nearly_exact(shooting: Shooting) -> bool:
    return not shooting.free_starts and bool(window_errors(shooting).median() < EXACT)


def mend_rare_steps(stages: PhysicalStages) -> None:
    model, random = stages.model, stages.random
    rows = random.permutation(stages.cutter.windows.starts())[: int(JACOBIAN_SECONDS / model.cost)]
    rows, count = np.sort(rows), FEWEST_POINTS // 3
    every, kept, hard = stages.shooting(1, rows), Snapshot.of(model, np.inf), rows[:0]
    for done in range(ROUNDS + 1):
        errors = _errors(every)
        cost, before = float(_cost(errors)), kept.score
        kept = Snapshot.of(model, cost) if cost < before else kept
        if errors.max() < EXACT or cost > 0.9 * before or done == ROUNDS or is_spent():
            break
        hard = np.union1d(hard, rows[errors.argsort()[-count:].cpu().numpy()])
        _scan_contacts(stages, stages.shooting(1, np.union1d(hard, random.choice(rows, count))))
        stages.solved(1, ITERATIONS, np.union1d(hard, random.choice(rows, 2 * count)))
    kept.restore(model)


def _scan_contacts(stages: PhysicalStages, shooting: Shooting) -> None:
    """A shape that sticks where it should slip gives no slope towards the right friction."""
    weights, errors = stages.core.weights, _errors(shooting)

    def under(place: int, value: float) -> Tensor:
        weights[place] = value
        return _errors(shooting)

    for place in np.flatnonzero(stages.active & stages.core.kinds.is_contact).tolist():
        given = float(weights[place])
        is_felt = (under(place, given - 1) - errors).abs() > EXACT / 10
        trials = TRIALS.tolist() * bool((errors[is_felt] > EXACT).any())
        errors = under(place, min([given, *trials], key=lambda value: _cost(under(place, value))))


def _errors(shooting: Shooting) -> Tensor:
    shooting.solve(0)
    return window_errors(shooting)


def _cost(errors: Tensor) -> float:
    return float(errors.clamp(max=1).mean())
