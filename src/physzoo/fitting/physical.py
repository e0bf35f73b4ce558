"""The learner for a description's parameters, where each derivative costs a simulation.

The description is the prior. First come the values that drawings get wrong: masses, friction and
gears. If those leave more than noise, the details follow, on ever longer windows; and last the
residual force. Held-out free runs say which of these stages is kept.
"""

import numpy as np
import torch

from physzoo.budget import is_spent, share
from physzoo.data.trajectories import Trajectories
from physzoo.estimation.forecasts import overall, pace, telling_channels
from physzoo.fitting.ard import persistence
from physzoo.fitting.evolution import evolve_contacts
from physzoo.fitting.physical_intervals import record_intervals
from physzoo.fitting.physical_stages import RUN_SECONDS, PhysicalStages
from physzoo.fitting.rare_steps import is_nearly_exact, mend_rare_steps
from physzoo.fitting.scores import CLEARLY
from physzoo.fitting.shooting import Shooting
from physzoo.fitting.validator import Snapshot
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics

GROWTH = 4  # of the windows, from stage to stage
LONGEST_PHASE = 30.0  # radians of the fastest typical motion, in the longest window
GAIN = 0.97  # a stage must cut the held-out error to this share, for another to follow
WHITE = 2.0  # rows that are worth one independent row, below which errors pass for noise
FIRST_ITERATIONS, ITERATIONS = 30, 6


@torch.no_grad()
def fit_physical(model: Dynamics, data: Trajectories, fitting: FitOptions) -> None:
    stages = PhysicalStages(model, data, fitting)
    core, schedule = stages.core, model.facts.get("schedule", {})
    try:
        if fitting.quick:
            if is_nearly_exact(stages.solved(stages.first, 2 * ITERATIONS)):
                mend_rare_steps(stages)
        elif not fitting.final:
            _Schedule(stages).fit()
        elif schedule.get("is_exact"):
            mend_rare_steps(stages)
            record_intervals(stages, 1)
        # With all the runs, unless the steps are divided: their inputs come as means over rows.
        elif schedule.get("goes_on") and model.facts["longest_step"] >= model.facts["step"]:
            _finish(stages, schedule["window"])
    finally:
        core.differentiate_by(~core.kinds.is_switch)


def _finish(stages: PhysicalStages, steps: int) -> None:
    """The parameters first and alone, so that the MJCF is the best that it can be."""
    core, has_residual = stages.core, stages.core.facts["residual"]
    is_seen = ~np.isin(core.names, core.facts.get("unseen", ())) & ~core.kinds.is_switch
    for is_used in dict.fromkeys([False, has_residual]):
        core.use_residual(is_used)
        stages.active = is_seen & (not is_used)
        stages.renew()
        stages.solved(steps, ITERATIONS // 2)
        if not is_used:
            record_intervals(stages, steps)


class _Schedule:
    def __init__(self, stages: PhysicalStages) -> None:
        self.stages, self.model, self.core = stages, stages.model, stages.core
        self.fitting, self.kept = stages.fitting, Snapshot.of(stages.model, np.inf)
        self.check = self._check()
        longest = min(stages.longest, stages.data.rows // 4, int(LONGEST_PHASE / pace(self.model)))
        self.ladder = [stages.first]
        while self.ladder[-1] < longest / 2:
            self.ladder.append(min(GROWTH * max(self.ladder[-1], stages.widest), longest))

    def fit(self) -> None:
        stages, wanted = self.stages, self.core.options["residual"]
        with self.fitting.bar(len(self.ladder) + 3) as self.bar:
            if stages.lateness:
                stages.lateness.search(stages.shooting(stages.first))
            with share(1.0 if wanted is False else 0.6):
                shooting = self.judged(stages.first, FIRST_ITERATIONS)
                if stages.lateness and stages.lateness.divides():
                    shooting = self.judged(stages.first, ITERATIONS)
                if is_exact := is_nearly_exact(shooting):
                    self.model.facts["schedule"]["is_exact"] = True
                    mend_rare_steps(stages)
                else:
                    self.fit_details()
            record_intervals(stages, window := self.model.facts["schedule"]["window"])
            if stages.lateness:
                stages.lateness.settle()
            if wanted or (wanted is None and not is_exact and self.leaves_more_than_noise()):
                self.add_residual(window)
        if stages.lateness:
            stages.lateness.conclude()

    def fit_details(self) -> None:
        stages, core = self.stages, self.core
        for place in np.flatnonzero(core.kinds.is_switch):
            before, core.weights[place] = self.score(), 1
            if self.score() != before:
                self.judged(stages.first, ITERATIONS)
            self.kept.restore(self.model)
        stages.active = ~core.kinds.is_switch
        for steps in self.ladder[bool(self.ladder[1:]) and stages.first > 1 :]:
            if is_spent():
                break
            before, shooting = self.kept.score, self.judged(steps, ITERATIONS)
            if core.facts["impacts"] and steps > 1:  # slopes are of no use over longer windows
                self.kept.restore(self.model)
                evolve_contacts(stages, shooting, self.ladder[-1], self.bar.refresh)
                self.model.facts["schedule"] = self.model.facts["schedule"] | {"goes_on": False}
                return
            if steps > stages.first and self.kept.score > GAIN * before:
                break
        self.kept.restore(self.model)

    def leaves_more_than_noise(self) -> bool:
        """Whether errors persist in windows whose first states are fitted."""
        if self.fitting.held_out is None:
            return False
        self.stages.active = np.zeros_like(self.stages.active)
        steps = next((steps for steps in self.ladder if steps >= GROWTH**2), self.ladder[-1])
        return persistence(self.stages.solved(steps, 2)) > WHITE

    def add_residual(self, steps: int) -> None:
        """The parameters stay as they are, so that the MJCF is the best that it can be alone."""
        stages, before = self.stages, Snapshot.of(self.model, self.score())
        self.core.use_residual(True)
        stages.active, self.kept = np.zeros_like(stages.active), Snapshot.of(self.model, np.inf)
        stages.renew()
        self.check = self._check()
        self.judged(steps, ITERATIONS)
        is_kept = self.kept.score < CLEARLY * before.score or bool(self.core.options["residual"])
        (self.kept if is_kept else before).restore(self.model)
        self.core.use_residual(is_kept)

    def judged(self, steps: int, iterations: int) -> Shooting:
        shooting, score = self.stages.solved(steps, iterations), self.score()
        if (
            not score >= self.kept.score / GAIN
        ):  # of two that are as good, the longer is less biased
            self.model.facts["schedule"] = {"window": steps, "goes_on": True}
            self.kept = Snapshot.of(self.model, min(score, self.kept.score))
        self.bar.update()
        return shooting

    def score(self) -> float:
        errors = self.check.errors(self.check.starts).masked_fill(self.check.missing, torch.nan)
        errors = errors[:, 1:, telling_channels(self.stages.data)]
        return overall(errors.cpu().numpy(), self._shortest)

    @property
    def _shortest(self) -> int:
        return max(int(1 / pace(self.model)), 4)

    def _check(self) -> Shooting:
        """Free runs on the held-out data."""
        held = self.stages.of(self.fitting.held_out or self.stages.data)
        steps = min(held.longest, GROWTH**2 * self._shortest, 400)
        return held.shooting(self.stages.anchor, steps, RUN_SECONDS / self.model.cost)
