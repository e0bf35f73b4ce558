"""Process and measurement noise by maximum likelihood, along a linearised path."""

from typing import NamedTuple

import numpy as np

from physzoo.estimation.whitening import LinearSteps, Whitener, regress

PROBES = 6  # random residuals, which show how much of each kind of error is to be expected
PROCESS_COST = 6.0  # of admitting that a channel's equation is not exact
UNMEASURED = 1e4  # the variance of a missing value, in units of what its neighbours leave open
STRETCHES = 12  # of the data, whose disagreement widens the intervals


class Noise(NamedTuple):
    level: np.ndarray  # (channels,) a factor on the variance of the measurements
    process: np.ndarray  # (channels,) the variance that the model's error adds in unit time
    floor: np.ndarray  # (steps, channels) variance of a defect that no model is asked to explain


class Whitened(NamedTuple):
    deviance: float  # -2 log likelihood
    noise: Noise
    whitener: Whitener
    white: np.ndarray  # the defects, then the design
    residual: np.ndarray


class NoiseLikelihood:
    """Rows (rows, channels) are `seen` or not, with at most this `variance`. Steps of `dt` start at
    the rows `left`. `ties[i, j]` is the variance that one of channel j leaves open in channel i.
    """

    least_variance: np.ndarray | float = 0.0

    def __init__(
        self,
        seen: np.ndarray,
        variance: np.ndarray,
        left: np.ndarray,
        dt: np.ndarray,
        ties: np.ndarray,
        seed: int,
    ) -> None:
        self.seen, self.variance, self.dt, self.ties = seen, variance, dt, ties
        self.counts, self.step = seen[left + 1].sum(0), float(np.median(dt))
        self.probes = np.random.default_rng(seed).standard_normal((dt.size * len(ties), PROBES))

    def whitener(self, linear: LinearSteps, noise: Noise) -> Whitener:
        variance = noise.level * self.variance + self.least_variance
        if not self.seen.all():
            open_ = variance.mean(0) + noise.process * self.step + noise.floor.mean(0)
            variance = np.where(self.seen, variance, UNMEASURED * self.ties @ open_)
        whitener = Whitener(linear, variance, noise.process * self.dt[:, None] + noise.floor)
        # What was never measured has no density, whatever variance stands in for it.
        whitener.log_determinant -= np.log(variance[~self.seen]).sum()
        return whitener

    def settled(
        self, linear: LinearSteps, design: np.ndarray, count: int, noise: Noise, afresh: bool
    ) -> tuple[Whitened, np.ndarray]:
        """Move each variance to where the errors put down to it are as large as expected.

        The first `count` columns of `design` (columns, steps, channels) are regressed out. With
        `afresh`, distant variances are tried too. The second result is, for each channel, how much
        of the misfit is the model's and not the sensors'.
        """
        columns = np.concatenate([linear.defect[None], design])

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
        mimicked = noise.process * self.step / (self.variance.mean(0) + 1e-300)
        revived = np.maximum(noise.level, np.where(noise.process > 0, np.minimum(mimicked, 1), 1))
        if afresh and noise.process.any() and (noise.level < 0.5)[self.counts > 0].any():
            best = tried(Noise(revived, 0.02 * noise.process, noise.floor), best)
        for _ in range(4):
            before, noise, whitener, _, residual = best
            rows, steps = (part**2 for part in whitener.blame(np.c_[residual, self.probes]))
            sensors = np.einsum("ki,kip->ip", self.seen * self.variance, rows)
            model = np.einsum("k,kip->ip", self.dt, steps)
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


def covariance(design: np.ndarray, residual: np.ndarray | None = None) -> np.ndarray:
    """Return that of the coefficients of a whitened `design` (rows, count).

    An error of the model repeats. So with the `residual`, it also holds how far stretches of the
    data disagree.
    """
    lengths = np.linalg.norm(design, axis=0) + 1e-300
    _, strengths, directions = np.linalg.svd(design / lengths, full_matrices=False)
    root = directions / lengths / np.maximum(strengths, 1e-14)[:, None]
    if residual is None:
        return root.T @ root
    pulls = (design @ root.T) * residual[:, None]
    pulls = np.array([block.sum(0) for block in np.array_split(pulls, STRETCHES)])
    pulls = (pulls - pulls.mean(0)) @ root
    return root.T @ root + 1.5 * pulls.T @ pulls
