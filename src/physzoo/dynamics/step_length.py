"""The step that a caller asks of a model."""

import math
from numbers import Real

from physzoo.dynamics.process import Process
from physzoo.errors import PhyszooError


def step_length(model: Process, dt: float | None) -> float:
    """`dt`, checked; or the step of the model's data."""
    if dt is None and "step" not in model.facts:
        raise PhyszooError("A model that was never fitted has no step of its own: give dt.")
    length = model.facts["step"] if dt is None else dt
    if not (isinstance(length, Real) and 0 < float(length) < math.inf):
        raise PhyszooError(f"dt must be a positive time, not {dt!r}.")
    return float(length)
