"""The steps by which a braking path is followed, for however long a stop takes.

They grow with the time that has passed, as far as the model stays accurate, so the cost grows with
the logarithm of the stopping time.
"""

import numpy as np
import torch

from physzoo.compile.kernel import Kernel
from physzoo.control.barriers import typical_states
from physzoo.control.observer import Observer, input_range
from physzoo.numerics.matrices import array

RESOLUTION = 16  # steps before each doubling, which miss the turning point by 0.1% of the way
MOST_STEPS, MOST_EAGER_STEPS = 2000, 250  # the second for a model that runs in torch
MOST_DOUBLINGS = 24  # of the step, which ends the search for a model that never settles
TOLERANCE, TRIAL_STEPS = 1e-3, 8  # in spreads, over that many of the longer steps


def strides(observer: Observer) -> np.ndarray:
    """The length of each step ahead, (steps,), in calls."""
    most = MOST_STEPS if isinstance(observer.stepper.kernel, Kernel) else MOST_EAGER_STEPS
    lengths = 2.0 ** (np.arange(most) // RESOLUTION - 1).clip(0, _accurate_doublings(observer))
    return lengths[lengths.cumsum() <= 2 * RESOLUTION * 2.0**MOST_DOUBLINGS]


@torch.no_grad()
def _accurate_doublings(observer: Observer) -> int:
    """How often a step can be doubled and still agree with two of half its length."""
    model = observer.model
    if "step_range" in model.facts or model.has_stops:
        return 0
    z = array(model.initial(typical_states(model, 1.0, 8)).flat())
    u = input_range(model)[np.arange(len(z)) % 2]
    start, spread = observer.physical(z), array(model.scales.spread)
    for doublings in range(MOST_DOUBLINGS):
        fine, coarse = (
            observer.physical(observer.ahead(z, u, np.full(steps, 2.0**doublings * length))[:, -1])
            for steps, length in ((2 * TRIAL_STEPS, 1), (TRIAL_STEPS, 2))
        )
        if not (np.abs(coarse - fine) <= TOLERANCE * (spread + np.abs(fine - start))).all():
            return doublings
    return MOST_DOUBLINGS
