"""The likeliest states behind measured rows, given a model that may be a little wrong.

It minimises  Σ |(z[k] - y[k]) / noise|² + Σ |(z[k+1] - f(z[k], u[k])) / drift|²  over all states
by Gauss-Newton. The normal equations are banded, so the cost is linear in the rows. The last state
is what an iterated Kalman filter would give. Slopes come from finite differences, so any family
serves.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from physzoo.data.trajectories import GAP
from physzoo.data.windows import Batch
from physzoo.dynamics.stepper import Stepper
from physzoo.numerics.matrices import array

ITERATIONS = 6
NEGLIGIBLE = 1e-7  # of a channel's spread
WIDEST_RATIO = 1e-6  # of drift to noise; past it the normal equations lose their digits


class Linearised(NamedTuple):
    """All in units of spread. The first n entries of the flat state are the unknowns."""

    z: Tensor  # (batch, T + 1, size), in the user's units
    misses: np.ndarray  # (batch, T + 1, channels) state minus measurement; 0 if there is none
    defects: np.ndarray  # (batch, T, n) state minus the step from the state before
    slopes: np.ndarray  # (batch, T, n, n)


class Smoother:
    """`noise` (channels,) and `drift` (n,), per usual step, are in units of spread.

    Both may have a leading batch axis. Hidden entries past the first n stay as they are in `z`.
    """

    def __init__(self, stepper: Stepper, batch: Batch, z: Tensor, n: int) -> None:
        self.stepper, self.batch, self.n, self.prior = stepper, batch, n, z[:, 0]
        scales = stepper.model.scales
        self.channels = len(scales.spread)
        self.units = torch.cat([scales.spread, z.new_ones(n - self.channels)])
        self.measured = ~batch.x.isnan().cpu().numpy()
        self.lengths = array(batch.dt) / stepper.model.facts.get("step", 1.0)
        # Nothing is known of the inputs during a pause in logging, so it ties no states together.
        usual = batch.dt.where(batch.dt > 0, torch.nan).nanquantile(
            0.8, 1, keepdim=True, interpolation="lower"
        )
        paused = batch.dt > GAP * usual
        self.batch = batch._replace(dt=batch.dt.masked_fill(paused, 0))
        self.lengths[paused.cpu().numpy()] = np.inf
        self.first = self.linearise(z)

    def solve(self, noise: np.ndarray, drift: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """The states, and each window's cost for each measurement: about 1 if the levels fit."""
        point, best = self.first, self.first.z
        lowest = np.full(len(best), np.inf)
        for _ in range(ITERATIONS):
            z = self.step(point, noise, drift)
            moved = array((z - point.z)[..., : self.n] / self.units)
            settled = np.quantile(np.abs(moved).max((1, 2)), 0.9) < 1e-4
            point = self.linearise(z, point.slopes if settled else None)
            cost = self.cost(point, noise, drift)
            better = cost < lowest
            best = torch.where(torch.from_numpy(better).to(z.device)[:, None, None], z, best)
            if settled or np.mean(cost < 0.98 * lowest) < 0.1:
                return best, np.fmin(cost, lowest)
            lowest = np.fmin(cost, lowest)
        return best, lowest

    def linearise(self, z: Tensor, slopes: np.ndarray | None = None) -> Linearised:
        n, scales = self.n, self.stepper.model.scales
        size = torch.finfo(z.dtype).eps ** 0.4
        nudges = torch.zeros(1 + n * (slopes is None), z.shape[2]).to(z)
        nudges[1:, :n] = torch.diag(size * self.units)[: len(nudges) - 1]
        points = z[:, :-1, None] + nudges
        u, dt = (p.flatten(0, 1).repeat_interleave(len(nudges), 0) for p in self.batch[1:3])
        after = self.stepper.rollout(points.flatten(0, 2), u[:, None], dt[:, None])
        after = after.view(points.shape)[..., :n]
        if slopes is None:
            slopes = array(((after[:, :, 1:] - after[:, :, :1]) / (size * self.units)).mT)
            slopes = np.nan_to_num(slopes, nan=0).clip(-1e3, 1e3)
        defects = (z[:, 1:, :n] - after[:, :, 0]) / self.units
        x = z[..., : self.channels]
        defects[..., : self.channels] = scales.error(x[:, 1:], after[:, :, 0, : self.channels])
        defects = np.nan_to_num(array(defects), nan=1e3).clip(-1e3, 1e3)
        return Linearised(z, array(scales.error(x, self.batch.x)), defects, slopes)

    def step(self, point: Linearised, noise: np.ndarray, drift: np.ndarray) -> Tensor:
        """The states that are best if the model is linear about `point`."""
        from scipy.linalg.lapack import dpbsv

        n, (windows, rows, _) = self.n, point.misses.shape
        trust, stiffness = self._weights(noise, drift)
        pulled = stiffness[..., None] * point.slopes
        # A column of the band: the row's own block, and under it the block to the next row.
        blocks, gradient = np.zeros((windows, rows, 3 * n, n)), np.zeros((windows, rows, n))
        diagonal = np.zeros_like(gradient)
        blocks[:, :-1, :n], blocks[:, :-1, n : 2 * n] = point.slopes.mT @ pulled, -pulled
        diagonal[:, 1:] = stiffness
        diagonal[:, 0] = 1
        diagonal[:, 1:][np.isinf(self.lengths)] = 1e-6
        diagonal[..., : self.channels] += trust
        gradient[:, 0] = array((point.z[:, 0] - self.prior)[:, :n] / self.units)
        gradient[:, 1:] = stiffness * point.defects
        gradient[:, :-1] -= (pulled * point.defects[..., None]).sum(2)
        gradient[..., : self.channels] += trust * point.misses
        across = np.arange(n)[:, None]
        band = blocks[:, :, across + np.arange(2 * n), across]
        band[..., 0] = (band[..., 0] + diagonal) * (1 + 1e-14)
        change = np.zeros_like(gradient)
        for window in range(windows):
            *_, solved, failed = dpbsv(
                band[window].reshape(-1, 2 * n).T, -gradient[window].ravel(), 1
            )
            if not failed and np.isfinite(solved).all():
                change[window] = solved.reshape(rows, n)
        z = point.z.clone()
        z[..., :n] += torch.from_numpy(change).to(z) * self.units
        z[..., : self.channels] = self.stepper.model.geometry.normalised(z[..., : self.channels])
        return z

    def cost(self, point: Linearised, noise: np.ndarray, drift: np.ndarray) -> np.ndarray:
        trust, stiffness = self._weights(noise, drift)
        total = (trust * point.misses**2).sum((1, 2)) + (stiffness * point.defects**2).sum((1, 2))
        return total / self.measured.sum((1, 2)).clip(min=1)

    def noise_seen(self) -> np.ndarray:
        """Each window's noise, (batch, channels), and 0 where too few rows show it.

        Noise in one row spoils the steps to it and from it in opposite ways. A model's own errors
        do not alternate so.
        """
        seen, defects = self.measured, self.first.defects[..., : self.channels]
        triples = seen[:, :-2] & seen[:, 1:-1] & seen[:, 2:]
        products, counts = -defects[:, :-1] * defects[:, 1:] * triples, triples.sum(1)
        variance = products.sum(1) / counts.clip(min=1)
        return np.sqrt(variance.clip(min=0)) * (counts >= 6)

    def _weights(self, noise: np.ndarray, drift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        noise = np.maximum(noise, NEGLIGIBLE)[..., None, :]
        least = np.maximum(WIDEST_RATIO * noise.max(-1, keepdims=True), NEGLIGIBLE)
        variance = drift[..., None, :] ** 2 * np.maximum(self.lengths, 1e-2)[..., None]
        return self.measured / noise**2, 1 / (variance + least**2)
