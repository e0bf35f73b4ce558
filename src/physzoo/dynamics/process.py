"""`Process`: what rollouts and estimators need of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.data.trajectories import Trajectories, guesses
from physzoo.dynamics.scales import Scales
from physzoo.dynamics.state import State
from physzoo.errors import DivergenceError, PhyszooError
from physzoo.system.geometry import Geometry
from physzoo.system.system import System

MAX_SUBSTEPS = 100_000


class Process(nn.Module, ABC):
    """The half of `Dynamics` that steps and observes, and knows nothing of fitting.

    A model keeps no episode state, and the samples of a batch never affect each other.
    `options` holds the constructor's keyword arguments and `facts` what fitting found out. Both
    hold JSON values and are saved; an option that is a function must be given again at load.
    """

    family: ClassVar[str]
    precision: ClassVar[torch.dtype] = torch.float64

    def __init__(self, system: System, **options: Any) -> None:
        super().__init__()
        self.system = system
        self.options = options
        self.facts: dict[str, Any] = {}
        self.scales = Scales(system)

    @abstractmethod
    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        """One undivided step of `dt` (batch,) > 0, with `u` (batch, inputs) held.

        Without a branch on tensor values, it compiles to a kernel and can be exported.
        """

    def initial(self, x: Tensor) -> State:
        """Start from a measurement, (batch, *sites, channels), with NaN where there is none."""
        return State(torch.where(x.isnan(), self.scales.center, x), x.new_zeros(len(x), 0))

    def observe(self, state: State, x: Tensor) -> State:
        """Take in a measurement; time stands still. Angles run on from the state's."""
        measured = self.geometry.completed(x, state.x)
        change = self.geometry.difference(measured, state.x)
        return State(torch.where(self.geometry.is_angle, state.x + change, measured), state.hidden)

    def step(
        self, state: State, u: Tensor, dt: float | Tensor, generator: torch.Generator | None = None
    ) -> State:
        """Advance by `dt`, a number or (batch,), with `u` held. A long step is subdivided."""
        dt = torch.as_tensor(dt, dtype=state.x.dtype, device=state.x.device).expand(len(state.x))
        counts = self.substeps(dt)
        length = torch.where(counts > 0, dt / counts.clamp(min=1), self.facts.get("step", 1.0))
        fewest = int(counts.min())
        for index in range(int(counts.max())):
            advanced = self.advance(state, u, length, generator)
            state = advanced if index < fewest else advanced.where(counts > index, state)
        return state

    def substeps(self, dt: Tensor) -> Tensor:
        """Into how many equal parts each step of `dt` is cut; none if it is zero."""
        dt = dt.detach()
        counts = (dt / self.facts.get("longest_step", torch.inf) - 0.25).ceil().clamp(min=1)
        counts = counts * (dt != 0)
        if not ((dt >= 0) & (counts <= MAX_SUBSTEPS)).all():
            raise DivergenceError(
                f"A step must go forward, in at most {MAX_SUBSTEPS} parts; these run from "
                f"{dt.min():g} to {dt.max():g}. Check the unit of time."
            )
        if "step_range" in self.facts:
            low, high = self.facts["step_range"]
            length = dt / counts
            odd = (length < 0.98 * low) | (length > 1.02 * high)
            if odd.any():
                raise PhyszooError(
                    f"This {self.family} model is discrete: it learned steps of {low:g} to "
                    f"{high:g} and cannot take one of {dt[odd][0]:g}. Resample, or fit a "
                    "continuous family such as node."
                )
        return counts.long()

    def free_run(self, z: Tensor, sequence: Tensor) -> Tensor | None:
        """The flat states (batch, T, size) after undivided steps (u, dt), from a model that has a
        faster way than a loop over `advance`."""
        return None

    def energy(self, x: Tensor) -> Tensor | None:
        """The model's own energy at `x`, (batch,), if it has one."""
        return None

    def with_outputs(self, state: State) -> State:
        """Bring the outputs in `x` in line with the rest of the state, after that was moved."""
        return state

    def with_held_inputs(self, state: State, u: Tensor) -> State:
        """Return the state as it is if the inputs have always been `u`. Only a delay minds."""
        return state

    @property
    def memory(self) -> int:
        """How many rows `observe` needs to find `hidden`; a learner's windows are longer."""
        return 0

    @property
    def latent_states(self) -> int:
        """How many of the first entries of `hidden` are states that an estimator should find."""
        return 0

    @property
    def settling(self) -> float:
        """After how many whole rows `observe` has found the state as well as a smoother could."""
        return np.inf

    @property
    def cost(self) -> float:
        """About how many CPU seconds a row's step takes outside torch. Checks shrink to suit it."""
        return 0.0

    @property
    def lag(self) -> int:
        """How many rows back the inputs still act."""
        return 0

    @property
    def derived(self) -> list[int]:
        """The columns that `with_outputs` sets."""
        return []

    @property
    def parts_apart(self) -> "Sequence[Process]":
        """Models inside this one whose states are each estimated alone, and then `joined`."""
        return ()

    def joined(self, states: Sequence[State]) -> State:
        raise NotImplementedError

    def guessed(self, data: Trajectories, smooth: bool = False) -> list[np.ndarray]:
        """Return a guess at each run's states, to start a fit from; NaN where there is none."""
        return guesses(self.system, list(data), smooth)

    def config(self) -> dict[str, Any]:
        """All but the weights."""
        return {
            "family": self.family,
            "system": self.system.to_dict(),
            "options": self.options,
            "facts": self.facts,
        }

    @property
    def geometry(self) -> Geometry:
        return self.scales.geometry

    def tensor(self, values: Any) -> Tensor:
        """`values` at the model's precision and on its device."""
        return torch.as_tensor(values).to(self.scales.center)
