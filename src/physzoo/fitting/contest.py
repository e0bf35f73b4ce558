"""Runs the contenders over the folds within the budget, and makes a model of the winner."""

import math
import mmap
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from itertools import groupby

import numpy as np
import torch
from tqdm import tqdm

from physzoo.budget import budget, clock, is_spent, seconds_left, share
from physzoo.data.splitting import folds
from physzoo.data.trajectories import Trajectories
from physzoo.errors import PhyszooError
from physzoo.fitting.diagnostics import Note
from physzoo.fitting.identification import Identification, fold_count
from physzoo.fitting.learning import refuse_spent, searching, timing_notes
from physzoo.fitting.ranking import contending
from physzoo.fitting.trials import Fold, Hopeless, Trial, fitted_fold, identified_trial
from physzoo.fitting.winner import from_best_fold, from_identified
from physzoo.models.contenders import BASELINE, PERSISTENCE, Contender, is_mechanical
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics
from physzoo.models.linear.timing import Timing
from physzoo.parallel import side_by_side
from physzoo.runtime import one_thread, seeded

HOPELESS = 2.5  # times an earlier contender's error, which longer windows will not make up
DROPPED = f"dropped, at over {HOPELESS} times the error of another"
LATE = "no time was left"
# Times the error of another, which a fuller linear search will not make up: on a plant whose order
# is unknown, and on a mechanism.
LINEAR_MARGIN = 5.0, 1.4
# Under feedback, held-out rows keep to the controller's law as the others do, so they cannot show
# what a flexible model makes of another input. Physics may err so many times as much.
FEEDBACK_MARGIN = 2.0
FIRST_LINEAR_SECONDS = 5.0  # seconds, for a first linear model to measure the others by
FIRST, EACH = 0.65, 0.4  # of the time that is left, which the first search may take; and any fit


class Contest:
    def __init__(
        self, data: Trajectories, fitting: FitOptions, holdout: float, place: torch.device
    ) -> None:
        self.data, self.fitting, self.place = data, fitting, place
        self.source = cache(lambda timing: timing.applied(data))
        self.splits = cache(lambda timing: list(folds(self.source(timing), holdout)))
        self.identification: Identification | None = None
        self.linear: Trial | None = None
        self.is_cut_short = False

    def run(self, entries: list[Contender], exhaustive: bool) -> list[Trial]:
        """Return the trials in the order of `entries`, and last that of persistence."""
        trials = [Trial(entry) for entry in entries]
        self.linear = next((t for t in trials if t.entry.family == BASELINE), None)

        early = trials[: trials.index(self.linear or trials[0])]

        def kind(trial: Trial) -> tuple[bool, bool]:
            return trial.entry.is_identified, trial in early

        with self._searching(len(trials)) as bar:
            if self.linear:
                with (
                    share(EACH),
                    budget(math.inf if self.linear.entry.is_asked_for else FIRST_LINEAR_SECONDS),
                ):
                    self.identify(self.linear, thorough=self.linear.entry.is_asked_for)
            others = [trial for trial in trials if trial is not self.linear]
            for (is_identified, is_early), group in groupby(others, kind):
                if not exhaustive and self._is_settled(trials):
                    break
                if is_identified:
                    self._identify_all(list(group), trials, exhaustive)
                else:
                    self._first_fold(list(group), trials, exhaustive)
                if is_early and (exhaustive or not self._is_settled(trials)):
                    self._race(trials)  # physics is settled before a black box takes the time
                bar.update(sum(bool(trial.folds) for trial in trials) - bar.n)
            if exhaustive or not self._is_settled(trials):
                self._identify_all([], trials, exhaustive)
                self._race(trials)
        still = Trial(Contender(PERSISTENCE, timing=Timing(self.fitting.lead or 0)))
        for fold in range(max(len(trial.folds) for trial in trials)):
            still.folds += [self._fold(still, fold)] * (fold < len(self.splits(still.entry.timing)))
        return [*(trial for trial in trials if trial.folds), still]

    def alone(self, entry: Contender) -> Trial:
        """Return the trial of one contender whose order is to be found."""
        with self._searching(None):
            trial = self.linear = Trial(entry)
            if entry.family != BASELINE:
                self.linear = Trial(replace(entry, family=BASELINE))
                self.identify(self.linear, thorough=False)
            if not (self.linear.folds and self.linear.failure):
                self.identify(trial)
        if failure := self.linear.failure or trial.failure:
            raise PhyszooError(failure)
        return trial

    def identify(self, trial: Trial, thorough: bool = True) -> None:
        began, timing = clock() - sum(fold.seconds for fold in trial.folds), trial.entry.timing
        try:
            with seeded(self.fitting.seed), one_thread():
                if self.identification is None:
                    splits = [(a.acting(), b and b.acting()) for a, b in self.splits(timing)]
                    given = trial.entry, self.source(timing).acting(), splits
                    self.identification = Identification(*given, self.fitting, self.place)
                if trial is self.linear:
                    found = self.identification.linear(thorough)
                    found = found._replace(
                        entry=replace(found.entry, is_asked_for=trial.entry.is_asked_for)
                    )
                else:
                    assert self.linear and self.linear.identified
                    found = self.identification.nonlinear(trial.entry, self.linear.identified)
                # A second search that the time has cut short may have found less.
                before = trial.identified.folds.error if trial.identified else math.inf
                if not found.folds.error > before or self.identification.is_complete:
                    vars(trial).update(
                        vars(identified_trial(found, self.identification.data, began))
                    )
        except PhyszooError as error:
            trial.folds = [Fold(clock() - began, str(error))]

    @property
    def is_fed_back(self) -> bool:
        return self.identification is not None and self.identification.is_fed_back

    @property
    def margin(self) -> float:
        """Times the error of a later contender, which an earlier one may have."""
        return FEEDBACK_MARGIN if self.is_fed_back and is_mechanical(self.data.system) else 1.0

    def sound(self, trials: list[Trial]) -> list[Trial]:
        """Free runs may diverge if the linear model shows the plant to be unstable. So may those of
        a physical model under a controller's logged inputs, which pump it once it is off course."""
        linear = self.linear and self.linear.identified
        is_unstable = linear and not linear.entry.settings["stable"]

        def is_excused(trial: Trial) -> bool:
            return trial.entry.is_baseline or (self.is_fed_back and trial.folds[0].is_physical)

        fits = [trial for trial in trials if trial.folds and not trial.failure]
        return [trial for trial in fits if is_unstable or not trial.diverges or is_excused(trial)]

    def finished(
        self, trial: Trial, notes: list[Note], baseline: Trial | None, averaged: bool
    ) -> Dynamics:
        """Return a trial's model, which has learned from all the data.

        If `averaged`, it is the mean of the folds' fits where those differ by their seeds.
        """
        timing = trial.entry.timing
        data, splits = self.source(timing), self.splits(timing)
        notes = notes + timing_notes(timing, self.fitting, data, self.is_cut_short)
        with seeded(self.fitting.seed):
            if trial.identified:
                return from_identified(trial, data, splits, self.place, notes, averaged)
            return from_best_fold(trial, data, splits, self.place, notes, self.fitting, baseline)

    @contextmanager
    def _searching(self, count: int | None) -> Iterator[tqdm]:
        refuse_spent()
        quiet = not self.fitting.progress
        with (
            searching(),
            tqdm(
                desc="comparing" if count else "fitting", total=count, disable=quiet, leave=False
            ) as bar,
        ):
            self.fitting = replace(self.fitting, tick=bar.refresh if count else bar.update)
            yield bar
            self.is_cut_short |= is_spent()
        self.fitting = replace(self.fitting, tick=FitOptions.tick)

    def _is_settled(self, trials: list[Trial]) -> bool:
        """A family that was asked for is tried, in each form, until it leaves nothing itself."""
        complete = {trial.entry.family for trial in self.sound(trials) if self._is_final(trial)}
        asked = {trial.entry.family for trial in trials if trial.entry.is_asked_for}
        due = [trial.entry for trial in trials if not trial.folds]
        return bool(complete) and not any(
            entry.is_asked_for or entry.family in asked - complete for entry in due
        )

    def _is_final(self, trial: Trial) -> bool:
        """Free runs decide wherever they can, since a few rows pass any test of whiteness.

        Under feedback they are biased, and on a field a misplaced front looks like noise in them.
        """
        if self.data.system.domain is not None:
            return trial.is_unbiased
        return trial.is_complete or (trial.is_unbiased and self.is_fed_back)

    def _identify_all(self, group: list[Trial], trials: list[Trial], exhaustive: bool) -> None:
        """The linear model is searched in full once the first of the group has not outdone it."""
        linear = self.linear
        if not (linear and linear.identified and self.identification):
            return
        least = sum(fold.seconds for fold in linear.folds)  # no search takes less than the first
        for trial in [*group[:1], linear, *group[1:]]:
            if trial is not linear and not exhaustive and self._is_settled(trials):
                continue
            if trial is linear:
                lead = max((linear.excess(other).mean() for other in self.sound(trials)), default=0)
                if (
                    lead < math.log(LINEAR_MARGIN[is_mechanical(self.data.system)])
                    and not self.identification.is_thorough
                    and 2 * least < seconds_left()
                ):
                    with share(EACH):
                        self.identify(linear)
            elif least > seconds_left():
                trial.folds, self.is_cut_short = [Fold(0.0, LATE)], True
            else:
                with share(FIRST if trial is group[0] else EACH):
                    self.identify(trial)
                    self.is_cut_short |= is_spent()

    def _first_fold(self, group: list[Trial], trials: list[Trial], exhaustive: bool) -> None:
        # The first score above which a contender is dropped, in memory that the workers share. It
        # only falls, and is applied again in order, so a worker that sees it late only wastes time.
        ceiling = np.frombuffer(mmap.mmap(-1, 8))
        first_scores = np.frombuffer(mmap.mmap(-1, 8 * len(group)))

        def lower() -> None:
            rivals = [
                t
                for t in self.sound(trials)
                if t is not self.linear or not is_mechanical(self.data.system)
            ]
            ceiling[0] = HOPELESS * min(
                (t.errors[0] for t in rivals if not exhaustive), default=np.inf
            )

        def attempt(place: int) -> Fold:
            def review(score: float) -> None:
                first_scores[place] = score * (group[place] is not trials[0])
                if first_scores[place] > ceiling[0]:
                    raise Hopeless(DROPPED)

            own = EACH / 2 if place else part
            if self.data.system.domain is not None:  # the networks come last, and need the most
                own = 1 / (len(group) - place + 1) if place + 1 < len(group) else 1
            return self._fold(group[place], 0, replace(self.fitting, review=review), own)

        part = FIRST if is_mechanical(self.data.system) and trials[0].folds else EACH
        lower()
        results = side_by_side(attempt, len(group), self._cores, "last" if exhaustive else "first")
        with closing(results):
            for trial, fold, score in zip(group, results, first_scores):
                trial.folds.append(Fold(fold.seconds, DROPPED) if score > ceiling[0] else fold)
                self.is_cut_short |= fold.note == LATE
                self.fitting.tick()
                lower()
                if not exhaustive and self._is_settled(trials):
                    return

    def _race(self, trials: list[Trial]) -> None:
        """Fit further folds for as long as the winner is in doubt, and there is time for them."""
        splits = self.splits(Timing(self.fitting.lead or 0))
        count = (
            min(max(fold_count(splits), 3), len(splits)) if self.data.system.domain is None else 1
        )
        for fold in range(1, count):
            rivals = contending(
                [t for t in self.sound(trials) if len(t.folds) >= fold or t.identified], self.margin
            )
            due = [
                t
                for t in rivals
                if not t.identified and len(t.folds) == fold < len(self.splits(t.entry.timing))
            ]
            if len(rivals) < 2 or sum(t.folds[0].seconds for t in due) > seconds_left():
                return

            def attempt(place: int, due: list[Trial] = due, fold: int = fold) -> Fold:
                return self._fold(due[place], fold, part=1)

            for trial, result in zip(due, list(side_by_side(attempt, len(due), self._cores))):
                trial.folds += [result] * (result.note != LATE)
            self.fitting.tick()

    def _fold(
        self, trial: Trial, fold: int, fitting: FitOptions | None = None, part: float = EACH
    ) -> Fold:
        entry = trial.entry
        if is_spent() and not entry.is_baseline:
            return Fold(0.0, LATE)
        fitted, held = self.splits(entry.timing)[fold]
        is_slow = self.data.system.domain is not None
        fitting = replace(
            fitting or self.fitting, held_out=held, progress=self.fitting.progress and is_slow
        )
        with share(part):
            return fitted_fold(entry, self.source(entry.timing), fitted, fitting, self.place)

    @property
    def _cores(self) -> int:
        """A field keeps all the cores busy by itself, and a GPU cannot be forked."""
        is_small = self.data.system.domain is None and self.place.type == "cpu"
        return self.fitting.cores if is_small and self.fitting.devices == 1 else 1
