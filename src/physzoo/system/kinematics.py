"""The rates that a system's declaration fixes: q' = v, and o' = o (0, ω) / 2 for a body."""

import torch
from torch import Tensor

from physzoo.system.channels import Velocity
from physzoo.system.equations import quoted
from physzoo.system.geometry import product
from physzoo.system.system import System

TURNING = (  # as equation text over the quaternion's columns, then the angular velocity's
    "-({1}*{4} + {2}*{5} + {3}*{6})/2",
    "({0}*{4} + {2}*{6} - {3}*{5})/2",
    "({0}*{5} + {3}*{4} - {1}*{6})/2",
    "({0}*{6} + {1}*{5} - {2}*{4})/2",
)


class Kinematics:
    """For states of the system's columns and then `hidden` more. The others are `learned`."""

    def __init__(self, system: System, hidden: int = 0) -> None:
        self.coordinates, self.velocities = system.pairs(Velocity)
        self.bodies, size = system.bodies, system.size + hidden
        self.fixed = self.coordinates + [start + i for start, _ in self.bodies for i in range(4)]
        self.learned = [i for i in range(size) if i not in self.fixed]
        self._order = [(self.fixed + self.learned).index(i) for i in range(size)]
        names = list(map(quoted, system.names))
        self.texts = {q: names[v] for q, v in zip(self.coordinates, self.velocities)}
        for start, spin in self.bodies:
            sides = (side.format(*names[start : start + 4], *names[spin:]) for side in TURNING)
            self.texts |= dict(enumerate(sides, start))

    def __call__(self, x: Tensor, rates: Tensor) -> Tensor:
        """Return the whole derivative at `x` (..., size), given the `rates` (..., learned)."""
        zero = torch.zeros_like(x[..., :1])  # torch's `pad` cannot be traced
        turning = [
            product(x[..., start : start + 4], torch.cat([zero, x[..., spin : spin + 3] / 2], -1))
            for start, spin in self.bodies
        ]
        return torch.cat([x[..., self.velocities], *turning, rates], -1)[..., self._order]
