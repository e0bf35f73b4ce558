"""Chooses the horizon and the prior of the prediction-error method by blocked cross-validation.

All folds go through the same stages side by side, and each stage is judged by the free runs on all
the held-out blocks. The folds share one compiled model, and differ only in its weights.
"""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from physzoo.budget import is_spent
from physzoo.compile.kernel import trainable
from physzoo.data.splitting import Split
from physzoo.data.trajectories import Trajectories
from physzoo.fitting.prediction_error import PredictionError, Stage, is_affordable
from physzoo.fitting.scores import standard_forecasts
from physzoo.fitting.validation import long_runs
from physzoo.models.fit_options import FitOptions
from physzoo.models.linear.innovations import InnovationsForm
from physzoo.numerics.matrices import assign

ITERATIONS = 8  # in a stage
HORIZONS = (0, 12, 48, 192, 768, 3072)  # rows
STRENGTHS = (5e3, 300.0, 20.0, 1.5)  # of the prior, loosened in this order
GAIN = 0.99  # a later stage must cut the error to this share
SETBACK = 1.1  # times the least error; two such stages end a path
OUTLIER_RATIO = 1.5  # times the least error on all the data, from which a fit is not averaged
MOST_STAGES = 40
EXACT = 1e-4  # of the spread: held-out free runs this close need no more stages


class Folds(NamedTuple):
    """The fits after one stage, one for each split."""

    stage: Stage | None
    weights: list[Tensor]
    errors: np.ndarray

    @property
    def error(self) -> float:
        return float(np.exp(np.log(self.errors).mean()))


def inliers(errors: Sequence[float]) -> list[int]:
    """Return the places of the fits that are near enough to the best to be averaged with it."""
    return [place for place, error in enumerate(errors) if error <= OUTLIER_RATIO * min(errors)]


class CrossValidation:
    def __init__(self, model: InnovationsForm, splits: list[Split], fitting: FitOptions) -> None:
        self.model, self.splits, self.fitting = model, splits, fitting
        with torch.enable_grad():
            terms = [term.bind(model, splits[0][0]) for term in fitting.penalties]
        self.method = PredictionError(model, fitting.seed, terms)
        self.stepper, self.anchors = self.method.stepper, [self.weights] * len(splits)
        self.first = self.weights  # from all the data
        self.checks = [standard_forecasts(self.stepper, held or data) for data, held in splits]
        self.longest = min(max(map(len, data.t)) for data, _ in splits)

    @property
    def weights(self) -> Tensor:
        return parameters_to_vector(trainable(self.model)).detach()

    def take(self, weights: Tensor) -> None:
        assign(trainable(self.model), weights)

    def start(self, cores: list[Tensor] | None = None) -> Folds:
        """Return the model as it is; or each of these linear models beside a network of its own."""
        if cores is not None:
            self.anchors = []
            for core in cores:
                self.model.shuffle()
                self.anchors.append(torch.cat([core, self.weights[len(core) :]]))
        return self.advanced(Folds(None, self.anchors, np.zeros(0)), None)

    def advanced(self, folds: Folds, stage: Stage | None) -> Folds:
        weights, errors = [], []
        for start, anchor, split, check in zip(
            folds.weights, self.anchors, self.splits, self.checks
        ):
            self.take(start)
            if stage and not is_spent():
                self.method.fit(split[0], anchor, stage, ITERATIONS)
            weights.append(self.weights)
            errors.append(check[0].score(self.stepper, None, check[1]))
        # A start has met no penalty, so it may be closer to the data than any fit that has.
        if stage and self.model.is_nonlinear and (folds.stage or not self.fitting.penalties):
            # A fit that has broken down would be left out of the mean, so its step is undone.
            for place in np.flatnonzero(errors > OUTLIER_RATIO * folds.errors):
                weights[place], errors[place] = folds.weights[place], folds.errors[place]
        self.fitting.tick()
        return Folds(stage, weights, np.array(errors))

    def path(self, start: Folds, stages: list[Stage], best: Folds | None) -> Folds:
        """Return the best fits along these stages, or `best` if none improves on that."""
        folds, failures = start, 0
        for stage in stages:
            if best and (is_spent() or failures == 2 or best.error < EXACT):
                break
            folds = self.advanced(folds, stage)
            best = folds if best is None or folds.error < GAIN * best.error else best
            failures = failures + 1 if folds.error > SETBACK * best.error else 0
            folds = best if failures and not self.model.is_nonlinear else folds
        return best or start

    def linear(
        self, start: Folds, horizons: tuple[int, ...] = HORIZONS, *, must_refine: bool = False
    ) -> Folds:
        stages = [Stage(rows, STRENGTHS[0]) for rows in horizons if rows < self.longest or not rows]
        must_refine |= bool(self.fitting.penalties)
        return self.path(start, stages * is_affordable(self.model), None if must_refine else start)

    def nonlinear(self, start: Folds, horizon: int) -> Folds:
        """Loosen the prior while that helps. Then go on by whichever move helps."""
        best = self.path(start, [Stage(horizon, strength) for strength in STRENGTHS], None)
        moves = [(1.0, 1.0), (4.0, 1.0), (1.0, 0.2)]
        failures = 0 if best.error < GAIN**2 * start.error else len(moves)
        for _ in range(MOST_STAGES):
            assert best.stage is not None
            if failures == len(moves) or is_spent() or best.error < EXACT:
                break
            longer, looser = moves[0]
            rows = int(min(longer * best.stage.horizon, self.longest))
            folds = self.advanced(best, Stage(rows, looser * best.stage.strength))
            if folds.error < GAIN**2 * best.error:
                best, failures = folds, 0
            else:
                best = min(best, folds, key=lambda each: each.error)
                moves, failures = [*moves[1:], moves[0]], failures + 1
        return best

    @torch.no_grad()
    def finished(self, folds: Folds, data: Trajectories, most: int) -> list[InnovationsForm]:
        """Return up to `most` of the folds' fits, refitted to all of `data`; the closest first.

        Those that diverge there, or err far more than the others, are left out.
        """
        forecasts, shortest = standard_forecasts(self.stepper, data)

        def merit(weights: Tensor) -> tuple[bool, float, Tensor]:
            self.take(weights)
            diverges = self.model.options["stable"] and bool(
                long_runs(self.stepper, data).divergence
            )
            return diverges, forecasts.score(self.stepper, None, shortest), weights

        def refitted(
            before: tuple[bool, float, Tensor], anchor: Tensor
        ) -> tuple[bool, float, Tensor]:
            if folds.stage is None or is_spent():
                return before
            self.take(before[2])
            self.method.fit(data, anchor, folds.stage, 2 * ITERATIONS, effort=6)
            after = merit(self.weights)
            # Under feedback, the likeliest model need not have the closest free runs.
            allowed = SETBACK if folds.stage.horizon else math.inf
            return before if (after[0], after[1] / allowed) > before[:2] else after

        merits = map(merit, folds.weights if folds.stage else [self.first])
        fits = sorted(zip(merits, self.anchors), key=lambda pair: pair[0][:2])[:most]
        found = sorted((refitted(*pair) for pair in fits), key=lambda fit: fit[:2])
        found, models = found[:1] + [fit for fit in found[1:] if not fit[0]], []
        for place in inliers([error for _, error, _ in found]):
            self.take(found[place][2])
            self.conclude(folds.stage, data)
            models.append(copy.deepcopy(self.model))
        return models

    def conclude(self, stage: Stage | None, data: Trajectories) -> None:
        """Record how the model was fitted, and how far its single steps err.

        A nonlinear part is bounded, so it cannot hold an unstable observer beyond the data.
        """
        self.model.stabilise_observer()
        self.model.facts["stage"] = stage and list(stage)
        self.model.trust(self.method.fit(data, self.weights, Stage(0, 1.0), 0).error)


@torch.no_grad()
def fit_prediction_error(model: InnovationsForm, data: Trajectories, fitting: FitOptions) -> None:
    """The learner for a model whose order is settled, with at most one held-out split."""
    validation = CrossValidation(model, [(data, fitting.held_out)], fitting)
    stage = Stage(*(model.facts.get("stage") or (HORIZONS[1], STRENGTHS[2])))
    if fitting.quick or fitting.final:
        validation.method.fit(data, validation.weights, stage, 2 * ITERATIONS)
        return validation.conclude(stage, data)
    if model.is_nonlinear:
        best = validation.nonlinear(validation.start(), max(stage.horizon, HORIZONS[2]))
    else:
        best = validation.linear(validation.start())
    validation.take(best.weights[0])
    validation.conclude(best.stage, data)
