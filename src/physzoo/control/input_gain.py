"""Finds how strongly the inputs act, beside the load: added mass weakens them.

    residual = excess · effect + load        effect = the rate that the model gives the inputs

Where the action jumps, the load does not, so a jump of the residual shows the excess. It is fitted
to the last two jumps of the effect, so that an actuator which lags by a call is not taken for a
weak one. A change within the residual's own scatter is not counted: it may be noise, fed back.
"""

from typing import Any

import torch
from torch import Tensor

from physzoo.control.observer import PROBE
from physzoo.dynamics.state import State
from physzoo.filtering.filtered import Filtered
from physzoo.filtering.layer import joined
from physzoo.filtering.phyfilter import readout, update
from physzoo.models.interface import Dynamics

JUMP = 0.3  # of the usual rate: a smaller change of the effect is not counted
SCATTER = 4  # nor is one whose square is less than so many of the residual's usual jumps
PRIOR = 0.05  # the squared jump, in usual rates, that a gain of one is worth
MEMORY = 20  # jumps
GAINS = 0.4, 2.5  # an input is never taken to be off by more than this factor
# After the stages of the residual and of the effect, each channel keeps the five sums of the normal
# equations; the last residual, effect and jump; whether there were any; the mean square of the
# residual's jumps; and the effect so far.
SUMS, REST = 5, 6


class InputGainEstimator(Filtered):
    """A filter with an explicit bandwidth that also follows one gain, common to all inputs."""

    def __init__(self, model: Dynamics, **options: Any) -> None:
        super().__init__(model, **options)
        self._width = 2 * self.options["order"] + SUMS + REST

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        inner, kept, added, elapsed = self._split(super().advance(state, u, dt, generator))
        weaker = super().advance(state, (1 - PROBE) * u, dt, generator)
        effect = self.geometry.difference(inner.x, weaker.x)[..., self.columns, None] / PROBE
        return joined(
            inner, torch.cat([kept[..., :-1], kept[..., -1:] + effect], -1), added, elapsed
        )

    def observe(self, state: State, x: Tensor) -> State:
        inner, kept, added, elapsed = self._split(super().observe(state, x))
        effect = torch.where(x[..., self.columns, None].isnan(), kept[..., -1:], 0.0)
        return joined(inner, torch.cat([kept[..., :-1], effect], -1), added, elapsed)

    def gain_and_load(self, state: State) -> tuple[Tensor, Tensor]:
        """The gain (batch, 1), and the part of `correction` that it does not explain."""
        kept, order = self._split(state)[1], self.options["order"]
        sums = kept[..., 2 * order : -REST].flatten(1, -2).sum(1)
        now, both, before, first, second = sums.unbind(1)
        now, before = now + PRIOR, before + PRIOR
        excess = (first * (before - both) + second * (now - both)) / (now * before - both.square())
        gain = (1 + excess).clamp(*GAINS)
        effect = readout(kept[..., order : 2 * order], self.options["terms"]) @ self.direct
        explained = (gain - 1).view(-1, *(1,) * (effect.ndim - 1)) * effect
        return gain[:, None], self.correction(state) - explained

    def _updated(self, kept: Tensor, residual: Tensor, surprise: Tensor, elapsed: Tensor) -> Tensor:
        order, rate = self.options["order"], self.scales.rate[self.columns]
        last_residual, last_effect, before, seen, scatter, effect = kept[..., -REST:].unbind(-1)
        effect = effect / torch.where(elapsed > 0, elapsed, 1.0)
        scale = seen * (rate > 0) / torch.where(rate > 0, rate, 1.0)
        now, shown = scale * (effect - last_effect), scale * (residual - last_residual)
        size = (now.square() + before.square()).sum(-1, keepdim=True)
        scatter = scatter + (shown.square() - scatter) / MEMORY
        least = JUMP**2 + SCATTER * scatter.sum(-1, keepdim=True)
        weight = (size / least - 1).clamp(0, 1)[..., None]
        products = now * now, now * before, before * before, now * shown, before * shown
        sums = kept[..., 2 * order : -REST]
        rest = residual, effect, now, torch.ones_like(now), scatter, effect
        parts = (
            super()._updated(kept, residual, surprise, elapsed),
            update(kept[..., order : 2 * order], effect, self._phase(elapsed)),
            sums + weight * (torch.stack(products, -1) - sums / MEMORY),
            torch.stack(rest, -1),
        )
        return torch.cat(parts, -1)
