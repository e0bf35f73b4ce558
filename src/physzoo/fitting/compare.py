"""`compare`: fit the families that suit a system, and rank them by blocked cross-validation."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from physzoo.budget import budget
from physzoo.data.trajectories import Trajectories
from physzoo.errors import PhyszooError
from physzoo.fitting.candidates import buildable, candidates
from physzoo.fitting.contest import Contest
from physzoo.fitting.diagnostics import Note, warned
from physzoo.fitting.learning import checked, checked_seconds
from physzoo.fitting.ranking import chosen, relative_errors
from physzoo.fitting.scores import CLEARLY
from physzoo.fitting.tables import ranking_table
from physzoo.fitting.trials import Trial
from physzoo.models.contenders import PERSISTENCE
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics
from physzoo.runtime import usable_device

DIVERGES = "diverges on these data"


@dataclass(frozen=True)
class Comparison:
    """`rows` go from best to worst. `error` is in spreads, and None where `note` says why."""

    best: Dynamics = field(repr=False)
    rows: list[dict[str, Any]]

    def __str__(self) -> str:
        return ranking_table(self.rows)


def compare(
    data: Trajectories,
    families: Sequence[str] | None = None,
    *,
    seed: int = 0,
    holdout: float = 0.2,
    lead: float | None = None,
    seconds: float | None = None,
    device: str = "cpu",
    progress: bool = False,
    **options: Any,
) -> Comparison:
    """Rank `families`, by default those that suit the system. Each takes the `options` it knows."""
    fitting = FitOptions(seed, progress, lead=lead)
    with budget(checked_seconds(seconds, math.inf)):
        return ranked(data, families, fitting, holdout, device, options, exhaustive=True)


def ranked(
    data: Trajectories,
    families: Sequence[str] | None,
    fitting: FitOptions,
    holdout: float,
    device: str,
    options: Mapping[str, Any],
    exhaustive: bool = False,
) -> Comparison:
    """Unless `exhaustive`, the search ends at a model that leaves nothing to gain."""
    if not isinstance(data, Trajectories):
        raise PhyszooError(f"The data must be Trajectories, not {type(data).__name__}.")
    place, rows = usable_device(device), list[dict[str, Any]]()
    data, notes = checked(data)
    entries = buildable(candidates(data, families, options, fitting.lead), data, rows, exhaustive)
    contest = Contest(data, fitting, holdout, place)
    tried = contest.run(entries, exhaustive)
    fits = [trial for trial in tried if not trial.failure]
    named = {entry.family for entry in entries if entry.is_asked_for or families is None}
    eligible = [trial for trial in fits if trial.entry.family in named]
    if not eligible:
        failures = [(row["model"], row["note"]) for row in rows]
        failures += [(trial.entry.label, trial.failure) for trial in tried if trial.failure]
        reasons = " ".join(f"{name}: {reason}" for name, reason in failures)
        raise PhyszooError(f"No family could be fitted. {reasons}")
    errors, sound = relative_errors(fits), contest.sound(eligible)
    baseline = min(contest.sound([t for t in fits if t.entry.is_baseline]), key=errors.__getitem__)
    # Under feedback, a model that leaves only noise can lose in free runs to a biased one.
    unbiased = [trial for trial in sound if trial.is_unbiased and contest.is_fed_back]
    kept = unbiased[0] if unbiased else chosen(sound or eligible, contest.margin)
    is_right = kept.is_complete or kept.is_unbiased
    is_unbiased = bool(unbiased or (sound and kept.entry.is_asked_for and is_right))
    if families is None and not is_unbiased and (not sound or errors[baseline] < errors[kept]):
        kept = baseline
    if not is_unbiased:
        notes += warned(_shortfalls(kept, baseline, min(eligible, key=errors.__getitem__), errors))
    for trial in tried:
        note = trial.failure or DIVERGES * (not contest.sound([trial]))
        note = "kept" if trial is kept else note or "baseline" * trial.entry.is_baseline
        row = {"model": trial.entry.label, "error": errors.get(trial), "folds": len(trial.folds)}
        rows.append(row | {"seconds": sum(fold.seconds for fold in trial.folds), "note": note})
    rows.sort(key=lambda row: math.inf if row["error"] is None else row["error"])
    averaged = exhaustive or families is None  # a family that is fitted by name stays itself
    model = contest.finished(kept, notes, None if is_unbiased else baseline, averaged)
    # Timings stay out of the facts, so that one seed always saves the same bytes.
    model.facts["ranking"] = [{k: v for k, v in row.items() if k != "seconds"} for row in rows]
    return Comparison(model, rows)


def _shortfalls(
    kept: Trial, baseline: Trial, closest: Trial, errors: dict[Trial, float]
) -> Iterator[Note]:
    """`closest` is the family with the least error, whether it diverges or not."""
    if kept.entry.family == PERSISTENCE or errors[baseline] < CLEARLY * errors[kept]:
        name = baseline.entry.family
        yield Note(
            "baseline", f"No family beats the {name} baseline. Log more, and richer, motion."
        )
    if closest.diverges and errors[closest] < CLEARLY * errors[kept]:
        yield Note(
            "unstable",
            f"{closest.entry.label} predicts better at first, but was not kept: its free runs over "
            "the data diverge. If the plant is unstable by itself, fit that family by name.",
        )
