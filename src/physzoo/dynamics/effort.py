"""How a learner is asked to work."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from physzoo.data.trajectories import Trajectories


@dataclass(frozen=True)
class Effort:
    seed: int = 0
    progress: bool = False
    warm: bool = False  # the model has been fitted before, and starts from there
    quick: bool = False  # one of many refits in a learning loop, which needs only short horizons
    final: bool = False  # just fitted on most of these runs, it now takes in the rest, briefly
    held_out: Trajectories | None = None  # runs to stop early by, which are not to be fitted
    rival: float = math.inf  # the score of a model that this one is of use only if it beats
    penalties: tuple[Any, ...] = ()  # soft constraints, each with `bind(model, data)`
    devices: int = 1  # processes or GPUs that share each batch of the gradient learner
    updates: int | None = None  # of the gradient learner, in place of its own choice
    learn: Callable[..., None] | None = None  # `fitting.fit.learn`, for a model built on another

    def bar(self, total: int) -> tqdm:
        return tqdm(total=total, desc="fitting", disable=not self.progress, leave=False)
