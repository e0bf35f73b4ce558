"""How a learner is asked to work."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from tqdm import tqdm

from physzoo.data.trajectories import Trajectories
from physzoo.numerics.adam import Plan

FINAL_RATE = 0.05  # of a plan's, for weights that have already settled


@dataclass(frozen=True)
class FitOptions:
    seed: int = 0
    progress: bool = False
    warm: bool = False  # the model has been fitted before, and starts from there
    quick: bool = False  # one of many refits in a learning loop, which needs only short horizons
    filmed: bool = False  # a camera's errors follow the pose, so no smoothing takes them out
    final: bool = False  # just fitted on most of these runs, it now takes in the rest, briefly
    held_out: Trajectories | None = None  # runs to stop early by, which are not to be fitted
    review: Callable[[float], None] | None = None  # is told a first score, and may raise to stop
    lead: float | None = None  # the user's; None leaves it to the data
    finds_delay: bool = False  # whether the learner may leave one in `facts["found_delay"]`
    tick: Callable[[], object] = tuple  # is told of each stage of a search
    cores: int = field(default_factory=lambda: torch.get_num_threads())  # for fits side by side
    penalties: tuple[Any, ...] = ()  # soft constraints, each with `bind(model, data)`
    devices: int = 1  # processes or GPUs that share each batch of the gradient learner
    updates: int | None = None  # of the gradient learner, in place of its own choice
    redraw: Callable[[Any], Trajectories] | None = None  # another sample of data that are streamed
    learn: Callable[..., None] | None = (
        None  # `fitting.learning.learn`, for a model built on another
    )

    def bar(self, total: int) -> tqdm:
        return tqdm(total=total, desc="fitting", disable=not self.progress, leave=False)

    def applied_to(self, plan: Plan) -> Plan:
        """Return a family's plan for Adam, with what these options change in it."""
        rate, updates = plan.rate * (FINAL_RATE if self.final else 1), self.updates or plan.updates
        given = {"seed": self.seed, "devices": self.devices, "progress": self.progress}
        return replace(plan, rate=rate, updates=updates, **given)  # type: ignore[arg-type]
