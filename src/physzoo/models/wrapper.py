"""The base of a model that adds something to another, and passes all else on to it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.data.trajectories import Trajectories
from physzoo.data.windows import Batch
from physzoo.dynamics.state import State
from physzoo.errors import PhyszooError
from physzoo.models.interface import Dynamics, InertiaSource, Learner


class Wrapper(Dynamics):
    """A model around another. Whatever it does not override is the inner model's."""

    def __init__(self, model: Dynamics, **options: Any) -> None:
        if not isinstance(model, Dynamics):
            raise PhyszooError(f"{type(self).__name__} wraps a model, not {model!r}.")
        nn.Module.__init__(self)
        self.system, self.options, self.facts = model.system, options, model.facts
        self.model = model
        self.__dict__["scales"] = model.scales  # shared, and saved once, with the inner model

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        return self.model.advance(state, u, dt, generator)

    def initial(self, x: Tensor) -> State:
        return self.model.initial(x)

    def observe(self, state: State, x: Tensor) -> State:
        return self.model.observe(state, x)

    def with_outputs(self, state: State) -> State:
        return State(self.model.with_outputs(self.inner(state)).x, state.hidden)

    def with_held_inputs(self, state: State, u: Tensor) -> State:
        return self._around(self.model.with_held_inputs(self.inner(state), u), state)

    def features(self, state: State) -> Tensor:
        return self.model.features(self.inner(state))

    def draw(self, state: State, generator: torch.Generator | None = None) -> State:
        return self._around(self.model.draw(self.inner(state), generator), state)

    def _around(self, inner: State, state: State) -> State:
        """Return `state` with another inner state."""
        own = state.hidden[:, inner.hidden.shape[1] :]
        return State(inner.x, torch.cat([inner.hidden, own], 1))

    def disagreement(self, state: State, u: Tensor, dt: float | Tensor) -> Tensor | None:
        return self.model.disagreement(self.inner(state), u, dt)

    def inner(self, state: State) -> State:
        """The inner model's state. What a wrapper keeps follows it in `hidden`."""
        return state

    def energy(self, x: Tensor) -> Tensor | None:
        return self.model.energy(x)

    def inertia(self, x: Tensor) -> Tensor | None:
        return self.model.inertia(x)

    @property
    def inertia_source(self) -> InertiaSource:
        return self.model.inertia_source

    @property
    def is_physical(self) -> bool:
        return self.model.is_physical

    def named_constants(self) -> dict[str, Tensor]:
        return self.model.named_constants()

    def physical_parameters(self) -> dict[str, float]:
        return self.model.physical_parameters()

    def remarks(self) -> list[tuple[str, str]]:
        return self.model.remarks()

    def adapt(self, data: Trajectories) -> None:
        self.model.adapt(data)

    def adapt_integrator(self, data: Trajectories) -> bool:
        return self.model.adapt_integrator(data)

    def settle(self, data: Trajectories) -> None:
        self.model.settle(data)

    @property
    def memory(self) -> int:
        return self.model.memory

    @property
    def latent_states(self) -> int:
        return self.model.latent_states

    @property
    def cost(self) -> float:
        return self.model.cost

    @property
    def settling(self) -> float:
        return self.model.settling + self.lag

    @property
    def lag(self) -> int:
        return self.model.lag

    @property
    def derived(self) -> list[int]:
        return self.model.derived

    def guessed(self, data: Trajectories, smooth: bool = False) -> list[np.ndarray]:
        return self.model.guessed(data, smooth)

    @property
    def has_stops(self) -> bool:
        return self.model.has_stops

    @property
    def is_smooth(self) -> bool:
        return self.model.is_smooth

    @property
    def has_impacts(self) -> bool:
        return self.model.has_impacts

    def ignore(self, names: Sequence[str]) -> None:
        self.model.ignore(names)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return self.model.loss(batch)

    def learner(self) -> Learner:
        return self.model.learner()

    def config(self) -> dict[str, Any]:
        return {"family": self.family, "options": self.options, "model": self.model.config()}
