"""Typical sizes of a system's quantities, so that no model depends on the user's units."""

import copy
import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.data.trajectories import Trajectories
from physzoo.system.geometry import Geometry
from physzoo.system.system import System


class Scales(nn.Module):
    center: Tensor  # (channels,)
    spread: Tensor  # (channels,) standard deviation; at most 1 for an angle
    rate: Tensor  # (channels,) root mean square of the derivative; 0 if the channel never moved
    input_center: Tensor  # (inputs,)
    input_spread: Tensor  # (inputs,)

    def __init__(self, system: System) -> None:
        super().__init__()
        self.geometry = Geometry(system)
        self.register_buffer("center", torch.zeros(system.size))
        self.center[self.geometry.quaternions] = 1
        self.register_buffer("spread", torch.ones(system.size))
        self.register_buffer("rate", torch.ones(system.size))
        self.register_buffer("input_center", torch.zeros(len(system.inputs)))
        self.register_buffer("input_spread", torch.ones(len(system.inputs)))

    def measure(self, data: Trajectories) -> None:
        filled = data.filled()
        x = np.concatenate([run.x.reshape(-1, data.system.size) for run in filled])
        u = np.concatenate(filled.u)
        spread = _spread(x)
        is_angle = self.geometry.is_angle.cpu().numpy()
        spread, center = np.where(is_angle, np.minimum(spread, 1), spread), x.mean(0)
        rate = _rate(filled, spread)
        for start in self.geometry.quaternions:  # no axis is special, and neither is the sign
            part = slice(start, start + 4)
            sizes, axes = np.linalg.eigh(x[:, part].T @ x[:, part] / len(x))
            center[part] = axes[:, -1] * np.copysign(1, axes[0, -1]) if sizes[-1] else np.eye(4)[0]
            spread[part] = np.sqrt(sizes[:-1].mean()) if sizes[:-1].mean() > 1e-14 else 0.5
            rate[part] = np.sqrt(np.square(rate[part]).sum() / 3)
        for buffer, values in ((self.center, center), (self.spread, spread), (self.rate, rate)):
            buffer.copy_(torch.from_numpy(values))
        self.input_center.copy_(torch.from_numpy(u.mean(0)))
        self.input_spread.copy_(torch.from_numpy(_spread(u)))

    def assume(self, system: System, typical: Mapping[str, float]) -> None:
        """Take the usual values of channels that were never measured."""
        for name, value in typical.items():
            self.center[system.index(name)] = value
            self.spread[system.index(name)] = abs(value) or 1.0

    def set_moving(self, later: "Scales") -> Tensor:
        """Whether each channel was still in these data, and moves in the `later` ones."""
        return (self.rate == 0) & (later.rate > 0)

    def of(self, data: Trajectories) -> "Scales":
        """A copy that has measured `data`."""
        scales = copy.deepcopy(self)
        scales.measure(data)
        return scales

    def state(self, x: Tensor) -> Tensor:
        """`x` (..., channels) as numbers of order one, (..., geometry.embedded_size)."""
        return self.geometry.embed(x, (x - self.center) / self.spread)

    def inputs(self, u: Tensor) -> Tensor:
        return (u - self.input_center) / self.input_spread

    def error(self, predicted: Tensor, measured: Tensor) -> Tensor:
        """`predicted - measured` in units of spread, and zero where nothing was measured."""
        target = self.geometry.completed(measured, predicted.detach())
        return self.geometry.difference(predicted, target) / self.spread


def _spread(values: np.ndarray) -> np.ndarray:
    """A constant column takes its own size, or 1 if that is zero."""
    deviation, size = values.std(0), np.abs(values).max(0)
    return np.where(deviation > 1e-12 * size, deviation, np.where(size > 0, size, 1.0))


def _rate(data: Trajectories, spread: np.ndarray) -> np.ndarray:
    """Where noise swamps the change from row to row, the rate is read over more rows."""

    def changes(lag: int) -> tuple[np.ndarray, np.ndarray]:
        """The mean squares of the change over `lag` rows, and of the slope."""
        change, slope, count = 0.0, 0.0, 0
        for t, x, _ in data:
            squares = (
                np.square(x[lag:] - x[:-lag])
                .reshape(-1, math.prod(x.shape[1:-1]), len(spread))
                .mean(1)
            )
            change, count = change + squares.sum(0), count + len(squares)
            slope = slope + (t[lag:] - t[:-lag]) ** -2.0 @ squares
        return np.divide(change, count), np.divide(slope, count)

    lag, longest = 1, max(map(len, data.t))
    change, slope = changes(lag)
    squares, unsettled = slope, change > 0
    while unsettled.any() and 8 * lag < longest and lag < 256:
        further, later = changes(2 * lag)
        # Noise adds the same at every lag; motion makes the change grow.
        unsettled &= (further < (1.5 if lag == 1 else 3) * change) & (change < 0.3 * spread**2)
        lag, change = 2 * lag, further
        squares = np.where(unsettled, later, squares)
    return np.sqrt(squares)
