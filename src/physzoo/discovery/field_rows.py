"""A field on a grid as regression rows: every term averaged under bumps in space and time."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from scipy.ndimage import gaussian_filter1d

from physzoo.data.smoothing import white_noise
from physzoo.data.trajectories import Run
from physzoo.discovery.field_model import grid_of
from physzoo.sparse.fourier import FourierBasis
from physzoo.sparse.library import DERIVATIVES, derivative_names
from physzoo.sparse.terms import Points
from physzoo.sparse.weak_form import WeakForm, bump_length, steps_of
from physzoo.system.channels import Scalar
from physzoo.system.equations import words
from physzoo.system.system import System

SPACE_PHASE, TIME_PHASE = 0.5, 1.5  # radians of the typical wave and motion under a bump
CUT_PHASE = 3.5  # radians of the shortest wave that stands above the noise
NARROWEST = 1.2  # sites: a narrower Gaussian is not smooth on the grid


def pointwise(system: System) -> System:
    """What an equation may read at one site: the channels, their derivatives and the inputs."""
    return System([*system.state, *map(Scalar, derivative_names(system))], system.inputs)


class FieldRows:
    """`runs` have no gaps. Their noise and their scales set the size of the bumps."""

    def __init__(self, system: System, runs: Sequence[Run]) -> None:
        self.system, self.grid, self.flat = system, grid_of(system), pointwise(system)
        shape, x = self.grid.shape, np.concatenate([run.x for run in runs])
        self.alongs = ("", *DERIVATIVES[len(shape)])
        self.basis = FourierBasis(self.grid, torch.ones(1, *shape), self.alongs)
        self.noise = white_noise(x, range(x.ndim - 1))
        # Waves are taken in shells of equal length, in radians a site of the finest axis.
        spacing = np.divide(self.basis.spacing, min(self.basis.spacing))
        waves = np.linalg.norm(self.basis.shares.numpy().T / spacing, axis=-1).T
        unit = max(self.basis.padded * spacing) / 2
        shells = np.round(waves * unit).astype(int)
        power = self._spectrum(x).abs().square().mean(0).flatten(1).numpy()
        counts = np.bincount(shells.ravel())[:, None]
        power = np.stack([np.bincount(shells.ravel(), own) for own in power], 1)
        power = power / counts.clip(min=1) / math.prod(self.basis.padded)
        above = power > 2 * self.noise**2
        band = np.flip(np.cumsum(np.flip(above, 0), 0), 0) > 0
        self.band = torch.tensor(np.moveaxis(band[shells], -1, 0))
        power = ((power - self.noise**2).clip(min=0) * above * counts)[1:] + 1e-300
        numbers = math.pi * np.arange(1, len(band)) / unit
        typical = math.sqrt((numbers**2 @ power / power.sum(0)).max())
        # Products hold waves that were taken out as noise, so the bumps must not pass those.
        cut = numbers[max(band.sum(0).max() - 2, 0)]
        widths = max(SPACE_PHASE / typical, CUT_PHASE / cut) / spacing
        self.widths, self.sites = np.clip(widths, NARROWEST, np.divide(shape, 13)).tolist(), []
        for width, points, wraps in zip(self.widths, shape, self.grid.wraps):
            edge = 0 if wraps else min(int(4 * width + 1), points // 3)
            self.sites.append(np.arange(edge, points - edge, int(2 * width)))
        smooth = [self._blurred(run.x) for run in runs]
        moves = np.concatenate([np.diff(part, axis=0) for part in smooth])
        spread = np.concatenate(smooth).std((0, 1)) + 1e-300
        phase = (np.sqrt(np.mean(moves**2, (0, 1))) / spread).max()
        dt = steps_of(run.t for run in runs)
        self.length = bump_length(dt, phase / TIME_PHASE)

    def rows(self, runs: Sequence[Run], texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's derivative (rows, channels) and each term (rows, terms), in time order."""
        rates, columns, inputs = [], [], set(self.system.input_names)
        held = [bool(words(text) & inputs) for text in texts]
        for t, x, u in runs:
            # Products would turn the wavelengths that hold only noise into a bias.
            spectrum = self._spectrum(x) * self.band
            x, *others = (
                self.basis.values(spectrum * self.basis.multiplier(d)).movedim(1, -1).numpy()
                for d in self.alongs
            )
            derivatives = np.stack(others, -1).reshape(*x.shape[:-1], -1)
            points = Points(
                self.flat,
                np.concatenate([x, derivatives], -1),
                np.expand_dims(u, tuple(range(1, x.ndim - 1))),
            )
            terms = [self._blurred(points(text) + 0 * x[..., 0]) for text in texts]
            values, dt = (
                np.nan_to_num(np.stack(terms, -1), nan=0, posinf=0, neginf=0),
                steps_of([t]),
            )
            areas = CubicSpline(t - t[0], values).antiderivative()(t - t[0])
            weak = WeakForm(dt, min(self.length, len(t) - 1), self.length // 2 + 1)
            rates += list(weak.rate(self._blurred(x)))
            columns += list(np.where(held, weak.mean(values), weak.rate(areas)))
        return np.concatenate(rates), np.concatenate(columns)

    def _spectrum(self, x: np.ndarray) -> torch.Tensor:
        return self.basis.spectrum(torch.tensor(x).movedim(-1, 1))

    def _blurred(self, values: np.ndarray) -> np.ndarray:
        """From (rows, *sites, ...) to (rows, bumps, ...)."""
        for axis, (width, sites, wraps) in enumerate(
            zip(self.widths, self.sites, self.grid.wraps), 1
        ):
            mode = "wrap" if wraps else "nearest"
            values = gaussian_filter1d(values, width, axis, mode=mode, truncate=5).take(sites, axis)
        return values.reshape(len(values), -1, *values.shape[len(self.sites) + 1 :])
