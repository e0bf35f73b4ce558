"""How well a candidate explains the measurements, once its constants, its path and the noise are
fitted together."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d

from physzoo.discovery.candidates import Candidate, Explicit
from physzoo.discovery.defects import Defects
from physzoo.discovery.track import Track
from physzoo.estimation.covariances import Noise, NoiseLikelihood, covariance
from physzoo.estimation.whitening import Breakdown, regress
from physzoo.numerics.integrators import rk4
from physzoo.numerics.least_squares import LeastSquares, LevenbergMarquardt

# An error of the model repeats along the path, so it is worth only so many independent rows.
MOST_ROWS = 50
ITERATIONS = 10  # of Gauss-Newton, at most
DOUBT = 1000  # steps in which a trial process noise grows as large as the noise


@dataclass(frozen=True)
class Fit:
    candidate: Candidate
    path: np.ndarray  # (rows, channels): the states without their noise
    noise: Noise
    deviance: float  # -2 log likelihood
    redundancy: float  # how many rows are worth one independent row
    sizes: np.ndarray  # of each term, over that of its channel's derivative
    shares: np.ndarray  # (channels,) how much of the misfit is the model's and not the sensors'


class Likelihood(NoiseLikelihood):
    """`tolerance` is the share of a derivative that no term is brought in to explain."""

    def __init__(self, form: Explicit, track: Track, tolerance: float, seed: int) -> None:
        self.form, self.track, self.tolerance = form, track, tolerance
        seen, ties = ~np.isnan(track.measured), np.eye(len(track.rule))
        super().__init__(seen, track.variance, track.left, track.dt, ties, seed)
        self.exact = [q for q, v in form.velocities.items() if not self.counts[v]]
        for q in self.exact:
            ties[form.velocities[q], q] = self.step**-2
        spans = np.ptp(track.guess, axis=0)
        self.reach = np.where(spans > 0, 2 * spans, np.inf)  # of a path, from the measurements
        self._measure(track.guess)

    def start(self, candidate: Candidate) -> Fit:
        """Fit from nothing. The path that this gives sets the scales of all later fits."""
        loose = Fit(candidate, self.track.guess, self.loose_noise(), math.inf, 1, *np.ones((2, 0)))
        fit = self.fit(candidate, loose)
        self._measure(fit.path)
        return self.fit(fit.candidate, fit)

    def of(self, form: Explicit) -> "Likelihood":
        """The same measure, for equations of another form."""
        other = copy.copy(self)
        other.form = form
        return other

    def covariance(self, fit: Fit) -> np.ndarray:
        """Of the constants before the terms, and of the steps of those inside the shapes."""
        linear = Defects(self.form, self.track, fit.candidate, fit.path)
        whitener = self.whitener(linear, fit.noise)
        design = whitener(linear.design(fit.candidate))
        is_exact = not fit.noise.process.any()
        return covariance(design, None if is_exact else whitener(linear.defect[None])[:, 0])

    def loose_noise(self) -> Noise:
        process = (0.3 * self.rate) ** 2 * self.step
        process[self.exact] = 0
        return Noise(np.ones_like(process), process, self.floor)

    def doubted(self, fit: Fit) -> Fit:
        """Fit again with a little process noise, which grows if the sensors' is not enough."""
        variance = fit.noise.level * self.track.variance.mean(0) / DOUBT
        for q, v in self.form.velocities.items():
            variance[v] += variance[q] / DOUBT / self.step**2 * (q in self.exact)
        variance[self.exact] = 0
        return self.fit(
            fit.candidate, replace(fit, noise=fit.noise._replace(process=variance / self.step))
        )

    def fit(self, candidate: Candidate, near: Fit, hopeless: float = math.inf) -> Fit:
        """Gauss-Newton from `near`'s path and noise. It gives up early on a deviance that stays
        above `hopeless`, and raises `Breakdown` if the candidate leaves the finite numbers.
        """
        problem, point = _JointFit(self, near.noise), _Solution(candidate, near.path)
        solver = LevenbergMarquardt(0.0)  # no two passes share the noise, or so an objective
        for _ in range(ITERATIONS):
            previous, point = problem.deviance, solver.step(problem, point)[0]
            deviance, shares = problem.deviance, problem.shares
            gain = abs(previous - deviance)
            if gain < 0.3 + 0.01 * shares @ self.counts or deviance - 3 * gain > hopeless:
                break
        else:
            deviance = max(deviance, previous)
        (candidate, path), design, noise = point, problem.design, problem.noise
        count = len(candidate.terms)
        rates, rows = design[:count] / self.track.dt[:, None] / self.rate, self.counts.max()
        sizes = np.abs(candidate.values) * np.sqrt(np.mean(rates**2, 1).sum(1))
        redundancy = np.exp(np.log1p(shares[self.form.channels] * rows / MOST_ROWS).mean())
        return Fit(candidate, path, noise, deviance, float(redundancy), sizes, shares)

    def _measure(self, path: np.ndarray) -> None:
        left, dt = self.track.left, self.track.dt[:, None]
        rate = np.sqrt(np.mean(((path[left + 1] - path[left]) / dt) ** 2, 0))
        size = np.abs(path).max(0)
        self.rate = np.maximum(rate, 1e-6 * np.where(size > 0, size, 1) / dt.sum())
        self.floor = (self.tolerance * self.rate * dt) ** 2 + (1e-14 * size) ** 2
        self.least_variance = 1e-4 * self.floor.min(0)

    def rule_floor(self, candidate: Candidate, path: np.ndarray) -> np.ndarray:
        """Adds the rule's own error: its defect over a step that two Runge-Kutta steps made."""
        track = self.track
        if not track.rule[:, 1].any():
            return self.floor
        dt, start = track.dt[:, None], path[track.left]
        end = advanced(
            self.form,
            candidate,
            advanced(self.form, candidate, start, track.u, dt / 2),
            track.u,
            dt / 2,
        )
        first, last = self.form.field(candidate, np.stack([start, end]), track.u)
        central = self.form.field(candidate, (start + end) / 2 + dt / 8 * (first - last), track.u)
        error = np.abs(end - start - dt / 6 * (first + 4 * central + last))
        error = np.fmin(error, 0.1 * self.rate * dt)
        return self.floor + (3 * maximum_filter1d(error, 3, axis=0)) ** 2


class _Solution(NamedTuple):
    candidate: Candidate
    path: np.ndarray


class _JointFit(LeastSquares[_Solution]):
    """The constants and the path together. Each linearisation estimates the noise anew."""

    def __init__(self, likelihood: Likelihood, noise: Noise) -> None:
        self.likelihood, self.noise, self.deviance, self.passes = likelihood, noise, math.inf, 0

    def linearised(self, point: _Solution) -> "_WhiteRegression":
        likelihood, count = self.likelihood, len(point.candidate.terms)
        self.linear = Defects(likelihood.form, likelihood.track, *point)
        if self.passes == 1:
            self.noise = self.noise._replace(floor=likelihood.rule_floor(*point))
        self.design = self.linear.design(point.candidate)
        (self.deviance, self.noise, self.whitener, self.white, _), self.shares = likelihood.settled(
            self.linear, self.design, count, self.noise, self.passes < 3
        )
        self.passes += 1
        return _WhiteRegression(self.white[:, 0], self.white[:, 1:], count)

    def objective(self, point: _Solution) -> float:
        """That of the last linearisation, which is all that undamped steps ask for."""
        return self.deviance / 2

    def moved(self, point: _Solution, step: np.ndarray) -> _Solution:
        (candidate, path), count = point, len(point.candidate.terms)
        left = self.white[:, 0] - self.white[:, 1:] @ step
        path = path + self.linear.offset - self.whitener.noise(left)
        if (np.abs(path - self.likelihood.track.guess) > self.likelihood.reach).any():
            raise Breakdown
        candidate = candidate._replace(values=candidate.values + step[:count])
        return _Solution(candidate.moved(step[count:]), path)


@dataclass
class _WhiteRegression:
    """Of the whitened defects, on `count` terms and then on the constants inside the shapes."""

    gradient: np.ndarray
    design: np.ndarray
    count: int

    def solver(self, damping: float) -> Callable[[np.ndarray], np.ndarray]:
        def solve(defects: np.ndarray) -> np.ndarray:
            terms, shapes = np.hsplit(self.design, [self.count])
            change = regress(self.design, defects)
            if (reach := np.abs(change[self.count :]).max(initial=0)) > 1:  # most are logarithms
                inner = change[self.count :] / reach
                return np.r_[regress(terms, defects - shapes @ inner), inner]
            return change

        return solve

    def promised(self, step: np.ndarray) -> float:
        left = self.gradient - self.design @ step
        return float(self.gradient @ self.gradient - left @ left) / 2


def advanced(
    form: Explicit, candidate: Candidate, x: np.ndarray, u: np.ndarray, dt: np.ndarray
) -> np.ndarray:
    return rk4(partial(form.field, candidate), x, u, dt)
