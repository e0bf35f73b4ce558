"""Maximum likelihood with a noise model, for any small model, and its constants' intervals.

The Kalman smoother weighs process noise against that of the sensors, and an autoregression takes
out what colour its innovations keep. If they are then white, the model is right, and this estimate
is the best one: unbiased under feedback and on an unstable plant too. If they are not, free runs
judge better, and the estimate only widens the intervals.
"""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from physzoo.budget import is_spent
from physzoo.compile.kernel import trainable
from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.chart import nudge
from physzoo.dynamics.stepper import Stepper
from physzoo.estimation.covariances import Noise, NoiseLikelihood, covariance
from physzoo.estimation.history import Histories, can_smooth, default_settings
from physzoo.estimation.smoother import NEGLIGIBLE, Path
from physzoo.estimation.whitening import Breakdown, LinearSteps, regress
from physzoo.fitting.ard import ARDPrior
from physzoo.fitting.residuals import predictability
from physzoo.models.fit_options import FitOptions
from physzoo.numerics.jacobian import jacobian
from physzoo.numerics.least_squares import LeastSquares, LevenbergMarquardt
from physzoo.numerics.matrices import Z95, array, assign, gram, triangular
from physzoo.numerics.normal_equations import NormalEquations

MOST_WEIGHTS, FEW_WEIGHTS = 300, 24
EFFORT, MOST_ROWS, WINDOW = 1.5e6, 20_000, 2000  # rows times unknowns times weights; rows; rows
LAGS = 12  # of the autoregression, at most


class _Estimate(NamedTuple):
    theta: Tensor
    path: Path
    chain: LinearSteps


class MaximumLikelihood(LeastSquares[_Estimate]):
    """Of a stepper's tuned weights. The path and the noise are fitted along with them."""

    negligible = 0.02

    def __init__(self, stepper: Stepper, data: Trajectories, prior: ARDPrior, seed: int) -> None:
        self.stepper, self.model, self.prior = stepper, stepper.model, prior
        model, self.weights = self.model, trainable(stepper.model)
        most = int(np.clip(EFFORT / (stepper.size * len(prior.anchor)), 1000, MOST_ROWS))
        length = min(WINDOW, most // 2)
        pieces = [(i, a) for i, t in enumerate(data.t) for a in range(0, len(t) - 2, length)]
        self.is_whole = data.rows <= most
        chosen = np.linspace(0, len(pieces) - 1, math.ceil(len(pieces) * min(most / data.rows, 1)))
        self.pieces = [pieces[i] for i in chosen.astype(int)]
        histories = Histories(model, [data[i].rows(a, a + length) for i, a in self.pieces])
        z = histories.followed(stepper)
        smoother, _ = histories.smoother(stepper, z, model.latent_states, length)
        self.smoother, self.chart = smoother, smoother.chart
        self.steps = array(smoother.batch.dt) > 0  # (windows, T); the others are padding
        self.rows = np.c_[self.steps[:, :1], self.steps]
        left = (self.rows.cumsum() - 1).reshape(self.rows.shape)[:, :-1][self.steps]
        seen = smoother.seen[:, 1:].copy()
        seen[:, 0, self.chart.size :] = True  # no step ties a first row's outputs to anything
        self.left, self.measured = left, seen[:, 1:][self.steps]
        origin = z[:, :1].expand_as(z)
        bends = smoother.by_column(array(self.chart.offsets(origin, histories.guess)))
        variance = np.array([_rough(part) for part in np.where(smoother.seen, bends, np.nan).T])
        width, lengths = len(variance), smoother.lengths[self.steps]
        self.noises = NoiseLikelihood(
            seen[self.rows],
            np.tile(variance, (self.rows.sum(), 1)),
            left,
            lengths,
            np.full((width, width), 100.0),
            seed,
        )
        self.noises.least_variance = NEGLIGIBLE**2
        drift = 3 * np.array(default_settings(model, model.latent_states)["drift"])
        process = np.pad(drift[self.chart.entries] ** 2, (0, width - self.chart.size))
        self.noise = Noise(np.ones(width), process, np.full((len(left), width), NEGLIGIBLE**2))
        levels = np.ones(model.system.size)
        levels[self.chart.rows] = [
            variance[self.chart.columns.index(row)] ** 0.5 for row in self.chart.rows
        ]
        self.start = self._point(
            parameters_to_vector(self.weights).detach(),
            Path(smoother, smoother.solve(levels, drift)[0]),
        )
        self.lags, self.passes = [0] * width, 0

    def linearised(self, point: _Estimate) -> NormalEquations:
        """Smoothed states hold the very noise that they are weighed against, which would bias the
        weights. So the slopes are taken at filtered states, and `tilt` makes the objective agree.
        """
        assign(self.weights, point.theta)
        chain, precision = point.chain, self.prior.precision
        whitener = self.noises.whitener(chain, self.noise)
        noise = whitener.filtered_noise(whitener(chain.defect[None])[:, 0])
        design = self._design(self._without(point.path, noise), chain)
        count, afresh = len(design) * (len(design) <= FEW_WEIGHTS), self.passes in (1, 2, 4)
        best, _ = self.noises.settled(chain, design, count, self.noise, afresh)
        self.noise, self.whitener, self.passes = best.noise, best.whitener, self.passes + 1
        self.white = np.c_[best.white[:, 0], self.whitener(self._design(point.path, chain))]
        left = best.residual.reshape(self.measured.shape)
        self.lags = [_order(part[seen]) for part, seen in zip(left.T, self.measured.T)]
        parts = self._by_channel(best.residual[:, None])
        self.variances = np.array([np.mean(part**2) if len(part) else 1 for part in parts])
        self.rows_white = self._uncoloured(best.white)
        rows, smoothed = map(self.model.tensor, (self.rows_white, self._uncoloured(self.white)))
        self.origin, self.tilt = point.theta, rows[:, 0] @ (smoothed - rows)[:, 1:]
        gradient = precision * (point.theta - self.prior.anchor) - rows[:, 0] @ rows[:, 1:]
        curvature = gram(rows[:, 1:].contiguous()) + precision.diag()
        return NormalEquations(curvature, gradient, unit=curvature.diagonal())

    def objective(self, point: _Estimate) -> float:
        try:
            whitener = self.noises.whitener(point.chain, self.noise)
            residual = self._uncoloured(whitener(point.chain.defect[None]))[:, 0]
        except Breakdown:
            return math.inf
        drift = float(self.prior.precision @ (point.theta - self.prior.anchor).square())
        return (residual @ residual + drift) / 2 + float(self.tilt @ (point.theta - self.origin))

    def moved(self, point: _Estimate, step: Tensor) -> _Estimate:
        noise = self.whitener.noise(self.white[:, 0] - self.white[:, 1:] @ array(step))
        assign(self.weights, point.theta + step)
        return self._point(point.theta + step, self._without(point.path, noise))

    def _without(self, path: Path, noise: np.ndarray) -> Path:
        """The path that lies this far from the measurements."""
        steps = np.zeros_like(path.offsets)
        steps[:, 1:][self.rows] = path.offsets[:, 1:][self.rows] - noise
        return self.smoother.moved(path, steps)

    def covariance(self, point: _Estimate, is_right: bool) -> np.ndarray:
        """Of the weights. Under feedback, another Kalman gain can make up for other weights."""
        residual, slopes = self.rows_white[:, 0], self.rows_white[:, 1:]
        owners = np.repeat(np.arange(len(self.lags)), self.measured.sum(0))
        scalings = np.zeros((len(residual), len(self.lags)))
        scalings[np.arange(len(owners)), owners] = residual[: len(owners)]
        for place in np.flatnonzero(self.noise.process):
            process = self.noise.process * (1 + 0.1 * (np.arange(len(self.lags)) == place))
            whitener = self.noises.whitener(point.chain, self.noise._replace(process=process))
            change = self._uncoloured(whitener(point.chain.defect[None]))
            change -= scalings @ regress(scalings, change)
            slopes = slopes - change @ regress(change, slopes)
        rows = np.vstack([slopes, np.diag(array(self.prior.precision) ** 0.5)])
        return covariance(rows, None if is_right else np.r_[residual, 0 * slopes[0]])

    def predictability(self) -> float:
        errors, rows = np.full(self.measured.shape, np.nan), self.rows_white
        errors.T[self.measured.T] = rows[: self.measured.sum(), 0]
        placed = np.full((*self.steps.shape, len(self.lags)), np.nan)
        placed[self.steps] = errors
        x, u = map(array, self.smoother.batch[:2])
        return predictability(placed, x[:, :-1], u)

    def _point(self, theta: Tensor, path: Path) -> _Estimate:
        a, b, defect = (part[:, 1:][self.steps] for part in path.steps)
        return _Estimate(theta, path, LinearSteps(a, b, self.left, defect))

    def _design(self, path: Path, chain: LinearSteps) -> np.ndarray:
        """What each weight adds to each step, (weights, steps, columns)."""
        chart, taken, (_, u, dt, _) = self.chart, torch.from_numpy(self.steps), self.smoother.batch
        given = path.z[:, :-1][taken], u[taken][:, None], dt[taken][:, None]
        after, slopes = self.stepper.sensitivities(*given)
        slopes = slopes[:, 0, : chart.width, self.stepper.size :].nan_to_num(0, 0, 0)
        design = (slopes / chart.scale[:, None])[:, chart.columns]
        if self.model.geometry.quaternions:
            tangent = jacobian(lambda z: chart.minus(z, after), after[:, 0], nudge(after))[1]
            design[:, : chart.size] = tangent[..., : chart.width] @ slopes
        return np.moveaxis(chain.b @ array(design), 2, 0)

    def _by_channel(self, white: np.ndarray) -> list[np.ndarray]:
        """Filter each measured channel's rows by the autoregression of the first column."""
        parts = []
        for place, lags in enumerate(self.lags):
            rows = white[place :: len(self.lags)][self.measured[:, place]]
            if lags:
                earlier = _lagged(rows[:, 0], lags)
                whole, rows = rows, rows.copy()
                for lag, weight in enumerate(regress(earlier, whole[:, 0]), 1):
                    rows[lag:] -= weight * whole[:-lag]
                rows[:, 1:] -= earlier @ regress(earlier, rows[:, 1:])
            parts.append(rows)
        return parts

    def _uncoloured(self, white: np.ndarray) -> np.ndarray:
        """Rows of unmeasured channels hold next to nothing, and come last."""
        parts = [
            rows / max(v, 1e-6) ** 0.5 for rows, v in zip(self._by_channel(white), self.variances)
        ]
        return np.vstack([*parts, white[~self.measured.ravel()]])


def fit_likelihood(
    stepper: Stepper, data: Trajectories, fitting: FitOptions, prior: ARDPrior, is_coloured: bool
) -> None:
    """`is_coloured` says that the present weights' free runs leave more than white noise."""
    model: Any = stepper.model
    before, constants = parameters_to_vector(trainable(model)).detach(), model.named_constants()
    is_plain = can_smooth(model) and not (model.memory or fitting.penalties or model.has_stops)
    if not is_plain or len(before) > MOST_WEIGHTS or (is_spent() and not constants):
        return
    if max(map(len, data.t)) < 3:  # single steps cannot tell one noise from the other
        return
    kept = before
    with np.errstate(all="ignore"), suppress(Breakdown):
        problem = MaximumLikelihood(stepper, data, prior, fitting.seed)
        solver = LevenbergMarquardt(1e-6)
        point, steps = problem.start, 30 if len(before) <= FEW_WEIGHTS else 5
        for done in range(steps):
            point, gain = solver.step(problem, point)
            # Later steps gain less than this one, so they cannot whiten errors that hold more.
            if not constants and problem.predictability() > 2 * gain * (steps - done):
                return assign(trainable(model), before)
            if (gain < problem.negligible and done >= 2) or is_spent():
                break
        problem.linearised(point)
        is_right = not problem.predictability()
        if is_right and (is_coloured or problem.is_whole):
            kept = point.theta
            model.facts["schedule"] = model.facts.get("schedule", {}) | {"likelihood": is_coloured}
            model.facts["complete"] = is_coloured
        if constants:
            found = problem.covariance(point, is_right)
            model.facts["intervals"] = _intervals(model, kept, point.theta, found)
    assign(trainable(model), kept)


def _intervals(
    model: Any, kept: Tensor, likeliest: Tensor, spread: np.ndarray
) -> dict[str, list[float]]:
    """Each constant is a function of one weight, whose interval it follows."""
    weights, found = trainable(model), dict[str, list[float]]()
    widths = Z95 * (model.tensor(spread.diagonal().copy()) + (kept - likeliest).square()).sqrt()
    for share in np.linspace(-1, 1, 41):  # a bound may fold the interval back
        assign(weights, kept + share * widths)
        for name, value in model.named_constants().items():
            found.setdefault(name, []).append(float(value))
    return {name: [min(values), max(values)] for name, values in found.items()}


def _rough(values: np.ndarray) -> float:
    """Return the most that the variance of white noise in a channel (T, windows) can be."""
    bends = np.concatenate([np.diff(run[~np.isnan(run)], 2) for run in values.T])
    return float(np.mean(bends**2) / 6) if len(bends) else 0.0


def _lagged(values: np.ndarray, lags: int) -> np.ndarray:
    return np.stack([np.pad(values, (lag, 0))[: len(values)] for lag in range(1, lags + 1)], 1)


def _order(values: np.ndarray) -> int:
    """Return the order of an autoregression, by the Bayesian information criterion."""
    if not (most := min(LAGS, len(values) // 20)) or not values.any():
        return 0
    last = triangular(np.c_[_lagged(values, most), values])[:, -1]
    rests = np.cumsum(last[::-1] ** 2)[::-1] + 1e-300
    return int(np.argmin(len(values) * np.log(rests) + np.log(len(values)) * np.arange(most + 1)))
