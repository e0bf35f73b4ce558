"""An extended Kalman filter on a model's chart, as pure functions that compile and export.

It starts from the noise that the fit found, and follows the noise of the rows that it is given.
Innovations that jump about mean noisier sensors; innovations that persist mean a worse model.
After Mehra, "Approaches to adaptive filtering" (1972).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from physzoo.dynamics.chart import Chart, nudge
from physzoo.dynamics.process import Process
from physzoo.dynamics.state import State
from physzoo.estimation.history import default_settings, latent_states
from physzoo.numerics.matrices import solve_positive

FORGETTING = 0.03  # the weight of one innovation in the noise levels
LARGEST = 100.0  # squared deviations that one innovation counts as, at most
SUDDEN = 1.5  # a growth of the noise in one row that chance does not give
LOST = 1e15  # a state or a variance whose square no network could take in single precision
FINEST = 1e-5  # spreads of noise; redundant sensors would leave no digits under less


class Belief(NamedTuple):
    """All zero before the first row. Each part has a leading batch axis, and is in spreads."""

    started: Tensor  # (1,)
    z: Tensor  # (flat size,), in the model's units
    covariance: Tensor  # (n · n,)
    noise: Tensor  # (rows,): the logarithm of each variance over that at the start
    process: Tensor  # (1,): likewise
    innovation: Tensor  # (rows,): the last, in deviations

    def flat(self) -> Tensor:
        return torch.cat(self, 1)


class KalmanFilter:
    """`noise` (channels,) fixes the deviations of the measurements, in their own units."""

    def __init__(
        self, model: Process, dt: float, flat_size: int, noise: np.ndarray | None, latent: bool
    ) -> None:
        settings = model.facts.get("estimation") or default_settings(model)
        self.model, self.chart = model, Chart(model, latent_states(model, settings) * latent)
        chart, self.adapts = self.chart, noise is None
        levels = model.tensor(settings["noise"]) if noise is None else model.tensor(noise)
        levels = levels / (1 if noise is None else model.scales.spread)
        self.noise = levels[chart.rows].clamp(min=FINEST).square()
        drift = model.tensor(settings["drift"]).clamp(min=FINEST / 10).square()
        drift = drift * dt / model.facts.get("step", dt)
        self.process, self.row_drift = drift[chart.entries], drift[chart.rows]
        # A model with its own observer carries a row's noise in its state, and knows its share.
        self.kept = model.tensor(settings["kept"]) if self.adapts and "kept" in settings else None
        self.sizes = [1, flat_size, chart.size**2, len(chart.rows), 1, len(chart.rows)]

    def __call__(
        self, memory: Tensor, row: Tensor, u: Tensor, step: Callable[[Tensor, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return what `updated` does, where `step` takes flat states and inputs over `dt`."""
        points = self.points(memory).view(-1, self.sizes[1])
        after = step(points, u[:, None].expand(-1, self.chart.size + 1, -1).flatten(0, 1))
        return self.updated(memory, after.view(len(memory), -1), row, u)

    def belief(self, memory: Tensor) -> Belief:
        return Belief(*memory.split(self.sizes, 1))

    def points(self, memory: Tensor) -> Tensor:
        """Return the state and a neighbour along each unknown, side by side, to be stepped."""
        size = self.chart.size
        nudges = nudge(memory) * torch.cat([torch.zeros(1, size), torch.eye(size)]).to(memory)
        return self.chart.plus(self.belief(memory).z[:, None], nudges).flatten(1)

    def updated(
        self, memory: Tensor, after: Tensor, row: Tensor, u: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the next memory, the likeliest row, and its covariance, (batch, rows²).

        `after` holds the stepped `points`. The filter starts afresh whenever it has been lost.
        """
        chart, model, last = self.chart, self.model, self.belief(memory)
        after, unit = after.unflatten(1, (chart.size + 1, -1)), torch.eye(chart.size).to(memory)
        step = chart.minus(after[:, 1:], after[:, :1]).mT / nudge(memory)
        covariance = step @ last.covariance.unflatten(1, unit.shape) @ step.mT
        covariance = covariance + torch.diag_embed(self.process * last.process.exp())
        is_finite = after[:, 0].abs().sum(1) + covariance.abs().sum((1, 2)) < LOST
        is_sound = ((last.started[:, 0] != 0) & is_finite)[:, None]
        z = torch.where(is_sound, after[:, 0], chart.with_outputs(self.started(row, u).flat()))
        covariance = torch.where(is_sound[..., None], covariance, unit)

        innovation = -chart.offsets(z, row)
        is_seen = ~innovation.isnan()
        innovation, sensors = torch.where(is_seen, innovation, 0), chart.sensitivity(z)
        seen = sensors * is_seen[..., None]
        predicted = seen @ covariance @ seen.mT
        levels = self._adapted(last, innovation, predicted, is_seen & is_sound)
        noise = self.noise * levels[0].exp()
        # Sensors that are far noisier than was thought have left the estimate worse, too.
        growth = (levels[0] - last.noise).amax(1).exp()[:, None, None]
        growth = torch.where(growth > SUDDEN, growth, 1)
        covariance, predicted = growth * covariance, growth * predicted
        total = predicted + torch.diag_embed(noise)
        gain = torch.stack([solve_positive(total, c) for c in (seen @ covariance).unbind(2)], 1)
        kept = unit - gain @ seen  # Joseph's form, which stays positive
        covariance = kept @ covariance @ kept.mT + (gain * noise[:, None]) @ gain.mT

        # What the chart leaves out, such as a PhyFilter's estimate, is the model's own to update.
        observed = model.observe(State.from_flat(z, model.system), row).flat()
        corrected = chart.plus(z, (gain @ innovation[..., None])[..., 0])
        z = torch.cat([corrected[:, : chart.width], observed[:, chart.width :]], 1)
        belief = Belief(
            torch.ones_like(last.started), chart.with_outputs(z), covariance.flatten(1), *levels
        )
        sensors = sensors * chart.scale[chart.rows, None]
        result = sensors @ covariance @ sensors.mT
        x = belief.z[:, : chart.channels]
        if self.kept is not None:
            x = torch.where(
                is_sound, denoised(model, after[:, 0, : chart.channels], x, self.kept), x
            )
            left = (self.kept * (1 - self.kept) * chart.scale[: chart.channels] ** 2)[chart.rows]
            result = result + torch.diag_embed(left * total.diagonal(dim1=1, dim2=2))
        return belief.flat(), x, (result + result.mT).flatten(1) / 2

    def started(self, row: Tensor, u: Tensor) -> State:
        """Return the state at a first row, after the inputs `u` if they are not NaN."""
        state = self.model.initial(row)
        return state.where(u.isnan().any(1), self.model.with_held_inputs(state, u))

    def _adapted(
        self, last: Belief, innovation: Tensor, predicted: Tensor, is_seen: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return `Belief`'s last three parts."""
        variance = predicted.diagonal(dim1=1, dim2=2) + self.noise * last.noise.exp()
        now = (innovation / variance.sqrt()).clamp(-(LARGEST**0.5), LARGEST**0.5)
        jumps = torch.where(is_seen, (now - last.innovation).square() / 2 - 1, 0)
        noise = last.noise + (FORGETTING * jumps * self.adapts).log1p()
        noise = torch.maximum(noise, (FINEST**2 / self.noise).log())
        products = torch.where(is_seen, now * last.innovation, 0).sum(1, keepdim=True)
        process = last.process + FORGETTING * products.clamp(-10, LARGEST / 3)
        limit = -self.process.max().log().clamp(max=0)  # a whole spread in one step
        process = torch.minimum(process.clamp(min=-5), limit)
        return noise, process, torch.where(is_seen, now, last.innovation)


def denoised(model: Process, predicted: Tensor, x: Tensor, kept: Tensor) -> Tensor:
    """Return rows `x` with only the share `kept` of what they hold beyond their prediction."""
    return model.geometry.normalised(x - (1 - kept) * model.geometry.difference(x, predicted))
