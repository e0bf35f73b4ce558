"""How well a candidate explains the measurements, once its constants, its path and the noise are
fitted together."""

import copy
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d

from physzoo.discovery.candidates import Candidate, Explicit
from physzoo.discovery.track import Track
from physzoo.discovery.whitening import Breakdown, Defects, Noise, Whitener, regress
from physzoo.numerics.integrators import rk4

PROBES = 6  # random residuals, which show how much of each kind of error is to be expected
PROCESS_COST = 6.0  # of admitting that a channel's equation is not exact
UNMEASURED = 1e4  # the variance of a missing value, in units of what its neighbours leave open
# An error of the model repeats along the path, so it is worth only so many independent rows.
MOST_ROWS = 50
ITERATIONS = 10
STRETCHES = 12  # of the data, whose disagreement widens the intervals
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


class Whitened(NamedTuple):
    deviance: float
    noise: Noise
    whitener: Whitener
    white: np.ndarray  # the defects, then the design
    residual: np.ndarray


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
        if not fit.noise.process.any():
            return root.T @ root
        # An error of the model repeats, so see also how far stretches of the data disagree.
        pulls = (design @ root.T) * whitener(linear.defect[None])
        pulls = np.array([block.sum(0) for block in np.array_split(pulls, STRETCHES)])
        pulls = (pulls - pulls.mean(0)) @ root
        return root.T @ root + 1.5 * pulls.T @ pulls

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

    def whitener(self, linear: Defects, noise: Noise) -> Whitener:
        variance = noise.level * self.track.variance + self.least_variance
        if not self.seen.all():
            open_ = variance.mean(0) + noise.process * self.step + noise.floor.mean(0)
            for q, v in self.form.velocities.items():
                if not self.counts[v]:
                    open_[v] += open_[q] / self.step**2
            variance = np.where(self.seen, variance, UNMEASURED * open_)
        whitener = Whitener(linear, variance, noise.process * self.track.dt[:, None] + noise.floor)
        # What was never measured has no density, whatever variance stands in for it.
        whitener.log_determinant -= np.log(variance[~self.seen]).sum()
        return whitener

    def fit(self, candidate: Candidate, near: Fit, hopeless: float = math.inf) -> Fit:
        """Gauss-Newton from `near`'s path and noise. It gives up early on a deviance that stays
        above `hopeless`, and raises `Breakdown` if the candidate leaves the finite numbers.

        Each pass estimates the noise anew, so no two share an objective for a damping to go by.
        """
        path, noise, count = near.path, near.noise, len(candidate.terms)
        deviance = math.inf
        for iteration in range(ITERATIONS):
            linear = Defects(self.form, self.track, candidate, path)
            if iteration == 1:
                noise = noise._replace(floor=self._floor(candidate, path))
            design, previous = linear.design(candidate), deviance
            (deviance, noise, whitener, white, _), shares = self._settle(
                linear, design, noise, iteration < 3
            )
            change, gain = regress(white[:, 1:], white[:, 0]), abs(previous - deviance)
            if (reach := np.abs(change[count:]).max(initial=0)) > 1:  # most are logarithms
                inner = change[count:] / reach
                rest = white[:, 0] - white[:, 1 + count :] @ inner
                change = np.r_[regress(white[:, 1 : 1 + count], rest), inner]
            errors, _ = whitener.blame(white[:, :1] - white[:, 1:] @ change[:, None])
            path = path + linear.offset - whitener.variance * errors[..., 0]
            candidate = candidate._replace(values=candidate.values + change[:count])
            candidate = candidate.moved(change[count:])
            if (np.abs(path - self.track.guess) > self.reach).any():
                raise Breakdown
            if gain < 0.3 + 0.01 * shares @ self.counts or deviance - 3 * gain > hopeless:
                break
        else:
            deviance = max(deviance, previous)
        rates, rows = design[:count] / self.track.dt[:, None] / self.rate, self.counts.max()
        sizes = np.abs(candidate.values) * np.sqrt(np.mean(rates**2, 1).sum(1))
        redundancy = np.exp(np.log1p(shares[self.form.channels] * rows / MOST_ROWS).mean())
        return Fit(candidate, path, noise, deviance, float(redundancy), sizes, shares)

    def _settle(
        self, linear: Defects, design: np.ndarray, noise: Noise, afresh: bool
    ) -> tuple[Whitened, np.ndarray]:
        """Move each variance to where the errors put down to it are as large as expected."""
        columns, count = np.concatenate([linear.defect[None], design]), len(linear.candidate.terms)

        def tried(noise: Noise, best: Whitened | None = None) -> Whitened:
            white = (whitener := self.whitener(linear, noise))(columns)
            target, terms = white[:, 0], white[:, 1 : 1 + count]
            residual = target - terms @ regress(terms, target)
            deviance = residual @ residual + whitener.log_determinant
            deviance += PROCESS_COST * np.count_nonzero(noise.process)
            if best is None or deviance < best.deviance:
                return Whitened(deviance, noise, whitener, white, residual)
            return best

        best = tried(noise)
        # Process noise can pass for the sensors', and the steps below never find the way back.
        mimicked = noise.process * self.step / (self.track.variance.mean(0) + 1e-300)
        revived = np.maximum(noise.level, np.where(noise.process > 0, np.minimum(mimicked, 1), 1))
        if afresh and noise.process.any() and (noise.level < 0.5)[self.counts > 0].any():
            best = tried(Noise(revived, 0.02 * noise.process, noise.floor), best)
        for _ in range(4):
            before, noise, whitener, _, residual = best
            rows, steps = (part**2 for part in whitener.blame(np.c_[residual, self.probes]))
            sensors = np.einsum("ki,kip->ip", self.seen * self.track.variance, rows)
            model = np.einsum("k,kip->ip", self.track.dt, steps)
            shares = np.einsum("ki,kip->i", whitener.process, steps[..., 1:]) / PROBES
            level, process = (
                np.clip(part[:, 0] / (part[:, 1:].mean(1) + 1e-300), 1e-6, 1e6)
                for part in (sensors, model)
            )
            level = np.minimum(noise.level * level, 2)
            best = tried(Noise(level, noise.process * process, noise.floor), best)
            if before - best.deviance < 3:
                break
        # Those steps only ever approach zero, so zero is tried: for all channels, then for each.
        if afresh and best.noise.process.any():
            level = np.where(best.noise.level < 1e-3, revived, best.noise.level)
            best = tried(Noise(level, 0 * level, noise.floor), best)
        is_small = (process < 2) & (model[:, 0] * noise.process < 0.2 * self.counts.max())
        for others in 1 - np.eye(len(process))[is_small & (best.noise.process > 0)]:
            best = tried(best.noise._replace(process=best.noise.process * others), best)
        return best, np.minimum(shares / self.counts.max(), 1)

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
