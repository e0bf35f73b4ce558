"""The mass matrix, bias forces and energy of a tree of rigid bodies, in world coordinates.

Featherstone, "Rigid Body Dynamics Algorithms" (2008).
"""

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.linalg import cross

from physzoo.models.rigid.inertias import Inertials, moved, sizes

if TYPE_CHECKING:
    from physzoo.models.rigid.tree import Tree


class Frame(NamedTuple):
    """Motions are (angular, linear at the origin). Rows of joints that do not carry it are zero."""

    rotation: Tensor  # (batch, 3, 3)
    position: Tensor  # (batch, 3)
    axes: Tensor  # (batch, joints, 2, 3) the motion that a unit speed of each joint gives
    velocity: Tensor  # (batch, 2, 3)
    drift: Tensor  # (batch, 2, 3) the acceleration when no joint accelerates, gravity included


class Mechanism(nn.Module):
    """The parameters are offsets from the tree's values, and every choice of them is physical."""

    position: Tensor
    rotation: Tensor
    mass: Tensor
    center: Tensor
    root: Tensor
    axis: Tensor
    anchor: Tensor
    zero: Tensor
    gravity: Tensor

    def __init__(self, tree: "Tree", learn: Collection[str]) -> None:
        super().__init__()
        bodies, self.joints = tree["bodies"], tree["joints"]
        self.parents = [body["parent"] for body in bodies]
        columns = {
            key: [body[key] for body in bodies]
            for key in ("position", "rotation", "mass", "center", "root")
        }
        columns |= {
            key: [joint[key] for joint in self.joints] for key in ("axis", "anchor", "zero")
        }
        for name, values in (columns | {"gravity": tree["gravity"]}).items():
            self.register_buffer(name, torch.tensor(values), persistent=False)
        self.length = float(sizes(Inertials(self.mass, self.center, self.root)).max()) or 1.0
        count, inertia = len(bodies), "inertia" in learn
        self.log_mass = nn.Parameter(torch.zeros(count), inertia)
        self.center_offset = nn.Parameter(torch.zeros(count, 3), inertia)
        self.root_offset = nn.Parameter(torch.zeros(count, 3, 3), inertia)
        self.position_offset = nn.Parameter(torch.zeros(count, 3), "lengths" in learn)
        # A slide's axis may stretch and reverse: that is its unit, and which way it counts.
        self.stretch = nn.Parameter(torch.zeros(len(self.joints)), "lengths" in learn)

    def inertias(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each body's mass, centre of mass, and inertia (3, 3) about it, in the body's frame."""
        given = Inertials(self.mass, self.center, self.root)
        offsets = Inertials(self.log_mass, self.center_offset, self.root_offset)
        return moved(given, offsets, self.mass.new_tensor([self.length]))

    def positions(self) -> Tensor:
        return self.position + self.length * self.position_offset

    def forward(self, frames: list[Frame]) -> tuple[Tensor, Tensor, Tensor]:
        """M (batch, joints, joints) and b (batch, joints) of M v' + b = force; the potential."""
        bias = torch.zeros_like(frames[0].axes[:, :, 0, 0])
        matrix, potential = torch.diag_embed(bias), bias[:, 0]
        for frame, mass, offset, own in zip(frames, *self.inertias()):
            center = frame.position + frame.rotation @ offset
            inertia = frame.rotation @ own @ frame.rotation.mT
            turning, spin = frame.axes[:, :, 0], frame.velocity[:, 0]
            moving = frame.axes[:, :, 1] + cross(turning, center[:, None].expand_as(turning))
            speed = frame.velocity[:, 1] + cross(spin, center)
            acceleration = frame.drift[:, 1] + cross(frame.drift[:, 0], center) + cross(spin, speed)
            torque = times(inertia, frame.drift[:, 0]) + cross(spin, times(inertia, spin))
            matrix = matrix + mass * (moving @ moving.mT) + turning @ inertia @ turning.mT
            bias = bias + mass * times(moving, acceleration) + times(turning, torque)
            potential = potential - mass * (center @ self.gravity)
        return matrix, bias, potential

    def frames(self, q: Tensor, v: Tensor) -> list[Frame]:
        """One for each body."""
        batch, still = len(q), q.new_zeros(len(q), 2, 3)
        lifted = torch.stack([0 * self.gravity, -self.gravity]).expand_as(still)
        upright = torch.eye(3).to(q).expand(batch, 3, 3)
        frames = {-1: Frame(upright, still[:, 0], q.new_zeros(*q.shape, 2, 3), still, lifted)}
        for body, (parent, shift) in enumerate(zip(self.parents, self.positions())):
            above = frames[parent]
            frame = above._replace(
                rotation=above.rotation @ self.rotation[body],
                position=above.position + above.rotation @ shift,
            )
            for index, joint in enumerate(self.joints):
                if joint["body"] == body:
                    frame = self._moved(frame, index, q[:, index] - self.zero[index], v[:, index])
            frames[body] = frame
        return list(frames.values())[1:]

    def _moved(self, frame: Frame, joint: int, q: Tensor, v: Tensor) -> Frame:
        rotation, position, local = frame.rotation, frame.position, self.axis[joint]
        axis = rotation @ local
        if self.joints[joint]["hinge"]:
            anchor = position + rotation @ self.anchor[joint]
            along, unit = local[:, None] * local, torch.eye(3).to(q)
            about = q.new_tensor(np.cross(np.eye(3), self.joints[joint]["axis"]))
            angle = q[:, None, None]
            rotation = rotation @ (along + angle.cos() * (unit - along) + angle.sin() * about)
            position = anchor - rotation @ self.anchor[joint]
            motion = torch.stack([axis, cross(anchor, axis)], 1)
        else:
            axis = axis * (1 + 3 * self.stretch[joint])
            position = position + axis * q[:, None]
            motion = torch.stack([torch.zeros_like(axis), axis], 1)
        (spin, slide), added = frame.velocity.unbind(1), motion * v[:, None, None]
        change = cross(spin, added[:, 0]), cross(spin, added[:, 1]) + cross(slide, added[:, 0])
        axes = frame.axes.index_copy(1, q.new_tensor([joint], dtype=torch.long), motion[:, None])
        drift = frame.drift + torch.stack(change, 1)
        return Frame(rotation, position, axes, frame.velocity + added, drift)


def times(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix @ vector[..., None])[..., 0]
