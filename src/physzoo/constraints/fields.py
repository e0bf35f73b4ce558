"""Constraints on a whole field: its boundary values and its total."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from physzoo.constraints.constraint import Constraint, numbers
from physzoo.errors import PhyszooError
from physzoo.system.domains import Grid
from physzoo.system.system import System

BISECTIONS = 60  # more than the 53 bits of a double


@dataclass(frozen=True)
class Boundary(Constraint):
    """`channel` equals `value` at `sites`: one number, one a site, or None to keep what was there.

    `sites` is a mask or a list of flat indices. By default it is the rim of a grid.
    """

    channel: str
    value: Any = None
    sites: Any = None

    def indices(self, system: System) -> np.ndarray:
        count = int(np.prod(system.sites))
        if self.sites is None:
            if not isinstance(system.domain, Grid) or all(system.domain.wraps):
                raise PhyszooError("Only a grid that is not periodic has a rim: give sites.")
            rim = np.ones(system.sites, bool)
            rim[tuple(slice(None) if w else slice(1, -1) for w in system.domain.wraps)] = False
            return np.flatnonzero(rim)
        sites = np.asarray(self.sites)
        if sites.dtype == bool and sites.shape == system.sites:
            sites = np.flatnonzero(sites)
        if sites.dtype.kind not in "iu" or sites.ndim != 1 or not len(sites):
            raise PhyszooError(f"sites must be a mask shaped {system.sites}, or a list of indices.")
        if not ((-count <= sites) & (sites < count)).all():
            raise PhyszooError(f"sites must lie among the domain's {count}.")
        return sites.astype(np.int64) % count


@dataclass(frozen=True)
class Conserved(Constraint):
    """The total of `channel` over the sites stays as it was, or at `mean` times the total weight.

    `weights` are the sites' volumes or masses; by default they are equal.
    """

    channel: str
    mean: float | None = None
    weights: Any = None


class FieldRules:
    """All that is asked of one channel of a field. Its methods take (batch, sites)."""

    def __init__(
        self, rules: Sequence[Boundary | Conserved], system: System, bounds: np.ndarray
    ) -> None:
        name, count = rules[0].channel, int(np.prod(system.sites))
        if system.domain is None:
            raise PhyszooError(
                f"{type(rules[0]).__name__} is for a grid or a graph. Use Invariant or Equality."
            )
        self.column = system.index(name)
        self.low, self.high = bounds[:, self.column]
        self.fixed, self.values = np.zeros(count, bool), np.full(count, np.nan)
        for rule in (rule for rule in rules if isinstance(rule, Boundary)):
            sites, values = rule.indices(system), np.array(np.nan)
            if rule.value is not None:
                values = numbers(rule.value, f"The boundary value of {name!r}", sites.shape)
            earlier = self.values[sites]
            if (np.abs(earlier - values) > 0).any():
                raise PhyszooError(f"Two boundaries give {name!r} different values at one site.")
            self.fixed[sites], self.values[sites] = (
                True,
                np.where(np.isnan(values), earlier, values),
            )
        totals = [rule for rule in rules if isinstance(rule, Conserved)]
        if len(totals) > 1:
            raise PhyszooError(f"Only one total of {name!r} can be conserved.")
        self.shares, self.mean = None, None
        for total in totals:
            given = 1.0 if total.weights is None else total.weights
            weights = numbers(given, f"The weights of {name!r}", system.sites, 1e-300).ravel()
            self.shares = weights / weights.sum()
            self.mean = None if total.mean is None else float(numbers(total.mean, "mean", ()))

    def nearest(self, x: Tensor, before: Tensor) -> Tensor:
        """Free sites shift by one amount, as far as their limits let them."""
        fixed, pinned = x.new_tensor(self.fixed, dtype=torch.bool), self._pinned(before)

        def placed(shift: Tensor | float) -> Tensor:
            return torch.where(fixed, pinned, (x + shift).clamp(self.low, self.high))

        if self.shares is None:
            return placed(0.0)
        shift = x.new_zeros(len(x), 1)
        if np.isfinite([self.low, self.high]).any():
            with torch.no_grad():
                width = x.abs().amax(1, keepdim=True) + pinned.abs().amax(1, keepdim=True)
                width = width + np.nan_to_num(np.abs([self.low, self.high]), posinf=0).max()
                width = (
                    (width + abs(self.mean or 0)) * 2 / max(self.shares[~self.fixed].sum(), 1e-9)
                )
                for _ in range(BISECTIONS):
                    width = width / 2
                    shift = shift + width * self._shortfall(placed(shift), before).sign()
        # With the sites that are at a limit known, the rest is linear: exact, and differentiable.
        field = placed(shift)
        free = ~fixed & (field > self.low) & (field < self.high)
        share = (free * x.new_tensor(self.shares)).sum(1, keepdim=True).clamp(min=1e-100)
        return (field + free * (self._shortfall(field, before) / share)).clamp(self.low, self.high)

    def violation(self, x: Tensor, before: Tensor) -> Tensor:
        """The largest error at the boundary or in the mean, (batch,)."""
        worst = ((x - self._pinned(before)).abs() * x.new_tensor(self.fixed)).amax(1)
        return (
            worst if self.shares is None else worst.maximum(self._shortfall(x, before)[:, 0].abs())
        )

    def _pinned(self, before: Tensor) -> Tensor:
        values = before.new_tensor(self.values)
        return torch.where(values.isnan(), before, values)

    def _shortfall(self, x: Tensor, before: Tensor) -> Tensor:
        wanted = before if self.mean is None else self.mean
        return ((wanted - x) @ x.new_tensor(self.shares))[:, None]
