"""Levenberg-Marquardt on simulated windows: multiple shooting.

It minimises  n/2 · Σ_channels log(mean squared error) + |θ - θ₀|² / 2.  The first term is the
likelihood with each channel's noise level unknown, so no weight needs tuning: clean data are fitted
to the last digit, and on noisy data the second term holds back what the data do not determine.
Each window's first state can be free; those unknowns are eliminated by a Schur complement.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from physzoo.data.windows import Batch
from physzoo.dynamics.state import State
from physzoo.dynamics.stepper import Stepper
from physzoo.kernels.kernel import trainable

CHUNK = 1_500_000  # Jacobian entries at a time; more would fall out of the processor's cache
OUTLIER = 5.0  # errors beyond this many deviations count by their logarithm
ERROR_FLOOR = 1e-7  # of a channel's spread
ERROR_CEILING = 1e3


@dataclass
class Linearisation:
    """Normal equations in the parameters (P) and each window's first state (n)."""

    curvature: Tensor  # (P, P)
    gradient: Tensor  # (P,)
    start_curvature: Tensor  # (windows, n, n)
    coupling: Tensor  # (windows, n, P)
    start_gradient: Tensor  # (windows, n)


class Shooting:
    """Fits the trainable parameters of `stepper.model` to `batch`, in place.

    `anchor` is θ₀. With `free_starts`, the windows' first states are fitted too.
    """

    def __init__(self, stepper: Stepper, batch: Batch, anchor: Tensor, free_starts: bool) -> None:
        self.stepper, self.model = stepper, stepper.model
        self.batch, self.anchor, self.free_starts = batch, anchor, free_starts
        self.parameters = trainable(self.model)
        self.counts = (~batch.x[:, 0 if free_starts else 1 :].isnan()).sum((0, 1)).clamp(min=1)
        with torch.no_grad():
            self.starts = self.guess = self.model.initial(batch.start).flat()
        hidden = self.starts.shape[1] - self.model.system.size
        self.start_scale = torch.cat([self.model.scales.spread, self.starts.new_ones(hidden)])
        self.variance = torch.ones_like(self.model.scales.spread)

    @torch.no_grad()
    def solve(
        self, iterations: int, tolerance: float = 1e-3, tick: Callable[[], object] = lambda: None
    ) -> Tensor:
        """Iterate until the error falls by less than `tolerance` of itself, three times running.

        Returns each channel's error, in units of its spread.
        """
        theta, damping, stalled = parameters_to_vector(self.parameters), 1e-3, 0
        errors = self.errors(self.starts)
        self.variance = self._mean(errors.square())
        for _ in range(iterations):
            self.variance = self._mean(self._robust(errors))
            objective = self._objective(errors, theta, self.starts)
            system = self.linearise(theta)
            for _ in range(12):
                change, start_change = self._step(system, damping)
                self._assign(theta + change)
                trial = self.errors(self.starts + start_change)
                gain = objective - self._objective(
                    trial, theta + change, self.starts + start_change
                )
                if gain > 0:
                    break
                damping *= 5
            else:
                self._assign(theta)
                break
            theta, errors, self.starts = theta + change, trial, self.starts + start_change
            damping = max(damping / 4, 1e-14)
            tick()
            stalled = stalled + 1 if gain < tolerance * self.counts.sum() else 0
            if stalled == 3:
                break
        return self._mean(errors.square()).sqrt()

    def errors(self, starts: Tensor) -> Tensor:
        """(windows, T + 1, channels), in units of spread; zero where nothing was measured."""
        states = self.stepper.rollout(starts, self.batch.u, self.batch.dt)
        return self._errors(starts, states, self.batch)

    def linearise(self, theta: Tensor) -> Linearisation:
        size, channels = self.stepper.size, self.model.system.size
        curvature, gradient = torch.diag(torch.ones_like(theta)), theta - self.anchor
        blocks = []
        for windows in self._chunks(size * (size + len(theta))):
            batch, starts = self.batch.pick(windows), self.starts[windows]
            states, slopes = self.stepper.sensitivities(starts, batch.u, batch.dt)
            errors = self._errors(starts, states, batch)
            usable = ~batch.x.isnan() & (errors.abs() < ERROR_CEILING)
            weights = usable / (self.variance + errors.square() / OUTLIER**2).sqrt()
            residuals, gains = errors * weights, weights / self.model.scales.spread
            rows = slopes[:, :, :channels].mul_(gains[:, 1:, :, None]).nan_to_num_(0, 0, 0)
            rows, later = rows.flatten(1, 2), residuals[:, 1:].flatten(1)
            by_parameter = rows[..., size:].flatten(0, 1)
            curvature.addmm_(by_parameter.T, by_parameter)
            gradient.addmv_(by_parameter.T, later.flatten())
            if self.free_starts:
                block = rows[..., :size].mT @ torch.cat([rows, later[..., None]], 2)
                block[:, :channels, :channels] += torch.diag_embed(gains[:, 0].square())
                block[:, :channels, -1] += gains[:, 0] * residuals[:, 0]
                blocks.append(block * self.start_scale[:, None])
        block = torch.cat(blocks) if blocks else theta.new_zeros(0, size, size + len(theta) + 1)
        own = block[..., :size] * self.start_scale + torch.diag(torch.ones_like(self.start_scale))
        drift = ((self.starts - self.guess) / self.start_scale)[: len(block)]
        return Linearisation(curvature, gradient, own, block[..., size:-1], block[..., -1] + drift)

    def _step(self, system: Linearisation, damping: float) -> tuple[Tensor, Tensor]:
        own = system.start_curvature
        own = own + torch.diag_embed(damping * own.diagonal(dim1=1, dim2=2))
        right = torch.cat([system.coupling, system.start_gradient[..., None]], 2)
        solved = torch.linalg.solve_ex(own, right)[0]
        reduction = system.coupling.flatten(0, 1).T @ solved.flatten(0, 1)
        reduced = system.curvature - reduction[:, :-1]
        reduced.diagonal().add_(damping * system.curvature.diagonal().mean())
        factor = torch.linalg.cholesky_ex(reduced)[0]
        change = torch.cholesky_solve((reduction[:, -1] - system.gradient)[:, None], factor)[:, 0]
        if not self.free_starts:
            return change, torch.zeros_like(self.starts)
        return change, -(solved[..., :-1] @ change + solved[..., -1]) * self.start_scale

    def _errors(self, starts: Tensor, states: Tensor, batch: Batch) -> Tensor:
        x = State.from_flat(torch.cat([starts[:, None], states], 1), self.model.system).x
        errors = self.model.scales.error(x, batch.x).nan_to_num(ERROR_CEILING)
        errors = errors.clamp(-ERROR_CEILING, ERROR_CEILING).masked_fill(batch.x.isnan(), 0)
        errors[:, 0] *= self.free_starts
        return errors

    def _robust(self, errors: Tensor) -> Tensor:
        knee = OUTLIER**2 * self.variance
        return knee * torch.log1p(errors.square() / knee)

    def _mean(self, squares: Tensor) -> Tensor:
        return squares.sum((0, 1)) / self.counts + ERROR_FLOOR**2

    def _objective(self, errors: Tensor, theta: Tensor, starts: Tensor) -> float:
        misfit = (self.counts * self._mean(self._robust(errors)).log()).sum()
        drift = ((starts - self.guess) / self.start_scale).square().sum()
        return float(misfit + (theta - self.anchor).square().sum() + drift) / 2

    def _assign(self, theta: Tensor) -> None:
        for parameter, values in zip(
            self.parameters, theta.split([p.numel() for p in self.parameters])
        ):
            parameter.copy_(values.view_as(parameter))

    def _chunks(self, entries_per_step: int) -> Iterator[slice]:
        windows, steps = self.batch.dt.shape
        size = max(8, CHUNK // (entries_per_step * steps))
        return (slice(first, first + size) for first in range(0, windows, size))
