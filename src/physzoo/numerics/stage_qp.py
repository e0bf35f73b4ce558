"""The quadratic program of optimal control, by Newton steps that are Riccati recursions.

    minimise  Σ ½ wᵀ H w + gᵀ w + caps · max(0, -c - G w)        w[k] = (x[k], u[k])
    where     x[k+1] = F w[k] + gap,    x[0] = 0

A row with an infinite cap is hard; the others are kept wherever they can be, and else violated
least. The first steps correct the active set of the last solution, and one is usually enough. They
can cycle, so an interior-point method takes over from them. Rao, Wright and Rawlings, "Application
of Interior-Point Methods to Model Predictive Control" (1998).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from physzoo.compile.schedule import Schedule
from physzoo.numerics.matrices import symmetric, upper

WARM, ITERATIONS = 4, 25  # steps on the active set; steps in all
COLD, FINEST = 10.0, 1e-7  # the product of a slack and its multiplier, at first and at last
SHRINKING = 0.01, 0.3  # of that product in an interior step: after a whole step, and a short one
BOUNDARY = 0.995  # the share of the way to it that an interior step may go
STIFFEST = 1e8  # the curvature of an active row; more would leave the cost to go no digits


class QPStage(NamedTuple):
    """Of order one in all its units."""

    dynamics: Tensor  # F (n, n + m)
    gap: Tensor
    hessian: Tensor  # H (n + m, n + m), positive definite
    gradient: Tensor
    normals: Tensor  # G (rows, n + m)
    values: Tensor  # c


class StageQP:
    """Its slots have a row for each stage. `unpacked` reads a row of `stage`, of `stored` numbers.

    A cost to go is its Hessian's `upper` half, then its gradient; that after the last stage is
    given. `duals` are the slacks, the violations and the multipliers; all zero for a cold start. It
    is `done` once none is further below zero than `settled`.
    """

    def __init__(
        self,
        schedule: Schedule,
        stages: int,
        stored: int,
        unpacked: Callable[[Tensor], QPStage],
        caps: Tensor,
        settled: float = 1e-3,
    ) -> None:
        self.settled = settled
        self.schedule, self.stages, self.unpacked = schedule, stages, unpacked
        self.states, width = unpacked(caps.new_ones(stored)).dynamics.shape
        self.is_soft, self.caps = caps.isfinite(), caps.nan_to_num(posinf=1)
        self.stage, self.duals = schedule.slot(stored, stages), schedule.slot(3 * len(caps), stages)
        self.cost_to_go = schedule.slot(self.states * (self.states + 3) // 2, stages + 1)
        self.step = schedule.slot(width, stages + 1)  # w
        # The product that is aimed for; the share of the last step; the steps so far; and `done`.
        self.progress = schedule.slot(4)
        self.done = self.progress.part(3, 1)

    def solve(self) -> None:
        """Add the sweeps that take `stage` to `step`."""
        schedule, stages, size = self.schedule, self.stages, self.states
        progress, duals, x = self.progress, self.duals, self.step.part(0, size)
        u = self.step.part(size, self.step.size - size)
        trial, totals = schedule.slot(duals.size, stages), schedule.slot(4, stages + 1)
        shared = {"stage": self.stage, "duals": duals, "progress": progress}
        shared["gains"] = schedule.slot(u.size * (size + 1), stages)
        schedule.sweep(self._begin, stages, duals=duals, duals_next=duals, progress=progress)
        with schedule.loop(ITERATIONS, self.done):
            costs = {"later": self.cost_to_go.next, "cost_to_go": self.cost_to_go}
            schedule.sweep(self._backward, stages, True, **costs, **shared)
            carried = {"x": x, "x_next": x.next, "totals": totals, "totals_next": totals.next}
            schedule.sweep(self._forward, stages, u=u, trial=trial, **carried, **shared)
            schedule.sweep(
                self._judge, totals=totals[stages], progress=progress, progress_next=progress
            )
            schedule.sweep(
                self._accept, stages, duals=duals, trial=trial, progress=progress, duals_next=duals
            )

    def riccati(self, stage: QPStage, later: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cost to go from one stage earlier, and the gains: u = -gains @ (x, 1)."""
        size, (curvature, slope) = self.states, self.quadratic(later)
        both = symmetric(upper(stage.hessian + stage.dynamics.T @ (curvature @ stage.dynamics)))
        pull = stage.gradient + stage.dynamics.T @ (curvature @ stage.gap + slope)
        right = torch.cat([both[size:, :size], pull[size:, None]], 1)
        gains = torch.cholesky_solve(right, torch.linalg.cholesky_ex(both[size:, size:])[0])
        gained = both[:size, size:] @ gains
        curvature, slope = both[:size, :size] - gained[:, :size], pull[:size] - gained[:, size]
        return torch.cat([upper(curvature), slope]), gains

    def quadratic(self, cost_to_go: Tensor) -> tuple[Tensor, Tensor]:
        curvature, slope = cost_to_go.tensor_split([len(cost_to_go) - self.states])
        return symmetric(curvature), slope

    def centred(self, lean: Tensor, product: Tensor | float = FINEST) -> Tensor:
        """Return the duals with this `product`. `lean` is each multiplier less its row's value."""
        is_high = self.is_soft & (lean > self.caps / 2)
        lean = torch.where(is_high, (self.caps - lean).maximum(-self.caps), lean)
        larger = (lean.abs() + (lean * lean + 4 * product).sqrt()) / 2
        near = torch.where(lean > 0, larger, product / larger)
        multipliers = torch.where(is_high, self.caps - near, near)
        violations = torch.where(self.is_soft, product / (self.caps - multipliers), 0)
        return torch.cat([product / multipliers, violations, multipliers])

    def _begin(self, duals: Tensor) -> dict[str, Tensor]:
        is_warm = ((duals >= 0) & (duals < torch.inf)).all() & (duals[-1:] > 0).all()
        duals = torch.where(is_warm, duals, self.centred(-torch.ones_like(self.caps)))
        return {"duals_next": duals, "progress": duals.new_tensor([FINEST, 0, 0, 0])}

    def _rows(self, stage: QPStage, duals: Tensor, aim: Tensor) -> tuple[Tensor, Tensor]:
        """The new multipliers are `weights * (levels - G w)`."""
        slacks, violations, multipliers = duals.view(3, len(self.caps))
        spare = torch.where(self.is_soft, 1 / (self.caps - multipliers), 0)
        weights = 1 / (violations * spare + slacks / multipliers + 1 / STIFFEST)
        levels = aim / multipliers + slacks - (aim - violations * multipliers) * spare
        return weights, levels + multipliers / STIFFEST - stage.values

    def _backward(
        self, stage: Tensor, duals: Tensor, progress: Tensor, later: Tensor
    ) -> dict[str, Tensor]:
        own = self.unpacked(stage)
        weights, levels = self._rows(own, duals, progress[0])
        weighted = own.normals.T * weights
        own = own._replace(
            hessian=own.hessian + weighted @ own.normals, gradient=own.gradient - weighted @ levels
        )
        return dict(zip(("cost_to_go", "gains"), self.riccati(own, later)))

    def _forward(
        self,
        stage: Tensor,
        duals: Tensor,
        progress: Tensor,
        gains: Tensor,
        x: Tensor,
        totals: Tensor,
    ) -> dict[str, Tensor]:
        """`totals` are the greatest fall of a dual, as a share of it; the most negative one after
        the step; and the sums of the products before it and after."""
        own, aim, gains = self.unpacked(stage), progress[0], gains.view(-1, self.states + 1)
        u = -gains[:, :-1] @ x - gains[:, -1]
        step, soft = torch.cat([x, u]), self.is_soft.nonzero()[:, 0]
        weights, levels = self._rows(own, duals, aim)
        slacks, violations, multipliers = duals.view(3, len(self.caps))
        pulled = weights * (levels - own.normals @ step)
        spare, rise = self.caps - multipliers, pulled - multipliers
        left = (aim - slacks * rise) / multipliers
        missed = torch.where(self.is_soft, (aim + violations * rise) / spare, 0)
        before = torch.cat([slacks, violations[soft], multipliers, spare[soft]])
        after = torch.cat([left, missed[soft], pulled, (spare - rise)[soft]])
        worst = torch.cat([totals[:2, None], torch.stack([1 - after / before, -after])], 1).amax(1)
        sums = torch.stack([side.view(2, len(side) // 2).prod(0).sum() for side in (before, after)])
        return {
            "u": u,
            "x_next": own.dynamics @ step + own.gap,
            "trial": torch.cat([left, missed, pulled]),
            "totals_next": torch.cat([worst, totals[2:] + sums]),
        }

    def _judge(self, totals: Tensor, progress: Tensor) -> dict[str, Tensor]:
        aim, count, share = progress[0], progress[2] + 1, BOUNDARY / totals[0].clamp(min=BOUNDARY)
        before, after = totals[2:] / max(self.stages * int((1 + self.is_soft).sum()), 1)
        product = (1 - share) * before + share * aim + share * share * (after - aim)
        is_done = (
            (totals[1] < self.settled)
            & (aim <= FINEST)
            & ((count <= WARM) | (product < 100 * FINEST))
        )
        aim = (product * ((1 - share) ** 2).clamp(*SHRINKING)).clamp(min=FINEST)
        aim = torch.where(is_done | (count < WARM), FINEST, torch.where(count > WARM, aim, COLD))
        return {"progress_next": torch.stack([aim, share, count, is_done.double()])}

    def _accept(self, duals: Tensor, trial: Tensor, progress: Tensor) -> dict[str, Tensor]:
        (aim, share, count, is_done), (left, missed, pulled) = (
            progress,
            trial.view(3, len(self.caps)),
        )
        lean = pulled - left + missed
        guessed = self.centred(torch.where(aim > FINEST, lean.clamp(-1, 0), lean), aim)
        is_interior = (count > WARM) & (is_done == 0)
        return {"duals_next": torch.where(is_interior, duals.lerp(trial, share), guessed)}


def shortest_step(
    size: int, soft: int, cap: float
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Return the map from `rows` and `values` to the shortest d with `values + rows @ d >= 0`.

    The first `soft` rows cost `cap` for each unit of distance by which they are missed. The last
    `values` are how far each entry of d may fall, and then rise. Rows that no d can affect are left
    out.
    """
    count = soft + 2 * size

    def unpacked(stored: Tensor) -> QPStage:
        unit, normals = torch.eye(size).to(stored), stored[count:].view(soft, size)
        return QPStage(
            unit[:0],
            stored[:0],
            unit,
            0 * unit[0],
            torch.cat([normals, unit, -unit]),
            stored[:count],
        )

    caps = torch.tensor([cap] * soft + [torch.inf] * 2 * size, dtype=torch.float64)
    qp = StageQP(schedule := Schedule(), 1, count + soft * size, unpacked, caps, 10 * FINEST)
    qp.solve()
    solve = schedule.bound(memory := np.zeros(schedule.size))

    def solved(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        lengths = np.r_[np.linalg.norm(rows, axis=1), np.ones(2 * size)]
        lengths[~((lengths > 0) & np.isfinite(values))] = np.nan
        memory[:] = 0
        distances, normals = (
            np.fmin(values / lengths, cap),
            np.nan_to_num(rows / lengths[:soft, None]),
        )
        qp.stage.of(memory)[0] = np.r_[distances.clip(min=-cap), normals.ravel()]
        solve()
        return qp.step.of(memory)[0].copy()

    return solved
