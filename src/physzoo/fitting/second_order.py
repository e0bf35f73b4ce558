"""The learner for small models: single steps first, then longer and longer simulated windows.

Short windows have one minimum, and long ones make free runs right. After each stage the model runs
freely on the held-out data, which choose the length of the windows and the strength of the prior.
"""

from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from physzoo.budget import is_spent
from physzoo.compile.kernel import trainable
from physzoo.data.trajectories import Trajectories
from physzoo.estimation.forecasts import pace
from physzoo.fitting.ard import ARDPrior, persistence
from physzoo.fitting.cross_validation import EXACT
from physzoo.fitting.likelihood import fit_likelihood
from physzoo.fitting.online import fit_quickly, try_step, whole_step
from physzoo.fitting.shooting import Shooting
from physzoo.fitting.stages import Stages
from physzoo.fitting.transfer import can_transfer, transfer
from physzoo.fitting.validator import Snapshot, Validator
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics

GROWTH = 3  # of the windows, from stage to stage
STAGES = 6  # lengths of window, at most
PATIENCE = 2  # stages in a row that gain nothing; after one, a longer window often still helps
ITERATIONS = 16  # in a stage, at most
STALLED = 2e-3  # an iteration that lowers the error by less has done nothing
STRONGER = 4.0  # each prior that is tried, than the one before
CHANCE = 1.03  # held-out errors within this ratio are as good as equal
WHITE = 1.3  # rows that are worth one independent row, below which errors pass for white noise
PERSISTENT = 2.0  # likewise, from which they are the model's own errors
FEW_CONSTANTS = 12  # a model with no more parameters has none to spare, and cannot overfit
SCARCE = 60  # measurements for each parameter
CAUTION = 0.6  # on scarce data, a bolder fit must cut the error to this share


def fit_second_order(model: Dynamics, data: Trajectories, fitting: FitOptions) -> None:
    if not sum(parameter.numel() for parameter in trainable(model)):
        return
    with torch.no_grad():
        fitter = _Fitter(model, data, fitting)
        if fitting.quick:
            fitter.record(fit_quickly(fitter.stages, fitter.prior.anchor, fitting.warm))
            return
        schedule = model.facts.get("schedule", {})
        if not fitting.final:
            fitter.thoroughly()
        elif not schedule.get("likelihood"):
            fitter.finish()
        is_due = schedule.get("likelihood") if fitting.final else not fitter.leaves_white_noise
        if is_due or model.named_constants():
            fit_likelihood(fitter.stages.stepper, data, fitting, fitter.prior, bool(is_due))


def is_scarce(model: Dynamics, data: Trajectories) -> bool:
    """Whether a model with hidden state has so little to go by that fits differ by their seeds."""
    size = sum(parameter.numel() for parameter in trainable(model))
    return bool(model.memory) and data.rows * data.measured.sum() < SCARCE * size


class _Fitter:
    """`facts["schedule"]` holds the window and the prior that served best."""

    validator: Validator
    kept: Snapshot
    leaves_white_noise = False

    def __init__(self, model: Dynamics, data: Trajectories, fitting: FitOptions) -> None:
        self.model, self.data, self.fitting = model, data, fitting
        self.stages, self.anchored = Stages(model, data, fitting), fitting.warm
        if fitting.final:
            self.anchored = model.facts.get("schedule", {}).get("anchored", True)
        self.prior = ARDPrior(self.weights * self.anchored)
        self.is_regressed = callable(model.learner())  # so it starts from a sparse fit
        if self.is_regressed and not self.anchored:
            self.prior.resume(self.weights, 1.0)
        self.is_flexible = len(self.prior.anchor) > FEW_CONSTANTS
        self.first_window = max(8, 2 * model.memory, 4 * self.stages.oversampling)

    @property
    def weights(self) -> Tensor:
        return parameters_to_vector(trainable(self.model)).detach()

    def thoroughly(self) -> None:
        model, warm = self.model, self.fitting.warm
        self.validator = Validator(self.stages.stepper, self.data, self.fitting.held_out)
        is_started = warm or self.is_regressed or model.facts.get("matched")
        score = self.score(retune=True) if is_started else np.inf
        # A start has met no penalty, so it may not win by being closer to the data.
        self.kept = start = Snapshot.of(model, np.inf if self.fitting.penalties else score)
        if not warm and is_scarce(model, self.data):
            shooting = self.anneal()
            self.keep(shooting, {"annealed": True}, CAUTION * self.score(retune=True))
            start.restore(model)
            self.stages = Stages(model, self.data, self.fitting)
            self.prior = ARDPrior(self.prior.anchor)
        if warm and can_transfer(model):
            shooting = transfer(self.stages, self.first_window)
            if (score := CAUTION * self.score(retune=True)) < start.score:
                self.keep(shooting, {"transferred": True}, score)
                if persistence(shooting) < PERSISTENT:
                    return
            start.restore(model)
            self.stages = Stages(model, self.data, self.fitting)
        self.climb()
        self.kept.restore(model)

    def climb(self) -> None:
        stages, first = self.stages, self.first_window
        ladder = {min(first * GROWTH**k, stages.longest) for k in range(STAGES)}
        ladder |= set() if stages.is_latent or self.is_regressed else {1}
        failures, is_strengthened = 0, False
        review = None if is_scarce(self.model, self.data) else self.fitting.review
        with self.fitting.bar(len(ladder)) as bar:
            for steps in sorted(ladder):
                is_early = steps <= first
                shooting = self.stage(
                    steps, 60 if steps == 1 else ITERATIONS, self.is_regressed or not is_early
                )
                if steps == 1 and not self.fitting.warm:
                    try_step(shooting, whole_step(self.model.facts), 0.3)
                before = self.kept.score
                score = self.judged(shooting, steps, steps <= GROWTH * first)
                bar.update()
                if self.kept.score < EXACT or is_spent():
                    return
                if steps == 1 and score > before:  # single steps between noisy rows have misled
                    self.kept.restore(self.model)
                if is_early:
                    continue
                if review:
                    review(self.kept.score)
                    review = None
                is_due = self.is_flexible and self.fitting.held_out and not is_strengthened
                if is_due and persistence(shooting) >= PERSISTENT:
                    score, is_strengthened = self.strengthen(shooting, steps, score), True
                failures = failures + 1 if score > before / CHANCE else 0
                if failures >= PATIENCE + stages.is_latent or shooting.error.max() > 0.5:
                    return

    def strengthen(self, shooting: Shooting, steps: int, score: float) -> float:
        """Errors that persist are the model's own, and a weak prior lets it bend to them."""
        best, strength = Snapshot.of(self.model, score), self.prior.strength
        each = self.prior.each
        for _ in range(4):
            self.prior.strength *= STRONGER
            self.iterate(shooting, ITERATIONS // 2, True)
            score = self.score(retune=False)
            if CHANCE * score < best.score:
                best, strength = Snapshot.of(self.model, score), self.prior.strength
                each = self.prior.each
                self.stages.remember(shooting)
                self.consider(shooting, steps, score)
            elif score > 1.2 * best.score or self.prior.strength > STRONGER * strength:
                break
        best.restore(self.model)
        self.prior.each, self.prior.strength = each, strength
        return best.score

    def anneal(self) -> Shooting:
        """Long windows from the start, under an even prior that is strong and then less so.

        In short windows, hidden states with free starts can explain a few rows in too many ways.
        """
        longest = int(min(self.stages.longest, 120 / pace(self.model), 2000))
        for part, strength, iterations in ((8, 100, 15), (3, 30, 15), (1, 10, 25)):
            self.prior.strength = strength
            shooting = self.stage(max(longest // part, 2), iterations, False)
        return shooting

    def finish(self) -> None:
        """All the runs, on the schedule that the held-out ones chose."""
        schedule = self.model.facts.get("schedule", {})
        window = schedule.get("window", self.first_window)
        self.validator = Validator(self.stages.stepper, self.data, None)
        self.validator.settings = self.model.facts.get("estimation")
        before = Snapshot.of(self.model, self.score(retune=False))
        if before.score < EXACT / 10:
            return
        if schedule.get("annealed"):
            shooting = self.anneal()
        elif schedule.get("transferred"):
            shooting = transfer(self.stages, self.first_window)
        else:
            if self.is_flexible and not self.anchored and window > self.first_window:
                self.prior.resume(self.weights, schedule["strength"])
            # The new runs may be far from the model, and then long windows cannot bring it to them.
            if window // GROWTH >= self.first_window:
                self.stage(window // GROWTH, 6, True)
            shooting = self.stage(window, ITERATIONS, window > self.first_window, share=3)
        self.record(shooting)
        score = self.score(retune=bool(self.model.memory))
        if not score < 1.1 * before.score:
            before.restore(self.model)
        elif self.model.memory and "estimation" in self.model.facts:
            self.model.facts["estimation"] = self.validator.settings

    def stage(self, steps: int, iterations: int, is_sparing: bool, share: float = 1) -> Shooting:
        """With `is_sparing`, parameters that the data do not call for are pruned."""
        stride = self.stages.stride(min(self.stages.oversampling, steps // 4))
        points = 2000.0
        if steps > 1:  # more for longer windows, and fewer for a model that costs more
            cost = len(self.prior.anchor) * self.stages.stepper.size
            more = min((steps / self.first_window) ** 0.63, 6) * np.clip(800 / cost, 0.4, 2)
            points *= max(more, 1)
        shooting = self.stages.shooting(self.prior.anchor, steps, share * points, stride)
        self.iterate(shooting, iterations, is_sparing)
        self.stages.remember(shooting)
        return shooting

    def iterate(self, shooting: Shooting, iterations: int, is_sparing: bool) -> None:
        shooting.prior, stalled = self.prior.precision, 0
        is_sparing &= self.is_flexible
        for done, gain in enumerate(islice(shooting.iterate(), iterations)):
            if is_sparing and done % 2 == 1:
                self.prior.update(shooting, self.weights)
            stalled = stalled + 1 if gain < STALLED else 0
            if stalled >= 3:
                break

    def score(self, retune: bool) -> float:
        if retune and self.model.memory:
            self.model.settle(self.data)
            self.stages.forget()
        return self.validator(self.stages.stepper, retune)

    def judged(self, shooting: Shooting, steps: int, retune: bool) -> float:
        score = self.score(retune)
        self.consider(shooting, steps, score)
        return score

    def consider(self, shooting: Shooting, steps: int, score: float) -> None:
        """Of two fits that are as good as equal, the later has had longer windows."""
        if score < CHANCE * self.kept.score:
            self.keep(shooting, {"window": steps, "strength": self.prior.strength}, score)

    def keep(self, shooting: Shooting, schedule: dict[str, Any], score: float) -> None:
        self.record(shooting)
        is_long = shooting.batch.dt.shape[1] > self.first_window
        self.leaves_white_noise = score < EXACT or (is_long and persistence(shooting) < WHITE)
        self.model.facts["schedule"] = schedule | {"anchored": self.anchored, "score": score}
        self.kept = Snapshot.of(self.model, min(score, self.kept.score))

    def record(self, shooting: Shooting) -> None:
        self.model.facts["error"] = (shooting.error * self.model.scales.spread).tolist()
