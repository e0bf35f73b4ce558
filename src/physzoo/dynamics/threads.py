"""How many threads a model is worth."""

import math
from contextlib import AbstractContextManager, nullcontext

from physzoo.dynamics.process import Process
from physzoo.runtime import one_thread

WIDE_LAYER, MANY_SITES = 60_000, 8192  # weights, and sites in a batch: from here on threads help


def is_small(model: Process, batch: int = 8) -> bool:
    """Whether its arrays are too small to be shared among threads."""
    if model.system.domain is not None:
        return batch * math.prod(model.system.sites) < MANY_SITES
    return all(weights.numel() < WIDE_LAYER for weights in model.parameters())


def threads_for(model: Process, batch: int = 8) -> AbstractContextManager[None]:
    """One thread for a small model. On a busy machine, more can make it fifty times slower."""
    return one_thread() if is_small(model, batch) else nullcontext()
