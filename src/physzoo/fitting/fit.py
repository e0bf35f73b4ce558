"""`fit`: the one way from runs to a model, whatever the family."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from physzoo.data.splitting import held_out
from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.effort import Effort
from physzoo.dynamics.interface import Dynamics
from physzoo.dynamics.prediction import ranges, threads_for
from physzoo.dynamics.stepper import Stepper
from physzoo.errors import PhyszooError
from physzoo.fitting.calibration import measured_bands, tune_estimation
from physzoo.fitting.diagnostics import Note, check_data, check_model, cleaned, warned
from physzoo.fitting.doubt import widen_bands
from physzoo.fitting.forecasts import aligned
from physzoo.fitting.gradient import fit_gradient
from physzoo.fitting.scores import free_runs
from physzoo.fitting.second_order import EXACT, fit_second_order
from physzoo.fitting.validation import long_runs, validate
from physzoo.models.table import build
from physzoo.runtime import seeded, usable_device

LAST_UPDATES = 50  # of the gradient learner, once the held-out runs have joined the rest
HARM = 1.5  # times the error that a model had before its last fit; chance alone does less
CHECKS = ("estimation", "bands", "range", "notes", "held_out")  # facts that a new fit outdates


def fit(
    model: str | Dynamics,
    data: Trajectories | Sequence[Trajectories],
    *,
    seed: int = 0,
    holdout: float = 0.2,
    lead: bool = False,
    penalties: Sequence[Any] = (),
    device: str = "cpu",
    devices: int = 1,
    updates: int | None = None,
    progress: bool = False,
    **options: Any,
) -> Dynamics:
    """Fit a family, chosen by name with its `options`; or a copy of a model, from where it is.

    "auto" takes the best of the families that suit the system. A share `holdout` of the data
    decides when to stop and how wide the bands are, and is fitted last. With `lead`, each step
    takes the input that is logged at its end. A list of data, one for each graph or grid, is fitted
    whole.
    """
    effort = Effort(seed, progress, penalties=tuple(penalties), devices=devices, updates=updates)
    if isinstance(data, list | tuple):
        from physzoo.fitting.graphs import fit_graphs

        if lead:
            raise PhyszooError("lead takes one Trajectories. Shift the inputs with data.led().")
        return fit_graphs(model, data, effort, device, options)
    if not isinstance(data, Trajectories):
        raise PhyszooError(f"fit needs Trajectories, not {type(data).__name__}.")
    if isinstance(model, str) and model == "auto":
        from physzoo.fitting.compare import ranked

        return ranked(data, None, effort, holdout, lead, device, options).best
    with seeded(seed):
        if not isinstance(model, Dynamics):
            model = build(model, data.system, **options)
        elif options:
            raise PhyszooError(f"{', '.join(options)}: options are for a new model, given by name.")
        else:
            model = copy.deepcopy(model)
        model.to(usable_device(device))
        if lead:
            model.facts["lead"] = True
        data, notes = checked(data)
        data = aligned(model, data)
        fitted, held = held_out(data, holdout)
        effort = replace(effort, warm="step" in model.facts, held_out=held)
        learn(model, fitted, effort)
        return conclude(model, data, fitted, effort, notes)


def checked(data: Trajectories) -> tuple[Trajectories, list[Note]]:
    """Return the stretches to learn from, having warned of the faults that show before a fit."""
    data, notes = cleaned(data)
    data = data.split_at_gaps()
    return data, warned(notes + check_data(data))


def learn(model: Dynamics, data: Trajectories, effort: Effort) -> None:
    """Fit in place. Contacts with the limits are left out: they are `Projected`'s to model."""
    if not data.measured.any():
        raise PhyszooError("The data hold no measurement.")
    data = data if model.has_stops else data.away_from_limits()
    if not effort.final:
        for name in CHECKS:
            model.facts.pop(name, None)
    with threads_for(model):
        _learn(model, data, effort)


def _learn(model: Dynamics, data: Trajectories, effort: Effort) -> None:
    if not effort.warm:
        model.adapt(data)
    learner = model.learner()
    # `auto` polishes a regression by simulation, and no later regression may undo that.
    is_refined = bool(model.facts.get("refined")) and not effort.quick
    if learner == "gradient":
        fit_gradient(model, data, effort)
    elif callable(learner) and not (is_refined and effort.warm):
        learner(data, replace(effort, learn=learn))
    if learner == "second-order" or is_refined:
        fit_second_order(model, data, effort)
    model.settle(data)


def conclude(
    model: Dynamics,
    data: Trajectories,
    fitted: Trajectories,
    effort: Effort,
    notes: list[Note],
    baseline: float = math.inf,
) -> Dynamics:
    """Score a model that has learned `fitted`, let it learn the held-out runs, and validate it.

    That last fit is dropped if it does harm, or errs on those runs by more than `baseline`.
    """
    held = effort.held_out
    with threads_for(model):
        stepper = Stepper(model.eval())
        tune_estimation(stepper, data)
        model.facts["bands"] = measured_bands(stepper, held, fitted)
        notes = notes + warned(check_model(stepper, data))
        if held is None:
            message = "No data were held out, so the scores come from the fitted rows."
            notes.append(Note("unchecked", message))
        else:
            model.facts["held_out"] = scores = free_runs(stepper, held)
            final = replace(effort, warm=True, final=True, held_out=None, updates=LAST_UPDATES)
            learn(refitted := copy.deepcopy(model), data, final)
            after = Stepper(refitted.eval())
            limit = min(max(HARM * scores["model"]["error"], EXACT), baseline)
            is_no_worse = free_runs(after, held)["model"]["error"] <= limit
            if is_no_worse and (
                not long_runs(after, data).divergence or long_runs(stepper, data).divergence
            ):
                model = refitted
        widen_bands(model, data)
        notes += warned(validate(model, data).notes)
    model.facts.update(range=ranges(model, data), notes=[note._asdict() for note in notes])
    return model
