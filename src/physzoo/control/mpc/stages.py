"""The problem of one stage, and its linearisation as the `QPStage` of a quadratic program."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from physzoo.compile.routine import Routine, traced
from physzoo.control.mpc.objective import ControlObjective
from physzoo.control.mpc.tangent import PlanSpace
from physzoo.numerics.stage_qp import QPStage

VIOLATION = 1e3  # the price of missing a constraint by its usual size, in usual costs


class Sparsity(NamedTuple):
    """A `QPStage` is stored as the entries that vary. `places` picks from `fixed`, then those."""

    fixed: Tensor
    places: list[Tensor]

    def __call__(self, stored: Tensor) -> QPStage:
        entries = torch.cat([self.fixed, stored])
        return QPStage(*(entries[places] for places in self.places))


class Additions(NamedTuple):
    """What is stored after those, and makes of them the stage that is solved."""

    weight: Tensor  # (1,) of the cost
    diagonal: Tensor  # that joins its Hessian
    margins: Tensor  # by which the rows are tightened


class StageProblem:
    """Its rows are the objective's constraints, which are soft, and then the inputs' hard limits.

    A `move` is a change of the point, and then of the inputs in halves of their range.
    """

    def __init__(self, space: PlanSpace, objective: ControlObjective) -> None:
        self.space, self.objective, self.states = space, objective, len(space.entries)
        self.inputs, self.soft = len(objective.reach), len(objective.labels)
        changes = np.outer([-1, 1], objective.changes)
        self._limits = torch.from_numpy(np.concatenate([objective.bounds, changes]))
        hard = int(self._limits.isfinite().sum())
        self.caps = torch.tensor([VIOLATION] * self.soft + [torch.inf] * hard, dtype=torch.float64)
        self._examples = {
            "point": torch.cat(
                [space.model.initial(objective.samples[0][:1]).flat(), objective.samples[1][:1]], 1
            ).double(),
            "u": objective.samples[1][:1].double(),
            "values": objective.samples[3][:1].double(),
            "move": torch.zeros(1, self.states + self.inputs, dtype=torch.float64),
        }

    def moved(self, point: Tensor, u: Tensor, move: Tensor) -> tuple[Tensor, Tensor]:
        return self.space.plus(point, move[: self.states]), u + self.space.reach * move[
            self.states :
        ]

    def evaluated(
        self, point: Tensor, u: Tensor, values: Tensor, following: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gap to the `following` point, the cost (1,), and the rows."""
        space, objective = self.space, self.objective
        arguments, change = space.arguments(point, u, values), u - point[space.size :]
        signs = u.new_tensor([[1], [-1], [1], [-1]])
        limits = signs * (torch.stack([u, u, change, change]) - self._limits) / space.reach
        limits = limits.flatten()[self._limits.isfinite().flatten().nonzero()[:, 0]]
        rows = torch.cat([objective.constraints(*arguments)[0].double(), limits])
        gap = space.minus(space.successor(point, u), following)
        return gap, objective.cost(*arguments).double(), rows

    def linearisation(self) -> tuple[Routine, Sparsity]:
        """Return the routine that fills a stage, and the way to read that. Its `move` must be zero.

        The Hessian is the cost's own, so it need not be positive yet.
        """

        def evaluated(
            point: Tensor, u: Tensor, values: Tensor, move: Tensor, following: Tensor
        ) -> dict[str, Tensor]:
            parts = self.evaluated(*self.moved(point[0], u[0], move[0]), values[0], following[0])
            return {name: part[None] for name, part in zip(("gap", "cost", "rows"), parts)}

        routine = traced(evaluated, **self._examples, following=self._examples["point"])
        gap, cost, rows = routine.outputs.values()
        gradient, hessian = _derivatives(routine, cost)
        shape = -1, len(gradient)
        dynamics, normals = (np.reshape(routine.jacobian(of, "move"), shape) for of in (gap, rows))
        parts = [np.array(part, int) for part in (dynamics, gap, hessian, gradient, normals, rows)]
        nodes, constants = (
            np.unique(np.concatenate([part.ravel() for part in parts])).tolist(),
            routine.graph.constants,
        )
        fixed, stored = (
            [n for n in nodes if n in constants],
            [n for n in nodes if n not in constants],
        )
        place = np.vectorize(
            {node: i for i, node in enumerate(fixed + stored)}.get, otypes=[np.int64]
        )
        sparsity = Sparsity(
            self.caps.new_tensor([constants[n] for n in fixed]),
            [torch.from_numpy(place(part)) for part in parts],
        )
        return Routine(routine.graph, routine.inputs, {"stage": stored, "cost": cost}), sparsity

    def terminal(self) -> Routine:
        """Return the routine for the Hessian and the gradient of the user's terminal cost."""

        def cost(point: Tensor, u: Tensor, values: Tensor, move: Tensor) -> dict[str, Tensor]:
            x, u, _, values = self.space.arguments(*self.moved(point[0], u[0], move[0]), values[0])
            return {"cost": self.objective.terminal(x, u, values)[None]}

        routine = traced(cost, **self._examples)
        gradient, hessian = _derivatives(routine, routine.outputs["cost"])
        half = hessian[np.triu_indices(self.states)].tolist()
        return Routine(
            routine.graph, routine.inputs, {"cost_to_go": half + gradient[: self.states]}
        )


def _derivatives(routine: Routine, cost: list[int]) -> tuple[list[int], np.ndarray]:
    [gradient] = routine.jacobian(cost, "move")
    hessian = np.array(routine.jacobian(gradient, "move"))
    return gradient, np.triu(hessian) + np.triu(hessian, 1).T
