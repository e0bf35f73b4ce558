"""A field on a 1-D grid as regression rows: every term averaged under bumps in space and time."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from scipy.ndimage import gaussian_filter1d

from physzoo.data.trajectories import Run
from physzoo.discovery.field_model import line_of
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
        self.system, self.grid, self.flat = system, line_of(system), pointwise(system)
        (sites,), x = self.grid.shape, np.concatenate([run.x for run in runs])
        self.basis = FourierBasis(self.grid, torch.ones(1, sites), ("", *DERIVATIVES))
        self.noise = np.minimum(*(_noise(x, axis) for axis in (0, 1)))
        power = self._spectrum(x).abs().square().mean(0).T.numpy() / self.basis.padded[0]
        above = power > 2 * self.noise**2
        self.band = np.flip(np.cumsum(np.flip(above, 0), 0), 0) > 0
        power = ((power - self.noise**2).clip(min=0) * above)[1:] + 1e-300
        numbers = math.pi * self.basis.shares[0, 1:].abs().numpy()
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
        dt = steps_of(run.t for run in runs)
        self.length = bump_length(dt, phase / TIME_PHASE)

    def rows(self, runs: Sequence[Run], texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's derivative (rows, channels) and each term (rows, terms), in time order."""
        rates, columns, inputs = [], [], set(self.system.input_names)
        held = [bool(words(text) & inputs) for text in texts]
        for t, x, u in runs:
            # Products would turn the wavelengths that hold only noise into a bias.
            spectrum = self._spectrum(x) * torch.tensor(self.band.T)
            x, *others = (
                self.basis.values(spectrum * self.basis.multiplier(d)).mT.numpy()
                for d in ("", *DERIVATIVES)
            )
            derivatives = np.stack(others, -1).reshape(*x.shape[:2], -1)
            points = Points(self.flat, np.dstack([x, derivatives]), u[:, None])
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
        return self.basis.spectrum(torch.tensor(x).mT)

    def _blurred(self, values: np.ndarray) -> np.ndarray:
        mode = "wrap" if self.grid.periodic else "nearest"
        return gaussian_filter1d(values, self.width, 1, mode=mode, truncate=5)[:, self.sites]


def _noise(x: np.ndarray, axis: int) -> np.ndarray:
    """Each channel's, from sixth differences, which a resolved signal hardly enters."""
    return np.median(np.abs(np.diff(x, 6, axis)), (0, 1)) / (0.6745 * math.sqrt(math.comb(12, 6)))
