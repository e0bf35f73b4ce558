"""Least squares on windows of a log for a description's parameters, at a bounded cost.

The loss is Cauchy's. Its knee lies low where a contact can come a step early or late.
"""

from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from physzoo.compile.kernel import trainable
from physzoo.data.trajectories import Trajectories
from physzoo.estimation.forecasts import pace
from physzoo.fitting.ard import persistence
from physzoo.fitting.lateness import Lateness
from physzoo.fitting.shooting import ERROR_FLOOR, FIXED, OUTLIER, Shooting
from physzoo.fitting.stages import Stages
from physzoo.models.described import Described
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics
from physzoo.numerics.matrices import array

# CPU seconds by the model's own estimate, so that no result depends on the machine.
JACOBIAN_SECONDS, RUN_SECONDS = 1.0, 0.25
FEWEST_POINTS, MOST_POINTS = 100, 2000  # at which slopes are taken
STRIDE_PHASE = 0.6  # radians of the fastest typical motion, over which they are taken once
KNEE = 2.0  # deviations, from which an error counts by its logarithm
EXACT = 1e-3  # spreads of error in a step, under which the sensors of no real robot get
RANGE = 0.03  # of the worst channel's error; one that is exact already must not hold up the others
FAINT = 0.03  # of the prior's precision: a weight with less evidence is not worth its simulations
STALLED = 0.01  # an iteration that lowers the error by less has done nothing


class PhysicalStages:
    """Of the description's weights, only those that are `active` move. `model` may be a wrapper,
    whose own weights move too."""

    def __init__(self, model: Dynamics, data: Trajectories, fitting: FitOptions) -> None:
        self.model, self.data, self.fitting = model, data, fitting
        self.core = next(part for part in model.modules() if isinstance(part, Described))
        self.core.use_residual(self.core.facts["residual"])
        self.active, self.strength = ~self.core.kinds.is_detail, 1.0
        self.lateness = (
            Lateness(model, self.core, data) if fitting.finds_delay and data.u[0].size else None
        )
        self.widest = int(np.clip(STRIDE_PHASE / pace(model), 1, 32))
        self.first = 1 if data.measured.all() else max(8, 4 * self.widest)
        self.renew()

    def renew(self) -> None:
        """Call it when other weights have become trainable."""
        self.cutter = self.of(self.data)
        self.longest, self.random = self.cutter.longest, self.cutter.random

    def of(self, data: Trajectories) -> Stages:
        stages = Stages(self.model, data, self.fitting)
        return self.lateness.applied(stages) if self.lateness else stages

    @property
    def own(self) -> slice:
        """Where the description's weights lie among all that are fitted."""
        parameters = trainable(self.model)
        place = next(i for i, each in enumerate(parameters) if each is self.core.weights)
        first = sum(map(torch.numel, parameters[:place]))
        return slice(first, first + len(self.active))

    @property
    def anchor(self) -> Tensor:
        """The description for what moves of it, and else the weights as they are."""
        anchor = parameters_to_vector(trainable(self.model)).detach().clone()
        anchor[self.own][self.active] = 0
        return anchor

    def shooting(self, steps: int, rows: np.ndarray | None = None) -> Shooting:
        """Return the problem on windows from these `rows`, or on as many as are affordable."""
        slopes = self.active.sum() + 2 * self.cutter.stepper.size * (steps > 1) + 1
        points = np.clip(JACOBIAN_SECONDS / self.model.cost / slopes, FEWEST_POINTS, MOST_POINTS)
        points = max(points, min(self.data.rows / self.widest, 2 * FEWEST_POINTS) * (steps > 1))
        stride = int(max(min(self.widest, steps // 4, np.ceil(self.data.rows / points)), 1))
        if rows is None:
            rows = self.random.permutation(self.cutter.windows.starts(steps))
            lengths = np.minimum(self.cutter.windows.steps_left[rows], steps)
            rows = rows[lengths.cumsum() - lengths < points * stride]
        shooting = self.cutter.shooting_from(rows, self.anchor, steps, stride)
        shooting.outlier = KNEE if self.core.facts["impacts"] or steps == 1 else OUTLIER
        shooting.is_positive[self.own] = torch.from_numpy(self.core.kinds.is_absent)
        shooting.is_positive[-1] |= bool(self.lateness and self.lateness.weight.requires_grad)
        self._hold(shooting, self.active)
        return shooting

    def solved(self, steps: int, iterations: int, rows: np.ndarray | None = None) -> Shooting:
        """Fit in place. A weight that the windows say nothing of rests until the noise has fallen
        threefold."""
        shooting, level = self.shooting(steps, rows), np.inf
        moving, part = self.active, 0.9 if rows is None else 1.0

        def is_done() -> bool:
            return steps == 1 and bool(window_errors(shooting).quantile(part) < EXACT / 3)

        shooting.solve(0)
        _settle_noise(shooting)
        for gain in islice(shooting.iterate(), 0 if is_done() else iterations):
            if gain < STALLED or is_done():
                break
            noise = float(shooting.variance.max().sqrt())
            level = noise if (moving == self.active).all() else level
            self.strength = persistence(shooting)
            is_heard = self.evidence(shooting) > FAINT * self.strength
            moving = self.active if noise < level / 3 else moving & is_heard
            self._hold(shooting, moving)
            _settle_noise(shooting)
        self.model.facts["error"] = (shooting.error * self.model.scales.spread).tolist()
        return shooting

    def evidence(self, shooting: Shooting) -> np.ndarray:
        """Return the curvature that the last step had from the data, by each weight."""
        return array((shooting.equations.curvature.diagonal() - shooting.prior)[self.own])

    def _hold(self, shooting: Shooting, moving: np.ndarray) -> None:
        is_divided = self.model.facts["longest_step"] < self.model.facts["step"]
        self.core.differentiate_by(moving, by_state=shooting.free_starts or is_divided)
        shooting.anchor[self.own] = self.core.weights * self.model.tensor(~moving)
        shooting.prior[:] = self.strength
        shooting.prior[self.own][~moving] = FIXED


def window_errors(shooting: Shooting) -> Tensor:
    """Return the largest error in each window where the iterations stand, in spreads."""
    return shooting.misses.abs().amax((1, 2))


def _settle_noise(shooting: Shooting) -> None:
    typical = shooting.misses[:, 1:].abs().flatten(0, 1).median(0)[0]
    shooting.finest = max(RANGE * float(typical.max()), ERROR_FLOOR)
    shooting.settle_noise()
