"""Follows a running system with a model, one measurement at a time, in NumPy."""

import math
from numbers import Real

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from physzoo.dynamics.interface import Dynamics
from physzoo.dynamics.state import State
from physzoo.dynamics.stepper import Stepper
from physzoo.errors import PhyszooError
from physzoo.kernels.kernel import Eager, compiled


class Tracker:
    """A snapshot of `model`. States are flat, as `State.flat()` makes them."""

    def __init__(self, model: Dynamics, dt: float) -> None:
        if not (isinstance(dt, Real) and 0 < dt < math.inf):
            raise PhyszooError(f"dt, the time between two calls, must be positive, not {dt!r}.")
        system, scales = model.system, model.scales
        if not system.inputs:
            raise PhyszooError("This system has no inputs, so there is no action to correct.")
        self.model, self.dt, self.stepper = model, float(dt), Stepper(model)
        self.parts = int(model.substeps(model.tensor(np.float64(dt))))
        self.shape = (*system.sites, system.size)
        self.low, self.high = system.input_bounds
        half = (self.high - self.low) / 2
        self.input_scale = np.where(np.isfinite(half), half, array(scales.input_spread))
        self.expected: np.ndarray | None = None
        rest = scales.center.expand(1, *self.shape)
        with torch.no_grad():
            example = torch.cat([model.initial(rest).flat(), rest.flatten(1)], 1)
        is_small = system.domain is None
        self._observe = (
            compiled(self._observed, example) if is_small else Eager(self._observed, None)
        )

    def checked(self, x: ArrayLike, u: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The measurement, flat, and the action within its bounds."""
        system = self.model.system
        try:
            state = np.asarray(x, dtype=float).reshape(math.prod(self.shape))
            action = np.asarray(u, dtype=float).reshape(len(self.low))
        except (TypeError, ValueError):
            raise PhyszooError(
                f"Give one state shaped {self.shape} ({', '.join(system.names)}) and one action "
                f"({', '.join(system.input_names)}), as numbers."
            ) from None
        if np.isinf(state).any() or not np.isfinite(action).all():
            raise PhyszooError(f"The state {state} or the action {action} is not finite.")
        return state, self.clipped(action)

    def clipped(self, u: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(u, self.low), self.high)

    def probes(self, u: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
        """`u`, then `u` with each input nudged within its bounds; and the nudges, in scales."""
        nudges = np.where(u + share * self.input_scale > self.high, -share, share)
        return np.vstack([u, u + np.diag(nudges * self.input_scale)]), nudges

    @torch.no_grad()
    def observe(self, x: np.ndarray) -> np.ndarray:
        """The state, having taken in `x`. It starts afresh if nothing finite was expected."""
        if self.expected is None or not np.isfinite(self.expected).all():
            return array(self.model.initial(self.model.tensor(x.reshape(1, *self.shape))).flat())[0]
        return array(self._observe(self.model.tensor(np.concatenate([self.expected, x])[None])))[0]

    def commit(self, z: np.ndarray, u: np.ndarray) -> None:
        """Note that `u` is applied in the state `z`."""
        self.expected = self.ahead(z, u[None])[0, 0]

    def ahead(self, z: np.ndarray, u: np.ndarray, steps: int = 1) -> np.ndarray:
        """The states (batch, steps, size) from `z` (size,) or (batch, size), with `u` held."""
        start = np.empty((len(u), z.shape[-1]))
        sequence = np.empty((len(u), steps * self.parts, u.shape[1] + 1))
        start[:], sequence[..., :-1], sequence[..., -1] = z, u[:, None], self.dt / self.parts
        states = self.stepper.kernel.scan(self.model.tensor(start), self.model.tensor(sequence))
        return array(states)[:, self.parts - 1 :: self.parts]

    def physical(self, z: np.ndarray) -> np.ndarray:
        """`x` (..., *sites, channels) of flat states (..., size)."""
        return z[..., : math.prod(self.shape)].reshape(*z.shape[:-1], *self.shape)

    def _observed(self, row: Tensor) -> Tensor:
        state = State.from_flat(row[:, : self.stepper.size], self.model.system)
        return self.model.observe(state, row[:, self.stepper.size :].reshape(state.x.shape)).flat()


def input_range(model: Dynamics) -> np.ndarray:
    """The inputs' bounds (2, inputs), with an open side at three spreads from the center."""
    center, spread = array(model.scales.input_center), array(model.scales.input_spread)
    bounds = model.system.input_bounds
    guess = np.clip(center + np.outer([-3, 3], spread), *bounds)
    return np.where(np.isfinite(bounds), bounds, guess)


def array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().numpy().astype(np.float64, copy=False)
