"""Constraints whose nearest point has a closed form."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from physzoo.constraints.constraint import Contact, Metric, Pointwise, named, numbers
from physzoo.errors import PhyszooError, unknown

SIDES = ("outside", "inside", "on")
TINY = 1e-150  # its square is still a double


@dataclass(frozen=True)
class Plane(Contact):
    """The point `channels` stays where  normal · point >= offset."""

    channels: Sequence[str]
    normal: Sequence[float]
    offset: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        numbers(self.offset, "A plane's offset", ())
        if not self._normal().any():
            raise PhyszooError("A plane's normal cannot be zero.")

    def columns(self, space: Metric) -> list[int]:
        return space.indices(named(self.channels))

    def value(self, x: Tensor, before: Tensor, space: Metric) -> Tensor:
        normal = self._normal()
        length = np.linalg.norm(normal)
        return x[:, self.columns(space)] @ x.new_tensor(normal / length) - self.offset / length

    def gradient(self, x: Tensor, space: Metric) -> Tensor:
        normal = self._normal()
        return x.new_tensor(normal / np.linalg.norm(normal)).expand(len(x), -1)

    def has_closed_form(self, space: Metric) -> bool:
        return True

    def nearest(self, x: Tensor, space: Metric) -> Tensor:
        normal = np.zeros(x.shape[1])
        normal[self.columns(space)] = self._normal()
        way = normal / space.weights
        depth = (self.offset - x @ x.new_tensor(normal)).relu()
        return torch.addcmul(x, depth[:, None], x.new_tensor(way / (way @ normal)))

    def _normal(self) -> np.ndarray:
        return numbers(self.normal, "A plane's normal", (len(named(self.channels)),))


@dataclass(frozen=True)
class Sphere(Contact):
    """The point `channels` stays "outside", "inside" or "on" a sphere; the last is a rod."""

    channels: Sequence[str]
    center: Sequence[float] | float
    radius: float
    side: str = "outside"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.side not in SIDES:
            raise unknown("side", self.side, SIDES)
        numbers(self.radius, "A sphere's radius", (), TINY)
        numbers(self.center, "A sphere's center", (len(named(self.channels)),))

    @property
    def equal(self) -> bool:
        return self.side == "on"

    def columns(self, space: Metric) -> list[int]:
        return space.indices(named(self.channels))

    def value(self, x: Tensor, before: Tensor, space: Metric) -> Tensor:
        gap = self._polar(x, space)[0][:, 0] - self.radius
        return -gap if self.side == "inside" else gap

    def gradient(self, x: Tensor, space: Metric) -> Tensor:
        outward = self._polar(x, space)[1]
        return -outward if self.side == "inside" else outward

    def has_closed_form(self, space: Metric) -> bool:
        return not np.ptp(space.weights[self.columns(space)])

    def nearest(self, x: Tensor, space: Metric) -> Tensor:
        distance, outward = self._polar(x, space)
        move = self.radius - distance
        if not self.equal:
            move = move.clamp(max=0) if self.side == "inside" else move.relu()
        return x + space.placed(move * outward, self.columns(space))

    def _polar(self, x: Tensor, space: Metric) -> tuple[Tensor, Tensor]:
        """The distance from the center, and the way out. At the center, that is the first axis."""
        offset = x[:, self.columns(space)] - x.new_tensor(np.asarray(self.center, dtype=float))
        offset = offset + x.new_tensor(1e-100 * np.eye(offset.shape[1])[0])
        distance = length(offset)
        return distance, offset / distance


@dataclass(frozen=True)
class FrictionCone(Pointwise):
    """Channels that hold a contact's impulse or force obey  |tangential| <= friction · normal."""

    normal: str
    tangential: Sequence[str]
    friction: float

    def __post_init__(self) -> None:
        numbers(self.friction, "A cone's friction", (), TINY)

    def columns(self, space: Metric) -> list[int]:
        return space.indices(named([self.normal, *named(self.tangential)]))

    def value(self, x: Tensor, before: Tensor, space: Metric) -> Tensor:
        first, *rest = self.columns(space)
        return self.friction * x[:, first] - length(x[:, rest])[:, 0]

    def implied(self) -> list[Pointwise]:
        sides = ((name, sign) for name in named(self.tangential) for sign in (-1, 1))
        return [Plane([self.normal, name], [self.friction, sign]) for name, sign in sides]

    def has_closed_form(self, space: Metric) -> bool:
        return not np.ptp(space.weights[self.columns(space)])

    def nearest(self, x: Tensor, space: Metric) -> Tensor:
        columns, friction = self.columns(space), self.friction
        impulse = x[:, columns]
        normal, size = impulse[:, :1], length(impulse[:, 1:])
        height = ((normal + friction * size) / (1 + friction**2)).relu()
        edge = torch.cat([height, impulse[:, 1:] * (friction * height / size)], 1)
        change = torch.where(size <= friction * normal, 0.0, edge - impulse)
        return x + space.placed(change, columns)


def length(vectors: Tensor) -> Tensor:
    """(batch, 1), never quite zero, so that it can be divided by and differentiated."""
    return (vectors.square().sum(1, keepdim=True) + TINY**2).sqrt()
