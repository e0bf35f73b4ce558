"""The steps that every fit takes: check the data, learn, and validate the result."""

import copy
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from numbers import Real

from physzoo.budget import budget, is_spent, seconds_left, share
from physzoo.data.splitting import Split
from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.stepper import Stepper
from physzoo.dynamics.threads import threads_for
from physzoo.errors import PhyszooError
from physzoo.estimation.prediction import ranges
from physzoo.fitting.cross_validation import EXACT, fit_prediction_error
from physzoo.fitting.diagnostics import Note, check_data, check_model, cleaned, warned
from physzoo.fitting.gradient import fit_gradient
from physzoo.fitting.intersample import inputs_vary_smoothly
from physzoo.fitting.physical import fit_physical
from physzoo.fitting.scores import free_runs
from physzoo.fitting.second_order import fit_second_order
from physzoo.fitting.validation import long_runs, validate
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics
from physzoo.models.linear.innovations import InnovationsForm
from physzoo.models.linear.timing import Timing
from physzoo.models.wrapper import Wrapper
from physzoo.uncertainty.calibration import measured_bands, tune_estimation
from physzoo.uncertainty.laplace import widen_bands

LAST_UPDATES = 50  # of the gradient learner, once the held-out runs have joined the rest
HARM = 1.5  # times the error that a model had before its last fit; chance alone does less
RESERVE, MOST_RESERVE = 0.45, 20.0  # for the last fit and the checks: a share; seconds
LEAST_SECONDS = 0.2  # in which not even a linear model is fitted and checked
LEADS: dict[float, str] = {
    1: "A row's inputs act on that row, so each step takes the input logged at its end. If they "
    "are feedback from that row instead, fit with lead=False.",
    0.5: "The inputs vary smoothly between rows, so each step takes the mean of its two ends.",
}
CHECKS = (
    "estimation",
    "bands",
    "range",
    "notes",
    "held_out",
    "intervals",
    "complete",
)  # facts that a new fit outdates


def checked(data: Trajectories) -> tuple[Trajectories, list[Note]]:
    """Return the stretches to learn from, having warned of the faults that show before a fit."""
    data, notes = cleaned(data)
    data = data.split_at_gaps()
    return data, warned(notes + check_data(data))


def warm_start(model: Dynamics) -> Dynamics:
    """Return a copy of the user's model to fit, perhaps to another plant than it has learned."""
    model = copy.deepcopy(model)
    for part in model.modules():
        if isinstance(part, Dynamics):
            part.leave_bounds()
    return model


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
        if fitting.filmed:  # the agent acts on the estimator
            tune_estimation(Stepper(model), data)


def _learn(model: Dynamics, data: Trajectories, fitting: FitOptions) -> None:
    is_delegated = isinstance(model, Wrapper) and callable(model.learner())
    if not (fitting.warm or is_delegated):
        model.adapt(data)
    learner = model.learner()
    # `auto` polishes a regression by simulation, and no later regression may undo that.
    is_refined = bool(model.facts.get("refined")) and not (fitting.quick or is_delegated)
    if learner == "gradient":
        fit_gradient(model, data, fitting)
    elif learner == "prediction-error":
        core = next(part for part in model.modules() if isinstance(part, InnovationsForm))
        fit_prediction_error(core, data, fitting)
    elif learner == "physical":
        fit_physical(model, data, fitting)
    elif callable(learner) and not (is_refined and fitting.warm):
        learner(data, replace(fitting, learn=learn))
    if learner == "second-order" or is_refined:
        fit_second_order(model, data, fitting)
        if not fitting.quick and model.adapt_integrator(data):
            fit_second_order(model, data, replace(fitting, warm=True))
    model.settle(data)


def checked_seconds(seconds: float | None, default: float) -> float:
    if seconds is not None and not (isinstance(seconds, Real) and float(seconds) > 0):
        raise PhyszooError(f"seconds must be a positive number, not {seconds!r}.")
    return default if seconds is None else float(seconds)


def searching() -> AbstractContextManager[None]:
    """Keep back the time that concluding a fit takes."""
    return budget((left := seconds_left()) - min(RESERVE * left, MOST_RESERVE))


def refuse_spent() -> None:
    if seconds_left() < LEAST_SECONDS:
        raise PhyszooError(
            "The budget is too short to fit anything. Give more seconds: a small log takes a few."
        )


def timing_notes(
    timing: Timing, fitting: FitOptions, data: Trajectories, is_cut_short: bool
) -> list[Note]:
    """Return a note on each thing about time that was decided for the user."""
    notes = [Note("lead", LEADS[timing.lead])] if timing.lead and fitting.lead is None else []
    for delay in filter(None, dict.fromkeys(timing.delays)):
        names = [repr(n) for n, own in zip(data.system.input_names, timing.delays) if own == delay]
        subject = f"inputs {', '.join(names)} act" if names[1:] else f"input {names[0]} acts"
        notes.append(Note("delay", f"The {subject} {delay:g} s late."))
    message = "The time ran out, so this is the best model so far. More seconds may improve it."
    return notes + [Note("budget", message)] * is_cut_short


def conclude(
    model: Dynamics,
    data: Trajectories,
    fitted: Trajectories,
    fitting: FitOptions,
    notes: list[Note],
    baseline: float = math.inf,
    others: Sequence[tuple[Dynamics, Split]] = (),
) -> Dynamics:
    """Score a model that has learned `fitted`, let it learn the held-out runs, and validate it.

    That last fit is dropped if it does harm, or errs on those runs by more than `baseline`.
    `others` are its fits on further folds.
    """
    held = fitting.held_out
    with threads_for(model):
        if fitting.lead is None and not is_spent() and inputs_vary_smoothly(model, fitted):
            data, fitted, held = data.led(0.5), fitted.led(0.5), held and held.led(0.5)
            notes, model.facts["lead"] = (
                notes + timing_notes(Timing(0.5), fitting, data, False),
                0.5,
            )
            with share(0.3):
                learn(model, fitted, replace(fitting, warm=True, held_out=held))
        stepper = Stepper(model.eval())
        tune_estimation(stepper, data)
        trials = [(stepper, (fitted, held)), *((Stepper(m.eval()), split) for m, split in others)]
        notes = notes + _measure(model, stepper, data, trials)
        if held is not None and not is_spent():
            final = replace(fitting, warm=True, final=True, held_out=None, updates=LAST_UPDATES)
            with share(0.5):
                learn(refitted := copy.deepcopy(model), data, final)
            after = Stepper(refitted.eval())
            limit = min(max(HARM * model.facts["held_out"]["model"]["error"], EXACT), baseline)
            is_no_worse = model.facts.get("complete") or (
                free_runs(after, held)["model"]["error"] <= limit
                and (not long_runs(after, data).divergence or long_runs(stepper, data).divergence)
            )
            if is_no_worse:
                model, stepper = refitted, after
        return _validated(model, data, notes, stepper)


def certified(
    model: Dynamics, data: Trajectories, folds: Sequence[tuple[Dynamics, Split]], notes: list[Note]
) -> Dynamics:
    """Validate a model that has learned all the data. Its fits on the `folds` tell its errors."""
    with threads_for(model):
        trials = [(Stepper(fold.eval()), split) for fold, split in folds]
        return _validated(model, data, notes + _measure(model.eval(), trials[0][0], data, trials))


def _measure(
    model: Dynamics, stepper: Stepper, data: Trajectories, trials: list[tuple[Stepper, Split]]
) -> list[Note]:
    """Give the model its bands and held-out scores."""
    fitted, held = trials[0][1]
    unseen = [(own, split[1]) for own, split in trials if split[1] is not None]
    model.facts["bands"] = measured_bands(unseen, (stepper, fitted))
    notes = [] if is_spent() else warned(check_model(stepper, data))
    if held is None:
        message = "No data were held out, so the scores come from the fitted rows."
        return [*notes, Note("unchecked", message)]
    model.facts["held_out"] = free_runs(stepper, held)
    return notes


def _validated(
    model: Dynamics, data: Trajectories, notes: list[Note], stepper: Stepper | None = None
) -> Dynamics:
    widen_bands(model, data)
    notes = notes + warned(validate(model, data, stepper).notes)
    model.facts.update(range=ranges(model, data), notes=[note._asdict() for note in notes])
    return model
