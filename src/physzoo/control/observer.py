"""Follows a running system with a model, one measurement at a time, in NumPy."""

import math
from collections.abc import Callable
from numbers import Real

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from physzoo.compile.kernel import MAX_OPERATIONS, Eager, compiled
from physzoo.data.arrays import by_label
from physzoo.dynamics.state import State
from physzoo.dynamics.stepper import Stepper
from physzoo.errors import PhyszooError
from physzoo.models.interface import Dynamics
from physzoo.numerics.matrices import array

PROBE = 0.02  # of an input's scale: the nudge that shows its effect


class Observer:
    """A snapshot of `model`. States are flat, as `State.flat()` makes them."""

    def __init__(self, model: Dynamics, dt: float) -> None:
        if not (isinstance(dt, float | Real) and 0 < dt < math.inf):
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
        self._rest = scales.center.expand(1, *self.shape)
        self._observe = self.kernel(self._observed, self._rest.flatten(1))

    def kernel(self, function: Callable[[State, Tensor], Tensor], example: Tensor) -> Eager:
        """`function` of a state and of values like `example` (1, n), on the two side by side."""
        system, size = self.model.system, self.stepper.size

        def flat(row: Tensor) -> Tensor:
            return function(State.from_flat(row[:, :size], system), row[:, size:])

        if system.domain is not None:
            return Eager(torch.no_grad()(flat), None)
        with torch.no_grad():
            row = torch.cat([self.model.initial(self._rest).flat(), example], 1)
        return compiled(torch.no_grad()(flat), row, limit=MAX_OPERATIONS * (1 + len(self.low)))

    def checked(self, x: ArrayLike, u: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The measurement and the action, flat."""
        system = self.model.system
        x, u = by_label(x, system.names, "The state"), by_label(u, system.input_names, "The action")
        try:
            state, action = x.reshape(math.prod(self.shape)), u.reshape(len(self.low))
        except ValueError:
            raise PhyszooError(
                f"Give one state shaped {self.shape} ({', '.join(system.names)}) and one action "
                f"({', '.join(system.input_names)}), as numbers."
            ) from None
        if np.isinf(state).any() or not np.isfinite(action).all():
            raise PhyszooError(f"The state {state} or the action {action} is not finite.")
        return state, action

    def clipped(self, u: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(u, self.low), self.high)

    def nudges(self, u: np.ndarray, share: float) -> np.ndarray:
        """Return a `share` of each input's scale, with the sign that keeps `u` within bounds."""
        return np.where(u + share * self.input_scale > self.high, -share, share) * self.input_scale

    @torch.no_grad()
    def observe(self, x: np.ndarray) -> np.ndarray:
        """The state, having taken in `x`. It starts afresh if nothing finite was expected."""
        if self.expected is None or not np.isfinite(self.expected).all():
            return array(self.model.initial(self.model.tensor(x.reshape(1, *self.shape))).flat())[0]
        return array(self._observe(self.model.tensor(np.concatenate([self.expected, x])[None])))[0]

    def commit(self, z: np.ndarray, u: np.ndarray) -> None:
        """Note that `u` is applied in the state `z`."""
        self.expected, self._committed = self.ahead(z, u[None])[0, 0], (z, u)

    def replace_action(self, u: ArrayLike) -> None:
        if self.expected is None:
            raise PhyszooError("No action has been given yet in this episode.")
        z, earlier = self._committed
        action = self.checked(np.zeros(self.shape), u)[1]
        if (action != earlier).any():
            self.commit(z, action)

    def ahead(self, z: np.ndarray, u: np.ndarray, strides: ArrayLike = (1,)) -> np.ndarray:
        """The states (batch, steps, size) from `z` (size,) or (batch, size), with `u` held.

        `strides` (steps,) holds the length of each step, in calls.
        """
        lengths = np.repeat(strides, self.parts) * (self.dt / self.parts)
        start = np.empty((len(u), z.shape[-1]))
        sequence = np.empty((len(u), len(lengths), u.shape[1] + 1))
        start[:], sequence[..., :-1], sequence[..., -1] = z, u[:, None], lengths
        states = self.stepper.kernel.scan(self.model.tensor(start), self.model.tensor(sequence))
        return array(states)[:, self.parts - 1 :: self.parts]

    def physical(self, z: np.ndarray) -> np.ndarray:
        """`x` (..., *sites, channels) of flat states (..., size)."""
        return z[..., : math.prod(self.shape)].reshape(*z.shape[:-1], *self.shape)

    def _observed(self, state: State, x: Tensor) -> Tensor:
        return self.model.observe(state, x.reshape(state.x.shape)).flat()


def input_range(model: Dynamics) -> np.ndarray:
    """The inputs' bounds (2, inputs), with an open side at three spreads from the center."""
    center, spread = array(model.scales.input_center), array(model.scales.input_spread)
    bounds = model.system.input_bounds
    guess = np.clip(center + np.outer([-3, 3], spread), *bounds)
    return np.where(np.isfinite(bounds), bounds, guess)
