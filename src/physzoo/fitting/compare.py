"""`compare`: fit the families that suit a system, and rank them by held-out free runs."""

import mmap
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from physzoo.data.splitting import held_out
from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.stepper import Stepper
from physzoo.dynamics.threads import threads_for
from physzoo.errors import PhyszooError
from physzoo.fitting.candidates import candidates
from physzoo.fitting.diagnostics import Note, warned
from physzoo.fitting.learning import checked, conclude, learn
from physzoo.fitting.scores import free_runs
from physzoo.fitting.second_order import EXACT, is_scarce
from physzoo.fitting.tables import ranking_table
from physzoo.fitting.validation import long_runs
from physzoo.models.contenders import BASELINE, PERSISTENCE, Contender, is_mechanical
from physzoo.models.ensemble import facts_within, restore_facts
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics
from physzoo.parallel import side_by_side
from physzoo.runtime import seeded, usable_device
from physzoo.system.system import System
from physzoo.uncertainty.calibration import tune_estimation

CLEARLY = 0.9  # a later candidate, which assumes less, must cut the error to this share
FEW_ROWS, CLEARLY_ON_FEW = 500, 0.7  # held out
HOPELESS = 2.5  # times an earlier candidate's score, which longer windows will not make up
MEMBERS = 6
DIVERGES = "diverges on these data"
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

    entry: Contender
    row: dict[str, Any]
    scores: dict[str, Any]
    weights: dict[str, np.ndarray]
    facts: list[dict[str, Any]]  # of the model, and of each inside it
    first_score: float = 0.0  # the learner's, after its first long windows

    @property
    def error(self) -> float:
        return np.inf if self.row["error"] is None else self.row["error"]

    @property
    def is_sound(self) -> bool:
        return self.row["error"] is not None and self.row["note"] != DIVERGES

    def doubt(self, other: "_Trial") -> float:
        """A few held-out runs can favour a model that does not even fit the others. This factor
        on its error makes it win by Efron's .632 blend of the two errors as well."""
        ours, theirs = (max(t.scores["fitted"], EXACT) / max(t.error, EXACT) for t in (self, other))
        return max((ours / theirs) ** 0.368, 1)

    def model(self, data: Trajectories, place: torch.device) -> Dynamics:
        model = self.entry.build(data.system).to(place)
        restore_facts(model, self.facts)
        model.load_state_dict({name: torch.tensor(v) for name, v in self.weights.items()})
        return model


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
    fitting = FitOptions(seed, progress)
    return ranked(data, families, fitting, holdout, lead, device, options, exhaustive=True)


def ranked(
    data: Trajectories,
    families: Sequence[str] | None,
    fitting: FitOptions,
    holdout: float,
    lead: bool,
    device: str,
    options: Mapping[str, Any],
    exhaustive: bool = False,
) -> Comparison:
    """Unless `exhaustive`, the search ends at a model that leaves nothing to gain."""
    if not isinstance(data, Trajectories):
        raise PhyszooError(f"The data must be Trajectories, not {type(data).__name__}.")
    place, rows = usable_device(device), list[dict[str, Any]]()
    data, notes = checked(data)
    entries = buildable(candidates(data, families, options, lead), data, rows, exhaustive)
    sources = {led: data.led() if led else data for led in {entry.lead for entry in entries}}
    splits = {led: held_out(runs, holdout) for led, runs in sources.items()}

    # The first score above which a candidate is dropped, in memory that the workers share. It only
    # falls, and is applied again in order, so a worker that sees it late wastes time and no more.
    ceiling = np.frombuffer(mmap.mmap(-1, 8))
    ceiling[0] = np.inf

    def attempt(entry: Contender) -> _Trial:
        fitted, held = splits[entry.lead]
        own = replace(fitting, held_out=held, progress=False)
        return _trial(entry, sources[entry.lead], fitted, own, place, ceiling)

    def merit(trial: _Trial) -> float:
        return trial.error * _handicap(trial.entry, lead)

    best: _Trial | None = None
    tried: list[_Trial] = []
    # A field keeps all the cores busy by itself, and a GPU cannot be forked.
    is_small = data.system.domain is None and place.type == "cpu" and fitting.devices == 1
    cores = fitting.cores if is_small else 1
    # The user's options stay in this process: they may hold functions.
    results = side_by_side(
        lambda i: attempt(entries[i])[1:], len(entries), cores, "last" if exhaustive else "first"
    )
    with (
        closing(results),
        tqdm(total=len(entries), disable=not fitting.progress, leave=False) as bar,
    ):
        bar.set_description("comparing")
        for entry, result in zip(entries, results):
            trial = _Trial(entry, *result)
            if trial.first_score > ceiling[0]:
                note = f"dropped, at over {HOPELESS} times the error of another"
                trial = _Trial(entry, trial.row | {"error": None, "note": note}, {}, {}, [])
            tried.append(trial)
            bar.update()
            if entry.family == BASELINE or not trial.is_sound:
                continue
            held = splits[entry.lead][1]
            margin = CLEARLY if held and held.rows >= FEW_ROWS else CLEARLY_ON_FEW
            if best is None or merit(trial) * trial.doubt(best) < margin * merit(best):
                best = trial
            if not exhaustive:
                if _leaves_nothing(best.scores, margin) or best.facts[0].get("complete"):
                    break
                score = trial.facts[0].get("schedule", {}).get("score", np.inf)
                ceiling[0] = min(ceiling[0], HOPELESS * score * _handicap(entry, lead))
    fits = [trial for trial in tried if trial.entry.family != BASELINE and trial.error < np.inf]
    if not fits:
        rows += [trial.row for trial in tried]
        reasons = " ".join(f"{row['model']}: {row['note']}" for row in rows if row["error"] is None)
        raise PhyszooError(f"No family could be fitted. {reasons}")
    # On scarce data, fits with hidden state differ by their seeds, and their mean does better.
    sound = [trial for trial in fits if trial.is_sound]
    simplest = next((trial for trial in sound if "hidden" in trial.entry.settings), None)
    if simplest and best and not _leaves_nothing(best.scores):
        lowest, fitted = min(map(merit, sound)), splits[simplest.entry.lead][0]
        is_near = CLEARLY_ON_FEW * merit(simplest) < lowest
        if is_near and is_scarce(simplest.model(data, place), fitted):
            tried.append(mean := attempt(replace(simplest.entry, members=MEMBERS)))
            best = mean if mean.is_sound and merit(mean) < CLEARLY * lowest else best
    tried.append(attempt(Contender(PERSISTENCE, lead=lead)))
    baselines = [t for t in tried if t.entry.is_baseline and t.entry.lead == lead and t.is_sound]
    baseline = min(baselines, key=merit)

    kept = best or min(fits, key=merit)
    if families is None:
        kept = _against_baselines(kept, baseline, tried, merit, data.system)
    notes += warned(_shortfalls(kept, baseline, min(fits, key=merit)))
    notes += [Note("lead", LEAD)] * (kept.entry.lead and not lead)
    for trial in tried:
        if any(trial is each for each in baselines):
            trial.row["note"] = "baseline"
        elif trial.is_sound and trial.error < kept.error < merit(trial):
            trial.row["note"] = "lead must halve the error"
        elif trial.is_sound and trial.error < kept.error:
            is_worse = trial.scores["fitted"] > kept.scores["fitted"]
            trial.row["note"] = "errs more on the fitted runs" * is_worse
    kept.row["note"] = "kept"
    rows += [trial.row for trial in tried]
    rows.sort(key=lambda row: np.inf if row["error"] is None else row["error"])

    fitted, held = splits[kept.entry.lead]
    with seeded(fitting.seed):
        model, fitting = kept.model(data, place), replace(fitting, held_out=held)
        if kept.entry.lead:
            model.facts["lead"] = True
        limit = baseline.error if kept.error < baseline.error else np.inf
        model = conclude(model, sources[kept.entry.lead], fitted, fitting, notes, limit)
    # Timings stay out of the facts, so that one seed always saves the same bytes.
    model.facts["ranking"] = [{k: v for k, v in row.items() if k != "seconds"} for row in rows]
    return Comparison(model, rows)


def _against_baselines(
    kept: _Trial,
    baseline: _Trial,
    tried: list[_Trial],
    merit: Callable[[_Trial], float],
    system: System,
) -> _Trial:
    """Return the family that was chosen if it beats the best baseline, or else what does best.

    Declared physics need only not lose. A black box is likelier to fail on other data than a linear
    model is, so it must gain clearly, counting its free runs over whole runs as well.
    """
    if kept.is_sound and kept.entry.is_asked_for and _leaves_nothing(kept.scores):
        return kept  # the user's own equations leave only noise, and could lose by chance alone

    def beats(trial: _Trial) -> bool:
        if not trial.is_sound or merit(trial) > baseline.error:
            return False
        ours, theirs = (merit(each) * each.scores["whole"] for each in (trial, baseline))
        return trial.entry.is_asked_for or is_mechanical(system) or ours < CLEARLY * theirs

    rivals = [trial for trial in tried if trial.entry.is_baseline or not beats(kept)]
    return min(filter(beats, [kept, *rivals]), key=merit, default=baseline)


def _shortfalls(kept: _Trial, baseline: _Trial, closest: _Trial) -> Iterator[Note]:
    """`closest` is the family with the least error, whether it diverges or not."""
    if kept.entry.family == PERSISTENCE or baseline.error < CLEARLY * kept.error:
        name = baseline.entry.family
        yield Note(
            "baseline", f"No family beats the {name} baseline. Log more, and richer, motion."
        )
    if not closest.is_sound and closest.error < kept.error:
        yield Note(
            "unstable",
            f"{closest.entry.label} predicts better at first, but was not kept: its free runs over "
            "the data diverge. If the plant is unstable by itself, fit that family by name.",
        )


def buildable(
    entries: list[Contender], data: Trajectories, rows: list[dict[str, Any]], exhaustive: bool
) -> list[Contender]:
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
    entry: Contender,
    data: Trajectories,
    fitted: Trajectories,
    fitting: FitOptions,
    place: torch.device,
    ceiling: np.ndarray,
) -> _Trial:
    began, first_score = time.process_time(), 0.0
    row: dict[str, Any] = {"model": entry.label, "error": None, "seconds": 0.0, "note": ""}

    def review(score: float) -> None:
        nonlocal first_score
        first_score = score
        if score > ceiling[0]:
            raise _Hopeless

    with seeded(fitting.seed):
        model = entry.build(fitted.system).to(place)
        try:
            learn(model, fitted, replace(fitting, review=review))
            with threads_for(model):
                stepper = Stepper(model.eval())
                tune_estimation(stepper, fitted, thorough=False)
                scores = free_runs(stepper, fitting.held_out or fitted)
                scores["fitted"] = free_runs(stepper, fitted)["model"]["error"]
                whole = long_runs(stepper, data)
        except (PhyszooError, _Hopeless) as error:
            row.update(note=str(error), seconds=time.process_time() - began)
            return _Trial(entry, row, {}, {}, [], first_score)
    note, scores = DIVERGES if whole.divergence else "", scores | {"whole": whole.error}
    row.update(error=scores["model"]["error"], note=note, seconds=time.process_time() - began)
    weights = {name: value.numpy(force=True) for name, value in model.state_dict().items()}
    return _Trial(entry, row, scores, weights, facts_within(model), first_score)


def _handicap(entry: Contender, lead: bool) -> float:
    """An input from a step's end could be feedback, so it must halve the error."""
    return 2 if entry.lead and not lead else 1


def _leaves_nothing(scores: dict[str, Any], margin: float = CLEARLY) -> bool:
    """Whether even a perfect model could not cut the error to the share `margin`."""
    return scores["model"]["error"] < max(EXACT, scores["noise"] / margin)
