"""PhyFilter in the form of a Kalman filter, for sensors that are noisy or see only some channels.

    x[k+1] = F(x[k], u[k]) + h load        load[k+1] = load[k] + noise

The load is a latent state, which an `Estimator` finds with the rest. Where every channel is
measured exactly, that is the first-order PhyFilter of the given bandwidth. In any case the
innovations die away under a steady load, which is what leaves a controller with no offset.
Pannocchia and Rawlings, "Disturbance Models for Offset-Free Model-Predictive Control" (2003).
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from physzoo.dynamics.state import State
from physzoo.estimation.history import default_settings
from physzoo.filtering.layer import FilterLayer
from physzoo.models.interface import Dynamics
from physzoo.numerics.matrices import array

LIKELY = 0.3  # of a channel's usual rate: the deviation of a load before the first row


class LoadFilter(FilterLayer):
    """`hidden` holds the loads, in units of their first deviation, and then the model's own."""

    def __init__(
        self,
        model: Dynamics,
        bandwidth: float | Sequence[float] | None = None,
        channels: Sequence[str] | None = None,
    ) -> None:
        super().__init__(model, bandwidth=bandwidth, order=1, channels=channels)
        # An output follows from the state, so a push would not last.
        own = [place for place, column in enumerate(self.columns) if column not in model.derived]
        self.columns = [self.columns[place] for place in own]
        self.direct, self.kinematic = self.direct[own], self.kinematic[own]
        rate, spread = self.scales.rate[self.columns], self.scales.spread[self.columns]
        self.unit = LIKELY * rate
        settings = model.facts.get("estimation") or default_settings(model)
        drift, size = settings["drift"], self.system.size
        bandwidths = np.broadcast_to(self.filter.bandwidth, len(self.options["channels"]))[own]
        wander = bandwidths * np.take(drift, self.columns) * array(spread / self.unit)
        drift = [
            *drift[:size],
            *np.nan_to_num(wander, posinf=0).clip(max=1).tolist(),
            *drift[size:],
        ]
        self.facts = model.facts | {"estimation": settings | {"drift": drift}}

    @property
    def latent_states(self) -> int:
        return len(self.columns) + self.model.latent_states

    def initial(self, x: Tensor) -> State:
        return self._with(self.model.initial(x), x.new_zeros(len(x), len(self.columns)))

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        inner = self.model.advance(self.inner(state), u, dt, generator)
        return self._around(self.pushed(inner, dt[:, None] * self._load(state), dt), state)

    def observe(self, state: State, x: Tensor) -> State:
        return self._around(self.model.observe(self.inner(state), x), state)

    def correction(self, state: State) -> Tensor:
        return self._load(state) @ self.direct

    def inner(self, state: State) -> State:
        return State(state.x, state.hidden[:, len(self.columns) :])

    def _load(self, state: State) -> Tensor:
        return self.unit * state.hidden[:, : len(self.columns)]

    def _around(self, inner: State, state: State) -> State:
        return self._with(inner, state.hidden[:, : len(self.columns)])

    def _with(self, inner: State, loads: Tensor) -> State:
        return State(inner.x, torch.cat([loads, inner.hidden], 1))
