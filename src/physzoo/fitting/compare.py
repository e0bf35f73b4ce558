"""`compare`: fit the families that suit a system, and rank them by held-out free runs."""

import mmap
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from physzoo.data.splitting import held_out
from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.effort import Effort
from physzoo.dynamics.interface import Dynamics
from physzoo.dynamics.prediction import threads_for
from physzoo.dynamics.stepper import Stepper
from physzoo.errors import PhyszooError
from physzoo.fitting import diagnostics
from physzoo.fitting.calibration import tune_estimation
from physzoo.fitting.candidates import BASELINE, Candidate, candidates
from physzoo.fitting.ensemble import Ensemble
from physzoo.fitting.fit import conclude, learn, warned
from physzoo.fitting.scores import free_runs
from physzoo.fitting.second_order import EXACT, is_scarce
from physzoo.fitting.tables import ranking_table
from physzoo.parallel import side_by_side
from physzoo.runtime import seeded, usable_device

CLEARLY = 0.9  # a later candidate, which assumes less, must cut the error to this share
FEW_ROWS, CLEARLY_ON_FEW = 500, 0.7  # held out
HOPELESS = 2.5  # times an earlier candidate's score, which longer windows will not make up
MEMBERS = 10  # fits that are averaged where the data leave the result to the seed
LEAD = (
    "Each step takes the input logged at its end, which predicts far better: the input is logged "
    "late, or acts between samples. If it is feedback from the same row instead, fit one family "
    "by name."
)


@dataclass(frozen=True)
class Comparison:
    """`rows` go from best to worst. `error` is in spreads, and None where `note` says why."""

    best: Dynamics = field(repr=False)
    rows: list[dict[str, Any]]

    def __str__(self) -> str:
        return ranking_table(self.rows)


class _Trial(NamedTuple):
    """What a process that fitted a candidate hands back."""

    row: dict[str, Any]
    scores: dict[str, Any]
    weights: dict[str, np.ndarray]
    facts: dict[str, Any]
    first_score: float = 0.0  # the learner's, after its first long windows


class _Hopeless(Exception):
    """Ends a candidate's fit."""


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
    data = data.split_at_gaps()
    place, rows = usable_device(device), list[dict[str, Any]]()
    entries = _buildable(candidates(data, families, options, lead), data, rows, exhaustive)
    notes = warned(diagnostics.check_data(data))
    sources = {led: data.led() if led else data for led in {entry.lead for entry in entries}}
    splits = {led: held_out(runs, holdout) for led, runs in sources.items()}
    best: tuple[Candidate, _Trial] | None = None
    tried: list[tuple[Candidate, _Trial]] = []

    # The first score above which a candidate is dropped, in memory that the workers share. It only
    # falls, and is applied again in order, so a worker that sees it late wastes time and no more.
    ceiling = np.frombuffer(mmap.mmap(-1, 8))
    ceiling[0] = np.inf

    def attempt(index: int) -> _Trial:
        fitted, held = splits[entries[index].lead]
        own = replace(effort, held_out=held, progress=False)
        return _trial(entries[index], fitted, own, place, ceiling)

    # A field keeps all the cores busy by itself, and a GPU cannot be forked.
    is_small = data.system.domain is None and place.type == "cpu" and effort.devices == 1
    cores = effort.cores if is_small else 1
    trials = side_by_side(attempt, len(entries), cores, "last" if exhaustive else "first")
    with closing(trials), tqdm(total=len(entries), disable=not effort.progress, leave=False) as bar:
        bar.set_description("comparing")
        for entry, trial in zip(entries, trials):
            if trial.first_score > ceiling[0]:
                note = f"dropped, at over {HOPELESS} times the error of another"
                trial = _Trial(trial.row | {"error": None, "note": note}, {}, {}, {})
            rows.append(trial.row)
            tried.append((entry, trial))
            bar.update()
            if entry.family == BASELINE or trial.row["error"] is None:
                continue
            held = splits[entry.lead][1]
            margin = CLEARLY if held and held.rows >= FEW_ROWS else CLEARLY_ON_FEW
            if best is None or _merit(entry, trial, lead) < margin * _merit(*best, lead):
                best = entry, trial
            if not exhaustive:
                if _leaves_nothing(best[1].scores, margin):
                    break
                score = trial.facts.get("schedule", {}).get("score", np.inf)
                ceiling[0] = min(ceiling[0], HOPELESS * score * _handicap(entry, lead))
    if best is None:
        reasons = " ".join(f"{row['model']}: {row['note']}" for row in rows if row["error"] is None)
        raise PhyszooError(f"No family could be fitted. {reasons}")

    (entry, trial), still = _cautious(best, tried) or best, best[1].scores["persistence"]["error"]
    trial.row["note"] = "kept"
    rows.append({"model": "persistence", "error": still, "seconds": 0.0, "note": "baseline"})
    rows.sort(key=lambda row: np.inf if row["error"] is None else row["error"])
    if rows[0]["note"] == "baseline" and rows[0]["error"] < CLEARLY * trial.row["error"]:
        message = f"No family beats the {rows[0]['model']} baseline. Log more, and richer, motion."
        notes += warned([diagnostics.Note("baseline", message)])
    notes += [diagnostics.Note("lead", LEAD)] * (entry.lead and not lead)

    fitted, held = splits[entry.lead]
    effort = replace(effort, held_out=held)
    with seeded(effort.seed):
        model = entry.build(data.system).to(place)
        model.load_state_dict({name: torch.tensor(v) for name, v in trial.weights.items()})
        model.facts.update(trial.facts)
        if families is None and is_scarce(model, fitted) and not _leaves_nothing(trial.scores):
            members = [entry.build(data.system).to(place) for _ in range(MEMBERS)]
            for member in members:
                member.facts["schedule"] = trial.facts.get("schedule", {})
            model = Ensemble(members)
            learn(model, fitted, effort)
            trial.row["note"] = f"kept, as the mean of {MEMBERS} fits"
        if entry.lead:
            model.facts["lead"] = True
        conclude(model, sources[entry.lead], fitted, effort, notes)
    # Timings stay out of the facts, so that one seed always saves the same bytes.
    model.facts["ranking"] = [{k: v for k, v in row.items() if k != "seconds"} for row in rows]
    return Comparison(model.eval(), rows)


def _buildable(
    entries: list[Candidate], data: Trajectories, rows: list[dict[str, Any]], exhaustive: bool
) -> list[Candidate]:
    """A family that cannot serve the system is passed over; if it was asked for, with a row."""
    found = []
    for entry in entries:
        try:
            with seeded(0):
                entry.build(data.system)
            found.append(entry)
        except PhyszooError as error:
            if entry.is_asked_for and not exhaustive:
                raise
            if entry.is_asked_for:
                rows.append({"model": entry.label, "error": None, "seconds": 0, "note": str(error)})
    return found


def _trial(
    entry: Candidate, fitted: Trajectories, effort: Effort, place: torch.device, ceiling: np.ndarray
) -> _Trial:
    began, note = time.process_time(), "baseline" * (entry.family == BASELINE)
    row: dict[str, Any] = {"model": entry.label, "error": None, "seconds": 0.0, "note": note}
    first_score = 0.0

    def review(score: float) -> None:
        nonlocal first_score
        first_score = score
        if score > ceiling[0]:
            raise _Hopeless

    with seeded(effort.seed):
        model = entry.build(fitted.system).to(place)
        try:
            learn(model, fitted, replace(effort, review=review))
            with threads_for(model):
                stepper = Stepper(model.eval())
                tune_estimation(stepper, fitted, thorough=False)
                scores = free_runs(stepper, effort.held_out or fitted)
        except (PhyszooError, _Hopeless) as error:
            row.update(note=str(error), seconds=time.process_time() - began)
            return _Trial(row, {}, {}, {}, first_score)
    row.update(error=scores["model"]["error"], seconds=time.process_time() - began)
    weights = {name: value.numpy(force=True) for name, value in model.state_dict().items()}
    return _Trial(row, scores, weights, dict(model.facts), first_score)


def _cautious(
    best: tuple[Candidate, _Trial], tried: list[tuple[Candidate, _Trial]]
) -> tuple[Candidate, _Trial] | None:
    """Where scarce data show no clear gain over the linear model, the fit that stays nearest it."""
    error, linear = best[1].row["error"], tried[0][1].row["error"]
    if tried[0][0].family != BASELINE or linear is None or error < CLEARLY_ON_FEW * linear:
        return None
    for entry, trial in tried:
        is_annealed = entry.family != BASELINE and trial.facts.get("schedule", {}).get("annealed")
        if is_annealed and CLEARLY_ON_FEW * trial.row["error"] < error:
            return entry, trial
    return None


def _merit(entry: Candidate, trial: _Trial, lead: bool) -> float:
    return trial.row["error"] * _handicap(entry, lead)


def _handicap(entry: Candidate, lead: bool) -> float:
    """An input from a step's end could be feedback, so it must halve the error."""
    return 2 if entry.lead and not lead else 1


def _leaves_nothing(scores: dict[str, Any], margin: float = CLEARLY) -> bool:
    """Whether even a perfect model could not cut the error to the share `margin`."""
    return scores["model"]["error"] < max(EXACT, scores["noise"] / margin)
