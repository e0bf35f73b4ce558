"""Real-time sequential quadratic programming, from the measured row to the action, as a schedule.

Each call estimates the state, shifts the last plan, linearises the model along it and solves one
`StageQP`. States are unknowns too (multiple shooting), so an unstable plant is no harder than a
stable one. The step is shortened by as much as the quadratic program proves wrong at its end.
Diehl, Bock and Schlöder, "A Real-Time Iteration Scheme for Nonlinear Optimization in Optimal
Feedback Control" (2005).
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from physzoo.compile.schedule import Schedule
from physzoo.control.mpc import status
from physzoo.control.mpc.estimation import EstimationSweeps
from physzoo.control.mpc.objective import VIOLATED, ControlObjective
from physzoo.control.mpc.stages import Additions, StageProblem
from physzoo.control.mpc.step_control import StepControl, StepOutcome
from physzoo.control.mpc.tail import LQRTail
from physzoo.control.mpc.tangent import PlanSpace
from physzoo.estimation.estimator import Estimator
from physzoo.numerics.matrices import convexifying, upper
from physzoo.numerics.stage_qp import QPStage, StageQP

LEAST_CURVATURE = 1e-6  # of the cost along any unknown; it slows a step and moves no optimum
RADIUS = 2.0  # spreads: the longest move that a cost with no curvature of its own asks for
STEEPEST = 4.0  # a steeper cost is scaled down, so that no far goal pays for a violation
REACTION = 3  # calls in which an error of the model grows before feedback takes it up
# In a constraint's usual sizes. A deviation is added along the horizon, so that a plan has more
# room once its turn comes; on the border itself, a plant can have none to steady itself with.
CLEARANCE, WIDEST = 0.005, 0.2


class RealTimeSQP:
    """The caller fills `row`, `values` and `last` in `memory`, and finds the action in `last`.

    `lag` is the inputs' delay in calls, and `margin` the deviations by which constraints tighten.
    """

    def __init__(
        self,
        estimator: Estimator,
        space: PlanSpace,
        objective: ControlObjective,
        stages: int,
        lag: int,
        margin: float,
        iterations: int,
    ) -> None:
        self.space, self.objective, self.stages = space, objective, stages
        self.lag, self.margin, self.problem = lag, margin, StageProblem(space, objective)
        self.schedule = schedule = Schedule()
        slot, inputs = schedule.slot, self.problem.inputs
        self.row, self.last, self.status = slot(space.channels), slot(inputs), slot(1)
        self.values = slot(len(objective.names), stages)
        # The point after the last stage is the one about which the terminal cost is expanded.
        self.points, self.inputs = slot(space.size + inputs, stages + 1), slot(inputs, stages)
        self.estimation = EstimationSweeps(schedule, estimator, space, self.row, self.last)
        self._linearisation, self._sparsity = self.problem.linearisation()
        self._stored = len(self._linearisation.outputs["stage"])
        self._width = self.problem.states + inputs
        self.qp = StageQP(
            schedule,
            stages,
            self._stored + 1 + self._width + self.problem.soft,
            self._unpacked,
            self.problem.caps,
        )
        self.outcome, self._ahead = slot(len(StepOutcome._fields)), slot(1, stages + 1)
        self._add_shift()
        with schedule.loop(iterations, self.outcome.part(4, 1)):
            self._add_iteration()
        schedule.sweep(
            self._act,
            u=self.inputs[0],
            last=self.last,
            row=self.row,
            outcome=self.outcome,
            solved=self.qp.done,
            action=self.last,
            status=self.status,
        )
        self._bind(np.zeros(schedule.size))

    def __deepcopy__(self, memo: dict[int, object]) -> "RealTimeSQP":
        """All but the memory is constant."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._bind(self.memory.copy())
        return twin

    def __call__(self, row: np.ndarray) -> int:
        self._row[:] = row
        self._run()
        return int(self.memory[self.status.start])

    def reset(self) -> None:
        self.memory[:] = 0

    def plan(self) -> status.Prediction:
        x = self.points.of(self.memory, self.stages)[:, : self.space.channels]
        return status.Prediction(x.copy(), self.inputs.of(self.memory, self.stages).copy())

    def _bind(self, memory: np.ndarray) -> None:
        self.memory, self._run = memory, self.schedule.bound(memory)
        self._row, self.action = self.row.of(memory)[0], self.last.of(memory)[0]
        self.parameters = self.values.of(memory, self.stages)

    def _add_shift(self) -> None:
        schedule, stages, duals = self.schedule, self.stages, self.qp.duals
        shared = {"z": self.estimation.z, "last": self.last, "outcome": self.outcome}
        schedule.sweep(self._count, stages, ahead=self._ahead, ahead_next=self._ahead.next)
        slots = {"point": self.points, "u": self.inputs, "duals": duals}
        later = {f"later_{name}": own.next for name, own in slots.items()}
        schedule.sweep(self._shift, stages - 1, ahead=self._ahead, **slots, **later, **shared)
        slots = {name: own[stages - 1] for name, own in slots.items()}  # the last stays as it is
        later = {f"later_{name}": own for name, own in slots.items()}
        schedule.sweep(self._shift, ahead=self._ahead[stages - 1], **slots, **later, **shared)

    def _add_iteration(self) -> None:
        schedule, stages, qp, outcome = self.schedule, self.stages, self.qp, self.outcome
        points, end, tail = self.points, self.points[stages], qp.cost_to_go[stages]
        plan = {"point": points, "u": self.inputs, "values": self.values}
        raw, costs = qp.stage.part(0, self._stored), schedule.slot(1, stages)
        zero = schedule.slot(self._width)
        schedule.sweep(self._close, point=points[stages - 1], following=end)
        schedule.add(
            "linearise",
            self._linearisation,
            stages,
            move=zero,
            following=points.next,
            stage=raw,
            cost=costs,
            **plan,
        )
        slopes = schedule.slot(1, stages + 1)
        schedule.sweep(self._steepest, stages, raw=raw, slope=slopes, slope_next=slopes.next)
        schedule.sweep(
            self._prepare,
            stages,
            raw=raw,
            slope=slopes[stages],
            ahead=self._ahead,
            variances=self.estimation.variances,
            outcome=outcome,
            additions=qp.stage.part(raw.size, qp.stage.size - raw.size),
        )
        if self.objective.has_tail:
            LQRTail(qp, self.space).add(end, schedule.slot(end.size), outcome.part(0, 1))
        else:
            at_end = {name: own[stages - 1] for name, own in plan.items()}
            schedule.add("terminal", self.problem.terminal(), move=zero, cost_to_go=tail, **at_end)
            schedule.sweep(self._convexify, stage=qp.stage[0], tail=tail, tail_next=tail)
        qp.solve()
        StepControl(qp, self.problem, self._additions).add(
            points, self.inputs, self.values, costs, outcome
        )

    def _unpacked(self, stored: Tensor) -> QPStage:
        stage, (weight, diagonal, margins) = self._sparsity(stored), self._additions(stored)
        return stage._replace(
            hessian=weight * stage.hessian + torch.diag_embed(diagonal),
            gradient=weight * stage.gradient,
            values=stage.values - margins,
        )

    def _additions(self, stored: Tensor) -> Additions:
        hard = stored.new_zeros(len(self.problem.caps) - self.problem.soft)
        return Additions(
            *torch.cat([stored[self._stored :], hard]).tensor_split([1, 1 + self._width])
        )

    def _count(self, ahead: Tensor) -> dict[str, Tensor]:
        return {"ahead_next": ahead + 1}

    def _shift(
        self,
        later_point: Tensor,
        later_u: Tensor,
        later_duals: Tensor,
        ahead: Tensor,
        z: Tensor,
        last: Tensor,
        outcome: Tensor,
    ) -> dict[str, Tensor]:
        """Without a plan, the guess is to stay here under the last input."""
        has_plan, last = StepOutcome(*outcome).has_plan != 0, self.objective.allowed(last, last)
        is_steady = pad(self.space.is_steady, (0, len(last)))
        is_own = has_plan & (ahead > 0) & ~is_steady
        return {
            "point": torch.where(is_own, later_point, torch.cat([z, last])),
            "u": torch.where(has_plan, later_u, last),
            "duals": torch.where(has_plan, later_duals, 0),
        }

    def _close(self, point: Tensor) -> dict[str, Tensor]:
        return {"following": point}

    def _steepest(self, raw: Tensor, slope: Tensor) -> dict[str, Tensor]:
        return {"slope_next": torch.cat([slope, self._sparsity(raw).gradient.abs()]).amax()}

    def _prepare(
        self, raw: Tensor, slope: Tensor, ahead: Tensor, variances: Tensor, outcome: Tensor
    ) -> dict[str, Tensor]:
        stage, (now, growth) = self._sparsity(raw), variances.view(2, -1)
        variance = now + growth * ahead.clamp(max=self.lag + REACTION)
        deviations = (stage.normals[: self.problem.soft, : len(now)].square() @ variance).sqrt()
        clearance = CLEARANCE * (deviations > 0) * ahead / self.stages
        margins = (self.margin * (deviations + clearance)).clamp(max=WIDEST) * (ahead > 0)
        weight = STEEPEST / slope.clamp(min=STEEPEST)
        lacking = (stage.gradient.abs() / RADIUS - stage.hessian.diagonal().abs()).clamp(min=0)
        diagonal = convexifying(weight * stage.hessian, LEAST_CURVATURE) + weight * lacking
        return {"additions": torch.cat([weight, diagonal + StepOutcome(*outcome).damping, margins])}

    def _convexify(self, stage: Tensor, tail: Tensor) -> dict[str, Tensor]:
        curvature, slope = self.qp.quadratic(self._additions(stage).weight * tail)
        curvature = curvature + torch.diag_embed(convexifying(curvature, LEAST_CURVATURE))
        return {"tail_next": torch.cat([upper(curvature), slope])}

    def _act(
        self, u: Tensor, last: Tensor, row: Tensor, outcome: Tensor, solved: Tensor
    ) -> dict[str, Tensor]:
        found = StepOutcome(*outcome)
        last, code = last.nan_to_num(0, 0, 0), u.new_tensor([status.SOLVED])
        for is_so, named in (
            (solved == 0, status.UNFINISHED),
            (~row.isfinite().any(), status.BLIND),
            (found.violation > VIOLATED, status.INFEASIBLE),
            (found.has_plan == 0, status.FAILED),
        ):
            code = torch.where(is_so, named, code)
        action = torch.where((found.has_plan != 0) & u.isfinite().all(), u, last)
        return {"action": self.objective.allowed(action, last), "status": code}
