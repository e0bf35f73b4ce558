"""An `Estimator`'s Kalman filter as sweeps of a schedule, with the plan's own step."""

import torch
from torch import Tensor

from physzoo.compile.schedule import Schedule, Slot
from physzoo.control.mpc.tangent import PlanSpace
from physzoo.estimation.estimator import Estimator


class EstimationSweeps:
    """They leave the flat state in `z`. `variances` has those of the channels' tangent coordinates,
    in spreads, and then what each call adds to them."""

    def __init__(
        self, schedule: Schedule, estimator: Estimator, space: PlanSpace, row: Slot, last: Slot
    ) -> None:
        assert estimator.filter is not None
        self.kalman, self.space, self.tensor = estimator.filter, space, space.model.tensor
        count, belief = self.kalman.chart.size + 1, schedule.slot(sum(self.kalman.sizes))
        points = schedule.slot(space.size, count)
        whole = Slot(points.start, count * space.size)
        self.z, self.variances = (
            belief.part(1, space.size),
            schedule.slot(2 * len(self.kalman.chart.rows)),
        )
        schedule.sweep(self._spread, belief=belief, points=whole)
        schedule.sweep(self._predict, count, z=points, u=last, z_next=points)
        schedule.sweep(
            self._correct,
            belief=belief,
            points=whole,
            row=row,
            u=last,
            belief_next=belief,
            variances=self.variances,
        )

    def _spread(self, belief: Tensor) -> dict[str, Tensor]:
        return {"points": self.kalman.points(belief[None])}

    def _predict(self, z: Tensor, u: Tensor) -> dict[str, Tensor]:
        return {"z_next": self.space.step(z, u)}

    def _correct(self, belief: Tensor, points: Tensor, row: Tensor, u: Tensor) -> dict[str, Tensor]:
        kalman, row = self.kalman, torch.where(row.isfinite(), row, torch.nan)
        belief, _, covariance = kalman.updated(
            *(self.tensor(part[None]) for part in (belief, points, row, u))
        )
        scale = kalman.chart.scale[kalman.chart.rows]
        now = covariance.view(len(scale), -1).diagonal() / scale.square()
        growth = kalman.row_drift * kalman.belief(belief).process[0].exp()
        is_sound = belief.isfinite().all()
        return {
            "belief_next": torch.where(is_sound, belief, 0),
            "variances": torch.cat([now, growth]),
        }
