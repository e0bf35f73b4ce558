"""States and steps as a body itself would see them, which is all that its laws can depend on."""

import torch
from torch import Tensor

from physzoo.numerics.matrices import placed
from physzoo.system.channels import Angle, Position, Quaternion, Velocity
from physzoo.system.geometry import Geometry, rotated
from physzoo.system.system import System


class LocalFrame:
    """A free body's velocity is taken in its own frame, and a coordinate's step beside its rate.

    `groups` maps each name that the laws might not depend on to its places in `seen`: a position
    without limits, or a quaternion, which stands for its heading about the vertical.
    """

    def __init__(self, system: System, geometry: Geometry) -> None:
        self.geometry, self.pairs = geometry, system.pairs(Velocity)
        self.travels = geometry.travels
        self.turning = [i for i in system.indices(Angle) if not system.columns[i].limits]
        quaternions = system.indices(Quaternion)
        self.integrated, apart = self.pairs[0] + quaternions, self.turning + quaternions
        self.plain = [column for column in range(system.size) if column not in apart]
        self.groups = {
            system.names[column]: [self.plain.index(column)]
            for column in system.indices(Position)
            if not system.columns[column].limits
        }
        self.size = len(self.plain) + 2 * len(self.turning)
        for start, _ in system.bodies:  # the last row of a rotation is the vertical
            self.groups[system.columns[start].name] = list(range(self.size, self.size + 6))
            self.size += 9

    def seen(self, x: Tensor) -> Tensor:
        """From (batch, channels) to (batch, size)."""
        angles, plain = x[:, self.turning], self._turned(x, x, True)[:, self.plain]
        return torch.cat([plain, angles.cos(), angles.sin(), *self.geometry.rotations(x)], 1)

    def change(self, before: Tensor, after: Tensor, dt: Tensor) -> Tensor:
        """What a step of `dt` (batch, 1) did beyond moving at its mean velocity."""
        coasted = self._coasted(before, after, dt)
        change, columns = self.geometry.minus(after, before), self.integrated
        change = placed(change, columns, self.geometry.minus(after, coasted)[:, columns])
        return self._turned(change, before, True)

    def changed(self, before: Tensor, change: Tensor, dt: Tensor) -> Tensor:
        """The inverse of `change`."""
        change = self._turned(change, before, False)
        after, columns = before + change, self.integrated
        moved = self.geometry.plus(self._coasted(before, after, dt), change)
        return placed(after, columns, moved[:, columns])

    def _coasted(self, before: Tensor, after: Tensor, dt: Tensor) -> Tensor:
        coordinates, rates = self.pairs
        moved = before[:, coordinates] + dt * (before[:, rates] + after[:, rates]) / 2
        return self.geometry.turned(before, placed(after, coordinates, moved), dt)

    def _turned(self, values: Tensor, x: Tensor, inverse: bool) -> Tensor:
        for start, first in self.travels:
            turned = rotated(x[:, start : start + 4], values[:, first : first + 3], inverse)
            values = placed(values, list(range(first, first + 3)), turned)
        return values
