"""`Dynamics`: the one interface that every family and wrapper meets."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.data.windows import Batch
from physzoo.dynamics.process import Process
from physzoo.dynamics.state import State
from physzoo.errors import PhyszooError
from physzoo.estimation import prediction
from physzoo.io import storage
from physzoo.models.fit_options import FitOptions
from physzoo.system.domains import Domain
from physzoo.system.system import System

# A general learner by name, or the family's own way to fit itself to runs.
Learner = (
    Literal["second-order", "prediction-error", "physical", "gradient"]
    | Callable[[Trajectories, FitOptions], None]
)
InertiaSource = Literal["bodies", "given", "motion"]

SMALL_MODEL = 2000  # parameters; a second-order step costs their square for each row


class Dynamics(Process):
    """A family writes `advance` and overrides what else it needs, here or in `Process`."""

    steps_outputs: ClassVar[bool] = False  # whether it takes outputs as states, with no sensor
    remembers: ClassVar[bool | None] = None  # its default for the option `memory`, if it takes that

    def __init__(self, system: System, **options: Any) -> None:
        if any(system.delays) or (system.derived and not self.steps_outputs):
            raise PhyszooError(
                f"A system with delays or outputs is fitted by name: fit({self.family!r}, data)."
            )
        super().__init__(system, **options)

    @classmethod
    def variant(cls, options: Mapping[str, Any]) -> "type[Dynamics]":
        """The class that serves these options, for a family that has more than one."""
        return cls

    @classmethod
    def declared(cls, system: System, options: Mapping[str, Any]) -> System:
        """The system, with whatever these options add to its declaration."""
        return system

    def features(self, state: State) -> Tensor:
        """What an actor or critic may see, (batch, n), of order one."""
        return torch.cat([self.scales.state(state.x).flatten(1), state.hidden], 1)

    def draw(self, state: State, generator: torch.Generator | None = None) -> State:
        """Pin each sample to one of the models that the data allow, if there are several."""
        return state

    def disagreement(self, state: State, u: Tensor, dt: float | Tensor) -> Tensor | None:
        """How far apart those models step, in spreads, (batch,); None if there is only one."""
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

    @property
    def is_physical(self) -> bool:
        """Whether the laws of mechanics hold for it whatever its weights."""
        return self.system.domain is None and self.energy(self.scales.center[None]) is not None

    @property
    def logged_channels(self) -> np.ndarray:
        """Whether its data held each channel. All, for a model that was never fitted."""
        lows = self.facts.get("range", [[0] * self.system.size])[0][: self.system.size]
        return np.array([low is not None for low in lows])

    def named_constants(self) -> dict[str, Tensor]:
        """The constants that the user asked for, each a function of one trainable weight."""
        return {}

    def physical_parameters(self) -> dict[str, float]:
        """Those of a description, by the name of their element and their attribute."""
        return {}

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """The 95% confidence interval of each constant."""
        if self.named_constants() and "intervals" not in self.facts:
            raise PhyszooError(
                "This model has no intervals. They come with a fit of at most 300 weights, without "
                "penalties, to runs of three rows or more: fit it again."
            )
        return {name: (low, high) for name, (low, high) in self.facts.get("intervals", {}).items()}

    def remarks(self) -> list[tuple[str, str]]:
        """The kind and the message of each note that the model itself adds to those of a fit."""
        return []

    def network_free_terms(self) -> dict[str, list[str]] | None:
        """The fitted terms of each channel, for a field that is modelled without a network."""
        return None

    def adapt(self, data: Trajectories) -> None:
        """Take scales and step sizes from the data, before the first fit."""
        self.scales.measure(data)
        self.facts["step"] = self.facts["longest_step"] = float(np.median(data.intervals))

    def adapt_integrator(self, data: Trajectories) -> bool:
        """Change the integrator if the fitted equations are too stiff for it, and say whether."""
        return False

    def leave_bounds(self) -> None:
        """Move weights off any bound at which they have no slope, before a fit to another plant."""

    def settle(self, data: Trajectories) -> None:
        """Bring in line whatever follows from the fitted weights, after every fit."""

    def parts_replaced(self) -> None:
        """Bring in line whatever follows from the models inside this one, once they are others."""

    @property
    def has_stops(self) -> bool:
        """Whether it models contact with the system's limits itself, and so learns from it."""
        return False

    @property
    def is_smooth(self) -> bool:
        """Whether its derivatives are cheap, and good enough to train a policy by."""
        return True

    @property
    def has_impacts(self) -> bool:
        """Whether bodies may strike each other in it."""
        return False

    def smooth_twin(self) -> "Dynamics | None":
        """A model of the same equations that `is_smooth` where this is not, to be fitted."""
        return None

    def pruned(self, chosen: "Callable[[list[Dynamics]], Sequence[int]]") -> "Dynamics":
        """The model with only the `chosen` of its members, if it has several."""
        return self

    def ignore(self, names: Sequence[str]) -> None:
        """Be told of positions and headings that the motion does not depend on, for later fits."""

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

    def on(self, domain: Domain | None) -> "Dynamics":
        """A copy of this model for another resolution, graph or number of particles."""
        raise PhyszooError(f"This {self.family} model cannot be moved to another domain.")

    def learn_together(self, data: Sequence[Trajectories], fitting: FitOptions) -> None:
        """Fit to runs on several domains. The first is this model's own."""
        raise PhyszooError(f"{self.family} learns from one domain, so give it one Trajectories.")

    def predict(self, t: ArrayLike, past: ArrayLike, u: ArrayLike | None = None) -> np.ndarray:
        """A free run over `t` (T,) from the measured rows `past` (k, *sites, channels).

        `u` is (T, inputs). The result is (T, *sites, channels), and begins with `past`.
        """
        return prediction.predict(self, t, past, u)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the folder that `load` opens. An interrupted save leaves the old one whole."""
        storage.save(folder, self.config(), self.state_dict(), overwrite=overwrite)


class Discrete(Dynamics):
    """A map between samples. It takes the step sizes that it has seen, and their multiples."""

    def adapt(self, data: Trajectories) -> None:
        super().adapt(data)
        discrete_steps(self, data)


def is_even(data: Trajectories) -> bool:
    """Whether most steps have one length, but for jitter."""
    return bool(np.ptp(np.quantile(data.intervals, [0.1, 0.9])) < 0.25 * np.median(data.intervals))


def discrete_steps(model: Dynamics, data: Trajectories) -> None:
    """Hold `model` to the step sizes in `data`, and their multiples."""
    dt = torch.from_numpy(data.intervals)
    model.facts.pop("step_range", None)
    model.facts["longest_step"] = float(dt[dt < 2.5 * model.facts["step"]].max())
    if is_even(data):
        model.facts["longest_step"] = model.facts["step"]  # an even clock with dropped rows
    lengths = dt / model.substeps(dt)
    model.facts["step_range"] = [float(lengths.min()), float(lengths.max())]
