"""`compare`: fit the families that suit a system, and rank them by held-out free runs."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from physzoo.data.splitting import held_out
from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.effort import Effort
from physzoo.dynamics.interface import Dynamics
from physzoo.dynamics.stepper import Stepper
from physzoo.errors import PhyszooError
from physzoo.fitting import diagnostics
from physzoo.fitting.calibration import tune_estimation
from physzoo.fitting.candidates import Candidate, candidates, inputs_lead
from physzoo.fitting.fit import conclude, learn, warned
from physzoo.fitting.linear import Linear
from physzoo.fitting.scores import free_runs
from physzoo.fitting.second_order import EXACT
from physzoo.fitting.tables import ranking_table
from physzoo.models.table import build
from physzoo.runtime import one_thread, seeded, usable_device

CLEARLY = 0.9  # a later candidate, which assumes less, must cut the error to this share


@dataclass(frozen=True)
class Comparison:
    """`rows` go from best to worst. `error` is in spreads, and None where `note` says why."""

    best: Dynamics = field(repr=False)
    rows: list[dict[str, Any]]

    def __str__(self) -> str:
        return ranking_table(self.rows)


class _Trial(NamedTuple):
    model: Dynamics
    error: float
    row: dict[str, Any]


def compare(
    data: Trajectories,
    families: Sequence[str] | None = None,
    *,
    seed: int = 0,
    holdout: float = 0.2,
    lead: bool = False,
    device: str = "cpu",
    progress: bool = False,
    **options: Any,
) -> Comparison:
    """Rank `families`, by default those that suit the system. Each takes the `options` it knows."""
    effort = Effort(seed, progress)
    return ranked(data, families, effort, holdout, lead, device, options, exhaustive=True)


def ranked(
    data: Trajectories,
    families: Sequence[str] | None,
    effort: Effort,
    holdout: float,
    lead: bool,
    device: str,
    options: Mapping[str, Any],
    exhaustive: bool = False,
) -> Comparison:
    """Unless `exhaustive`, the search ends at a model that leaves nothing to gain."""
    if not isinstance(data, Trajectories):
        raise PhyszooError(f"The data must be Trajectories, not {type(data).__name__}.")
    entries, place = candidates(data, families, options), usable_device(device)
    notes, rows = warned(diagnostics.check_data(data)), []
    splits = {lead: held_out(data.led() if lead else data, holdout)}

    def attempt(entry: Candidate, lead: bool) -> _Trial | None:
        fitted, held = splits[lead]
        name = entry.label + " with lead" * lead
        bar.set_description(name)
        row: dict[str, Any] = {"model": name, "error": None, "seconds": 0.0, "note": ""}
        rows.append(row)
        began = time.process_time()
        with seeded(effort.seed):
            if entry.family == Linear.family:
                model: Dynamics = Linear(data.system)
            else:
                try:
                    model = build(entry.family, data.system, **entry.options)
                except PhyszooError as error:
                    if entry.is_asked_for:
                        row["note"] = str(error)
                        if not exhaustive:
                            raise
                    else:
                        rows.pop()
                    return None
            try:
                learn(model.to(place), fitted, replace(effort, held_out=held))
                with one_thread():
                    stepper = Stepper(model.eval())
                    tune_estimation(stepper, fitted, thorough=False)
                    scores = free_runs(stepper, held or fitted)
            except PhyszooError as error:
                row["note"] = str(error)
                return None
        row.update(error=scores["model"]["error"], seconds=time.process_time() - began)
        still["error"] = still["error"] or scores["persistence"]["error"]
        if lead:
            model.facts["lead"] = True
        return _Trial(model, row["error"], row)

    still = {"model": "persistence", "error": None, "seconds": 0.0, "note": "baseline"}
    best: _Trial | None = None
    with tqdm(total=len(entries) + 1, disable=not effort.progress, leave=False) as bar:
        for entry in entries:
            trial = attempt(entry, lead)
            if trial and len(splits) == 1 and not lead and entry.may_lead and inputs_lead(data):
                splits[True] = held_out(data.led(), holdout)
                led = attempt(entry, True)
                if led and led.error < trial.error / 2:
                    trial, lead = led, True
            if trial and (best is None or trial.error < CLEARLY * best.error):
                best = trial
            bar.update()
            if best and best.error < EXACT and not exhaustive:
                break
        if best is None:
            reasons = " ".join(f"{row['model']}: {row['note']}" for row in rows)
            raise PhyszooError(f"No family could be fitted. {reasons}")
        if data.system.domain is None and (linear := attempt(Candidate(Linear.family), lead)):
            linear.row["note"] = "baseline"
    best.row["note"] = "kept"
    rows = sorted([*rows, still], key=lambda row: np.inf if row["error"] is None else row["error"])
    if rows[0]["note"] == "baseline" and rows[0]["error"] < CLEARLY * best.error:
        message = f"No family beats the {rows[0]['model']} baseline. Log more, and richer, motion."
        notes += warned([diagnostics.Note("baseline", message)])
    lead = bool(best.model.facts.get("lead"))
    if lead:
        message = (
            "Each step takes the input logged at its end, which predicts far better: the input is "
            "logged late, or acts between samples. If it is feedback from the same row instead, "
            "fit one family by name."
        )
        notes.append(diagnostics.Note("lead", message))
    fitted, held = splits[lead]
    with seeded(effort.seed):
        conclude(
            best.model, data.led() if lead else data, fitted, replace(effort, held_out=held), notes
        )
    # Timings stay out of the facts, so that one seed always saves the same bytes.
    best.model.facts["ranking"] = [{k: v for k, v in row.items() if k != "seconds"} for row in rows]
    return Comparison(best.model.eval(), rows)
