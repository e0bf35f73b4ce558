"""The likeliest states behind measured rows, given a model that may be a little wrong.

It minimises  Σ |(h(z[k]) - y[k]) / noise|² + Σ |(z[k+1] - f(z[k], u[k])) / process noise|²  over
all states by Gauss-Newton. The normal equations are banded, so the cost is linear in the rows. The
last state is what an iterated Kalman filter would give. Jacobians come from finite differences, so
any family serves.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from physzoo.data.trajectories import GAP
from physzoo.data.windows import Batch
from physzoo.dynamics.chart import Chart, nudge
from physzoo.dynamics.stepper import Stepper
from physzoo.numerics.banded import BandedEquations
from physzoo.numerics.jacobian import jacobian
from physzoo.numerics.least_squares import LeastSquares, LevenbergMarquardt
from physzoo.numerics.matrices import array

ITERATIONS = 6
NEGLIGIBLE = 1e-7  # of a channel's spread
WIDEST_RATIO = 1e-6  # of process noise to noise; past it the normal equations lose their digits
FAR = 1e3  # spreads; a step that diverges counts as this far off


class Path:
    """States `z` (batch, T + 1, flat size) with their residuals, in the smoother's chart."""

    def __init__(self, smoother: "Smoother", z: Tensor) -> None:
        self.smoother, self.chart = smoother, smoother.chart
        self.z = self.chart.with_outputs(z)

    @cached_property
    def after(self) -> Tensor:
        return self.smoother.stepped(self.z[:, :-1, None])[:, :, 0]

    @cached_property
    def residuals(self) -> np.ndarray:
        """Each state less its measurement, (batch, T + 1, rows); 0 where there is none."""
        return _bounded(self.chart.offsets(self.z, self.smoother.batch.x), 0)

    @cached_property
    def defects(self) -> np.ndarray:
        """Each state less the step from the one before, (batch, T, n)."""
        return _bounded(self.chart.minus(self.z[:, 1:], self.after), FAR)

    @cached_property
    def jacobians(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the steps, (batch, T, n, n), and of the measurements, (..., rows, n)."""
        chart, before = self.chart, self.z[:, :-1, None]

        def moves(change: Tensor) -> Tensor:
            after = self.smoother.stepped(chart.plus(before, change))
            return chart.minus(after, after[:, :, :1])

        steps = jacobian(moves, before.new_zeros(chart.size), nudge(before))[1]
        return _bounded(steps, 0), _bounded(chart.sensitivity(self.z), 0)


class Smoother(LeastSquares[Path]):
    """`noise` and the `process` noise per usual step have an entry for each place in a flat state,
    in spreads, and may have a leading batch axis. What the chart leaves out stays as it is in `z`.
    """

    def __init__(self, stepper: Stepper, batch: Batch, z: Tensor, chart: Chart) -> None:
        self.stepper, self.chart, self.prior = stepper, chart, z[:, 0]
        self.measured = ~chart.offsets(torch.ones_like(z), batch.x).isnan().cpu().numpy()
        self.lengths = array(batch.dt) / stepper.model.facts.get("step", 1.0)
        # Nothing is known of the inputs during a pause in logging, so it ties no states together.
        usual = batch.dt.where(batch.dt > 0, torch.nan).nanquantile(
            0.8, 1, keepdim=True, interpolation="lower"
        )
        paused = batch.dt > GAP * usual
        self.batch = batch._replace(dt=batch.dt.masked_fill(paused, 0))
        self.lengths[paused.cpu().numpy()] = np.inf
        self.first = Path(self, z)

    def solve(self, noise: np.ndarray, process: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """Return the states, and each window's cost per measurement: near 1 if the noise fits."""
        self.weigh(noise, process)
        path, best, lowest = self.first, self.first.z, np.full(len(self.prior), np.inf)
        for _ in range(ITERATIONS):
            before, (path, _) = path, LevenbergMarquardt(0.0).step(self, path)
            cost, moved = self.objective(path), array(self.chart.minus(path.z, before.z))
            is_better = torch.from_numpy(cost < lowest).to(best.device)
            best = torch.where(is_better[:, None, None], path.z, best)
            is_settled = np.quantile(np.abs(moved).max((1, 2)), 0.9) < 1e-4
            is_stalled, lowest = np.mean(cost < 0.98 * lowest) < 0.1, np.fmin(cost, lowest)
            if is_settled or is_stalled:
                break
        return best, lowest

    def one_step(self, path: Path, noise: np.ndarray, process: np.ndarray) -> Tensor:
        """Return the states that are best if the model is linear about `path`."""
        self.weigh(noise, process)
        equations = self.linearised(path)
        return self.moved(path, equations.solver(np.zeros(()))(equations.gradient)).z

    def weigh(self, noise: np.ndarray, process: np.ndarray) -> None:
        noise = np.maximum(noise, NEGLIGIBLE)[..., None, self.chart.rows]
        least = np.maximum(WIDEST_RATIO * noise.max(-1, keepdims=True), NEGLIGIBLE)
        variance = process[..., None, self.chart.entries] ** 2
        variance = variance * np.maximum(self.lengths, 1e-2)[..., None]
        self.trust, self.stiffness = self.measured / noise**2, 1 / (variance + least**2)

    def linearised(self, point: Path) -> BandedEquations:
        (steps, sensors), size = point.jacobians, self.chart.size
        pulled, trusted = self.stiffness[..., None] * steps, self.trust[..., None] * sensors
        blocks, gradient = sensors.mT @ trusted, (point.residuals[:, :, None] @ trusted)[:, :, 0]
        blocks[:, :-1] += steps.mT @ pulled
        # The first state is held to its guess, and one after a pause to nearly nothing.
        later = np.where(np.isinf(self.lengths)[..., None], 1e-6, self.stiffness)
        blocks[..., range(size), range(size)] += np.concatenate([later[:, :1] ** 0, later], 1)
        gradient[:, 0] += array(self.chart.minus(point.z[:, 0], self.prior))
        gradient[:, 1:] += self.stiffness * point.defects
        gradient[:, :-1] -= (point.defects[:, :, None] @ pulled)[:, :, 0]
        return BandedEquations(blocks, -pulled, gradient)

    def objective(self, point: Path) -> np.ndarray:
        misfit, defects = self.trust * point.residuals**2, self.stiffness * point.defects**2
        return (misfit.sum((1, 2)) + defects.sum((1, 2))) / self.measured.sum((1, 2)).clip(min=1)

    def moved(self, point: Path, step: np.ndarray) -> Path:
        return Path(self, self.chart.plus(point.z, torch.from_numpy(step).to(point.z)))

    def stepped(self, z: Tensor) -> Tensor:
        """Return each of the states (batch, T, points, flat size) after its row's step."""
        u, dt = (part.flatten(0, 1).repeat_interleave(z.shape[2], 0) for part in self.batch[1:3])
        return self.stepper.rollout(z.flatten(0, 2), u[:, None], dt[:, None]).view(z.shape)

    def noise_seen(self) -> np.ndarray:
        """Return each window's noise, (batch, channels), and 0 where too few rows show it.

        Noise in one row spoils the steps to it and from it in opposite ways. A model's own errors
        do not alternate so. What no state can give is noise as well.
        """
        seen, first = self.measured, self.first
        errors = _bounded(self.chart.offsets(first.after, self.batch.x[:, 1:]), 0)
        triples = seen[:, :-2] & seen[:, 1:-1] & seen[:, 2:]
        is_output = np.isin(self.chart.rows, self.chart.model.derived)
        products = first.residuals[:, 1:-1] ** 2 * is_output - errors[:, :-1] * errors[:, 1:]
        counts, noise = triples.sum(1), np.zeros((len(seen), self.chart.channels))
        variance = (products * triples).sum(1) / counts.clip(min=1)
        noise[:, self.chart.rows] = np.sqrt(variance.clip(min=0)) * (counts >= 6)
        return noise


def _bounded(values: Tensor, missing: float) -> np.ndarray:
    return array(values.nan_to_num(missing).clamp(-FAR, FAR))
