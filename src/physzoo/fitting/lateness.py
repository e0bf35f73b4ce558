"""A delay of all the inputs, fitted together with a model's weights.

Each row's inputs are given with those before it, and a step takes the mean of the delayed input
over its own length, as `Delayed` does.
"""

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.stepper import Stepper
from physzoo.fitting.shooting import Shooting
from physzoo.fitting.stages import Stages
from physzoo.models.described import Described
from physzoo.models.interface import Dynamics

LONGEST, MOST_ROWS = 0.15, 40  # seconds, and rows: a robot that is later cannot be controlled
SMALLEST = 0.02  # of a row; a delay that is this near to whole rows is those


class Lateness:
    """Until it is concluded, the model has one more weight, its last: the delay in rows."""

    def __init__(self, model: Dynamics, core: Described, data: Trajectories) -> None:
        self.model, self.core, self.interval = model, core, (0.0, 0.0)
        most = min(LONGEST / model.facts["step"], MOST_ROWS, max(map(len, data.t)) / 8)
        self.most = max(int(most), 2)
        self.weight = nn.Parameter(model.tensor([0.0]))
        model.add_module("lateness", nn.ParameterList([self.weight]))

    @property
    def rows(self) -> float:
        return float(self.weight.clamp(0, self.most))

    def applied(self, stages: Stages) -> Stages:
        """Before its first row, a run had that row's inputs."""
        windows = stages.windows
        rows = np.arange(len(windows.u))[:, None]
        earlier = rows - np.minimum(np.arange(self.most + 2), windows.row[:, None])
        windows.u = np.hstack([windows.u[earlier].reshape(len(rows), -1), 0 * rows, rows**0])
        stages.stepper = _LateStepper(self.model, tuned=True, compile=False)
        return stages

    def search(self, shooting: Shooting) -> None:
        """Move to the whole number of rows that errs least, if that is far from the present one."""

        def error(rows: float) -> float:
            self.weight.fill_(rows)
            return float(shooting.solve(0).log().mean())

        trials = np.unique(np.geomspace(1, self.most + 1, 8).round()) - 1
        self.weight.fill_(min([self.rows, *trials.tolist()], key=error))

    def divides(self) -> bool:
        """Return whether the delay ends within a row, which the steps then resolve."""
        is_within = abs(self.rows - round(self.rows)) > SMALLEST
        self.core.divide_for([self.rows * self.model.facts["step"]] * is_within)
        return bool(self.model.facts["longest_step"] < self.model.facts["step"])

    def settle(self) -> None:
        """Take whole rows if the interval allows them, and hold the delay there."""
        low, high = self.interval
        whole = round(self.rows) * (low > SMALLEST)
        self.weight.fill_(whole if low - SMALLEST <= whole <= high + SMALLEST else self.rows)
        self.weight.requires_grad_(False)
        self.divides()

    def conclude(self) -> None:
        step = self.model.facts["step"]
        self.model.facts["found_delay"] = float(f"{self.rows * step:.6g}")
        del self.model.lateness


class _LateStepper(Stepper):
    def _scan(self, z: Tensor, sequence: Tensor) -> Tensor:
        own = self.model.free_run(z, self._mixed(sequence))
        return self.kernel.scan(z, sequence) if own is None else own

    def _advance(self, row: Tensor) -> Tensor:
        z, given = row.tensor_split([self.size], 1)
        return super()._advance(torch.cat([z, self._mixed(given)], 1))

    def _subdivide(self, u: Tensor, dt: Tensor) -> tuple[Tensor, Tensor]:
        sequence, ends = super()._subdivide(u, dt)
        places = torch.arange(sequence.shape[1], device=dt.device).repeat(len(dt), 1)
        rows = torch.searchsorted(ends, places).clamp(max=dt.shape[1] - 1)
        counts = self.model.substeps(dt).clamp(min=1).gather(1, rows).to(dt)
        sequence[..., -3], sequence[..., -2] = (
            1 - (ends.gather(1, rows) + 1 - places) / counts,
            1 / counts,
        )
        return sequence, ends

    def _mixed(self, given: Tensor) -> Tensor:
        """From the inputs of several rows, the shares of its row at which a step starts and for
        which it lasts, and dt; to the acting inputs and dt."""
        inputs, start, length, dt = given.split([given.shape[-1] - 3, 1, 1, 1], -1)
        inputs, length = inputs.unflatten(-1, (-1, self._inputs)), length.where(length > 0, 1)
        rows = self.model.lateness[0].clamp(0, inputs.shape[-2] - 2)  # type: ignore[index]
        ages = rows - start + 1 - torch.arange(inputs.shape[-2]).to(given)
        shares = (_ramp(ages) - _ramp(ages - length)) / length
        return torch.cat([(inputs * shares[..., None]).sum(-2), dt], -1)


def _ramp(x: Tensor) -> Tensor:
    """At its corners it has the slope to their right, as a delay of zero can only grow."""
    return torch.where((x > -1e-9) & (x < 1 - 1e-9), x, (x > 0.5).to(x))
