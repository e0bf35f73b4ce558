"""`Dynamics`: the one interface that every family and wrapper meets."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from physzoo.data.trajectories import Trajectories
from physzoo.data.windows import Batch
from physzoo.dynamics import prediction, storage
from physzoo.dynamics.effort import Effort
from physzoo.dynamics.scales import Scales
from physzoo.dynamics.state import State
from physzoo.errors import DivergenceError, PhyszooError
from physzoo.system.geometry import Geometry
from physzoo.system.system import System

# A general learner by name, or the family's own way to fit itself to runs.
Learner = Literal["second-order", "gradient"] | Callable[[Trajectories, Effort], None]
InertiaSource = Literal["bodies", "given", "motion"]

SMALL_MODEL = 2000  # parameters; a second-order step costs their square for each row
MAX_SUBSTEPS = 100_000


class Dynamics(nn.Module, ABC):
    """A family writes `advance` and overrides what else it needs.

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
        measured = torch.where(x.isnan(), state.x, x)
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

    def features(self, state: State) -> Tensor:
        """What an actor or critic may see, (batch, n), of order one."""
        return torch.cat([self.scales.state(state.x).flatten(1), state.hidden], 1)

    def draw(self, state: State, generator: torch.Generator | None = None) -> State:
        """Pin each sample to one of the models that the data allow, if there are several."""
        return state

    def disagreement(self, state: State, u: Tensor, dt: float | Tensor) -> Tensor | None:
        """How far apart those models step, in spreads, (batch,); None if there is only one."""
        return None

    def energy(self, x: Tensor) -> Tensor | None:
        """The model's own energy at `x`, (batch,), if it has one."""
        return None

    def inertia(self, x: Tensor) -> Tensor | None:
        """The mass matrix (batch, joints, joints) up to a factor, if the model has one.

        Its order is that of `system.pairs(Velocity, Momentum)`.
        """
        return None

    @property
    def inertia_source(self) -> InertiaSource:
        """What fixes `inertia`: a tree of "bodies", something else that was "given", or nothing
        but "motion", which many mass matrices may share.
        """
        return "motion"

    def named_constants(self) -> dict[str, Tensor]:
        """The constants that the user asked for, each a function of one trainable weight."""
        return {}

    def adapt(self, data: Trajectories) -> None:
        """Take scales and step sizes from the data, before the first fit."""
        self.scales.measure(data)
        self.facts["step"] = self.facts["longest_step"] = float(np.median(data.intervals))

    def settle(self, data: Trajectories) -> None:
        """Bring in line whatever follows from the fitted weights, after every fit."""

    def parts_replaced(self) -> None:
        """Bring in line whatever follows from the models inside this one, once they are others."""

    @property
    def memory(self) -> int:
        """How many rows `observe` needs to find `hidden`; a learner's windows are longer."""
        return 0

    @property
    def has_stops(self) -> bool:
        """Whether it models contact with the system's limits itself, and so learns from it."""
        return False

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Named terms, whose sum the gradient learner descends."""
        state, states = self.initial(batch.start), []
        for row, (u, dt) in enumerate(zip(batch.u.unbind(1), batch.dt.unbind(1)), 1):
            state = self.step(state, u, dt)
            states.append(state.x)
            if row <= self.memory:
                state = self.observe(state, batch.x[:, row])
        errors = self.scales.error(torch.stack(states, 1), batch.x[:, 1:])
        return {"prediction": errors.square().mean()}

    def learner(self) -> Learner:
        size = sum(p.numel() for p in self.parameters() if p.requires_grad)
        small = size <= SMALL_MODEL and self.system.domain is None
        return "second-order" if small else "gradient"

    def learn_together(self, data: Sequence[Trajectories], effort: Effort) -> None:
        """Fit to runs on several domains. The first is this model's own."""
        raise PhyszooError(f"{self.family} learns from one domain, so give it one Trajectories.")

    def predict(self, t: ArrayLike, past: ArrayLike, u: ArrayLike | None = None) -> np.ndarray:
        """A free run over `t` (T,) from the measured rows `past` (k, *sites, channels).

        `u` is (T, inputs). The result is (T, *sites, channels), and begins with `past`.
        """
        return prediction.predict(self, t, past, u)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        folder = Path(os.path.expanduser(folder))  # as `load` takes it
        storage.save(folder, self.config(), self.state_dict(), overwrite=overwrite)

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


class Discrete(Dynamics):
    """A map between samples. It takes the step sizes that it has seen, and their multiples."""

    def adapt(self, data: Trajectories) -> None:
        super().adapt(data)
        discrete_steps(self, data)


def discrete_steps(model: Dynamics, data: Trajectories) -> None:
    """Hold `model` to the step sizes in `data`, and their multiples."""
    dt = torch.from_numpy(data.intervals)
    model.facts.pop("step_range", None)
    model.facts["longest_step"] = float(dt[dt < 2.5 * model.facts["step"]].max())
    if np.ptp(np.quantile(data.intervals, [0.1, 0.9])) < 0.25 * model.facts["step"]:
        model.facts["longest_step"] = model.facts["step"]  # an even clock with dropped rows
    lengths = dt / model.substeps(dt)
    model.facts["step_range"] = [float(lengths.min()), float(lengths.max())]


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

    def features(self, state: State) -> Tensor:
        return self.model.features(self.inner(state))

    def draw(self, state: State, generator: torch.Generator | None = None) -> State:
        x, hidden = self.model.draw(self.inner(state), generator)
        return State(x, torch.cat([hidden, state.hidden[:, hidden.shape[1] :]], 1))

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

    def named_constants(self) -> dict[str, Tensor]:
        return self.model.named_constants()

    def adapt(self, data: Trajectories) -> None:
        self.model.adapt(data)

    def settle(self, data: Trajectories) -> None:
        self.model.settle(data)

    @property
    def memory(self) -> int:
        return self.model.memory

    @property
    def has_stops(self) -> bool:
        return self.model.has_stops

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return self.model.loss(batch)

    def learner(self) -> Learner:
        return self.model.learner()

    def config(self) -> dict[str, Any]:
        return {"family": self.family, "options": self.options, "model": self.model.config()}
