"""A field on a 1-D grid as regression rows: every term averaged under bumps in space and time.

The averages take out the noise that derivatives amplify, and leave an equation's constants as they
are. Messenger and Bortz, "Weak SINDy for partial differential equations" (2021).
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import fft
from scipy.interpolate import CubicSpline
from scipy.ndimage import gaussian_filter1d
from scipy.signal import oaconvolve, savgol_filter

from physzoo.data.trajectories import Run
from physzoo.discovery.field_model import line_of
from physzoo.sparse.library import slope_names
from physzoo.sparse.terms import Points
from physzoo.system.channels import Scalar
from physzoo.system.equations import words
from physzoo.system.system import System

SPACE_PHASE, TIME_PHASE = 0.5, 1.5  # radians of the typical wave and motion under a bump
CUT_PHASE = 3.5  # radians of the shortest wave that stands above the noise
NARROWEST = 1.2  # sites: a narrower Gaussian is not smooth on the grid


def pointwise(system: System) -> System:
    """What an equation may read at one site: the channels, their slopes and the inputs."""
    return System([*system.state, *map(Scalar, slope_names(system))], system.inputs)


class FieldRows:
    """`runs` have no gaps. Their noise and their scales set the size of the bumps."""

    def __init__(self, system: System, runs: Sequence[Run]) -> None:
        self.system, self.grid, self.flat = system, line_of(system), pointwise(system)
        sites = self.grid.shape[0]
        self.spacing = self.grid.extent[0] / (sites - (not self.grid.periodic))
        x = np.concatenate([run.x for run in runs])
        self.noise = np.minimum(*(_noise(x, axis) for axis in (0, 1)))
        power = np.mean(np.abs(self._modes(x)) ** 2, 0)
        above = power > 2 * self.noise**2
        self.band = np.flip(np.cumsum(np.flip(above, 0), 0), 0) > 0
        power = ((power - self.noise**2).clip(min=0) * above)[1:] + 1e-300
        numbers = np.arange(1, len(power) + 1) * (1 + self.grid.periodic) * math.pi / sites
        typical = math.sqrt((numbers**2 @ power / power.sum(0)).max())
        # Products hold waves that were taken out as noise, so the bumps must not pass those.
        cut = numbers[max(self.band.sum(0).max() - 2, 0)]
        width = max(SPACE_PHASE / typical, CUT_PHASE / cut)
        self.width = float(np.clip(width, NARROWEST, sites / 13))
        edge = 0 if self.grid.periodic else min(int(4 * self.width + 1), sites // 3)
        self.sites = np.arange(edge, sites - edge, int(2 * self.width))
        smooth = [self._blurred(run.x) for run in runs]
        moves = np.concatenate([np.diff(part, axis=0) for part in smooth])
        spread = np.concatenate(smooth).std((0, 1)) + 1e-300
        phase = (np.sqrt(np.mean(moves**2, (0, 1))) / spread).max()
        self.steps = int(np.clip(TIME_PHASE / max(phase, 1e-9), 4, 60))

    def rows(self, runs: Sequence[Run], texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's derivative (rows, channels) and each term (rows, terms), in time order."""
        blocks, inputs = [], set(self.system.input_names)
        for t, x, u in runs:
            x, t = self._denoised(x), t - t[0]
            points = Points(self.flat, np.dstack([x, *self._slopes(x)]), u[:, None])
            terms = [self._blurred(points(text) + 0 * x[..., 0]) for text in texts]
            values = np.nan_to_num(np.stack(terms, -1), nan=0, posinf=0, neginf=0)
            areas = np.diff(CubicSpline(t, values).antiderivative()(t), axis=0)
            held = [bool(words(text) & inputs) for text in texts]
            areas[..., held] = values[:-1, :, held] * np.diff(t)[:, None, None]
            steps = np.dstack([np.diff(self._blurred(x), axis=0), areas])
            bump = np.hanning(min(self.steps, len(steps) // 3 + 1) + 2)[1:-1]
            sums = oaconvolve(steps, bump[:, None, None], "valid", 0)
            sums /= np.convolve(np.diff(t), bump, "valid")[:, None, None]
            blocks.append(sums[:: len(bump) // 2 + 1].reshape(-1, steps.shape[2]))
        block = np.concatenate(blocks)
        return block[:, : self.system.size], block[:, self.system.size :]

    def _modes(self, x: np.ndarray) -> np.ndarray:
        return (fft.rfft if self.grid.periodic else fft.dct)(x, axis=1, norm="ortho")

    def _denoised(self, x: np.ndarray) -> np.ndarray:
        """Without the wavelengths that hold only noise, which products would turn into a bias."""
        inverse = fft.irfft if self.grid.periodic else fft.idct
        return inverse(self._modes(x) * self.band, n=x.shape[1], axis=1, norm="ortho")

    def _slopes(self, x: np.ndarray) -> list[np.ndarray]:
        sites = x.shape[1]
        numbers = 2j * math.pi * fft.rfftfreq(sites, self.spacing)
        return [
            fft.irfft(fft.rfft(x[..., column]) * numbers**order, sites)
            if self.grid.periodic
            else savgol_filter(x[..., column], 9, 8, order, self.spacing, mode="nearest")
            for column, order in slope_names(self.system).values()
        ]

    def _blurred(self, values: np.ndarray) -> np.ndarray:
        mode = "wrap" if self.grid.periodic else "nearest"
        return gaussian_filter1d(values, self.width, 1, mode=mode, truncate=5)[:, self.sites]


def _noise(x: np.ndarray, axis: int) -> np.ndarray:
    """Each channel's, from sixth differences, which a resolved signal hardly enters."""
    return np.median(np.abs(np.diff(x, 6, axis)), (0, 1)) / (0.6745 * math.sqrt(math.comb(12, 6)))
