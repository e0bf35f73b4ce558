"""`Projected`: after each step, the state moves to the nearest one that meets the constraints.

Only `x` is projected. A model's `hidden` is left as it is, so a latent model's readout obeys the
constraints while its own state need not.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from physzoo import constraints as kinds
from physzoo.constraints.constraint import Constraint, Metric
from physzoo.constraints.coupling import Coupling
from physzoo.constraints.layers import without
from physzoo.constraints.projector import Limits, Projector
from physzoo.constraints.shortcut import Shortcut
from physzoo.data.trajectories import (
    Run,
    Trajectories,
    checked_inputs,
    checked_states,
    checked_times,
)
from physzoo.dynamics.state import State, per_sample
from physzoo.errors import DivergenceError, FitWarning, PhyszooError, unknown
from physzoo.estimation import prediction
from physzoo.estimation.history import Histories
from physzoo.io import storage
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics, Learner
from physzoo.models.wrapper import Wrapper
from physzoo.system.channels import Quaternion

REVISION = 2  # under 1, only limits were coupled, and only through rigid bodies


class InfeasibleError(DivergenceError):
    """No state was found that meets all the constraints."""


class Projection(NamedTuple):
    """What a projection did. All but `x` have one entry for each state, or for each step."""

    x: Any
    violation: Any  # before it: the largest excess over any constraint, in that constraint's unit
    moved: Any  # the Euclidean distance, in the channels' units
    remaining: Any  # the violation after it
    feasible: Any
    converged: Any  # if feasible but not converged, a nearer state may exist


class Projected(Wrapper):
    """The system's limits and unit quaternions always hold, and `constraints` with them.

    `limits` replaces those of the channels that it names. `weights` gives channels a mass in the
    distance that is minimised. Where no feasible state is found, `step` gives NaN for that sample
    and `predict` raises `InfeasibleError`. With `coupled`, a limit or a contact jolts the other
    joints through the model's `inertia`, if it has one, and warns if the data leave that open.
    `revision` is given only by a saved model, which keeps the stops that it was saved with.
    """

    family = "projected"

    def __init__(
        self,
        model: Dynamics,
        constraints: Constraint | Sequence[Constraint | Mapping[str, Any]] = (),
        *,
        limits: Mapping[str, tuple[float | None, float | None] | None] | None = None,
        weights: Mapping[str, float] | None = None,
        coupled: bool = True,
        revision: int | None = None,
    ) -> None:
        given = constraints if isinstance(constraints, list | tuple) else [constraints]
        super().__init__(model)
        self.constraints = [_constraint(entry) for entry in given]
        system, bounds = self.system, self.system.bounds
        for name, ends in (limits or {}).items():
            column = system.index(name)
            bounds[:, column] = replace(system.columns[column], limits=ends).bounds
        self.options = {
            "constraints": [constraint.to_dict() for constraint in self.constraints],
            "limits": dict(limits or {}),
            "weights": dict(weights or {}),
            "coupled": bool(coupled),
            "revision": revision or REVISION,
        }
        space = Metric(system, self.scales, weights or {})
        self.projector = Projector(self.constraints, bounds, space)
        self.limits = Limits(system, _rounded_inward(bounds, model))
        self._only_limits = not self.constraints and not system.indices(Quaternion)
        self.coupling = self._coupling(space) if coupled else None
        if self.coupling is not None and revision is None:
            self.coupling.identify(unprojected(model))
        is_closed = self.projector.solver is None and system.domain is None
        self._shortcut = Shortcut(self.projector.closed) if is_closed else None

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        x, hidden = self.model.advance(state, u, dt, generator)
        x = self._coupled(x, state.x, lambda x: self._nearest(x, state.x))
        if self.derived:  # a sensor follows the state, and its limits are where it saturates
            x = self.limits(self.model.with_outputs(State(x, hidden)).x)
        return State(x, hidden)

    def project(self, x: Tensor, before: Tensor | None = None) -> Projection:
        """Project `x` (batch, *sites, channels), differentiably, and tell what that took.

        `before` is the state one step earlier, from which invariants take their level.
        """
        x = torch.as_tensor(x).double()
        before = x if before is None else torch.as_tensor(before).double()
        if x.shape[1:] != (*self.system.sites, self.system.size) or before.shape != x.shape:
            raise PhyszooError(
                f"States must be shaped (batch, *sites, {self.system.size}), not {tuple(x.shape)}."
            )
        solutions = []

        def solved(x: Tensor) -> Tensor:
            solutions.append(self.projector(x, before))
            return solutions[0].x

        projected = self._coupled(x, before, solved)
        _, feasible, converged = solutions[0]
        finite = projected.isfinite().flatten(1).all(1)
        feasible = finite if feasible is None else finite & feasible
        with torch.no_grad():
            violations = [self.projector.violation(state, before) for state in (x, projected)]
            moved = (projected - x).flatten(1).norm(dim=1)
        converged = feasible if converged is None else feasible & converged
        return Projection(projected, violations[0], moved, violations[1], feasible, converged)

    @torch.no_grad()
    def audit(self, t: ArrayLike, past: ArrayLike, u: ArrayLike | None = None) -> Projection:
        """What projection does at each step of a free run, as NumPy arrays. See `predict`.

        A subdivided step gives its worst part, and the sum of the distances moved. The arrays end
        with the first step that is not feasible, if there is one.
        """
        times, rows = checked_times(t), checked_states(self.system, past, "past: ")
        inputs, known = checked_inputs(self.system, u, len(times)), len(rows)
        if not 1 <= known < len(times):
            raise PhyszooError(f"past must have 1 to {len(times) - 1} rows, not {known}.")
        if self.facts.get("lead"):
            inputs = np.concatenate([inputs[1:], inputs[-1:]])
        stepper = prediction.stepper_for(self, len(times))
        z = Histories(self, [Run(times[:known], rows, inputs[:known])]).estimated(stepper)[0, -1:]
        held, dt = self.tensor(inputs[known - 1 : -1]), self.tensor(np.diff(times[known - 1 :]))
        z = torch.cat([z, stepper.rollout(z, held[None], dt[None])[0, :-1]])
        steps = max(1, int(z.isfinite().all(1).cumprod(0).sum()))
        state, held, dt = State.from_flat(z[:steps], self.system), held[:steps], dt[:steps]
        counts, parts = self.substeps(dt), []
        for index in range(int(counts.max())):
            x, hidden = self.model.advance(state, held, dt / counts)
            parts.append(self.project(x, state.x))
            state = State(parts[-1].x.to(x.dtype), hidden).where(counts > index, state)
        idle = torch.arange(len(parts), device=dt.device)[:, None] >= counts
        _, violation, moved, remaining, feasible, converged = map(torch.stack, zip(*parts))
        summary = (
            state.x,
            violation.masked_fill(idle, 0).amax(0),
            moved.masked_fill(idle, 0).sum(0),
            remaining.masked_fill(idle, 0).amax(0),
            (feasible | idle).all(0),
            (converged | idle).all(0),
        )
        return Projection(*(part.cpu().numpy() for part in summary))

    def predict(self, t: ArrayLike, past: ArrayLike, u: ArrayLike | None = None) -> np.ndarray:
        try:
            return super().predict(t, past, u)
        except DivergenceError as error:
            if self._only_limits:
                raise
            report = self.audit(t, past, u)
            if report.feasible.all() or not np.isfinite(report.violation[-1]):
                raise
            time = checked_times(t)[
                len(checked_states(self.system, past)) + len(report.feasible) - 1
            ]
            raise InfeasibleError(
                f"At t = {time:g} no state was found that meets all the constraints; the nearest "
                f"tried misses one by {report.remaining[-1]:.3g}. They contradict each other "
                "there, or the step is too far outside them: `audit` shows how far."
            ) from error

    def learner(self) -> Learner:
        """The model is fitted alone: projection would hide what it has to learn."""
        from physzoo.fitting.learning import learn

        def fitted(data: Trajectories, fitting: FitOptions) -> None:
            learn(self.model, data, fitting)
            if self.coupling is not None:
                is_interim = fitting.quick or fitting.held_out is not None
                self.coupling.identify(unprojected(self.model), quietly=is_interim)

        return fitted

    def _nearest(self, x: Tensor, before: Tensor) -> Tensor:
        if self._only_limits:
            return self.limits(x)
        if self._shortcut:
            return self._shortcut(torch.cat([x, before], 1).double()).to(x.dtype)
        projected, feasible, _ = self.projector(x.double(), before.double())
        if feasible is not None:
            projected = torch.where(per_sample(feasible, x), projected, torch.nan)
        return projected.to(x.dtype)

    def _coupled(self, x: Tensor, before: Tensor, project: Callable[[Tensor], Tensor]) -> Tensor:
        return (
            project(x) if self.coupling is None else self.coupling(self.model, x, before, project)
        )

    def _coupling(self, space: Metric) -> Coupling | None:
        """None where no stop has another joint to jolt, or no mass matrix to do it through."""
        model, is_first = self.model, self.options["revision"] == 1
        if len(space.partner) < 2 or model.inertia(self.scales.center[None]) is None:
            return None
        if is_first and model.inertia_source != "bodies":
            return None
        coupling = Coupling(model, self.limits, [] if is_first else self.constraints, space)
        if coupling.stopped and coupling.reads_momenta:
            warnings.warn(
                "A stop passes no impulse to the other joints while a limit or a constraint reads "
                "a momentum. Declare velocities, or pass coupled=False.",
                FitWarning,
                stacklevel=3,
            )
        return coupling if coupling.stopped and not coupling.reads_momenta else None


def unprojected(model: Dynamics) -> Dynamics:
    """The model without its projections, which would hide every violation ahead."""
    return without(model, Projected)


def _constraint(entry: Any) -> Constraint:
    if isinstance(entry, Constraint):
        return entry
    if not isinstance(entry, Mapping):
        raise PhyszooError(f"{entry!r} is not a constraint, such as Equality('x**2 + y**2 - 1').")
    fields = dict(entry)
    kind = fields.pop("kind", None)
    if kind not in kinds.__all__:
        raise unknown("kind of constraint", kind, kinds.__all__)
    if fields.get("formula") == storage.FUNCTION:
        raise PhyszooError(f"its {kind} was a function. Pass all the constraints=[...] to load.")
    return getattr(kinds, kind)(**fields)


def _rounded_inward(bounds: np.ndarray, model: Dynamics) -> Tensor:
    """The bounds at the model's precision, never wider than they were."""
    rounded = model.tensor(bounds)
    wider = (rounded.double().cpu().numpy() - np.nan_to_num(bounds)) * [[-1], [1]] > 0
    wider = torch.from_numpy(wider & np.isfinite(bounds)).to(rounded.device)
    return torch.where(wider, rounded.nextafter(rounded.flip(0)), rounded)
