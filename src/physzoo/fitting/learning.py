"""The steps that every fit takes: check the data, learn, and validate the result."""

import copy
import math
from dataclasses import replace

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.stepper import Stepper
from physzoo.dynamics.threads import threads_for
from physzoo.errors import PhyszooError
from physzoo.estimation.prediction import ranges
from physzoo.fitting.diagnostics import Note, check_data, check_model, cleaned, warned
from physzoo.fitting.gradient import fit_gradient
from physzoo.fitting.scores import free_runs
from physzoo.fitting.second_order import EXACT, fit_second_order
from physzoo.fitting.validation import long_runs, validate
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics, Wrapper
from physzoo.uncertainty.calibration import measured_bands, tune_estimation
from physzoo.uncertainty.laplace import widen_bands

LAST_UPDATES = 50  # of the gradient learner, once the held-out runs have joined the rest
HARM = 1.5  # times the error that a model had before its last fit; chance alone does less
CHECKS = ("estimation", "bands", "range", "notes", "held_out")  # facts that a new fit outdates


def checked(data: Trajectories) -> tuple[Trajectories, list[Note]]:
    """Return the stretches to learn from, having warned of the faults that show before a fit."""
    data, notes = cleaned(data)
    data = data.split_at_gaps()
    return data, warned(notes + check_data(data))


def learn(model: Dynamics, data: Trajectories, fitting: FitOptions) -> None:
    """Fit in place. Contacts with the limits are left out: they are `Projected`'s to model."""
    if not data.measured.any():
        raise PhyszooError("The data hold no measurement.")
    data = data if model.has_stops else data.away_from_limits()
    if not fitting.final:
        for name in CHECKS:
            model.facts.pop(name, None)
    with threads_for(model):
        _learn(model, data, fitting)


def _learn(model: Dynamics, data: Trajectories, fitting: FitOptions) -> None:
    is_delegated = isinstance(model, Wrapper) and callable(model.learner())
    if not (fitting.warm or is_delegated):
        model.adapt(data)
    learner = model.learner()
    # `auto` polishes a regression by simulation, and no later regression may undo that.
    is_refined = bool(model.facts.get("refined")) and not (fitting.quick or is_delegated)
    if learner == "gradient":
        fit_gradient(model, data, fitting)
    elif callable(learner) and not (is_refined and fitting.warm):
        learner(data, replace(fitting, learn=learn))
    if learner == "second-order" or is_refined:
        fit_second_order(model, data, fitting)
    model.settle(data)


def conclude(
    model: Dynamics,
    data: Trajectories,
    fitted: Trajectories,
    fitting: FitOptions,
    notes: list[Note],
    baseline: float = math.inf,
) -> Dynamics:
    """Score a model that has learned `fitted`, let it learn the held-out runs, and validate it.

    That last fit is dropped if it does harm, or errs on those runs by more than `baseline`.
    """
    held = fitting.held_out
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
            final = replace(fitting, warm=True, final=True, held_out=None, updates=LAST_UPDATES)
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
