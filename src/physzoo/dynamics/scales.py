"""Typical sizes of a system's quantities, so that no model depends on the user's units."""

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
        self.register_buffer("spread", torch.ones(system.size))
        self.register_buffer("rate", torch.ones(system.size))
        self.register_buffer("input_center", torch.zeros(len(system.inputs)))
        self.register_buffer("input_spread", torch.ones(len(system.inputs)))

    def measure(self, data: Trajectories) -> None:
        filled = data.filled()
        x = np.concatenate([run.x.reshape(-1, data.system.size) for run in filled])
        u = np.concatenate(filled.u)
        slopes = [(np.diff(run.x, axis=0).T / np.diff(run.t)).T for run in filled]
        squares = np.concatenate([slope.reshape(-1, x.shape[1]) ** 2 for slope in slopes])
        spread = _spread(x)
        is_angle = self.geometry.is_angle.cpu().numpy()
        self.center.copy_(torch.from_numpy(x.mean(0)))
        self.spread.copy_(torch.from_numpy(np.where(is_angle, np.minimum(spread, 1), spread)))
        self.rate.copy_(torch.from_numpy(np.sqrt(squares.mean(0))))
        self.input_center.copy_(torch.from_numpy(u.mean(0)))
        self.input_spread.copy_(torch.from_numpy(_spread(u)))

    def state(self, x: Tensor) -> Tensor:
        """`x` (..., channels) as numbers of order one, (..., geometry.embedded_size)."""
        return self.geometry.embed(x, (x - self.center) / self.spread)

    def inputs(self, u: Tensor) -> Tensor:
        return (u - self.input_center) / self.input_spread

    def error(self, predicted: Tensor, measured: Tensor) -> Tensor:
        """`predicted - measured` in units of spread, and zero where nothing was measured."""
        target = torch.where(measured.isnan(), predicted.detach(), measured)
        return self.geometry.difference(predicted, target) / self.spread


def _spread(values: np.ndarray) -> np.ndarray:
    """A constant column takes its own size, or 1 if that is zero."""
    deviation, size = values.std(0), np.abs(values).max(0)
    return np.where(deviation > 1e-12 * size, deviation, np.where(size > 0, size, 1.0))
