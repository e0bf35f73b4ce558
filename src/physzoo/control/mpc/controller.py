"""`MPC`: model-predictive control of any model, from raw measurements."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from physzoo.compile.graph import Untraceable
from physzoo.constraints.layers import layers, without
from physzoo.control.barriers import unstopped
from physzoo.control.formulas import Given
from physzoo.control.mpc.feasibility import refuse_contradictions
from physzoo.control.mpc.objective import ControlObjective
from physzoo.control.mpc.sampling import SamplingPlanner
from physzoo.control.mpc.sqp import RealTimeSQP
from physzoo.control.mpc.status import STATUSES, Prediction
from physzoo.control.mpc.tangent import PlanSpace
from physzoo.data.arrays import by_label
from physzoo.dynamics.step_length import step_length
from physzoo.errors import PhyszooError, unknown
from physzoo.estimation.estimator import Estimator
from physzoo.estimation.history import can_smooth
from physzoo.filtering.filtered import Filtered
from physzoo.filtering.load import LoadFilter
from physzoo.models.interface import Dynamics
from physzoo.models.layers import whole_number
from physzoo.runtime import one_thread, ordinary_tensors

SOLVERS = ("auto", "sqp", "mppi")
LONGEST = 2000  # stages


class MPC:
    """Call it every `dt` with the measured row, which may hold NaN, and apply the result.

    It minimises the sum of `cost` over `horizon` calls beyond the inputs' delay. It keeps each of
    the `constraints` at zero or more, the system's limits, and the `rates`: the largest change a
    second of an input. Costs and constraints are equation text or functions `f(x, u, **parameters)`
    of batches. They may read `parameters`, and the rate of an input `u` as `u_rate`. A parameter
    keeps its value until a call gives another; one that is declared as None must be given.

    `terminal` is "lqr", None, or a cost of the last state. Constraints tighten by `margin`
    deviations of the predicted state. With `phyfilter`, a steady load is estimated and enters the
    prediction. `noise` is the `Estimator`'s. It is a snapshot of the model.

    `status` tells how the last call went. `solver` is "sqp" or "mppi", and `reason` is why it is
    not the first, if it is not.
    """

    model: Dynamics
    dt: float
    stages: int  # of a plan: the horizon, the delay, and one for where they end
    objective: ControlObjective
    planner: RealTimeSQP | SamplingPlanner
    solver: str
    reason: str
    _shape: tuple[int, ...]

    def __init__(
        self,
        model: Dynamics,
        cost: Given,
        *,
        dt: float | None = None,
        horizon: int = 40,
        parameters: Mapping[str, Any] | Iterable[str] = (),
        constraints: Given | Sequence[Given] = (),
        rates: Mapping[str, float] | None = None,
        terminal: Given | None = "lqr",
        margin: float = 2.0,
        phyfilter: bool = True,
        noise: ArrayLike | None = None,
        solver: str = "auto",
        iterations: int = 1,
        samples: int = 128,
        seed: int = 0,
    ) -> None:
        own_filter = next(iter(layers(model, Filtered)), None)
        if not model.system.inputs:
            raise PhyszooError("This system has no inputs, so there is nothing to control it by.")
        if solver not in SOLVERS:
            raise unknown("solver", solver, SOLVERS)
        if not (isinstance(margin, Real) and 0 <= margin < math.inf):
            raise PhyszooError(f"margin must be zero or more deviations, not {margin!r}.")
        self.model, self.dt = model, step_length(model, dt)
        lag = math.ceil(max(model.system.delays) / self.dt - 1e-6)
        self.horizon = whole_number(horizon, "horizon", 1, LONGEST)
        self.stages = whole_number(self.horizon + lag, "The horizon with the delay", 1, LONGEST) + 1
        iterations = whole_number(iterations, "iterations", 1, 10**4)
        samples = whole_number(samples, "samples", 2, 10**5)
        with ordinary_tensors(), torch.no_grad(), one_thread():
            objective = ControlObjective(
                model, self.dt, cost, terminal, constraints, parameters, rates or {}
            )
            refuse_contradictions(objective)
            core = without(unstopped(model), Filtered)
            # One Kalman filter cannot find the latent states of several members.
            predicted = _corrected(
                core.parts_apart[0] if core.parts_apart else core, own_filter, phyfilter
            )  # type: ignore[arg-type]
            estimator = Estimator(predicted, self.dt, noise=noise)
            reason = _why_sampled(estimator, model, solver)
            try:
                if not reason:
                    space = PlanSpace(predicted, objective, estimator.parts)
                    self.planner = RealTimeSQP(
                        estimator, space, objective, self.stages, lag, margin, iterations
                    )
            except Untraceable as refusal:
                reason = str(refusal)
            if reason and solver == "sqp":
                raise PhyszooError(f'This problem needs solver="mppi": {reason}.')
            if reason:
                self.planner = SamplingPlanner(
                    estimator, objective, self.stages, samples, iterations, seed
                )
        self.objective, self._shape = objective, estimator.shape
        self.solver, self.reason = "mppi" if reason else "sqp", reason
        self.reset()

    def __copy__(self) -> "MPC":
        """The same controller at the same moment, for a run of its own."""
        return copy.deepcopy(self, {id(part): part for part in (self.model, self.objective)})

    def reset(self) -> None:
        """Forget the estimate, the plan and the parameters that calls gave, before a new run.

        The inputs so far are taken to be zero, unless `applied` then says otherwise.
        """
        self.planner.reset()
        self.status: str | None = None
        self.planner.parameters[:] = self.objective.defaults(self.stages)
        self._unset = {name for name, value in self.objective.declared.items() if value is None}

    def __call__(self, row: ArrayLike, /, **parameters: Any) -> np.ndarray:
        """Return the inputs. A parameter is a number, or its value now and at each later call."""
        names = self.model.system.names
        values = by_label(row, names, "A row")
        if values.size != math.prod(self._shape):
            raise PhyszooError(
                f"A row must be shaped {self._shape} ({', '.join(names)}), with NaN for what is "
                "not "
                f"measured; not {row!r:.200}."
            )
        self._set(parameters)
        if self._unset:
            name = min(self._unset)
            raise PhyszooError(f"The parameter {name} has no value. Call mpc(row, {name}=...).")
        self.status = (*STATUSES,)[self.planner(values.ravel())]
        return self.planner.action.copy()

    def applied(self, u: ArrayLike) -> None:
        """Tell it that `u` acts in place of its last result, or has acted before the first call."""
        names = self.model.system.input_names
        values = by_label(u, names, "The action").ravel()
        if len(values) != len(names) or not np.isfinite(values).all():
            raise PhyszooError(f"The action must be {len(names)} finite numbers, not {u!r:.200}.")
        self.planner.action[:] = values

    @property
    def plan(self) -> Prediction:
        """The states and inputs that the last call foresaw."""
        if self.status is None:
            raise PhyszooError("There is no plan before the first call.")
        return self.planner.plan()

    def _set(self, parameters: Mapping[str, Any]) -> None:
        for name, value in parameters.items():
            values = self.objective.schedule_of(name, value, self.stages)
            self.planner.parameters[:, self.objective.names.index(name)] = values
            self._unset.discard(name)


def _why_sampled(estimator: Estimator, model: Dynamics, solver: str) -> str:
    """Empty unless there is a reason that needs no trace to find."""
    if solver == "mppi":
        return "that was asked for"
    if estimator.filter is None:
        return "it has too many channels for a Kalman filter"
    return "impacts leave it no useful derivatives" * (solver == "auto" and model.has_impacts)


def _corrected(model: Dynamics, own: Filtered | None, phyfilter: bool) -> Dynamics:
    """The model with an estimate of its load, at the bandwidth of any filter that it came in."""
    if not phyfilter:
        return model
    if not can_smooth(model):
        return Filtered(model, **(own.options if own else {}))
    options = own.options if own else {}
    return LoadFilter(model, options.get("bandwidth"), options.get("channels"))
