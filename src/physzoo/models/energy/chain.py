"""The mass matrix and potential of many joints, from weights that grow with their square.

M is that of a serial chain of rigid links, whose axes, offsets and inertias are all learned, plus a
constant. V is the chain's under a learned gravity, plus springs at the joints and between them.
Lynch and Park, "Modern Robotics" (2017), for the product of exponentials.
"""

import math
from itertools import combinations

import torch
from torch import Tensor, nn

from physzoo.numerics.matrices import triangle


class Links(nn.Module):
    """Each joint turns about its axis if it is among the `hinges`, and else slides along it.

    A link's mass and moments are the 4 by 4 matrix L Lᵀ, so every choice of weights is physical.
    """

    def __init__(self, hinges: list[bool]) -> None:
        super().__init__()
        self.hinges, joints = hinges, len(hinges)
        self.axes = nn.Parameter(torch.empty(joints, 3))
        self.offsets = nn.Parameter(torch.empty(joints - 1, 3))
        self.roots = nn.Parameter(torch.empty(joints, 10))  # of L: its diagonal, then the rest
        self.gravity = nn.Parameter(torch.empty(3))
        self.hang(torch.randn(joints, 3), 1.0)

    @torch.no_grad()
    def hang(self, axes: Tensor, mass: float) -> None:
        """Start from equal rods that hang down, a little off so that no symmetry holds them."""
        down = torch.tensor([0.0, 0.0, -1.0]) / len(axes)
        rod = torch.tensor([0.2, 0.2, 0.3, len(axes), 0, 0, 0, 0, 0, -0.5]) / len(axes)
        self.axes.copy_(axes + 0.05 * torch.randn(self.axes.shape))
        self.offsets.copy_(down + 0.05 * torch.randn(self.offsets.shape) / len(axes))
        self.roots.copy_(mass**0.5 * (rod + 0.03 * torch.randn(self.roots.shape) / len(axes)))
        self.gravity.copy_(down)

    def forward(self, q: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return M (batch, n, n) and b (batch, n) of M v' + b = force, and V (batch,)."""
        pose = torch.eye(3, 4).to(q).expand(len(q), 3, 4)
        velocity = drift = torch.zeros_like(pose)
        twists, moments, wrenches = [], [], []
        for joint, offset in enumerate([0 * self.gravity, *self.offsets]):
            pose, twist = self._moved(pose, joint, offset, q[:, joint])
            added = twist * v[:, joint, None, None]
            # The second derivative of the pose is `drift` times the pose.
            drift = drift + (2 * velocity + added)[..., :3] @ added
            velocity = velocity + added
            root = triangle(self.roots[joint, :4], self.roots[joint, 4:]).T
            points = torch.cat([pose @ root, root[3:].expand(len(q), 1, 4)], 1)
            twists.append(twist)
            moments.append(points @ points.mT)
            wrenches.append((drift - self.gravity[:, None] * torch.eye(4).to(q)[3]) @ moments[-1])
        for joint in reversed(range(1, len(twists))):  # each joint carries all the later links
            moments[joint - 1] = moments[joint - 1] + moments[joint]
            wrenches[joint - 1] = wrenches[joint - 1] + wrenches[joint]
        axes = torch.stack(twists, 1)
        momenta = _screw(axes @ torch.stack(moments, 1))
        screws = torch.cat([axes[..., [2, 0, 1], [1, 2, 0]], axes[..., 3]], -1)
        upper = screws @ momenta.mT
        mass = torch.where(torch.ones_like(upper[0]).triu() > 0, upper, upper.mT)
        bias = (screws * _screw(torch.stack(wrenches, 1))).sum(2)
        return mass, bias, -moments[0][:, :3, 3] @ self.gravity

    def _moved(self, pose: Tensor, joint: int, offset: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next link's pose, and the joint's twist in the world; both (batch, 3, 4)."""
        rotation, axis = pose[..., :3], self.axes[joint]
        position = pose[..., 3] + rotation @ offset
        if self.hinges[joint]:
            axis = axis / axis.square().sum().sqrt()
            turning, along, angle = _cross(rotation @ axis), axis[:, None] * axis, q[:, None, None]
            across = angle.cos() * (torch.eye(3).to(q) - along) + angle.sin() * _cross(axis)
            rotation, sliding = rotation @ (along + across), -turning @ position[..., None]
        else:
            turning, sliding = torch.zeros_like(rotation), (rotation @ axis)[..., None]
            position = position + sliding[..., 0] * q[:, None]
        return torch.cat([rotation, position[..., None]], 2), torch.cat([turning, sliding], 2)


class Springs(nn.Module):
    """A potential of each coordinate and of the difference of each two, periodic in the angles.

    All have a linear spring. Single joints and neighbours also have a cubic one, and a sine and a
    cosine if they are angles, or else a constant and a quadratic force.
    """

    pairs: Tensor
    turns: Tensor

    def __init__(self, hinges: list[bool]) -> None:
        super().__init__()
        unit = torch.eye(len(hinges))
        ends = [(i, j) for i, j in combinations(range(len(unit)), 2) if hinges[i] == hinges[j]]
        ends.sort(key=lambda pair: pair[1] - pair[0])
        pairs = torch.stack([*unit, *(unit[i] - unit[j] for i, j in ends)])
        turns = torch.tensor(hinges + [hinges[i] for i, _ in ends])
        self.register_buffer("pairs", pairs, persistent=False)
        self.register_buffer("turns", turns, persistent=False)
        self.rest = nn.Parameter(torch.zeros(len(unit)))
        self.stiffness = nn.Parameter(torch.zeros(len(pairs)))
        self.shapes = nn.Parameter(torch.zeros(3, len(unit) + sum(j == i + 1 for i, j in ends)))

    def forward(self, q: Tensor) -> tuple[Tensor, Tensor]:
        """Return V (batch,) and its gradient (batch, n)."""
        gap, count = (q - self.rest) @ self.pairs.T, self.shapes.shape[1]
        gap = torch.where(self.turns, gap - math.tau * (gap / math.tau + 0.5).floor(), gap)
        near, turns, (first, second, cubic) = gap[:, :count], self.turns[:count], self.shapes
        cos, sin, square = near.cos(), near.sin(), near * near
        energy = torch.where(
            turns, first * sin - second * cos, (first + second * square / 3) * near
        )
        force = torch.where(turns, first * cos + second * sin, first + second * square)
        energy, force = energy + cubic * square * square / 4, force + cubic * square * near
        gradient = (self.stiffness * gap) @ self.pairs + force @ self.pairs[:count]
        return energy.sum(1) + (gap * gap) @ self.stiffness / 2, gradient


class Chain(nn.Module):
    """`absolute` rounds to 1 if angles are taken from one line, and to 0 if from the last link."""

    hinges: Tensor

    def __init__(self, hinges: list[bool]) -> None:
        super().__init__()
        joints = len(hinges)
        self.links, self.springs = Links(hinges), Springs(hinges)
        self.log_diagonal = nn.Parameter(torch.zeros(joints))
        self.lower = nn.Parameter(torch.zeros(joints * (joints - 1) // 2))
        self.absolute = nn.Parameter(torch.zeros(()))
        self.register_buffer("hinges", torch.tensor(hinges), persistent=False)

    def forward(self, q: Tensor, v: Tensor, relaxed: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Return M (batch, n, n) and b (batch, n) of M v' + b = force, and V (batch,).

        If `relaxed`, a hinge turns by its angle times the length of its axis, and `absolute` is not
        rounded. That is not periodic, but lets a fit pass smoothly from one chain to another.
        """
        follows = torch.diag((self.hinges[1:] & self.hinges[:-1]).to(q), -1)
        absolute = self.absolute if relaxed else (self.absolute > 0.5).to(q)
        gearing = torch.eye(len(follows)).to(q) - absolute * follows
        if relaxed:
            lengths = self.links.axes.square().sum(1).sqrt()
            gearing = torch.where(self.hinges, lengths, 1.0)[:, None] * gearing
        mass, bias, height = self.links(q @ gearing.T, v @ gearing.T)
        stored, pull = self.springs(q)
        root = triangle(self.log_diagonal.exp(), self.lower)
        return gearing.T @ mass @ gearing + root @ root.T, bias @ gearing + pull, height + stored


def _cross(w: Tensor) -> Tensor:
    """Return the matrix (..., 3, 3) of the cross product with `w` (..., 3)."""
    x, y, z = w.unbind(-1)
    zero = torch.zeros_like(x)
    return torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))


def _screw(wrench: Tensor) -> Tensor:
    """Return the torque and force (..., 6) of a sum of forces times points, (..., 3, 4)."""
    torque = wrench[..., [2, 0, 1], [1, 2, 0]] - wrench[..., [1, 2, 0], [2, 0, 1]]
    return torch.cat([torque, wrench[..., 3]], -1)
