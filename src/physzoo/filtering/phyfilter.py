"""The filter itself, on residuals from any source.

    estimate = H(s) residual        H = N / D        D = (s + ω)ⁿ

N is the lowest `terms` terms of D, so the error left is O(s^terms): one term follows a constant,
two a ramp. First order is the disturbance observer. The filter is n lags in a row, stepped exactly
for a residual held over each step, so it is stable for any sequence of steps. A step's gain is
O(h), which cancels the 1/h in a mean residual: no measurement is differentiated.
After Jia et al., npj Robotics (2026), doi:10.1038/s44182-026-00114-y.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from physzoo.compile.kernel import Eager, compiled
from physzoo.data.arrays import real_numbers
from physzoo.errors import PhyszooError

MAX_ORDER = 12


@dataclass(frozen=True)
class PhyFilter:
    """`bandwidth` is ω in radians per unit of time: one number, or one for each channel."""

    bandwidth: Any
    order: int = 2
    terms: int = 1

    def __post_init__(self) -> None:
        whole = isinstance(self.order, Integral) and isinstance(self.terms, Integral)
        if not (whole and 1 <= self.terms <= self.order <= MAX_ORDER):
            raise PhyszooError(
                f"A filter needs whole numbers with 1 <= terms <= order <= {MAX_ORDER}, not "
                f"terms={self.terms!r} and order={self.order!r}."
            )
        object.__setattr__(self, "bandwidth", positive(self.bandwidth, "bandwidth"))

    def run(self, residuals: ArrayLike, dt: ArrayLike) -> np.ndarray:
        """The estimate after each step, from rest: (T, channels), as `residuals` is.

        `dt` is a number or (T,). A NaN residual leaves its channel's estimate as it is.
        """
        values, lengths = held(residuals, dt)
        if np.size(self.bandwidth) not in (1, values.shape[1]):
            raise PhyszooError(f"bandwidth needs 1 or {values.shape[1]} values, one a channel.")
        rows = torch.from_numpy(np.stack([values.T, (lengths * self.bandwidth).T], -1))
        stages = _kernel(self.order).scan(rows.new_zeros(len(rows), self.order), rows)
        return readout(stages, self.terms).numpy().T.reshape(np.shape(residuals))

    def step(
        self, stages: np.ndarray | None, residual: ArrayLike, dt: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """One update, for a running loop: the estimate, and the stages to pass in next time.

        `residual` is (..., channels). Start each episode with None for `stages`.
        """
        values = real_numbers(residual, "residual")
        if not 0 < dt < math.inf or np.size(self.bandwidth) not in (1, *values.shape[-1:]):
            raise PhyszooError("A step needs dt > 0, and one bandwidth or one for each channel.")
        known, rows = np.isfinite(values), np.empty((*values.shape, self.order + 2))
        rows[..., :-2] = 0.0 if stages is None else stages
        rows[..., -2], rows[..., -1] = np.where(known, values, 0.0), known * dt * self.bandwidth
        updated = _kernel(self.order)(torch.from_numpy(rows.reshape(-1, self.order + 2)))
        estimate = readout(updated, self.terms).numpy().reshape(values.shape)
        return estimate, updated.numpy().reshape(*values.shape, self.order)


def update(stages: Tensor, residual: Tensor, phase: Tensor) -> Tensor:
    """`stages` (..., order) after `residual` (...) was held for `phase` (...), which is ω h."""
    gap, phase = stages - residual[..., None], phase[..., None]
    weight = (-phase).exp()
    result = torch.addcmul(residual[..., None], weight, gap)
    for lag in range(1, stages.shape[-1]):
        weight = weight * phase / lag
        gap = torch.cat([torch.zeros_like(gap[..., :1]), gap[..., :-1]], -1)
        result = torch.addcmul(result, weight, gap)
    return result


def readout(stages: Tensor, terms: int) -> Tensor:
    """The estimate (...) that `stages` (..., order) hold."""
    order, estimate = stages.shape[-1], stages[..., -1]
    for power in range(1, terms):
        stages = stages[..., :-1] - stages[..., 1:]  # each lag's input less its output: times s/ω
        estimate = estimate + math.comb(order, power) * stages[..., -1]
    return estimate


def field_residuals(
    derivative: Callable[[np.ndarray, np.ndarray], ArrayLike],
    t: ArrayLike,
    x: ArrayLike,
    u: ArrayLike,
) -> np.ndarray:
    """What the vector field `derivative(x, u)` misses on average over each step, (T - 1, n).

    `x` is (T, n), with angles unwrapped, and `u` (T, inputs) is held over each step.
    """
    rows = real_numbers(x, "x")
    inputs = real_numbers(u, "u")[: len(rows) - 1]
    modelled = np.add(derivative(rows[:-1], inputs), derivative(rows[1:], inputs)) / 2
    return np.diff(rows, axis=0) / np.diff(real_numbers(t, "t"))[:, None] - modelled


def held(residuals: ArrayLike, dt: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Residuals (T, channels) and how long each counts; one that is NaN counts for no time."""
    values = real_numbers(residuals, "residuals")
    lengths = np.reshape(positive(dt, "dt"), (-1, 1))
    if not values.ndim or not values.size or len(lengths) not in (1, len(values)):
        raise PhyszooError(
            f"Residuals must be shaped (steps, channels), with one dt or one a step; these are "
            f"{values.shape} with {len(lengths)}."
        )
    values = values.reshape(len(values), -1)
    known = np.isfinite(values)
    return np.where(known, values, 0.0), known * lengths


def positive(values: Any, name: str) -> Any:
    """`values` as a float or a list of floats."""
    try:
        numbers = real_numbers(values, "values")
    except (TypeError, ValueError):
        numbers = np.array(np.nan)
    if numbers.ndim > 1 or not numbers.size or not ((numbers > 0) & (numbers < np.inf)).all():
        raise PhyszooError(f"{name} must be positive and finite, not {values!r}.")
    return numbers.tolist()


@cache
def _kernel(order: int) -> Eager:
    example = torch.ones(1, order + 2, dtype=torch.float64)
    return compiled(lambda row: update(row[:, :order], row[:, -2], row[:, -1]), example)
