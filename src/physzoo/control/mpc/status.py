"""What a predictive controller says of its last action, and what it has planned."""

from typing import NamedTuple

import numpy as np

# In C, a status is its place in this list.
STATUSES = {
    "solved": "the plan keeps every constraint",
    "infeasible": "no plan keeps them all, and this one violates them least",
    "unfinished": "the solver ran out of iterations, and goes on at the next call",
    "blind": "the row held no measurement, so the action rests on the model's prediction",
    "failed": "the model or the cost gave no number, so the last action is held",
}
SOLVED, INFEASIBLE, UNFINISHED, BLIND, FAILED = range(len(STATUSES))


class Prediction(NamedTuple):
    """The first state is the present estimate. Each input acts after the state in its row."""

    x: np.ndarray  # (stages, *sites, channels)
    u: np.ndarray  # (stages, inputs)
