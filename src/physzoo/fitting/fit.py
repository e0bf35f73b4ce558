"""`fit`: the one way from runs to a model, whatever the family."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from physzoo.budget import budget, is_spent
from physzoo.data.splitting import held_out
from physzoo.data.streaming import Streamed
from physzoo.data.trajectories import Trajectories
from physzoo.errors import PhyszooError
from physzoo.estimation.forecasts import aligned
from physzoo.fitting.compare import ranked
from physzoo.fitting.contest import Contest
from physzoo.fitting.diagnostics import cleaned
from physzoo.fitting.graphs import fit_graphs
from physzoo.fitting.identification import likeliest_order
from physzoo.fitting.learning import (
    checked,
    checked_seconds,
    conclude,
    learn,
    refuse_spent,
    searching,
    timing_notes,
    warm_start,
)
from physzoo.models.contenders import Contender, holds_linear_model, is_identified, other_forms
from physzoo.models.delayed import Delayed
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics
from physzoo.models.linear.timing import Timing
from physzoo.models.table import build
from physzoo.runtime import seeded, usable_device

SEARCH_SECONDS = 120.0  # of CPU, the default of `seconds` where there is a search


def fit(
    model: str | Dynamics,
    data: Trajectories | Sequence[Trajectories],
    *,
    seed: int = 0,
    holdout: float = 0.2,
    lead: float | None = None,
    seconds: float | None = None,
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
    takes the input that is logged at its end; with 0.5, the mean of its two ends. `seconds` limits
    the CPU time. A list of data, one for each graph or grid, is fitted whole.
    """
    if lead not in (None, 0, 0.5, 1):
        raise PhyszooError(f"lead must be True, False or 0.5, not {lead!r}.")
    fitting = FitOptions(
        seed, progress, lead=lead, penalties=tuple(penalties), devices=devices, updates=updates
    )
    if isinstance(data, list | tuple):
        if lead:
            raise PhyszooError("lead takes one Trajectories. Shift the inputs with data.led().")
        with budget(checked_seconds(seconds, math.inf)):
            return fit_graphs(model, data, fitting, device, options)
    if not isinstance(data, Trajectories):
        raise PhyszooError(f"fit needs Trajectories, not {type(data).__name__}.")
    if isinstance(data, Streamed) and data.others:
        redraw = data.redraw
        fitting = replace(fitting, redraw=lambda random: redraw(random).led(lead or 0).acting())
    name = model if isinstance(model, str) else ""
    has_forms = bool(other_forms(name, options, data))
    is_search = is_identified(name, options, data) or has_forms
    is_limited = (is_search or name == "auto") and not (data.system.domain and updates)
    with budget(checked_seconds(seconds, SEARCH_SECONDS if is_limited else math.inf)):
        if name == "auto" or has_forms:
            families = [name] if has_forms else None
            return ranked(data, families, fitting, holdout, device, options).best
        if is_search:
            with seeded(seed):
                build(name, data.system, **options)  # to refuse a wrong option at once
            data, notes = checked(data)
            contest = Contest(data, fitting, holdout, usable_device(device))
            trial = contest.alone(Contender(name, {}, options, True, Timing.of(data, lead), True))
            return contest.finished(trial, notes, None, averaged=False)
        with seeded(seed):
            if holds_linear_model(name, options, data):
                timing = Timing.of(data, 0)
                data = timing.applied(data)
                options["order"] = likeliest_order(cleaned(data)[0].split_at_gaps(), fitting)
            return _fitted(
                _started(model, data, options).to(usable_device(device)), data, fitting, holdout
            )


def _started(model: str | Dynamics, data: Trajectories, options: dict[str, Any]) -> Dynamics:
    if not isinstance(model, Dynamics):
        return build(model, data.system, **options)
    if options:
        raise PhyszooError(f"{', '.join(options)}: options are for a new model, given by name.")
    return warm_start(model)


def _fitted(model: Dynamics, data: Trajectories, fitting: FitOptions, holdout: float) -> Dynamics:
    if fitting.lead:
        model.facts["lead"] = fitting.lead
    data, notes = checked(data)
    data = aligned(model, data)
    fitted, held = held_out(data, holdout)
    fitting = replace(fitting, warm="step" in model.facts, held_out=held)
    is_open = not fitting.warm and all(each.delay is None for each in model.system.inputs)
    refuse_spent()
    with searching():
        learn(model, fitted, replace(fitting, finds_delay=is_open))
        timing = Timing(0, (model.facts.pop("found_delay", 0.0),) * len(data.system.inputs))
        notes += timing_notes(timing, fitting, data, is_spent())
    if any(timing.delays):
        data, fitted = timing.applied(data), timing.applied(fitted)
        held = held and timing.applied(held)
        model, fitting = Delayed.around(model, data), replace(fitting, held_out=held)
    return conclude(model, data, fitted, fitting, notes)
