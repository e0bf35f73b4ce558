"""One module for each target. `write` gives its files, and `opened` runs them in that target."""

from collections.abc import Callable
from typing import Any

import numpy as np

from physzoo.exports.routines import Routines

# (a routine's name, *its input vectors) -> its output vectors
Call = Callable[..., list[np.ndarray]]


def file_name(routine: str, extension: str) -> str:
    return f"{'model' if routine == 'step' else routine}.{extension}"


def described(routines: Routines) -> dict[str, Any]:
    """What a target with a fixed step must know beside its functions."""
    return {"dt": routines.dt, "system": routines.model.system.to_dict(), "origin": routines.origin}
