"""How well a candidate explains the measurements, once its constants, its path and the noise are
fitted together."""

import copy
import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.ndimage import maximum_filter1d

from physzoo.discovery.candidates import Candidate, Explicit
from physzoo.discovery.track import Track
from physzoo.discovery.whitening import Breakdown, Defects, Noise, Whitener, regress
from physzoo.numerics.integrators import rk4

PROBES = 6  # random residuals, which show how much of each kind of error is to be expected
DRIFT_PRICE = 6.0  # of admitting that a channel's equation is not exact
UNMEASURED = 1e4  # the variance of a missing value, in units of what its neighbours leave open
# An error of the model repeats along the path, so it is worth only so many independent rows.
FEWEST_ROWS, MOST_ROWS = 15, 50
ITERATIONS = 10
STRETCHES = 12
DOUBT = 1000  # steps in which a trial drift grows as large as the noise


@dataclass(frozen=True)
class Fit:
    candidate: Candidate
    path: np.ndarray  # (rows, channels): the states without their noise
    noise: Noise
    deviance: float  # -2 log likelihood
    redundancy: float  # how many rows are worth one independent row
    sizes: np.ndarray  # of each term, over that of its channel's derivative
    shares: np.ndarray  # (channels,) how much of the misfit is the model's and not the sensors'


class Likelihood:
    """`tolerance` is the share of a derivative that no term is brought in to explain."""

    def __init__(self, form: Explicit, track: Track, tolerance: float, seed: int) -> None:
        self.form, self.track, self.tolerance = form, track, tolerance
        self.seen = ~np.isnan(track.measured)
        self.counts = self.seen[track.left + 1].sum(0)
        self.step = float(np.median(track.dt))
        self.probes = np.random.default_rng(seed).standard_normal(
            (track.dt.size * len(track.rule), PROBES)
        )
        self.exact = [q for q, v in form.velocities.items() if not self.counts[v]]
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
        lengths = np.linalg.norm(design, axis=0) + 1e-300
        _, strengths, directions = np.linalg.svd(design / lengths, full_matrices=False)
        root = directions / lengths / np.maximum(strengths, 1e-14)[:, None]
        if not fit.noise.drift.any():
            return root.T @ root
        # An error of the model repeats, so see also how far stretches of the data disagree.
        pulls = (design @ root.T) * whitener(linear.defect[None])
        pulls = np.array([block.sum(0) for block in np.array_split(pulls, STRETCHES)])
        pulls = (pulls - pulls.mean(0)) @ root
        return root.T @ root + 1.5 * pulls.T @ pulls

    def loose_noise(self) -> Noise:
        drift = (0.3 * self.rate) ** 2 * self.step
        drift[self.exact] = 0
        return Noise(np.ones_like(drift), drift, self.floor)

    def doubted(self, fit: Fit) -> Fit:
        """The fit again with a little drift, which grows if the residual is more than noise."""
        variance = fit.noise.level * self.track.variance.mean(0) / DOUBT
        for q, v in self.form.velocities.items():
            variance[v] += variance[q] / DOUBT / self.step**2 * (q in self.exact)
        variance[self.exact] = 0
        return self.fit(
            fit.candidate, replace(fit, noise=fit.noise._replace(drift=variance / self.step))
        )

    def whitener(self, linear: Defects, noise: Noise) -> Whitener:
        variance = noise.level * self.track.variance + self.least_variance
        if not self.seen.all():
            open_ = variance.mean(0) + noise.drift * self.step + noise.floor.mean(0)
            for q, v in self.form.velocities.items():
                if not self.counts[v]:
                    open_[v] += open_[q] / self.step**2
            variance = np.where(self.seen, variance, UNMEASURED * open_)
        whitener = Whitener(linear, variance, noise.drift * self.track.dt[:, None] + noise.floor)
        # What was never measured has no density, whatever variance stands in for it.
        whitener.log_determinant -= np.log(variance[~self.seen]).sum()
        return whitener

    def fit(self, candidate: Candidate, near: Fit, hopeless: float = math.inf) -> Fit:
        """Gauss-Newton from `near`'s path and noise. It gives up early on a deviance that stays
        above `hopeless`, and raises `Breakdown` if the candidate leaves the finite numbers."""
        path, noise, count = near.path, near.noise, len(candidate.terms)
        deviance, stride = math.inf, 1.0
        for iteration in range(ITERATIONS):
            linear = Defects(self.form, self.track, candidate, path)
            if iteration == 1:
                noise = noise._replace(floor=self._floor(candidate, path))
            design = linear.design(candidate)
            previous = deviance
            noise, whitener, white, deviance, shares = self._settle(
                linear, design, noise, iteration < 3
            )
            change = regress(white[:, 1:], white[:, 0])
            gain = previous - deviance
            stride = stride / 3 if gain < -1 else stride
            reach = np.abs(change[count:]).max(initial=1e-300)
            if reach > stride:
                inner = change[count:] * stride / reach
                rest = white[:, 0] - white[:, 1 + count :] @ inner
                change = np.r_[regress(white[:, 1 : 1 + count], rest), inner]
            residual = white[:, 0] - white[:, 1:] @ change
            path = (
                path
                + linear.offset
                - whitener.variance * whitener.blame(residual[:, None])[0][..., 0]
            )
            candidate = Candidate(candidate.terms, candidate.values + change[:count]).moved(
                change[count:]
            )
            if (np.abs(path - self.track.guess) > self.reach).any():
                raise Breakdown
            if abs(gain) < 0.3 + 0.01 * shares @ self.counts or deviance - 3 * abs(gain) > hopeless:
                break
        else:
            deviance = max(deviance, previous)
        slopes = design[:count] / self.track.dt[:, None] / self.rate
        sizes = np.abs(candidate.values) * np.sqrt(np.mean(slopes**2, 1).sum(1))
        return Fit(
            candidate, path, noise, deviance, self._redundancy(residual, shares), sizes, shares
        )

    def _settle(
        self, linear: Defects, design: np.ndarray, noise: Noise, afresh: bool
    ) -> tuple[Noise, Whitener, np.ndarray, float, np.ndarray]:
        """Move each variance to where the errors put down to it are as large as expected."""
        columns, count = np.concatenate([linear.defect[None], design]), len(linear.candidate.terms)

        def judged(noise: Noise) -> tuple[Noise, Whitener, np.ndarray, float, np.ndarray]:
            whitener = self.whitener(linear, noise)
            white = whitener(columns)
            residual = white[:, 0] - white[:, 1 : 1 + count] @ regress(
                white[:, 1 : 1 + count], white[:, 0]
            )
            deviance = residual @ residual + whitener.log_determinant
            return (
                noise,
                whitener,
                white,
                deviance + DRIFT_PRICE * np.count_nonzero(noise.drift),
                residual,
            )

        best = judged(noise)
        for _ in range(4):
            noise, whitener, _, before, residual = best
            rows, steps = whitener.blame(np.column_stack([residual, self.probes]))
            rows, steps = rows**2, steps**2
            sensors = np.einsum("ki,kip->ip", self.seen * self.track.variance, rows)
            model = np.einsum("k,kip->ip", self.track.dt, steps)
            shares = np.einsum("ki,kip->i", whitener.process, steps[..., 1:]) / PROBES
            level, drift = (
                np.clip(part[:, 0] / (part[:, 1:].mean(1) + 1e-300), 1e-6, 1e6)
                for part in (sensors, model)
            )
            trial = judged(
                Noise(np.minimum(noise.level * level, 2), noise.drift * drift, noise.floor)
            )
            best = min(best, trial, key=lambda option: option[3])
            if before - best[3] < 3:
                break
        if afresh and best[0].drift.any():  # the steps above only ever approach zero
            level = np.where(best[0].level < 1e-3, 1, best[0].level)
            best = min(best, judged(Noise(level, 0 * level, noise.floor)), key=lambda o: o[3])
        return *best[:4], np.minimum(shares / self.counts.max(), 1)

    def _redundancy(self, residual: np.ndarray, shares: np.ndarray) -> float:
        rows, series = self.counts.max(), residual.reshape(len(self.track.dt), -1)
        spectrum = np.abs(np.fft.rfft(series, 2 * len(series), axis=0)) ** 2
        lags = np.fft.irfft(spectrum, axis=0)[: max(rows // FEWEST_ROWS, 2)]
        lags = lags[1:] / (lags[0] + 1e-300)
        times = 1 + 2 * (lags * np.cumprod(lags > 2 / np.sqrt(rows), 0)).sum(0)
        each = np.maximum(times, 1 + shares * rows / MOST_ROWS)[self.form.channels]
        return float(np.clip(np.exp(np.log(each).mean()), 1, max(rows / FEWEST_ROWS, 1)))

    def _measure(self, path: np.ndarray) -> None:
        left, dt = self.track.left, self.track.dt[:, None]
        rate = np.sqrt(np.mean(((path[left + 1] - path[left]) / dt) ** 2, 0))
        size = np.abs(path).max(0)
        self.rate = np.maximum(rate, 1e-6 * np.where(size > 0, size, 1) / dt.sum())
        self.floor = (self.tolerance * self.rate * dt) ** 2 + (1e-14 * size) ** 2
        self.least_variance = 1e-4 * self.floor.min(0)

    def _floor(self, candidate: Candidate, path: np.ndarray) -> np.ndarray:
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


def advanced(
    form: Explicit, candidate: Candidate, x: np.ndarray, u: np.ndarray, dt: np.ndarray
) -> np.ndarray:
    return rk4(partial(form.field, candidate), x, u, dt)
