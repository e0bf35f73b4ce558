"""Where shapes touch: each contact's depth, and how the joints move it in the contact's own axes.

Both classes return depths (batch, contacts) and motions (batch, contacts, 3, joints). The axes are
the normal and two directions across it. They are MuJoCo's, as friction turns with them.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import cross

from physzoo.models.rigid.mechanism import Frame, times

TINY = 1e-30  # above zero in single precision too


class OnPlanes(nn.Module):
    """Spheres that ride on bodies, against fixed planes."""

    offset: Tensor  # (points, 3) in its body
    axis: Tensor  # (points, 3): of the capsule that it ends, or zero
    corner: Tensor  # (points, 3): from the middle of the box that it is a corner of, or zero
    radius: Tensor
    plane: Tensor  # (points, 3, 3): the normal, and two directions along it
    level: Tensor  # the plane's, along its normal

    def __init__(self, points: list[dict[str, Any]]) -> None:
        super().__init__()
        self.bodies = [point["body"] for point in points]
        for key in ("offset", "axis", "corner", "radius", "plane", "level"):
            values = [point.get(key, [0.0] * 3) for point in points]
            self.register_buffer(key, torch.tensor(values), persistent=False)

    def forward(self, frames: list[Frame]) -> tuple[Tensor, Tensor]:
        rotation, position, axes = _carried(frames, self.bodies)
        center, normal = position + times(rotation, self.offset), self.plane[:, 0]
        depths = self.level + self.radius - _dot(center, normal)
        place = center - (self.radius - depths / 2)[..., None] * normal
        faces_away = _dot(times(rotation, self.corner), normal) > 0
        normal = normal.expand_as(center)
        along, is_lying = _unit(_across(times(rotation, self.axis), normal))
        directions = torch.stack([normal, along, cross(normal, along)], 2)
        directions = torch.where(is_lying[..., None], directions, self.plane)
        return torch.where(faces_away, -1 / TINY**0.25, depths), directions @ _moving(axes, place)


class Between(nn.Module):
    """Capsules against each other. A sphere is one of no length."""

    offset: Tensor  # (2, pairs, 3): its middle in its body
    axis: Tensor  # (2, pairs, 3): from there to one end
    radius: Tensor  # (2, pairs)

    def __init__(self, pairs: list[dict[str, Any]]) -> None:
        super().__init__()
        sides = [[pair["ends"][side] for pair in pairs] for side in (0, 1)]
        self.bodies = [[end["body"] for end in ends] for ends in sides]
        for key in ("offset", "axis", "radius"):
            values = [[end[key] for end in ends] for ends in sides]
            self.register_buffer(key, torch.tensor(values), persistent=False)

    def forward(self, frames: list[Frame]) -> tuple[Tensor, Tensor]:
        sides = [_carried(frames, bodies) for bodies in self.bodies]
        a, b = (at + times(turn, own) for (turn, at, _), own in zip(sides, self.offset))
        u, v = (times(turn, own) for (turn, _, _), own in zip(sides, self.axis))
        (uu, vv), uv = self.axis.square().sum(2) + TINY, _dot(u, v)
        ahead, behind = _dot(u, b - a), _dot(v, a - b)
        s = ((ahead * vv + behind * uv) / (uu * vv - uv * uv).clamp(min=TINY)).clamp(-1, 1)
        t = ((behind + s * uv) / vv).clamp(-1, 1)
        s = ((ahead + t * uv) / uu).clamp(-1, 1)
        a, b = a + s[..., None] * u, b + t[..., None] * v
        normal = _unit(b - a)[0]
        depths = self.radius.sum(0) - _dot(normal, b - a)
        place = a + (self.radius[0] - depths / 2)[..., None] * normal
        unit = torch.eye(3).to(normal)
        along = _unit(_across(torch.where(normal[..., 1:2].abs() < 0.5, unit[1], unit[2]), normal))[
            0
        ]
        directions = torch.stack([normal, along, cross(normal, along)], 2)
        return depths, directions @ _moving(sides[1][2] - sides[0][2], place)


def _carried(frames: list[Frame], bodies: list[int]) -> tuple[Tensor, ...]:
    """The rotation, position and axes of each of `bodies`, where -1 is the world."""
    rotation, position, axes = frames[0][:3]
    world = torch.eye(3).to(rotation).expand_as(rotation), *map(torch.zeros_like, (position, axes))
    chosen = [world if body < 0 else frames[body][:3] for body in bodies]
    return tuple(torch.stack(parts, 1) for parts in zip(*chosen))


def _moving(axes: Tensor, place: Tensor) -> Tensor:
    """The velocity (batch, contacts, 3, joints) that a unit speed of each joint gives `place`."""
    turning, moving = axes.unbind(3)
    return (moving + cross(turning, place[:, :, None].expand_as(turning))).mT


def _unit(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The vectors at unit length, and whether they had any."""
    squares = vectors.square().sum(-1, keepdim=True)
    return vectors / squares.clamp(min=TINY).sqrt(), squares > TINY


def _across(vectors: Tensor, normal: Tensor) -> Tensor:
    return vectors - normal * _dot(vectors, normal)[..., None]


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1)
