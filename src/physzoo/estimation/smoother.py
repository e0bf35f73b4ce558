"""The likeliest states behind measured rows, given a model that may be a little wrong.

It minimises  Σ |(h(z[k]) - y[k]) / noise|² + Σ |(z[k+1] - f(z[k], u[k])) / process noise|²  over
all states by Gauss-Newton, each step of which is the linear smoother of `whitening`. The last state
is what an iterated Kalman filter would give. Jacobians come from finite differences, so any family
serves.
"""

from contextlib import suppress
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from physzoo.data.trajectories import GAP
from physzoo.data.windows import Batch
from physzoo.dynamics.chart import Chart, nudge
from physzoo.dynamics.stepper import Stepper
from physzoo.estimation.whitening import Breakdown, LinearSteps, Whitener
from physzoo.numerics.jacobian import jacobian
from physzoo.numerics.matrices import array

ITERATIONS = 6  # at most. They are not damped: each window keeps its best
NEGLIGIBLE = 1e-7  # of a channel's spread
WIDEST_RATIO = 1e-6  # of process noise to noise, in the cost by which steps are compared
UNKNOWN = 1e7  # the variance that stands in for no measurement, over the largest other one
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
    def steps(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The steps' A, B and defects, (batch, T + 1, ...), in the chart's `columns`.

        A step from nowhere comes first, and holds the first state to its guess. An output follows
        from its own row.
        """
        chart, smoother, before = self.chart, self.smoother, self.z[:, :-1, None]
        (windows, rows), size, width = self.z.shape[:2], chart.size, len(chart.columns)

        def moves(change: Tensor) -> Tensor:
            after = smoother.stepped(chart.plus(before, change))
            return chart.minus(after, after[:, :, :1])

        a, b = np.zeros((2, windows, rows, width, width))
        steps = jacobian(moves, before.new_zeros(size), nudge(before))[1]
        a[:, 1:, :size, :size], b[:] = -_bounded(steps, 0), np.eye(width)
        if width > size:
            b[..., size:, :size] = -_bounded(chart.sensitivity(self.z), 0)[..., size - width :, :]
        first = array(chart.minus(self.z[:, :1], smoother.prior[:, None]))
        defects = (b @ self.offsets[:, 1:, :, None] + a @ self.offsets[:, :-1, :, None])[..., 0]
        defects[..., :size] += np.concatenate([first, self.defects], 1)
        return a, b, defects

    @cached_property
    def offsets(self) -> np.ndarray:
        """Each measurement less its state, (batch, T + 2, columns), after a row for nowhere."""
        return self.smoother.by_column(-self.residuals)


class Smoother:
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
        self.first, self.seen = Path(self, z), self.by_column(self.measured)

    def solve(
        self, noise: np.ndarray, process: np.ndarray, iterations: int = ITERATIONS
    ) -> tuple[Tensor, np.ndarray]:
        """Return the states, and each window's cost per measurement: near 1 if the noise fits."""
        self.weigh(noise, process)
        path, best, lowest = self.first, self.first.z, np.full(len(self.prior), np.inf)
        for _ in range(iterations):
            before, path = path, self._improved(path)
            cost, moved = self._cost(path), array(self.chart.minus(path.z, before.z))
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
        return self._improved(path).z

    def weigh(self, noise: np.ndarray, process: np.ndarray) -> None:
        noise = np.maximum(noise, NEGLIGIBLE)[..., None, self.chart.rows] ** 2
        process = process[..., None, self.chart.entries] ** 2
        least = np.maximum(WIDEST_RATIO**2 * noise.max(-1, keepdims=True), NEGLIGIBLE**2)
        largest = np.maximum(noise.max(-1, keepdims=True), process.max(-1, keepdims=True))
        process = process * self.lengths.clip(1e-2, 1e30)[..., None] + least
        self.trust, self.stiffness = self.measured / noise, 1 / process
        unknown = np.minimum(UNKNOWN * largest, FAR)
        self.variance = np.where(self.seen, self.by_column(self.measured * noise), unknown)
        self.process = np.zeros_like(self.variance[:, 1:])
        self.process[:, 0, : self.chart.size] = 1
        paused = np.isinf(self.lengths)[..., None]
        self.process[:, 1:, : self.chart.size] = np.where(paused, FAR**2, process)

    def by_column(self, values: np.ndarray) -> np.ndarray:
        """Return `values` of the chart's rows in its columns, after a row of zeros."""
        placed = np.zeros((len(values), values.shape[1] + 1, len(self.chart.columns)), values.dtype)
        placed[:, 1:, [self.chart.columns.index(row) for row in self.chart.rows]] = values
        return placed

    def moved(self, path: Path, steps: np.ndarray) -> Path:
        """`steps` are shaped like `path.offsets`."""
        change = torch.from_numpy(steps[:, 1:, : self.chart.size]).to(path.z)
        return Path(self, self.chart.plus(path.z, change))

    def whitened(self, path: Path, windows: slice = slice(None)) -> tuple[Whitener, np.ndarray]:
        """Return the smoother of these windows, laid end to end, and their white defects."""
        a, b, defects, variance, process = (
            np.concatenate(part[windows]) for part in (*path.steps, self.variance, self.process)
        )
        rows = np.arange(len(variance))
        chain = LinearSteps(a, b, rows[(rows + 1) % self.variance.shape[1] > 0], defects)
        whitener = Whitener(chain, variance, process)
        return whitener, whitener(defects[None])[:, 0]

    def _improved(self, path: Path) -> Path:
        return self.moved(path, self._steps(path, 0, len(path.z)))

    def _steps(self, path: Path, first: int, last: int) -> np.ndarray:
        """A window that breaks down takes no step, and spares the others."""
        offsets, middle = path.offsets[first:last], (first + last) // 2
        with suppress(Breakdown):
            whitener, white = self.whitened(path, slice(first, last))
            if np.isfinite(noise := whitener.noise(white)).all():
                return offsets - noise.reshape(offsets.shape)
        if middle == first:
            return 0 * offsets
        return np.concatenate([self._steps(path, first, middle), self._steps(path, middle, last)])

    def _cost(self, path: Path) -> np.ndarray:
        misfit, defects = self.trust * path.residuals**2, self.stiffness * path.defects**2
        return (misfit.sum((1, 2)) + defects.sum((1, 2))) / self.measured.sum((1, 2)).clip(min=1)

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
