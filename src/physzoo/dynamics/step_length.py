"""The step that a caller asks of a model, and the parts that it is cut into."""

import math
from numbers import Real

import torch
from torch import Tensor

from physzoo.dynamics.process import Process
from physzoo.dynamics.state import State
from physzoo.errors import PhyszooError


def step_length(model: Process, dt: float | None) -> float:
    """`dt`, checked; or the step of the model's data."""
    if dt is None and "step" not in model.facts:
        raise PhyszooError("A model that was never fitted has no step of its own: give dt.")
    length = model.facts["step"] if dt is None else dt
    if not (isinstance(length, Real) and 0 < float(length) < math.inf):
        raise PhyszooError(f"dt must be a positive time, not {dt!r}.")
    return float(length)


@torch.no_grad()
def fewest_parts(
    model: Process, state: State, u: Tensor, length: float, most: int, tolerance: float
) -> int:
    """The fewest substeps of `length` that agree with `most`, within `tolerance` spreads."""
    reference = advanced(model, state, u, length, most).x
    for parts in (2**power for power in range((most - 1).bit_length())):
        errors = model.scales.error(advanced(model, state, u, length, parts).x, reference)
        if errors.abs().flatten(1).amax(1).nan_to_num(1).median() < tolerance:
            return parts
    return most


def advanced(
    model: Process,
    state: State,
    u: Tensor,
    length: float,
    parts: int,
    generator: torch.Generator | None = None,
) -> State:
    """The state after `length`, in equal parts. Unlike `step`, it can be traced."""
    dt = u.new_full((len(u),), length / parts)
    for _ in range(parts):
        state = model.advance(state, u, dt, generator)
    return state
