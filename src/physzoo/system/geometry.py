"""Arithmetic on states that honours angles and quaternions.

A tangent vector has the columns of a state. For a quaternion, its last three hold a rotation vector
in the body's frame, in radians, and its first is zero.
"""

import math

import torch
from torch import Tensor, nn

from physzoo.system.channels import Angle, Quaternion, Scalar, Velocity
from physzoo.system.system import System


class Geometry(nn.Module):
    """All methods take and return tensors shaped `(..., channels)`."""

    angles: Tensor
    others: Tensor
    is_angle: Tensor

    def __init__(self, system: System) -> None:
        super().__init__()
        angles, self.bodies = system.indices(Angle), system.bodies
        turning = [start + part for start, _ in self.bodies for part in range(4)]
        others = [i for i in range(system.size) if i not in angles + turning]
        self.quaternions = system.indices(Quaternion)[::4]
        # Of each body whose linear velocity stands before its angular one, as MuJoCo has them.
        self.travels = [
            (start, spin - 3)
            for start, spin in self.bodies
            if spin >= 3
            and all(isinstance(c, Velocity | Scalar) for c in system.columns[spin - 3 : spin])
        ]
        self.positions = {rate: own for own, rate in zip(*system.pairs(Velocity))}
        self.tangent = [i for i in range(system.size) if i not in self.quaternions]
        # The column that each entry of `embed` reads.
        self.sources = others + 2 * angles + [start for start, _ in self.bodies for _ in range(9)]
        self.embedded_size = len(self.sources)
        for name, columns in (("angles", angles), ("others", others)):
            self.register_buffer(name, torch.tensor(columns, dtype=torch.long), persistent=False)
        is_angle = torch.tensor([i in angles for i in range(system.size)])
        self.register_buffer("is_angle", is_angle, persistent=False)

    def embed(self, x: Tensor, scaled: Tensor) -> Tensor:
        """Return the other channels of `scaled`, the angles' cosines and sines, and `rotations`."""
        if not (len(self.angles) or self.bodies):
            return scaled
        angles, others = x.index_select(-1, self.angles), scaled.index_select(-1, self.others)
        return torch.cat([others, angles.cos(), angles.sin(), *self.rotations(x)], -1)

    def links(self, x: Tensor) -> list[Tensor]:
        """Return the cosines and the sines of the angles, and of their sums along a chain."""
        angles = x[:, self.angles]
        angles = torch.cat([angles, angles.cumsum(1)[:, 1:]], 1)
        return [angles.cos(), angles.sin()]

    def rotations(self, x: Tensor) -> list[Tensor]:
        """Return each body's rotation matrix as nine entries, which are the same for q and -q."""
        found = []
        for start, _ in self.bodies:
            w, a, b, c = x[..., start : start + 4].unbind(-1)
            halves = [
                *(0.5 - b * b - c * c, a * b - w * c, a * c + w * b),
                *(a * b + w * c, 0.5 - a * a - c * c, b * c - w * a),
                *(a * c - w * b, b * c + w * a, 0.5 - a * a - b * b),
            ]
            found.append(2 * torch.stack(halves, -1))
        return found

    def difference(self, a: Tensor, b: Tensor) -> Tensor:
        """Return `a - b` by the shortest way. NaN in one channel stays in that channel."""
        change = a - self.aligned(b, a)
        if not len(self.angles):
            return change
        turns = torch.floor(change / math.tau + 0.5)
        return torch.where(self.is_angle, change - math.tau * turns, change)

    def aligned(self, x: Tensor, like: Tensor) -> Tensor:
        """Return `x` with each quaternion given the sign that lies nearer to that in `like`."""
        for start in self.quaternions:
            part = x[..., start : start + 4]
            products = part * like[..., start : start + 4]
            opposed = torch.where(products.isnan(), 0, products).sum(-1, keepdim=True) < 0
            x = _with(x.expand(*opposed.shape[:-1], -1), start, torch.where(opposed, -part, part))
        return x

    def completed(self, row: Tensor, x: Tensor) -> Tensor:
        """Return a measurement with the values of `x` where it holds NaN."""
        return torch.where(row.isnan(), self.aligned(x, row), row)

    def minus(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the tangent vector at `b` that leads to `a`: the logarithm map."""
        change = self.difference(a, b)
        for start in self.quaternions:
            inverse = b[..., start : start + 4] * b.new_tensor([1, -1, -1, -1])
            w, axis = product(inverse, a[..., start : start + 4]).split([1, 3], -1)
            length = _length(axis)
            turn = torch.where(w < 0, -axis, axis) * (2 * torch.atan2(length, w.abs()) / length)
            change = _with(change, start, torch.cat([0 * w, turn], -1))
        return change

    def plus(self, x: Tensor, tangent: Tensor) -> Tensor:
        """Return `x` moved along a tangent vector: the exponential map."""
        moved = x + tangent
        for start in self.quaternions:
            turn = tangent[..., start + 1 : start + 4]
            moved = _with(moved, start, _turned_by(x[..., start : start + 4], turn))
        return moved

    def turned(self, before: Tensor, after: Tensor, dt: Tensor, lateness: float = 0.5) -> Tensor:
        """Return `after` with each body turned for `dt` at its angular velocity.

        That velocity is taken the share `lateness` of the way through the step.
        """
        for start, spin in self.bodies:
            turn = dt * before[..., spin : spin + 3].lerp(after[..., spin : spin + 3], lateness)
            after = _with(after, start, _turned_by(before[..., start : start + 4], turn))
        return self.normalised(after)

    def facing_forward(self, x: Tensor, start: int) -> Tensor:
        """Return `x` with the body at column `start` turned about z, until its own x points along
        the world's."""
        back = _heading_undone(quaternion := x[..., start : start + 4])
        if (first := dict(self.travels).get(start)) is not None:
            x = _with(x, first, rotated(back, x[..., first : first + 3]))
        return _with(x, start, product(back, quaternion))

    def along_heading(self, tangent: Tensor, x: Tensor, start: int) -> Tensor:
        """Return tangents (batch, channels) at `x`, turned as `facing_forward` turns the body."""
        if (first := dict(self.travels).get(start)) is None:
            return tangent
        back, rates = _heading_undone(x[:, start : start + 4]), [first, first + 1, first + 2]
        turned = tangent.clone()
        for columns in (rates, [self.positions[i] for i in rates if i in self.positions]):
            if len(columns) == 3:
                turned[:, columns] = rotated(back, tangent[:, columns])
        return turned

    def retract(self, x: Tensor, change: Tensor) -> Tensor:
        """Return `x + change`, with quaternions brought back to unit length."""
        return self.normalised(x + change)

    def normalised(self, x: Tensor) -> Tensor:
        for start in self.quaternions:
            part = x[..., start : start + 4]
            x = _with(x, start, part / _length(part))
        return x


def _heading_undone(quaternion: Tensor) -> Tensor:
    w, a, b, c = quaternion.unbind(-1)
    half = torch.atan2(a * b + w * c, 0.5 - b * b - c * c) / 2
    return torch.stack([half.cos(), 0 * half, 0 * half, -half.sin()], -1)


def product(a: Tensor, b: Tensor) -> Tensor:
    """Return Hamilton's product of two quaternions (..., 4)."""
    (w, x, y, z), (s, i, j, k) = a.unbind(-1), b.unbind(-1)
    parts = [
        w * s - x * i - y * j - z * k,
        w * i + x * s + y * k - z * j,
        w * j - x * k + y * s + z * i,
        w * k + x * j - y * i + z * s,
    ]
    return torch.stack(parts, -1)


def rotated(quaternion: Tensor, vector: Tensor, inverse: bool = False) -> Tensor:
    """Return a vector (..., 3) of the body's frame in the world's; with `inverse`, the reverse."""
    w, axis = quaternion.split([1, 3], -1)
    twice = 2 * torch.linalg.cross(axis, vector)
    return vector + (-w if inverse else w) * twice + torch.linalg.cross(axis, twice)


def _turned_by(quaternion: Tensor, turn: Tensor) -> Tensor:
    angle = _length(turn)
    return product(quaternion, torch.cat([(angle / 2).cos(), turn * (angle / 2).sin() / angle], -1))


def _length(vectors: Tensor) -> Tensor:
    return vectors.square().sum(-1, keepdim=True).clamp(min=1e-24).sqrt()


def _with(x: Tensor, start: int, part: Tensor) -> Tensor:
    return torch.cat([x[..., :start], part, x[..., start + part.shape[-1] :]], -1)
