"""The coordinates in which a plan is improved: the entries of a state that can move."""

import numpy as np
import torch
from torch import Tensor

from physzoo.compile.routine import traced
from physzoo.control.barriers import typical_states
from physzoo.control.mpc.objective import ControlObjective
from physzoo.dynamics.state import State
from physzoo.dynamics.step_length import advanced, fewest_parts
from physzoo.models.interface import Dynamics

TOLERANCE = 1e-4  # of a channel's spread: what fewer, longer substeps may cost in one call


class PlanSpace:
    """A point is a flat state, then the inputs before; its vectors are in double precision.

    Hidden entries are of three kinds. Those that never change, such as the weights of an ensemble,
    are built into the step. Those that a step leaves alone, such as a load, are the same all along
    a plan. The others are unknowns like the channels, unless no channel depends on them.
    """

    def __init__(self, model: Dynamics, objective: ControlObjective, parts: int) -> None:
        self.model, self.dt, self.channels = model, objective.dt, model.system.size
        (x, u, *_), spread = objective.samples, model.scales.spread.double()
        state = model.with_held_inputs(model.initial(x), u)
        if "step_range" not in model.facts:
            parts = fewest_parts(model, state, u.flip(0), self.dt, parts, TOLERANCE)
        self.parts, self.size = parts, state.flat().shape[1]
        seen = [state.flat()]
        for _ in range(2):
            state = advanced(model, state, u := u.roll(1, 0), self.dt, parts)
            seen += [
                state.flat(),
                (state := model.observe(state, typical_states(model, 0.9, len(u)))).flat(),
            ]
        self._first, self._is_fixed = seen[0][0].double(), (torch.cat(seen) == seen[0][0]).all(0)
        self._is_fixed[: self.channels + model.latent_states] = False

        routine = traced(
            lambda z, u: {"z": self.step(z[0], u[0])[None]},
            z=seen[0][:1].double(),
            u=u[:1].double(),
        )
        before, after = routine.inputs["z"], routine.outputs["z"]
        self.is_steady = torch.tensor(np.equal(before, after)) | self._is_fixed
        self.is_steady[: self.channels] = False
        wanted = set(range(self.channels))
        while True:
            needed = routine.graph.needed([after[i] for i in wanted])
            more = {i for i, node in enumerate(before) if node in needed and not self.is_steady[i]}
            if more <= wanted:
                break
            wanted |= more
        self.entries = sorted(wanted - set(model.geometry.quaternions))
        self.entries += range(self.size, self.size + u.shape[1] * objective.reads_before)
        self.reach = torch.from_numpy(objective.reach)
        self.scale = torch.cat([spread, spread.new_ones(self.size - self.channels), self.reach])
        for start in model.geometry.quaternions:
            self.scale[start : start + 4] = 2 * spread[start : start + 4].square().mean().sqrt()
        self._basis = torch.diag(self.scale)[self.entries]

    def step(self, z: Tensor, u: Tensor) -> Tensor:
        """The flat state (size,) one call later."""
        model = self.model
        z = torch.where(self._is_fixed, self._first, z)
        state = State.from_flat(model.tensor(z[None]), model.system)
        return advanced(model, state, model.tensor(u[None]), self.dt, self.parts).flat()[0].double()

    def successor(self, point: Tensor, u: Tensor) -> Tensor:
        return torch.cat([self.step(point[: self.size], u), u])

    def plus(self, point: Tensor, change: Tensor) -> Tensor:
        change, channels = change @ self._basis, self.channels
        x = self.model.geometry.plus(point[:channels], change[:channels])
        return torch.cat([x, (point + change)[channels:]])

    def minus(self, a: Tensor, b: Tensor) -> Tensor:
        x = self.model.geometry.minus(a[: self.channels], b[: self.channels])
        return (torch.cat([x, (a - b)[self.channels :]]) / self.scale)[self.entries]

    def arguments(self, point: Tensor, u: Tensor, values: Tensor) -> list[Tensor]:
        """What the functions of a `ControlObjective` take."""
        parts = point[: self.channels], u, point[self.size :], values
        return [self.model.tensor(part[None]) for part in parts]
