"""The base of every family that is a differential equation."""

import inspect
from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.state import State, per_sample
from physzoo.errors import unknown
from physzoo.models.interface import Dynamics, Learner, discrete_steps
from physzoo.numerics import integrators
from physzoo.system.channels import Velocity
from physzoo.system.system import System

INTEGRATORS = (
    "auto",
    "semi-implicit",
    "map",
    "implicit",
    *integrators.FIXED,
    *integrators.ADAPTIVE,
)
STIFF = 1.0  # the fastest rate times a step, at which RK4 errs by 1% on that mode
PHASE_PER_STEP = 0.3  # radians of the fastest typical motion; RK4 then errs by 2e-5 a step


class Flow(Dynamics):
    """A family writes `derivative`.

    The integrator "auto" is RK4, unless the data show that each coordinate moved at the velocity
    logged after the step. Then it is the semi-implicit Euler step that made them.
    It turns "implicit" if the fitted equations are stiff. With "map", x[k+1] = x[k] + dt x'[k].
    """

    def __init__(
        self, system: System, *, integrator: str = "auto", adjoint: bool = False, **options: Any
    ) -> None:
        if integrator not in INTEGRATORS:
            raise unknown("integrator", integrator, INTEGRATORS)
        if adjoint and integrator not in integrators.ADAPTIVE:
            raise unknown("integrator for the adjoint:", integrator, integrators.ADAPTIVE)
        super().__init__(system, integrator=integrator, adjoint=adjoint, **options)
        self.facts["integrator"] = "rk4" if integrator == "auto" else integrator

    @abstractmethod
    def derivative(self, x: Tensor, u: Tensor) -> Tensor:
        """x' (batch, *sites, channels) at `x` under `u` (batch, inputs), in the user's units."""

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        method, arguments = self.facts["integrator"], (state.x, u, per_sample(dt, state.x))
        if method in integrators.FIXED:
            x = integrators.FIXED[method](self.derivative, *arguments)
        elif method == "map":
            x = torch.addcmul(state.x, arguments[2], self.derivative(state.x, u))
        elif method == "implicit":
            x = integrators.linearly_implicit(self.derivative, *arguments, self.scales.spread)
        elif method == "semi-implicit":
            x = integrators.semi_implicit(self.derivative, *arguments, *self.system.pairs(Velocity))
            x = (
                self.geometry.turned(state.x, x, arguments[2], lateness=1)
                if self.system.bodies
                else x
            )
        else:
            x = integrators.adaptive(
                self.derivative,
                *arguments,
                method=method,
                scale=self.scales.spread,
                adjoint_parameters=list(self.parameters()) if self.options["adjoint"] else None,
            )
        return State(self.geometry.normalised(x), state.hidden)

    def adapt(self, data: Trajectories) -> None:
        super().adapt(data)
        if self.options["integrator"] == "auto":
            self.facts["integrator"] = "semi-implicit" if is_staggered(data) else "rk4"
        if self.facts["integrator"] == "map":
            discrete_steps(self, data)
        elif self.facts["integrator"] != "semi-implicit":
            limit_step(self, order=2 if self.facts["integrator"] == "ralston" else 4)

    @property
    def lateness(self) -> float:
        """How far through a step its mean rate is taken."""
        return 0.0 if self.facts["integrator"] in ("semi-implicit", "map") else 0.5

    @torch.no_grad()
    def adapt_integrator(self, data: Trajectories) -> bool:
        """Only named constants can stand for a fast mode that the rows do not show."""
        is_free = (self.options["integrator"], self.facts["integrator"]) == ("auto", "rk4")
        if not (is_free and self.named_constants()):
            return False
        rows = (
            np.concatenate(part)[:: data.rows // 200 + 1] for part in (self.guessed(data), data.u)
        )
        x, u = map(self.tensor, rows)
        x = self.initial(x).x
        slopes = integrators.field_jacobian(self.derivative, x, u, self.scales.spread)[1]
        fastest = torch.linalg.eigvals(slopes.nan_to_num(0, 0, 0)).abs().amax(1).quantile(0.9)
        step = self.facts["step"] / int(self.substeps(self.tensor(np.float64(self.facts["step"]))))
        if fastest * step < STIFF:
            return False
        self.facts.update(integrator="implicit", longest_step=step / 2)
        return True

    def learner(self) -> Learner:
        is_adaptive = self.facts["integrator"] in integrators.ADAPTIVE
        return "gradient" if is_adaptive else super().learner()

    def config(self) -> dict[str, Any]:
        """A family need not offer the options of this base, and then is not given them at load."""
        taken = inspect.signature(type(self)).parameters
        passes_on = any(parameter.kind == parameter.VAR_KEYWORD for parameter in taken.values())
        left_out = set() if passes_on else {"integrator", "adjoint"} - taken.keys()
        options = {name: value for name, value in self.options.items() if name not in left_out}
        return super().config() | {"options": options}


def limit_step(model: Dynamics, order: int) -> None:
    """Set the longest step that an integrator of this order may take, once scales are known."""
    step, frequency = model.facts["step"], float((model.scales.rate / model.scales.spread).max())
    longest = PHASE_PER_STEP / max(frequency, 1e-300) / (1 if order >= 4 else 3)
    model.facts["longest_step"] = float(np.clip(longest, step / 4, 10 * step))


def is_staggered(data: Trajectories) -> bool:
    """Whether each coordinate moved at the velocity that was logged after the step."""
    coordinates, velocities = data.system.pairs(Velocity)
    if not coordinates or data.system.domain is not None:
        return False
    moved = np.concatenate([np.diff(x[:, coordinates], axis=0) for x in data.x])
    before = np.concatenate([x[:-1, velocities] for x in data.x])
    after = np.concatenate([x[1:, velocities] for x in data.x])
    exact = np.abs(moved / data.intervals[:, None] - after) < 0.02 * np.abs(after - before)
    return bool(exact.mean() > 0.7)
