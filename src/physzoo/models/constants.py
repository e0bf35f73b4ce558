"""Named constants of equations, which a fit moves from their first guesses, within bounds."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from physzoo.errors import PhyszooError, unknown
from physzoo.system.channels import Scalar

Bounds = Mapping[str, tuple[float | None, float | None]]


class Constants(nn.Module):
    """A base for whatever evaluates equations: it calls `declare` once, when it is built."""

    starts: Tensor  # (2, constants): where each starts, and the size by which it moves

    def declare(
        self, guesses: Mapping[str, float], fixed: Mapping[str, float], bounds: Bounds, taken: Any
    ) -> None:
        """`taken` holds the names of the channels."""
        self._guessed, self._fixed = list(guesses), dict(fixed)
        for name in [*guesses, *fixed]:
            if name in taken or (name in guesses and name in fixed):
                raise PhyszooError(f"The name {name!r} is taken; give the constant another.")
        self._ranges = [Scalar(name, limits=bounds.get(name)).bounds for name in guesses]
        for (name, guess), (low, high) in zip(guesses.items(), self._ranges):
            if not low <= guess <= high:
                raise PhyszooError(f"The guess {name} = {guess:g} lies outside its bounds.")
        first = torch.tensor(list(guesses.values()))
        self.offsets = nn.Parameter(torch.zeros(len(first)))
        self.register_buffer("starts", torch.stack([first, first.abs().where(first != 0, 1)]))

    def constant_values(self) -> Tensor:
        # By sinh, a constant can change sign, and also grow by decades at little cost to the prior.
        free = self.starts[0] + 3 * self.starts[1] * self.offsets.sinh()
        return torch.stack(list(map(_reflected, free, self._ranges))) if len(free) else free

    def numbers(self, values: Tensor) -> dict[str, Tensor]:
        """Return the fixed numbers by name, and the fitted ones at `values`."""
        fixed = {name: values.new_tensor(value) for name, value in self._fixed.items()}
        return fixed | dict(zip(self._guessed, values.unbind()))

    def _load_from_state_dict(self, weights: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        weights.setdefault(prefix + "starts", self.starts)  # 0.2.0 started from the guesses
        super()._load_from_state_dict(weights, prefix, *rest)


def checked_bounds(bounds: Bounds | None, constants: Iterable[str]) -> dict[str, Any]:
    if not isinstance(bounds, Mapping | None):
        raise PhyszooError(f'bounds maps constants to ranges, as in {{"g": (0, 20)}}: {bounds!r}.')
    for name in set(bounds or ()) - set(constants):
        raise unknown("constant in bounds:", name, constants)
    return {name: Scalar(name, limits=ends).limits for name, ends in (bounds or {}).items()}


def _reflected(value: Tensor, ends: tuple[float, float]) -> Tensor:
    """A bound is a mirror. Held at it instead, a constant would have no slope to come back by."""
    low, high = ends
    if high - low < torch.inf:
        period = 2 * (high - low)
        value = value - period * ((value - low) / period).floor()
    elif low > -torch.inf:
        return torch.where(value < low, 2 * low - value, value)
    return torch.where(value > high, 2 * high - value, value) if high < torch.inf else value
