"""Jacobians by finite differences, for NumPy and torch alike, in one call of the function."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor


def jacobian(
    function: Callable[[Any], Any], x: Any, steps: Any, *, central: bool = False
) -> tuple[Any, Any]:
    """Return `function` (..., m) at `x` (..., n), and its Jacobian (..., m, n).

    The function maps (..., points, n) to (..., points, m). `steps` is a number or (n,).
    """
    size = x.shape[-1]
    pattern = np.vstack([np.zeros(size), np.eye(size), *[-np.eye(size)] * central])
    if isinstance(x, Tensor):
        pattern = x.new_tensor(pattern)  # type: ignore[assignment]
        steps = steps if isinstance(steps, Tensor) else x.new_tensor(steps)
    values = function(x[..., None, :] + pattern * steps)
    here, ahead = values[..., :1, :], values[..., 1 : 1 + size, :]
    change = (ahead - values[..., 1 + size :, :]) / 2 if central else ahead - here
    return here[..., 0, :], change.swapaxes(-1, -2) / steps
