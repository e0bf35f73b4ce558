"""Levenberg-Marquardt on simulated windows: multiple shooting.

It minimises  n/2 · Σ_channels log(mean squared error) + |θ - θ₀|² / 2.  The first term is the
likelihood with each channel's noise level unknown, so no weight needs tuning: clean data are fitted
to the last digit, and on noisy data the second term holds back what the data do not determine.
Each window's first state can be free; those unknowns are eliminated by a Schur complement.

An oversampled log is simulated row by row, but its errors are averaged over `stride` rows and their
slopes taken once in so many rows. Every row still counts, at a fraction of the cost.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils import parameters_to_vector

from physzoo.compile.kernel import trainable
from physzoo.data.windows import Batch
from physzoo.dynamics.state import State
from physzoo.dynamics.stepper import Stepper
from physzoo.numerics.least_squares import LeastSquares, LevenbergMarquardt
from physzoo.numerics.matrices import assign, gram
from physzoo.numerics.normal_equations import NormalEquations

CHUNK = 1_500_000  # Jacobian entries at a time; more would fall out of the processor's cache
LARGEST_CHUNK = 8_000_000  # but long windows are worth taking side by side
KEPT = 60_000_000  # Jacobian entries that are kept, in single precision, to correct a step by
OUTLIER = 5.0  # errors beyond this many deviations count by their logarithm
NOTHING = 1e-5  # a share of the error that is not worth another try
FIXED = 1e12  # a prior under which a weight does not move
ERROR_FLOOR = 1e-7  # of a channel's spread
ERROR_CEILING = 1e3  # spreads; beyond it a run has diverged, and gives no gradient


class _Point(NamedTuple):
    theta: Tensor
    starts: Tensor
    states: Tensor
    residuals: Tensor


class Shooting(LeastSquares[_Point]):
    """Fits the trainable parameters of `stepper.model` to `batch`, in place.

    `anchor` is θ₀. With `free_starts`, the windows' first states are fitted too, from `starts` if
    these are given. `terms` are bound penalties.
    """

    def __init__(
        self,
        stepper: Stepper,
        batch: Batch,
        anchor: Tensor,
        free_starts: bool,
        *,
        starts: Tensor | None = None,
        stride: int = 1,
        terms: Sequence[Any] = (),
    ) -> None:
        self.stepper, self.model, self.terms = stepper, stepper.model, terms
        self.anchor, self.free_starts, self.stride = anchor, free_starts, stride
        self.batch = batch = _padded(batch, stride)
        self.parameters = trainable(self.model)
        self.missing = batch.x.isnan()
        self.missing[:, 0] |= not free_starts
        self.shares = self._pooled((~self.missing).to(batch.x))
        self.counts = (self.shares > 0).sum((0, 1)).clamp(min=1)
        with torch.no_grad():
            self.starts = self.model.initial(batch.start).flat() if starts is None else starts
        self.guess = self.starts
        hidden = self.starts.new_full((stepper.size - self.model.system.size,), 1.0)
        self.start_scale = torch.cat([self.model.scales.spread, hidden]).expand_as(self.starts)
        self.variance = torch.ones_like(self.model.scales.spread)
        self.outlier, self.finest = OUTLIER, ERROR_FLOOR
        self.is_positive = torch.zeros_like(anchor).bool()  # which weights may not fall below zero
        self.prior, self.solver = torch.ones_like(anchor), LevenbergMarquardt()
        self.negligible = NOTHING * float(self.counts.sum())
        self._rows: list[tuple[slice, Tensor, Tensor, Tensor]] = []
        self.states = self.starts[:, None]

    @torch.no_grad()
    def solve(self, iterations: int, tolerance: float = 1e-3, enough: float = 0.0) -> Tensor:
        """Iterate until the error falls by less than `tolerance` of itself, three times running.

        Returns each channel's error, in units of its spread. One below `enough` is left as it is.
        """
        stalled, (self.states, self.misses) = 0, self._simulate(self.starts)
        for gain in islice(self.iterate(), iterations if self.error.max() > enough else 0):
            stalled = stalled + 1 if gain < tolerance else 0
            if stalled == 3 or self.error.max() < enough:
                break
        return self.error

    @property
    def error(self) -> Tensor:
        """Each channel's error where the iterations stand, in units of its spread."""
        return self._mean(self.misses.square()).sqrt()

    @torch.no_grad()
    def iterate(self) -> Iterator[float]:
        """Take steps while any helps, and yield the share by which each lowered the error."""
        theta = parameters_to_vector(self.parameters) if self.parameters else self.anchor
        self.states, self.misses = self._simulate(self.starts)
        self.variance = self._mean(self.misses.square())
        self.solver.damping = np.minimum(self.solver.damping, 1e-3)
        point = _Point(theta, self.starts, self.states, self.misses)
        for better, gain in self.solver.steps(self, point):
            theta, self.starts, self.states, self.misses = better
            assign(self.parameters, theta)
            yield gain / float(self.counts.sum())
        assign(self.parameters, theta)

    def settle_noise(self) -> None:
        """Lower the noise levels at once to those at which the outliers are out."""
        for _ in range(10):
            self.variance = self._mean(self._robust(self.misses))

    @torch.no_grad()
    def evidence(self, finest: float) -> Tensor:
        """Return the curvature (P, P) by the weights, with the noise at least `finest` spreads."""
        self.solve(0)
        self.finest, self.variance = max(finest, self.finest), self._mean(self.misses.square())
        self.settle_noise()
        self.is_positive = torch.zeros_like(self.is_positive)
        theta = parameters_to_vector(self.parameters)
        return self.linearised(_Point(theta, self.starts, self.states, self.misses)).reduced(0.0)[2]

    def errors(self, starts: Tensor) -> Tensor:
        """(windows, T / stride + 1, channels) in spreads; zero where nothing was measured."""
        return self._simulate(starts)[1]

    def linearised(self, point: _Point) -> NormalEquations:
        self.variance, theta = self._mean(self._robust(point.residuals)), point.theta
        size, channels = self.stepper.size, self.model.system.size
        curvature = torch.diag(self.prior)
        gradient, blocks = self.prior * (theta - self.anchor), []
        self._rows = []
        for windows in self._chunks(size * (size + len(theta))):
            slopes, errors = self._slopes(windows), self.misses[windows]
            usable = (self.shares[windows] > 0) & (errors.abs() < ERROR_CEILING)
            weights = usable / (self.variance + errors.square() / self.outlier**2).sqrt()
            residuals, gains = errors * weights, weights / self.model.scales.spread
            seen = usable.any(1).any(0).nonzero()[:, 0]
            rows = slopes[:, :, :channels] if len(seen) == channels else slopes[:, :, seen]
            rows = rows.mul_(gains[:, 1:, seen, None]).nan_to_num_(0, 0, 0)
            rows, later = rows.flatten(1, 2), residuals[:, 1:, seen].flatten(1)
            if self.misses.numel() * (size + len(theta)) <= KEPT:
                self._rows.append((windows, seen, weights[:, 1:, seen].flatten(1), rows.float()))
            by_parameter = rows[..., size:].flatten(0, 1)
            curvature += gram(by_parameter)
            gradient.addmv_(by_parameter.T, later.flatten())
            if self.free_starts:
                own = rows[..., :size].mT
                block = torch.cat([own @ rows, own @ later[..., None]], 2)
                block[:, :channels, :channels] += torch.diag_embed(gains[:, 0].square())
                block[:, :channels, -1] += gains[:, 0] * residuals[:, 0]
                blocks.append(block * self.start_scale[windows, :, None])
        for term in self.terms:
            jacobian = term.jacobian()
            curvature.addmm_(jacobian.T, jacobian, alpha=self._penalty_gain())
            gradient.addmv_(jacobian.T, term.residuals(), alpha=self._penalty_gain())
        is_held = self.is_positive & (theta <= 0) & (gradient > 0)
        curvature.diagonal().add_(FIXED**2 * is_held)
        block = torch.cat(blocks) if blocks else theta.new_zeros(0, size, size + len(theta) + 1)
        own = block[..., :size] * self.start_scale[: len(block), None] + torch.eye(size).to(block)
        drift = ((self.starts - self.guess) / self.start_scale)[: len(block)]
        gradient = torch.cat([gradient, (block[..., -1] + drift).flatten()])
        self.equations = NormalEquations(curvature, gradient, own, block[..., size:-1])
        if len(theta):
            moving = curvature.diagonal()[(self.prior < FIXED) & ~is_held]
            self.equations.unit = moving.mean().nan_to_num(1)
        return self.equations

    def correction(
        self, point: _Point, whole: Tensor, reached: _Point, solve: Callable[[Tensor], Tensor]
    ) -> Tensor | None:
        if not self._rows:
            return None
        step, misses = self.equations.parts(whole), reached.residuals
        size, by_parameter, by_start = self.stepper.size, torch.zeros_like(step[0]), []
        for windows, seen, weights, rows in self._rows:
            rest = ((misses - self.misses)[windows][:, 1:, seen].flatten(1) * weights).float()
            starts = (
                step[1][windows] * self.start_scale[windows]
                if self.free_starts
                else 0 * self.starts[windows]
            )
            along = torch.cat([starts, step[0].expand(len(starts), -1)], 1).float()
            pull = ((rest[:, None] - (rows @ along[..., None]).mT) @ rows)[:, 0]
            by_parameter += pull[:, size:].sum(0)
            by_start.append(pull[:, :size] * self.start_scale[windows])
        bend = solve(torch.cat([by_parameter, torch.cat(by_start)[: len(step[1])].flatten()]))
        return bend if bend[: len(step[0])].norm() < step[0].norm() else None

    def moved(self, point: _Point, step: Tensor) -> _Point:
        change, moves = self.equations.parts(step)
        theta, starts = point.theta + change, point.starts
        theta = torch.where(self.is_positive, theta.clamp(min=0), theta)
        if self.free_starts:
            x, hidden = State.from_flat(starts + moves * self.start_scale, self.model.system)
            starts = State(self.model.geometry.normalised(x), hidden).flat()
        assign(self.parameters, theta)
        return _Point(theta, starts, *self._simulate(starts))

    def _slopes(self, windows: slice) -> Tensor:
        batch = self.batch.pick(windows)
        if self.stride == 1 and int(self.model.substeps(batch.dt).max()) > 1:
            return self.stepper.sensitivities(self.starts[windows], batch.u, batch.dt)[1]
        return strided_slopes(self.stepper, self.states[windows], batch, self.stride)

    def _simulate(self, starts: Tensor) -> tuple[Tensor, Tensor]:
        """The states in every row, and the averaged errors."""
        later = self.stepper.rollout(starts, self.batch.u, self.batch.dt)
        states = torch.cat([starts[:, None], later], 1)
        x = State.from_flat(states, self.model.system).x
        errors = self.model.scales.error(x, self.batch.x).nan_to_num(ERROR_CEILING)
        errors = errors.clamp(-ERROR_CEILING, ERROR_CEILING).masked_fill(self.missing, 0)
        return states, self._pooled(errors) / self.shares.clamp(min=1)

    def _pooled(self, values: Tensor) -> Tensor:
        """Sums over the rows nearest to each `stride`-th one."""
        if self.stride == 1:
            return values
        padded = pad(values, (0, 0, self.stride // 2, (self.stride - 1) // 2))
        return padded.unflatten(1, (-1, self.stride)).sum(2)

    def _penalty_gain(self) -> float:
        """At a weight of 1, a violation counts like a prediction error of its size."""
        return float(self.counts.sum() / self.variance[self.counts > 1].mean().nan_to_num(1))

    def _robust(self, errors: Tensor) -> Tensor:
        knee = self.outlier**2 * self.variance
        return knee * torch.log1p(errors.square() / knee)

    def _mean(self, squares: Tensor) -> Tensor:
        return squares.sum((0, 1)) / self.counts + self.finest**2

    def objective(self, point: _Point) -> float:
        theta, starts, _, errors = point
        misfit = (self.counts * self._mean(self._robust(errors)).log()).sum()
        drift = ((starts - self.guess) / self.start_scale).square().sum()
        for term in self.terms:
            misfit += self._penalty_gain() * term.residuals().square().sum()
        return float(misfit + self.prior @ (theta - self.anchor).square() + drift) / 2

    def _chunks(self, entries_per_step: int) -> Iterator[slice]:
        windows, steps = self.batch.dt.shape
        entries = entries_per_step * steps // self.stride
        size = max(CHUNK // entries, min(32, LARGEST_CHUNK // entries), 1)
        return (slice(first, first + size) for first in range(0, windows, size))


def strided_slopes(stepper: Stepper, states: Tensor, batch: Batch, stride: int) -> Tensor:
    """Sensitivities of every `stride`-th of `states`, from one mean step amid each `stride`."""
    lengths = batch.dt.unflatten(1, (-1, stride))[..., None]
    total = lengths.sum(2)
    impulse = (batch.u.unflatten(1, (total.shape[1], stride)) * lengths).sum(2)
    sequence = torch.cat([impulse / torch.where(total > 0, total, 1), total / stride], 2)
    return stepper.chained(states[:, (stride - 1) // 2 : -1 : stride], sequence, stride)


def _padded(batch: Batch, stride: int) -> Batch:
    """With steps of zero, up to a multiple of `stride`."""
    extra = -batch.dt.shape[1] % stride
    x, u = pad(batch.x, (0, 0, 0, extra), value=torch.nan), pad(batch.u, (0, 0, 0, extra))
    return Batch(x, u, pad(batch.dt, (0, extra)), batch.start)
