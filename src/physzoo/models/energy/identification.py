"""Fits a `Chain` without differentiating through an integrator, which costs five times as much.

First the equation error M(q) v' - f finds the geometry, from several starts. Then the errors of
single steps give the digits. Both are averaged under bumps, so that the noise of neighbouring rows
cancels. Atkeson, An and Hollerbach, "Estimation of Inertial Parameters of Manipulator Loads and
Links" (1986).
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from physzoo.compile.kernel import Eager, compiled, trainable
from physzoo.data.trajectories import Trajectories
from physzoo.data.windows import Windows
from physzoo.dynamics.stepper import Stepper
from physzoo.models.energy.chain import Chain
from physzoo.models.fit_options import FitOptions
from physzoo.models.flow import Flow
from physzoo.models.neural.gradient_matching import RateMatching
from physzoo.numerics.least_squares import Evaluated
from physzoo.numerics.matrices import assign
from physzoo.numerics.normal_equations import NormalEquations
from physzoo.system.channels import Velocity

Balance = Callable[[Tensor, Tensor, bool], tuple[Tensor, Tensor]]

STRETCH = 64  # steps whose Jacobian fits in the processor's cache
GEOMETRY_RATES, RATES = 7000, 24_000  # steps times joints in each stage, which bounds the time
PHASE = 3.0  # radians of the fastest typical motion under half a bump; at 1.5, noise errs double
FOUND = 3e-3  # of a typical force: about what the midpoint rule misses, so no start can do better
LIGHT = 1e-2  # the links' mass or the constant one, in a start that leans on the other


@torch.no_grad()
def fit_chain(
    model: Flow, chain: Chain, balance: Balance, data: Trajectories, fitting: FitOptions
) -> None:
    """Fit the `model` that holds `chain`, and whose equation of motion is `balance`."""
    if not fitting.warm:
        _find_geometry(
            model, chain, balance, _Steps(model, data, GEOMETRY_RATES // len(chain.hinges))
        )
    problem = _StepError(model, chain, _Steps(model, data, RATES // len(chain.hinges)))
    # A first round shows how the errors are correlated.
    for iterations in (12,) if fitting.warm else (15, 20):
        problem.solve(iterations)
    model.facts["error"] = problem.misses().square().mean(0).sqrt().tolist()
    model.facts["refined"] = bool(fitting.penalties)  # only the shooting learner heeds them


class _Steps:
    """About `count` steps in stretches along the data, and bumps to average them under."""

    def __init__(self, model: Flow, data: Trajectories, count: int) -> None:
        windows, scales = Windows(data.filled()), model.scales
        starts = windows.starts(STRETCH)
        count = min(round(count * len(starts) / data.rows) + 1, len(starts))
        starts = starts[np.linspace(0, len(starts) - 1, count).astype(int)]
        x, u, dt, _ = windows.cut(starts, STRETCH).to(scales.center)
        x = torch.where(x.isnan(), x[:, :1], x)
        self.before, self.after = x[:, :-1].flatten(0, 1), x[:, 1:].flatten(0, 1)
        self.u, self.dt = u.flatten(0, 1), dt.reshape(-1, 1)
        lateness = 0.0 if model.facts["integrator"] == "semi-implicit" else 0.5
        self.middles = torch.cat([self.before.lerp(self.after, lateness), self.u], 1)
        pace = model.facts["step"] * float((scales.rate / scales.spread).max())
        rows = torch.arange(dt.shape[1])
        reach = int(np.clip(PHASE / max(pace, 1e-6), 1, max(len(rows) // 4, 1)))
        gaps = (rows - rows[reach - 1 : len(rows) - reach + 1 : max(reach // 2, 1), None]) / reach
        bumps = model.tensor((1 + (torch.pi * gaps.clamp(-1, 1)).cos()) / (2 * reach))
        self.bumps = bumps * (dt > 0)[:, None]

    def rates(self, changes: Tensor) -> Tensor:
        """Return `changes` (steps, n) for each unit of time, and zero past the end of a run."""
        return torch.where(self.dt > 0, changes / self.dt, 0.0)

    def averaged(self, values: Tensor) -> Tensor:
        """Return the mean (bumps, n) of `values` (steps, n) under each bump."""
        return (self.bumps @ values.unflatten(0, (len(self.bumps), -1))).flatten(0, 1)

    def jacobian(self, kernel: Eager, rows: Tensor) -> Tensor:
        """Return the mean (bumps, outputs, P) of the Jacobian of `kernel` at `rows`."""
        parts = (kernel.jacobian(part, 0) for part in rows.chunk(len(self.bumps)))
        return torch.cat([torch.tensordot(b, part, 1) for b, part in zip(self.bumps, parts)])


def _find_geometry(model: Flow, chain: Chain, balance: Balance, steps: _Steps) -> None:
    relaxed, exact = (_EquationError(model, balance, steps, each) for each in (True, False))
    chain.springs.rest.copy_(model.scales.center[model.system.pairs(Velocity)[0]] * chain.hinges)
    first, least, joints = _weights(model), np.inf, torch.arange(len(chain.hinges))
    unit = torch.eye(3)
    planar = unit[chain.hinges.cpu().long()]
    # The axes, whether angles are absolute, and the links' mass: a constant matrix, a planar chain
    # in either kind of angle, and axes that alternate.
    starts = [(planar, 0, LIGHT**2), (planar, 0, 1), (planar, 1, 1)]
    starts += [(unit[axes], 0, 1) for axes in (1 + joints % 2, 2 - joints % 2, joints % 2)]
    starts += [(0.3 * torch.randn(len(joints), 3), 0, 1) for _ in range(2)]
    best = first
    for axes, absolute, mass in starts:
        assign(trainable(model), first)
        chain.links.hang(axes, mass)
        chain.absolute.fill_(absolute)
        chain.log_diagonal.fill_(np.log(LIGHT) / 2 if mass == 1 else 0)
        if least > FOUND and relaxed.solve(15) < 1.2 * least:
            relaxed.solve(25)
            if (error := exact.solve(6)) < least:
                least, best = error, _weights(model)
    assign(trainable(model), best)


class _EquationError:
    """M w' - f over the geometric mean of M's eigenvalues, as the likelihood of the forces has it.

    Without that divisor, a mass matrix that is small or singular would fit any motion.
    """

    def __init__(self, model: Flow, balance: Balance, steps: _Steps, relaxed: bool) -> None:
        velocities = model.system.pairs(Velocity)[1]
        rates = steps.rates(((steps.after - steps.before) / model.scales.spread)[:, velocities])

        def errors_and_size(row: Tensor) -> Tensor:
            x, u, rate = row.split([model.system.size, steps.u.shape[1], len(velocities)], 1)
            mass, force = balance(x, u, relaxed)
            root = torch.linalg.cholesky_ex(mass)[0].diagonal(dim1=1, dim2=2)
            size = 2 * root.log().mean(1, keepdim=True)
            return torch.cat([(mass @ rate[..., None])[..., 0] - force, size], 1)

        self.steps, self.rows = steps, torch.cat([steps.middles, rates], 1)
        self.unit, self.share = float(rates.square().mean().sqrt()) or 1, steps.bumps.sum(2).mean()
        self.kernel = compiled(errors_and_size, self.rows[:1], model)

    def solve(self, iterations: int) -> float:
        """Leave the best weights in place, and return the geometric mean of the joints' errors."""
        none = torch.zeros_like(self._errors())
        problem = RateMatching(self.kernel.parameters, self._errors, self._jacobian, none)
        return float(problem.solve(iterations).log().mean().exp().nan_to_num(torch.inf))

    def _errors(self) -> Tensor:
        values = self.steps.averaged(self.kernel(self.rows))
        self.size = self.unit * (values[:, -1].mean() / self.share).exp()
        return values[:, :-1] / self.size

    def _jacobian(self, weights: Tensor) -> Tensor:
        errors, slopes = self._errors(), self.steps.jacobian(self.kernel, self.rows)
        slopes = slopes[:, :-1] / self.size - errors[..., None] * slopes[:, -1].mean(0) / self.share
        return (slopes * weights[..., None]).flatten(0, 1).float()


class _StepError:
    """The errors come from the model's own step, and their Jacobian from the rates in mid-step.

    They are whitened across the channels: the fastest mode's would otherwise drown the others.
    """

    def __init__(self, model: Flow, chain: Chain, steps: _Steps) -> None:
        self.steps, self.stepper = steps, Stepper(model, tuned=True)
        size, rate = model.system.size, model.scales.rate
        self.columns = [i for i in range(size) if i not in model.system.pairs(Velocity)[0]]
        self.units = rate.where(rate > 0, 1.0)[self.columns]

        def rates(row: Tensor) -> Tensor:
            return model.derivative(row[:, :size], row[:, size:])[:, self.columns] / self.units

        self.field = compiled(rates, steps.middles[:1], model)
        shape = {
            *map(
                id,
                [*chain.links.parameters(), chain.log_diagonal, chain.absolute, chain.springs.rest],
            )
        }
        optional = [torch.full_like(p, id(p) not in shape) for p in trainable(model)]
        self.is_optional = parameters_to_vector(optional) > 0
        self.precision = torch.ones_like(_weights(model))

    def solve(self, iterations: int) -> None:
        errors = self._errors()
        covariance = errors.T @ errors / len(errors) + 1e-12 * torch.eye(errors.shape[1]).to(errors)
        whitening = torch.linalg.inv_ex(torch.linalg.cholesky_ex(covariance)[0])[0]

        def jacobian(weights: Tensor) -> Tensor:
            slopes = whitening @ self.steps.jacobian(self.field, self.steps.middles)
            return (slopes * weights[..., None]).flatten(0, 1)

        given = self.field.parameters, lambda: self._errors() @ whitening.T, jacobian, 0 * errors
        _SparseMatching(self.is_optional, self.precision, *given).solve(iterations)

    def misses(self) -> Tensor:
        """Return the error (steps, channels) of each step."""
        steps = self.steps
        stepped = self.stepper.rollout(steps.before, steps.u[:, None], steps.dt)[:, 0]
        return (stepped - steps.after).nan_to_num(1e3, 1e3, -1e3) * (steps.dt > 0)

    def _errors(self) -> Tensor:
        return self.steps.averaged(self.steps.rates(self.misses()[:, self.columns]) / self.units)


class _SparseMatching(RateMatching):
    """Draws the optional weights to zero, by a `precision` that is updated in place (ARD).

    Springs and friction that the rig lacks would otherwise stand in for digits of the geometry.
    """

    def __init__(self, is_optional: Tensor, precision: Tensor, *problem: Any) -> None:
        super().__init__(*problem)
        self.is_optional, self.precision = is_optional, precision
        self.anchor = self.anchor * ~is_optional

    def linearised(self, point: Evaluated) -> NormalEquations:
        equations, gap = super().linearised(point), point.weights - self.anchor
        equations.unit = equations.curvature.diagonal().mean()
        covariance = torch.linalg.inv_ex(equations.curvature + torch.diag(self.precision - 1))[0]
        determined = (1 - self.precision * covariance.diagonal()).nan_to_num(1).clamp(0, 1)
        # The bumps overlap, and so count the evidence twice. A fallen weight can rise again.
        wanted = (2 * determined + 1e-3) / (gap.square() + 1e-11)
        self.precision.copy_(torch.where(self.is_optional, wanted, 1.0))
        equations.curvature.diagonal().add_(self.precision - 1)
        equations.gradient += (self.precision - 1) * gap
        return equations

    def objective(self, point: Evaluated) -> float:
        extra = (self.precision - 1) @ (point.weights - self.anchor).square() / 2
        return super().objective(point) + float(extra)


def _weights(model: Flow) -> Tensor:
    return parameters_to_vector(trainable(model)).clone()
