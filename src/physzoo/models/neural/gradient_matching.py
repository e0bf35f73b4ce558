"""First weights for a `Network` that gives a model's rates, found without simulating.

Over a short window, the change of the state is the sum of the rates at the measured states. Both
sides are averaged under a bump, which tames noise and leaves few rows. A Levenberg-Marquardt step
on them costs a tenth of one through the integrator, and most of a fit can be done here.
Messenger and Bortz, "Weak SINDy: Galerkin-Based Data-Driven Model Selection" (2021).
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from physzoo.data.trajectories import Trajectories
from physzoo.models.interface import SMALL_MODEL, Dynamics
from physzoo.models.layers import Network
from physzoo.numerics.least_squares import Evaluated, LeastSquares, LevenbergMarquardt
from physzoo.numerics.matrices import assign, gram
from physzoo.numerics.normal_equations import NormalEquations
from physzoo.sparse.weak_form import WeakForm, steps_of

PHASE = 0.6  # radians of the fastest typical motion under one bump
POINTS = 6  # at most, in a window; a point is a step, or the mean of several
ROWS_PER_WEIGHT = 4  # residuals that are drawn for each weight
ITERATIONS, PATIENCE, PROGRESS = 100, 8, 0.04
OUTLIER = 5.0  # deviations
ERROR_FLOOR = 1e-3  # of a rate: about what the midpoint rule misses
# The share of a channel's noise level that is the others'. Without it, a channel that the linear
# path fits exactly forbids every change of the hidden layers.
POOLED = 0.2


class Averages(NamedTuple):
    """The sum of `shares` times the rates at the points (`x`, `u`, `dt`) should be `rates`."""

    x: np.ndarray  # (windows, points, channels)
    u: np.ndarray  # (windows, points, inputs)
    dt: np.ndarray  # (windows, points)
    shares: np.ndarray  # (windows, points)
    rates: np.ndarray  # (windows, channels)


@torch.no_grad()
def match_rates(
    model: Dynamics,
    network: Network,
    seen: Callable[[Tensor, Tensor, Tensor], Tensor],
    columns: Sequence[int],
    data: Trajectories,
    lateness: float,
) -> Tensor | None:
    """Fit `network(seen(x, u, dt))` to the rates of `columns`, in units of `scales.rate`.

    A step's rate is taken the share `lateness` of the way through it. Returns each column's error,
    or None if the network is too large or the data too short, and nothing was done.
    """
    size = sum(parameter.numel() for parameter in network.parameters())
    if size > SMALL_MODEL or not columns:
        return None
    wanted = ROWS_PER_WEIGHT * size // len(columns)
    found = averages(model, data, wanted, lateness)
    if len(found.rates) < 8:
        return None
    x, u, dt, shares, rates = map(model.tensor, found)
    inputs = seen(x.flatten(0, 1), u.flatten(0, 1), dt.flatten())
    units = model.scales.rate.where(model.scales.rate > 0, 1.0)
    model.facts["matched"] = True  # so that a learner goes on from here, and does not start afresh
    targets = (rates / units)[:, list(columns)]
    rates_of = partial(_averaged, network, inputs, shares)
    slopes_of = partial(_slopes, network, inputs.float(), shares.float())
    return RateMatching(list(network.parameters()), rates_of, slopes_of, targets).solve()


def averages(model: Dynamics, data: Trajectories, wanted: int, lateness: float) -> Averages:
    step, scales = model.facts["step"], model.scales
    pace = max(step * float((scales.rate / scales.spread).max()), 1e-6)
    longest = max(map(len, data.t)) - 1
    length = int(max(min(PHASE / pace, 4 * data.rows / wanted, longest / 2, 600), 1))
    merged = -(-length // POINTS)
    length -= length % merged

    filled = data.filled()
    x, u = (np.concatenate(part) for part in (filled.x, filled.u))
    dt, is_blank = steps_of(data.t), np.isnan(np.concatenate(data.x)).all(1)
    dt[(dt > 2.5 * step) | is_blank] = np.inf
    weak = WeakForm(dt, length, max(length // 2, 1), wanted)
    rows, blocks = weak.steps, weak.shares.reshape(-1, length // merged, merged)
    change = x[rows + 1] - x[rows]

    def mean(values: np.ndarray) -> np.ndarray:
        values = values.reshape(*blocks.shape, values.shape[-1])
        return np.einsum("wpm,wpmc->wpc", blocks, values) / blocks.sum(2, keepdims=True)

    points = mean(x[rows] + lateness * change), mean(u[rows]), mean(dt[rows, None])[..., 0]
    return Averages(*points, blocks.sum(2), weak.rate(x))


class RateMatching(LeastSquares[Evaluated]):
    """Minimises what `Shooting` does: n/2 · Σ_channels log(mean squared error) + |θ - θ₀|² / 2.

    θ₀ is where the `parameters` start: drawn to zero, hidden layers die before they are needed.
    `rates()` should equal `targets` (windows, outputs). `jacobian(weights)` is the derivative
    (windows · outputs, P) of the rates times weights of their own shape.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        rates: Callable[[], Tensor],
        jacobian: Callable[[Tensor], Tensor],
        targets: Tensor,
    ) -> None:
        self.parameters, self.rates, self.jacobian = parameters, rates, jacobian
        self.targets, self.anchor = targets, parameters_to_vector(parameters).clone()
        self.start = Evaluated(self.anchor, rates() - targets)
        self.variance = self.start.residuals.square().mean(0) + ERROR_FLOOR**2

    def solve(self, iterations: int = ITERATIONS) -> Tensor:
        """Leave the best weights in place, and return each output's error."""
        point, gains = self.start, []
        for better, gain in islice(LevenbergMarquardt(1e-2).steps(self, point), iterations):
            point = better
            gains.append(gain / self.targets.numel())
            if len(gains) > PATIENCE and sum(gains[-PATIENCE:]) < PROGRESS:
                break
        assign(self.parameters, point.weights)
        return point.residuals.square().mean(0).sqrt()

    def linearised(self, point: Evaluated) -> NormalEquations:
        theta, errors = point
        assign(self.parameters, theta)
        self.variance = self._robust(errors)
        self._weights = (self.variance + errors.square() / OUTLIER**2).rsqrt()
        self._rows = self.jacobian(self._weights)
        curvature = gram(self._rows).to(theta) + torch.eye(len(theta)).to(theta)
        return NormalEquations(curvature, self._pull(errors) + theta - self.anchor)

    def objective(self, point: Evaluated) -> float:
        misfit = len(self.targets) * self._robust(point.residuals).log().sum()
        return float(misfit + (point.weights - self.anchor).square().sum()) / 2

    def moved(self, point: Evaluated, step: Tensor) -> Evaluated:
        assign(self.parameters, point.weights + step)
        return Evaluated(point.weights + step, self.rates() - self.targets)

    def correction(
        self, point: Evaluated, step: Tensor, reached: Evaluated, solve: Callable[[Tensor], Tensor]
    ) -> Tensor | None:
        foreseen = (self._rows @ step.to(self._rows)).view_as(self._weights) / self._weights
        bend = solve(self._pull(reached.residuals - point.residuals - foreseen))
        return bend if bend.norm() < step.norm() else None

    def _pull(self, errors: Tensor) -> Tensor:
        return ((errors * self._weights).flatten().to(self._rows) @ self._rows).to(errors)

    def _robust(self, errors: Tensor) -> Tensor:
        knee = OUTLIER**2 * self.variance
        squares = (knee * torch.log1p(errors.square() / knee)).mean(0)
        return squares.lerp(squares.mean(), POOLED) + ERROR_FLOOR**2


def _averaged(network: Network, inputs: Tensor, shares: Tensor) -> Tensor:
    return (shares[:, None] @ network(inputs).view(*shares.shape, -1))[:, 0]


def _slopes(network: Network, inputs: Tensor, shares: Tensor, weights: Tensor) -> Tensor:
    """Of the weighted averages by the parameters, (windows · outputs, P), by backpropagation."""
    (windows, points), outputs = shares.shape, weights.shape[1]
    values, hidden = [inputs], cast(list[nn.Linear], network.hidden)
    for each in hidden:
        values.append(torch.addmm(each.bias.float(), values[-1], each.weight.T.float()).tanh_())
    values = [value.view(windows, points, -1) for value in values]
    # `back` (windows, outputs, points, units) is the slope of each average by a layer's sums.
    back = torch.diag_embed(weights.float())[:, :, None] * shares[:, None, :, None]
    onward = network.output.weight[:, inputs.shape[1] :]
    parts: list[Tensor] = []
    for layer in range(len(values), 0, -1):
        is_last = layer == len(values) > 1
        given = torch.cat([values[0], values[-1]], 2) if is_last else values[layer - 1]
        by_weight = back.mT.reshape(windows, -1, points) @ given
        parts[:0] = by_weight.view(windows * outputs, -1), back.sum(2).flatten(0, 1)
        if layer > 1:
            back = (back @ onward.float()) * (1 - values[layer - 1].square())[:, None]
            onward = hidden[layer - 2].weight
    return torch.cat(parts, 1)
