"""What the agent's networks are shown of a state, and how their outputs become actions."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.control.equilibrium import Equilibrium
from physzoo.control.formulas import Formula, Given
from physzoo.dynamics.state import State
from physzoo.errors import PhyszooError, unknown
from physzoo.models.interface import Dynamics
from physzoo.rl.settings import Settings
from physzoo.rl.worlds import World
from physzoo.system.channels import Angle
from physzoo.system.geometry import rotated
from physzoo.system.system import System

ZOOM = 5.0  # each channel is shown again, magnified, for the fine work near zero
PHASES = 12  # of a movement primitive
SATURATED = 0.98  # the largest action of a base controller, so that a residual can still move it


class FeatureEncoder(nn.Module):
    """Features are `views` blocks of `seen` numbers, then a base action, then a potential.

    The second view, if any, is of the mirrored state. A view's first `physical` numbers depend on
    `x` alone; reward and termination read only those. They begin with `circular` cosines and
    sines, and `straight` other channels.
    """

    world: World

    def __init__(
        self, model: Dynamics, bounds: np.ndarray, settings: Settings, counts: Sequence[int] = ()
    ) -> None:
        super().__init__()
        self.counts = list(counts)  # of the values of each discrete action
        system, self.settings, self.goal = model.system, settings, Equilibrium(model)
        self.__dict__["world"] = World(model, settings, bounds)
        self.scales = copy.deepcopy(model.scales)  # its own, so that the model can be replaced
        low, high = model.tensor(bounds)
        self.middle, self.reach = (low + high) / 2, (high - low) / 2
        self.signs, self.action_signs = mirror_signs(system, settings, model.tensor(1.0))
        self.views = 1 + settings.equivariant
        self.has_regulator = settings.base == "lqr"
        rest = model.scales.center.expand(1, *system.sites, system.size)
        with torch.no_grad():
            self.extra = self._formula("features", settings.features or None, rest)
            self.potential = self._formula("shaping", settings.shaping, rest, 1)
            given = None if self.has_regulator else settings.base
            self.base = self._formula("base", given, rest, len(low))
            self.rest, plain = self.world.initial(rest), model.scales.state(rest).numel()
            self.is_latent = model.features(model.initial(rest)).shape[1] != plain
            self.physical, self.seen = self.of_x(rest).shape[1], self._view(self.rest).shape[1]
            self.size = self(self.rest).shape[1]
        angles = len(system.indices(Angle)) * (system.domain is None)
        self.circular = 2 * max(2 * angles - 1, 0)
        straight = len(model.geometry.others) + sum(part.shape[1] for part in self._felt(rest))
        self.straight = self.physical if system.domain is not None else straight
        formulas = self.extra, self.potential, self.base
        self.needs_goal = self.has_regulator or any(f and f.derived for f in formulas)
        if (self.needs_goal or self.views > 1) and (system.domain is not None or model.memory):
            raise PhyszooError(
                'base="lqr", energy and equivariant need a model of a few channels with no hidden '
                "state, such as lnn or node."
            )

    def forward(self, state: State) -> Tensor:
        parts, x = [self._view(state)], state.x
        if self.views > 1:
            parts.append(self._view(State(x * self.signs, state.hidden), self.action_signs))
        if self.has_regulator:
            action, cost = self.goal.regulated(x)
            share = 1 / (1 + cost * cost)
            parts += [_unsquashed(action) * share, share]
        elif self.base is not None:
            parts += [_unsquashed(self.action(self.base(x))), torch.zeros_like(parts[0][:, :1])]
        if self.potential is not None:
            parts.append(self.potential(x))
        return torch.cat(parts, 1)

    def of_flat(self, z: Tensor) -> Tensor:
        """From flat states, at their precision."""
        return self(State.from_flat(self.world.tensor(z), self.world.system)).to(z)

    def of_x(self, x: Tensor) -> Tensor:
        scales, geometry = self.scales, self.world.geometry
        x = self.world.pinned(x, scales.center)
        if self.world.system.domain is not None:
            return scales.state(x).flatten(1)
        # Zero is special in most tasks, unless the data lie far from it.
        origin = torch.where(scales.center.abs() < 3 * scales.spread, 0.0, scales.center)
        line = ((x - origin) / scales.spread)[:, geometry.others]
        line = torch.cat([line, *self._felt(x)], 1)
        # Scales come from the first, gentle episodes, and a policy may go far beyond them.
        squeezed = line / (1 + line * line / 4).sqrt().sqrt()
        parts = [*geometry.links(x), squeezed, (ZOOM * line).tanh()]
        return torch.cat(parts + geometry.rotations(x), 1)

    def command(self, action: Tensor) -> Tensor:
        """From [-1, 1] to the inputs' own bounds."""
        return self.middle + self.reach * action

    def action(self, command: Tensor) -> Tensor:
        return (command - self.middle) / self.reach

    def _felt(self, x: Tensor) -> list[Tensor]:
        """The vertical and the velocity of each free body, in its own frame."""
        geometry = self.world.geometry
        parts = [2 * rotation[:, 6:] for rotation in geometry.rotations(x)]
        for start, first in geometry.travels:
            own = slice(first, first + 3)
            velocity = rotated(x[:, start : start + 4], x[:, own], inverse=True)
            parts.append(velocity / self.scales.spread[own].mean())
        return parts

    def _view(self, state: State, action_signs: Tensor | float = 1.0) -> Tensor:
        inner, own = self.world.split(state)
        parts = [self.of_x(state.x)]
        if self.is_latent:
            parts.append(self.world.model.features(inner))
        if self.extra is not None:
            parts.append(self.extra(state.x))
        if self.world.loads:
            loads = self.world.loads_in(state) / self.world.heaviest
            parts += [loads[:, :1], loads[:, 1:] * action_signs]
        if self.has_regulator:
            action, cost = self.goal.regulated(state.x)
            parts += [(1 + cost).log() / 3 - 1, (action / 4).tanh() / (1 + cost / 100)]
        if self.settings.primitive is not None:
            phase = (own[:, -1:] / self.settings.primitive).clamp(max=1) * (PHASES - 1)
            parts.append((1 - (phase - torch.arange(PHASES).to(phase)).abs()).clamp(min=0))
        return torch.cat(parts, 1)

    def _formula(
        self, setting: str, given: Given | None, x: Tensor, count: int | None = None
    ) -> Formula | None:
        if given is None:
            return None
        derived = {} if self.world.energy(x) is None else {"energy": self.goal.energy}
        return Formula(given, self.world.system, setting, derived=derived).checked(count, x)


def mirror_signs(system: System, settings: Settings, one: Tensor) -> tuple[Tensor, Tensor]:
    """What the mirror multiplies the channels by, and the inputs."""
    names = system.names + system.input_names
    flipped = names if settings.mirror == "all" else settings.mirror
    for name in flipped:
        if name not in names:
            raise unknown("channel in mirror:", name, names)
    for channel in (*system.columns, *system.inputs):
        if channel.name in flipped and channel.bounds[0] != -channel.bounds[1]:
            raise PhyszooError(f"{channel.name!r} cannot be mirrored: its limits are not even.")
    signs = torch.stack([-one if name in flipped else one for name in names])
    return signs[: system.size], signs[system.size :]


def _unsquashed(action: Tensor) -> Tensor:
    action = action.clamp(-SATURATED, SATURATED)
    return ((1 + action) / (1 - action)).log() / 2
