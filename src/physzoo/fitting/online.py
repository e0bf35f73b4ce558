"""Quick fits: a learning loop's refits, and the choice of how finely to integrate."""

import math

import numpy as np
from torch import Tensor

from physzoo.estimation.forecasts import pace
from physzoo.fitting.shooting import Shooting
from physzoo.fitting.stages import Stages
from physzoo.fitting.validator import Snapshot

CLEAN = 5e-6  # of the spread: a one-step error that a learning loop need not better
PHASE, SHORTEST, LONGEST = 4.0, 16, 64  # of a window: radians of the fastest motion; steps
MATCHED = 1e-4  # of the spread: an error that no other integration step could explain


def fit_quickly(stages: Stages, anchor: Tensor, is_warm: bool) -> Shooting:
    """Clean data are fitted exactly from a few points, and then need no more work."""
    facts = stages.model.facts
    fine = facts["longest_step"]
    if not (is_warm or stages.is_latent):
        facts["longest_step"] = whole_step(facts)
        stages.shooting(anchor, 1, 400).solve(25, 2e-2, enough=CLEAN)
    windows = [SHORTEST] if stages.is_latent else [1] * (not (is_warm and stages.is_filmed))
    if stages.is_filmed:  # the slopes of its rows mislead single steps
        longest = int(np.clip(PHASE / pace(stages.model), SHORTEST, LONGEST))
        windows += [longest // 3] * (not is_warm) + [longest]
    for steps in windows:
        shooting = stages.shooting(anchor, steps, 2000 if steps == 1 else 4000)
        shooting.solve(25, 2e-2, enough=CLEAN)
    try_step(shooting, fine, 0.8)
    return shooting


def whole_step(facts: dict) -> float:
    """The longest step that leaves the usual step of the data undivided."""
    return (
        facts["longest_step"]
        if "step_range" in facts
        else max(facts["longest_step"], facts["step"])
    )


def try_step(shooting: Shooting, length: float, share: float) -> None:
    """Integrate in steps of `length` instead, if that cuts the error to `share` of itself.

    Real motion is matched best by fine steps, and a simulator's by its own, however coarse.
    """
    model, error = shooting.model, shooting.error
    if 0.8 < length / model.facts["longest_step"] < 1.25 or error.max() < MATCHED:
        return
    kept = Snapshot.of(model, float(error.log().mean()))
    model.facts["longest_step"] = length
    if not shooting.solve(8, 2e-2).log().mean() < kept.score + math.log(share):
        kept.restore(model)
        shooting.solve(0)
