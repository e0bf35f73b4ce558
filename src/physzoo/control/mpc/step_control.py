"""How much of a quadratic program's step is taken, and how much the next one is damped.

The model and the cost are evaluated once, at the step's end. What the Lagrangian does there beyond
the quadratic program's promise is curvature that it missed. A parabola through that gives the share
of the step, as in a line search by interpolation.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from physzoo.compile.schedule import Slot
from physzoo.control.mpc.stages import Additions, StageProblem
from physzoo.numerics.stage_qp import StageQP

FADING = 0.7  # of the damping, from one iteration to the next
RETREAT = 0.1  # the share of a step at whose end the model or the cost gives no number
CONVERGED = 1e-4  # a move, in spreads
SUMS, PEAKS = 4, 2  # of each stage's terms


class StepOutcome(NamedTuple):
    """Of an iteration; all zero before the first."""

    has_plan: Tensor
    share: Tensor
    damping: Tensor
    violation: Tensor  # the worst, of the constraints as they were given
    is_done: Tensor


class StepControl:
    """`additions` reads those of a stored stage."""

    def __init__(
        self, qp: StageQP, problem: StageProblem, additions: Callable[[Tensor], Additions]
    ) -> None:
        self.qp, self.problem, self.additions = qp, problem, additions

    def add(self, points: Slot, inputs: Slot, values: Slot, costs: Slot, outcome: Slot) -> None:
        """Add the sweeps that move a plan, whose stages have these `costs`."""
        qp, schedule, stages = self.qp, self.qp.schedule, self.qp.stages
        terms, totals = (schedule.slot(SUMS + PEAKS, rows) for rows in (stages, stages + 1))
        plan = {"point": points, "u": inputs, "move": qp.step}
        solved = {"stage": qp.stage, "later": qp.cost_to_go.next, "duals": qp.duals}
        solved |= {"following": points.next, "following_move": qp.step.next}
        schedule.sweep(self._try, stages, values=values, cost=costs, terms=terms, **plan, **solved)
        schedule.sweep(self._total, stages, terms=terms, totals=totals, totals_next=totals.next)
        schedule.sweep(self._shorten, totals=totals[stages], outcome=outcome, outcome_next=outcome)
        schedule.sweep(
            self._move, stages, outcome=outcome, point_next=points, u_next=inputs, **plan
        )

    def _try(
        self,
        point: Tensor,
        u: Tensor,
        values: Tensor,
        move: Tensor,
        following: Tensor,
        following_move: Tensor,
        stage: Tensor,
        cost: Tensor,
        later: Tensor,
        duals: Tensor,
    ) -> dict[str, Tensor]:
        problem, own = self.problem, self.qp.unpacked(stage)
        weight, _, margins = self.additions(stage)
        after, (curvature, slope) = following_move[: problem.states], self.qp.quadratic(later)
        point, u = problem.moved(point, u, move)
        gap, new_cost, rows = problem.evaluated(
            point, u, values, problem.space.plus(following, after)
        )
        costate, multipliers = curvature @ after + slope, duals.view(3, len(rows))[2]
        bend, rise = move @ own.hessian @ move, own.normals @ move
        foreseen = own.values + margins + rise
        gain = bend + multipliers @ rise.abs() + (costate @ own.gap).abs()
        excess = (weight * (new_cost - cost))[0] - own.gradient @ move - bend / 2
        missed = 2 * (excess + costate @ gap + multipliers @ (foreseen - rows)).clamp(min=0)
        violation = torch.cat([move.new_zeros(1), -foreseen[: problem.soft]]).amax()
        terms = gain, bend, missed, move @ move, violation, move.abs().amax()
        return {"terms": torch.stack(terms)}

    def _total(self, terms: Tensor, totals: Tensor) -> dict[str, Tensor]:
        return {"totals_next": torch.cat([(totals + terms)[:SUMS], totals.maximum(terms)[SUMS:]])}

    def _shorten(self, totals: Tensor, outcome: Tensor) -> dict[str, Tensor]:
        """`gain` is the fall of a merit function to first order, and `bend` its known curvature."""
        gain, bend, missed, length, violation, largest = totals
        is_sound, is_defined = (gain + length).isfinite(), missed.isfinite()
        share = torch.where(is_defined, (gain / (bend + missed + 1e-30)).clamp(max=1), RETREAT)
        added = (share < 1) * (missed - bend).clamp(min=0) / (length + 1e-30)
        damping = torch.where(
            is_sound & is_defined, FADING * StepOutcome(*outcome).damping + added, 0
        )
        found = StepOutcome(is_sound, share, damping, violation, ~is_sound | (largest < CONVERGED))
        return {"outcome_next": torch.stack([part.double() for part in found])}

    def _move(self, point: Tensor, u: Tensor, move: Tensor, outcome: Tensor) -> dict[str, Tensor]:
        found, bounds = StepOutcome(*outcome), u.new_tensor(self.problem.objective.bounds)
        point, u = self.problem.moved(
            point, u, torch.where(found.has_plan != 0, found.share * move, 0)
        )
        return {"point_next": point, "u_next": u.clamp(*bounds)}
