"""The prediction-error method, for models in innovations form, over one step or many.

Along each run, rows that the model's observer takes in alternate with free runs. With no free
runs, this is maximum likelihood: unbiased under coloured noise and feedback. Longer free runs serve
better where the plant lies outside the model's class.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from physzoo.compile.kernel import trainable
from physzoo.data.trajectories import Trajectories
from physzoo.data.windows import Batch, Windows
from physzoo.dynamics.stepper import Predictor, Stepper
from physzoo.estimation.history import Histories
from physzoo.fitting.shooting import FIXED, Shooting
from physzoo.models.linear.innovations import InnovationsForm

LEAD_IN = 30  # observed rows before a free run
WINDOW = 1000  # rows
EFFORT = 1.2e9  # rows times channels times weights², which an iteration costs
MOST_ROWS, FEWEST_ROWS = 12_000, 1500
PER_WEIGHT = 40  # measurements; fewer of a longer log are overfitted
STALLED = 2e-3  # an iteration that lowers the error by less has done nothing
HELD = 1e3  # the least strength of the prior on A, beside a nonlinear part
STIFFNESS = 3.0  # a pole that is outside by δ counts as an error of so many δ in every row


class Stage(NamedTuple):
    horizon: int  # rows in each free run
    strength: float  # of the prior that holds the nonlinear part near zero


def is_affordable(model: InnovationsForm) -> bool:
    """Whether an iteration can take in enough rows to improve on a subspace regression."""
    weights = sum(map(torch.numel, trainable(model)))
    return FEWEST_ROWS / 2 * model.system.size * weights**2 < EFFORT


class PredictionError:
    """Fits `model` in place, to any runs and from whatever weights it has."""

    def __init__(self, model: InnovationsForm, seed: int, penalties: Sequence[Any] = ()) -> None:
        self.model, self.random = model, np.random.default_rng(seed)
        self.terms = [*penalties] if model.is_nonlinear else [_Poles(model), *penalties]
        self.stepper, self.predictor = Stepper(model, tuned=True), Predictor(model, tuned=True)

    @torch.no_grad()
    def fit(
        self, data: Trajectories, anchor: Tensor, stage: Stage, iterations: int, effort: float = 1
    ) -> Shooting:
        """`effort` multiplies the most rows that are drawn from a long log."""
        model, windows = self.model, Windows(data)
        starts, batch = self._cut(data, windows, anchor, stage, effort)
        shooting = Shooting(
            self.predictor,
            batch,
            anchor,
            free_starts=True,
            starts=self._followed(data, windows, starts),
            terms=self.terms,
        )
        # A free first state in mid-run would let a slow observer pass for a good model.
        is_first = model.tensor(windows.row[starts] == 0)[:, None]
        shooting.start_scale = shooting.start_scale * (is_first + 1e-9)
        if model.is_nonlinear:
            self._hold_core(shooting.prior, stage.strength)
        shooting.solve(iterations, STALLED)
        model.stabilise()
        if not model.is_nonlinear:
            model.stabilise_observer()
        return shooting

    def _cut(
        self, data: Trajectories, windows: Windows, anchor: Tensor, stage: Stage, effort: float
    ) -> tuple[np.ndarray, Batch]:
        """Return the windows' first rows, and the windows with the observed rows as more inputs."""
        model = self.model
        rows = max(EFFORT / len(anchor) ** 2, PER_WEIGHT * len(anchor)) / model.system.size
        rows = min(max(rows, FEWEST_ROWS), effort * MOST_ROWS)
        longest = max(map(len, data.t)) - 1
        steps = math.ceil(
            longest / math.ceil(longest / min(max(WINDOW, 2 * stage.horizon), rows / 2))
        )
        starts, period = windows.starts(steps), LEAD_IN + stage.horizon
        lengths = np.minimum(windows.steps_left[starts], steps)
        starts = np.sort(self.random.permutation(starts)[: math.ceil(rows / lengths.mean())])
        # Where there is time for it, each row is met at several horizons.
        repeats = int(np.clip(rows / 2 / data.rows, 1, 2 if stage.horizon else 1))
        phases = np.repeat(np.arange(repeats) * period // repeats, len(starts))[:, None]
        starts = np.tile(starts, repeats)
        batch = windows.cut(starts, steps).to(anchor)
        seen, places = batch.x[:, :-1].clone(), np.arange(batch.dt.shape[1])
        lead_in = np.minimum(windows.steps_left[starts] // 4, LEAD_IN)[:, None]
        is_free = (places > lead_in) & ((places - lead_in + phases) % period < stage.horizon)
        seen[torch.from_numpy(is_free)] = torch.nan
        return starts, batch._replace(u=torch.cat([batch.u, seen], 2))

    def _hold_core(self, prior: Tensor, strength: float) -> None:
        """Left free, A and K learn to carry a run's first state along, in place of the plant's
        nonlinearity; and an observer that is tuned so finely is unstable on other data."""
        prior[:] = strength
        sizes = list(map(torch.numel, self.model.core))
        change, *_, gain = prior[: sum(sizes)].split(sizes)
        change.view_as(self.model.change)[:, : self.model.order] = max(strength, HELD)
        gain[:] = FIXED

    def _followed(self, data: Trajectories, windows: Windows, starts: np.ndarray) -> Tensor:
        """The states at these rows: smoothed some way back, and then followed by the observer."""
        steps = np.minimum(windows.row[starts], WINDOW)
        runs = np.cumsum(windows.row == 0)[starts] - 1
        firsts = windows.row[starts] - steps
        openings = [data[run].rows(row, row + 2 * LEAD_IN) for run, row in zip(runs, firsts)]
        z = Histories(self.model, openings).estimated(self.stepper)[:, 0]
        if not steps.any():
            return z
        before = windows.cut(starts - steps, steps).to(z)
        given = torch.cat([before.u, before.x[:, :-1]], 2)
        followed = self.predictor.rollout(z, given, before.dt)[:, -1]
        return torch.where((followed.abs() < 1e3 * (1 + z.abs())).all(1, True), followed, z)


class _Poles:
    """A penalty on poles that leave the unit circle: the observer's, and a stable model's."""

    def __init__(self, model: InnovationsForm) -> None:
        self.model = model

    def residuals(self) -> Tensor:
        held = torch.stack(self.model.matrices()[not self.model.options["stable"] :])
        radii = torch.linalg.eigvals(held.nan_to_num(0, 0, 0)).abs()
        return STIFFNESS * (radii - 1).clamp(min=0).sum(1)

    def jacobian(self) -> Tensor:
        weights = trainable(self.model)
        if not (excess := self.residuals()).any():
            return excess.new_zeros(len(excess), sum(map(torch.numel, weights)))
        with torch.enable_grad():
            rows = [
                torch.autograd.grad(each, weights, retain_graph=True, materialize_grads=True)
                for each in self.residuals()
            ]
        return torch.stack(
            [torch.cat([part.flatten() for part in row]) for row in rows]
        ).nan_to_num(0, 0, 0)
