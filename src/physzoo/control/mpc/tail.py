"""The terminal cost from LQR: the cost of going on for ever, in the last stage's linear model.

The Riccati recursion is carried on from call to call, so it follows the goal and the model. The
regulator keeps no constraint. So it pays for each at the price that it has in the best steady state
which keeps them all, and that state is then where it leads.
"""

import torch
from torch import Tensor

from physzoo.compile.schedule import Slot
from physzoo.control.mpc.tangent import PlanSpace
from physzoo.numerics.stage_qp import QPStage, StageQP

STEPS = 16  # of the recursion, in a call; so many times more for a new plan
DISCOUNT, DEAREST = 0.998, 1e6  # for each step; the largest curvature, where nothing can stabilise
STEADINESS = 1e6  # the price of a squared drift of one spread a call, in that steady state


class LQRTail:
    """It fills the cost to go after the last stage of `qp`, about the point `end`."""

    def __init__(self, qp: StageQP, space: PlanSpace) -> None:
        self.qp, self.space = qp, space
        self.target = StageQP(
            qp.schedule, 1, qp.stage.size, self._steady, qp.caps.where(qp.is_soft, torch.inf)
        )

    def add(self, last: Slot, end: Slot, has_plan: Slot) -> None:
        """Add the sweeps, for a plan whose last point has moved from `end` to `last`."""
        qp, schedule = self.qp, self.qp.schedule
        tail, stage = qp.cost_to_go[qp.stages], qp.stage[qp.stages - 1]
        schedule.sweep(
            self._recentre,
            last=last,
            end=end,
            tail=tail,
            has_plan=has_plan,
            tail_next=tail,
            end_next=end,
        )
        self.target.stage = stage
        self.target.solve()
        with schedule.loop(STEPS, has_plan):
            schedule.sweep(
                self._regulate,
                STEPS,
                stage=stage,
                duals=self.target.duals,
                tail=tail,
                tail_next=tail,
            )

    def _steady(self, stored: Tensor) -> QPStage:
        """The choice of that steady state, as a stage in which all unknowns are inputs."""
        stage = self.qp.unpacked(stored)
        drift = stage.dynamics - torch.eye(*stage.dynamics.shape).to(stored)
        hessian = stage.hessian + STEADINESS * (drift.T @ drift)
        gradient = stage.gradient + STEADINESS * (drift.T @ stage.gap)
        return QPStage(drift[:0], stage.gap[:0], hessian, gradient, stage.normals, stage.values)

    def _recentre(
        self, last: Tensor, end: Tensor, tail: Tensor, has_plan: Tensor
    ) -> dict[str, Tensor]:
        curvature, slope = self.qp.quadratic(tail)
        tail = torch.cat([tail[: -len(slope)], slope + curvature @ self.space.minus(last, end)])
        tail = tail / (curvature.diagonal().amax() / DEAREST).clamp(min=1)
        return {"tail_next": torch.where(has_plan != 0, tail, 0), "end_next": last}

    def _regulate(self, stage: Tensor, duals: Tensor, tail: Tensor) -> dict[str, Tensor]:
        own = self.qp.unpacked(stage)
        own = own._replace(gradient=own.gradient - duals.view(3, len(own.values))[2] @ own.normals)
        return {"tail_next": self.qp.riccati(own, DISCOUNT * tail)[0]}
