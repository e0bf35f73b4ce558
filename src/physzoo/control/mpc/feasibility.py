"""Finds constraints that no state and input can keep together, whatever the dynamics."""

import numpy as np
import torch
from torch import Tensor

from physzoo.control.mpc.objective import VIOLATED, ControlObjective
from physzoo.errors import PhyszooError
from physzoo.numerics.matrices import array

STARTS = 4  # of a local search, from the samples that come nearest


@torch.no_grad()
def refuse_contradictions(objective: ControlObjective) -> None:
    """Constraints that read a parameter with no value yet are left out."""
    (x, u, before, values), model = objective.samples, objective.model
    unset = model.tensor([value is None for value in objective.declared.values()])
    moved = objective.constraints(x, u, before, values + unset) - objective.constraints(
        *objective.samples
    )
    is_known, reach = array(moved.nan_to_num().abs().amax(0)) == 0, model.tensor(objective.reach)

    def shortfalls(x: Tensor, u: Tensor, before: Tensor) -> np.ndarray:
        found = array(objective.constraints(x, u, before, values[: len(x)]))
        return np.nan_to_num(found, nan=-1e3).clip(-1e6, 0) * is_known

    def residuals(point: np.ndarray, start: int) -> np.ndarray:
        moves, own, change = model.tensor(point[None]).split(
            [x.shape[-1], len(reach), len(reach)], 1
        )
        own = (u[start] + own * reach).clamp(*model.tensor(objective.bounds))
        here = model.geometry.retract(x[start : start + 1], moves * model.scales.spread)
        return shortfalls(here, own, objective.allowed(own + change * reach, own))[0]

    first = np.square(shortfalls(x, u, before)).sum(1)
    if first.min() == 0:
        return
    from scipy.optimize import least_squares

    ends, near = [], np.full(x.shape[-1] + 2 * len(reach), 0.01)
    for start in first.argsort()[:STARTS]:
        ends.append(least_squares(residuals, near, diff_step=1e-3, args=[start]).fun)
        if ends[-1].min() > -VIOLATED:
            return
    lefts = zip(objective.labels, min(ends, key=np.linalg.norm))
    broken = " and ".join(dict.fromkeys(label for label, left in lefts if left < -VIOLATED))
    raise PhyszooError(
        "The constraints contradict each other: no state, with inputs within their limits, "
        f"keeps {broken}. Each must be zero or more where it is met."
    )
