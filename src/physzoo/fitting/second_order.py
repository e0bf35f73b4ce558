"""The learner for small models: single steps first, then longer and longer simulated windows.

Short windows have one minimum, and long ones make free runs right. After each stage the model runs
freely on the held-out data, which choose the length of the windows and the strength of the prior.
"""

import os, time
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.effort import Effort
from physzoo.dynamics.interface import Dynamics
from physzoo.dynamics.stepper import Stepper
from physzoo.fitting.forecasts import Forecasts, spread_origins
from physzoo.fitting.levels import tuned_levels
from physzoo.fitting.relevance import Relevance, persistence
from physzoo.fitting.scores import standard_forecasts
from physzoo.fitting.shooting import Shooting
from physzoo.fitting.stages import Stages
from physzoo.kernels.kernel import trainable

GROWTH = 3  # of the windows, from stage to stage
STAGES = 6
ITERATIONS = 16  # in a stage, at most
STALLED = 2e-3  # an iteration that lowers the error by less has done nothing
STRONGER = 4.0  # each prior that is tried, than the one before
CHANCE = 1.03  # held-out errors within this ratio are as good as equal
HELD_SHARE = 0.632  # of the score, as in the bootstrap of that name
EXACT = 1e-4  # of the spread: held-out free runs this close need no longer windows
DEBUG = os.environ.get("DEBUG")


def fit_second_order(model: Dynamics, data: Trajectories, effort: Effort) -> None:
    if not trainable(model):
        return
    with torch.no_grad():
        fitter = _Fitter(model, data if effort.quick else data.split_at_gaps(), effort)
        if effort.quick:
            fitter.quickly()
        elif effort.final:
            fitter.finish()
        else:
            fitter.thoroughly()


class _Kept(NamedTuple):
    score: float
    weights: dict[str, Tensor]
    facts: dict[str, Any]


class _Fitter:
    """`facts["schedule"]` holds the window and the prior that served best."""

    def __init__(self, model: Dynamics, data: Trajectories, effort: Effort) -> None:
        self.model, self.data, self.effort = model, data, effort
        self.stages, self.anchored = Stages(model, data, effort), effort.warm
        if effort.final:
            self.anchored = model.facts.get("schedule", {}).get("anchored", True)
        self.prior = Relevance(self.weights * self.anchored)
        self.widest = self.stages.oversampling

    @property
    def weights(self) -> Tensor:
        return parameters_to_vector(trainable(self.model)).detach()

    def quickly(self) -> None:
        steps, points = (16, 4000) if self.stages.is_latent else (1, 2000)
        shooting = self.stages.shooting(self.prior.anchor, steps, points)
        with self.effort.bar(25) as bar:
            shooting.solve(25, 2e-2, bar.update)
        self.record(shooting)

    def finish(self) -> None:
        """All the runs, on the schedule that the held-out ones chose."""
        schedule = self.model.facts.get("schedule", {"window": 1, "strength": 1.0})
        window, judge = schedule["window"], _Judge(self.stages.stepper, self.data, None)
        judge.settings = self.model.facts.get("estimation")
        before = self.snapshot(judge(self.stages.stepper, False))
        if not self.anchored and window > 1:
            self.prior.resume(self.weights, schedule["strength"])
        # The new runs may be far from the model, and then long windows cannot bring it to them.
        for steps in [window // GROWTH] * (window // GROWTH >= self.first_window) + [window]:
            shooting = self.stage(steps, ITERATIONS if steps == window else 6, 2, window > 1)
        if self.model.memory:
            self.model.settle(self.data)
            self.stages.forget()
        score = judge(self.stages.stepper, False)
        if DEBUG: print(" final", before.score, score, shooting.error, shooting.stride, self.done, time.process_time())
        if score < 1.2 * before.score:
            self.record(shooting)
        else:
            self.restore(before)

    def thoroughly(self) -> None:
        model, stages = self.model, self.stages
        self.judge = _Judge(stages.stepper, self.data, self.effort.held_out)
        self.kept = self.snapshot(self.judge(stages.stepper, True) if self.effort.warm else np.inf)
        ladder = [min(self.first_window * GROWTH**k, stages.longest) for k in range(STAGES)]
        ladder = sorted({*ladder, *[1] * (not stages.is_latent)})
        failures, is_tried = 0, False
        with self.effort.bar(len(ladder)) as bar:
            for steps in ladder:
                before, is_early = self.kept.score, steps <= self.first_window
                shooting = self.stage(steps, 60 if steps == 1 else ITERATIONS, 1, not is_early)
                if model.memory and steps <= GROWTH * self.first_window:
                    model.settle(self.data)
                    stages.forget()
                score = self.judged(shooting, steps, retune=steps <= GROWTH * self.first_window)
                bar.update()
                if self.kept.score < EXACT:
                    break
                if not is_early and not is_tried and persistence(shooting) > 2:
                    score, is_tried = self.strengthen(shooting, steps, score), True
                failures = failures + 1 if score > before / CHANCE and not is_early else 0
                is_lost = not is_early and float(shooting.error.max()) > 0.5
                if failures == 2 + stages.is_latent or is_lost:
                    break
        self.restore(self.kept)

    def strengthen(self, shooting: Shooting, steps: int, score: float) -> float:
        """Errors that persist are the model's own, and a weak prior lets it bend to them."""
        if self.effort.held_out is None:
            return score
        best, strength = self.snapshot(score), self.prior.strength
        for _ in range(4):
            self.prior.strength *= STRONGER
            self.iterate(shooting, ITERATIONS // 2, True)
            score = self.judged(shooting, steps, retune=False)
            if score < CHANCE * best.score:
                best, strength = self.snapshot(min(score, best.score)), self.prior.strength
                self.stages.remember(shooting)
            elif score > 1.2 * best.score:
                break
        self.restore(best)
        self.prior.resume(self.weights, strength)
        return best.score

    def stage(self, steps: int, iterations: int, share: float, is_sparing: bool) -> Shooting:
        stride = self.stages.stride(min(self.widest, steps // 4)) if steps > 1 else 1
        shooting = self.stages.shooting(self.prior.anchor, steps, share * self.points(steps), stride)
        self.iterate(shooting, iterations, is_sparing)
        self.stages.remember(shooting)
        if shooting.damping > 1:  # the slopes over long steps have misled
            self.widest = max(stride // 2, 1) if stride > 1 else self.widest
        return shooting

    def iterate(self, shooting: Shooting, iterations: int, is_sparing: bool) -> None:
        shooting.prior, shooting.damping, stalled = self.prior.precision, min(shooting.damping, 1e-3), 0
        for done, gain in enumerate(islice(shooting.iterate(), iterations)):
            self.done = done + 1
            if is_sparing and done % 2 == 1:
                self.prior.update(shooting, self.weights)
            stalled = stalled + 1 if gain < STALLED else 0
            if stalled >= 3:
                break

    def judged(self, shooting: Shooting, steps: int, retune: bool) -> float:
        score = self.judge(self.stages.stepper, retune)
        if DEBUG:
            print(f" w{steps} s{shooting.stride} it{self.done} x{self.prior.strength:g} k{self.prior.persistence:.1f} score {score:.5f} err {shooting.error.numpy().round(4)} damp {shooting.damping:.0e} t={time.process_time():.1f}", flush=True)
        if score < CHANCE * self.kept.score:
            self.record(shooting)
            self.model.facts["schedule"] = {
                "window": steps,
                "strength": self.prior.strength,
                "anchored": self.anchored,
            }
            self.kept = self.snapshot(min(score, self.kept.score))
        return score

    @property
    def first_window(self) -> int:
        return max(8, 2 * self.model.memory, 4 * self.stages.oversampling)

    def points(self, steps: int) -> float:
        """More for longer windows, and fewer for a model that costs more."""
        if steps == 1:
            return 2000
        cost = len(self.prior.anchor) * self.stages.stepper.size
        points = min(2000 * (steps / self.first_window) ** 0.63, 12_000)
        return max(points * np.clip(800 / cost, 0.4, 2), 2000)

    def snapshot(self, score: float) -> _Kept:
        weights = {name: value.clone() for name, value in self.model.state_dict().items()}
        return _Kept(score, weights, dict(self.model.facts))

    def restore(self, kept: _Kept) -> None:
        self.model.load_state_dict(kept.weights)
        self.model.facts.update(kept.facts)

    def record(self, shooting: Shooting) -> None:
        self.model.facts["error"] = (shooting.error * self.model.scales.spread).tolist()


class _Judge:
    """Scores the model as it stands by free runs.

    A few held-out rows may miss most of what a model gets wrong, so the fitted ones count too.
    """

    def __init__(self, stepper: Stepper, fitted: Trajectories, held: Trajectories | None) -> None:
        self.settings: dict[str, Any] | None = None
        shares = [(held, HELD_SHARE), (fitted, 1 - HELD_SHARE)] if held else [(fitted, 1.0)]
        self.parts = [(*standard_forecasts(stepper, data), share) for data, share in shares]
        steps = 4 * self.parts[0][1]
        self.short = Forecasts(stepper.model, fitted, spread_origins(fitted, 32, 40, steps), 40, steps)

    def __call__(self, stepper: Stepper, retune: bool) -> float:
        if retune or self.settings is None:
            self.settings = tuned_levels(stepper, self.short, thorough=False)
        score = 1.0
        for forecasts, shortest, share in self.parts:
            z = forecasts.pasts.ends(forecasts.pasts.estimated(stepper, self.settings))
            score *= forecasts.score(stepper, z, shortest) ** share
        return score
