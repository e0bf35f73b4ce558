"""`pinn`: a flow map trained on the residual of an equation.

    φ(x, u, τ) = x + τ f(x + τ/2 f(x, u), u) + τ³ N(x, u, τ)    such that    ∂φ/∂τ = f(φ, u)

The data decide only what is not known of f. The network N then sees no data: it makes the residual
vanish at states in and around them, for every τ up to the longest step. φ(x, u, 0) = x holds
exactly, and far from the data the map falls back towards second order.
Antonelo et al., "Physics-Informed Neural Nets for Control of Dynamical Systems" (2021).
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from physzoo.compile.kernel import compiled
from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.state import State
from physzoo.errors import PhyszooError
from physzoo.models.constants import Bounds
from physzoo.models.fit_options import FitOptions
from physzoo.models.flow import Flow
from physzoo.models.interface import Dynamics, Learner
from physzoo.models.known import saved_form
from physzoo.models.layers import Network
from physzoo.models.neural.node import NeuralODE
from physzoo.models.neural.ude import UniversalODE
from physzoo.numerics.least_squares import LevenbergMarquardt, SumOfSquares
from physzoo.numerics.matrices import assign
from physzoo.runtime import one_thread
from physzoo.system.system import System

PHASE_PER_STEP = 0.3  # radians of the fastest typical motion
POINTS = 800  # of collocation
REACH = 0.4  # spreads, by which half of the points lie off the data
ITERATIONS, QUICK_ITERATIONS = 30, 5
ENOUGH = 2e-6  # spreads: a residual this small over the longest step ends the fit


class FlowMap(Dynamics):
    """`known`, `constants`, `fixed`, `bounds` and `learned` describe f as they do for `ude`.

    With `learned=[]` the known equations are the whole of f. Without `known`, all of f is learned.
    """

    family = "pinn"
    equation: Flow

    def __init__(
        self,
        system: System,
        *,
        known: Mapping[str, Any] | Callable[..., Tensor] | None = None,
        constants: Mapping[str, float] | None = None,
        fixed: Mapping[str, float] | None = None,
        bounds: Bounds | None = None,
        learned: Sequence[str] | None = None,
        width: int = 16,
    ) -> None:
        if system.domain is not None:
            raise PhyszooError(
                "pinn is the flow map of a few channels. For a field, use pde, fno (with "
                "known=... for an equation's residual) or gnn; to solve a PDE from its text, use "
                "solve_pinn."
            )
        physics: dict[str, Any] = {"known": saved_form(known), "constants": constants}
        physics |= {"fixed": fixed, "bounds": bounds, "learned": learned}
        super().__init__(system, **physics, width=width)
        if any(physics.values()):
            self.equation = UniversalODE(system, **physics, integrator="rk4")
        else:
            self.equation = NeuralODE(system, integrator="rk4")
        inputs = self.geometry.embedded_size + len(system.inputs) + 1
        self.network = Network(inputs, system.size, width, 1)

    @property
    def constants(self) -> dict[str, float]:
        """The fitted value of each learnable constant."""
        return {name: value.item() for name, value in self.named_constants().items()}

    def named_constants(self) -> dict[str, Tensor]:
        return self.equation.named_constants()

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        return State(self.geometry.normalised(self._flow(state.x, u, dt[:, None])), state.hidden)

    def adapt(self, data: Trajectories) -> None:
        super().adapt(data)
        self.equation.adapt(data)
        self.scales.load_state_dict(self.equation.scales.state_dict())
        step, frequency = self.facts["step"], float((self.scales.rate / self.scales.spread).max())
        longest = float(np.clip(PHASE_PER_STEP / max(frequency, 1e-300), step / 8, 4 * step))
        self.facts |= {"longest_step": longest, "phase": frequency * longest}

    def learner(self) -> Learner:
        return self._learn

    def _flow(self, x: Tensor, u: Tensor, length: Tensor) -> Tensor:
        scales, field = self.scales, self.equation.derivative
        share = length / self.facts.get("longest_step", 1.0)
        rest = self.network(torch.cat([scales.state(x), scales.inputs(u), share], 1))
        size = scales.spread * self.facts.get("phase", 1.0) ** 3 / 6
        return x + length * field(x + length / 2 * field(x, u), u) + share**3 * size * rest

    def _learn(self, data: Trajectories, fitting: FitOptions) -> None:
        assert fitting.learn is not None
        self.equation.facts.update(self.facts.get("equation", {}))
        fitting.learn(self.equation, data, fitting)
        self.facts["equation"] = dict(self.equation.facts)
        with torch.no_grad(), one_thread():
            is_brief = fitting.warm and (fitting.quick or fitting.final)
            points = self._points(data, np.random.default_rng(fitting.seed))
            self._collocate(points, QUICK_ITERATIONS if is_brief else ITERATIONS)

    def _points(self, data: Trajectories, random: np.random.Generator) -> Tensor:
        """Rows of a state, an input and a length. `step` may stretch the longest by a quarter."""
        filled, scales = data.filled(), self.scales
        x, u = (
            self.tensor(np.concatenate(part)[random.integers(data.rows, size=POINTS)])
            for part in (filled.x, filled.u)
        )
        x = torch.where(self.tensor(data.measured) > 0, x, x + scales.center)
        shifts = REACH * random.standard_normal(x.shape)
        shifts[::2] = 0
        x = self.geometry.retract(x, scales.spread * self.tensor(shifts))
        lengths = self.facts["longest_step"] * random.uniform(0.1, 1.25, (POINTS, 1))
        return torch.cat([x, u, self.tensor(lengths)], 1)

    def _residual(self, points: Tensor) -> Tensor:
        """The equation in integral form, by Simpson's rule, in spreads for each longest step."""
        x, u, length = points.split([self.system.size, len(self.system.inputs), 1], 1)
        middle, end = self._flow(x, u, length / 2), self._flow(x, u, length)
        slopes = [self.equation.derivative(place, u) for place in (x, middle, end)]
        gap = (end - x) / length - (slopes[0] + 4 * slopes[1] + slopes[2]) / 6
        return gap * self.facts["longest_step"] / self.scales.spread

    def _collocate(self, points: Tensor, iterations: int) -> None:
        kernel = compiled(self._residual, points, self.network)
        points = points[kernel(points).isfinite().all(1)]
        parameters = list(self.network.parameters())

        def residuals(weights: Tensor) -> Tensor:
            assign(parameters, weights)
            return kernel(points).flatten()

        def slopes(weights: Tensor) -> Tensor:
            assign(parameters, weights)
            return kernel.jacobian(points, 0).flatten(0, 1).nan_to_num(0, 0, 0)

        problem, solver = SumOfSquares(residuals, slopes), LevenbergMarquardt(1e-2)
        point = problem.at(parameters_to_vector(parameters))
        for _ in range(iterations if len(points) else 0):
            if point.residuals.square().mean() < ENOUGH**2:
                break
            point, _ = solver.step(problem, point)
        assign(parameters, point.weights)
        self.facts["residual"] = float(point.residuals.square().mean().sqrt().nan_to_num(0))
