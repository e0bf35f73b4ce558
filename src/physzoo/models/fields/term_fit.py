"""Fits the terms of a `FieldStep`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from physzoo.dynamics.stepper import Stepper
from physzoo.estimation.forecasts import LOST
from physzoo.models.fields.regression import Regression, Smoothing, Steps
from physzoo.models.fields.step import FieldStep
from physzoo.models.fit_options import FitOptions
from physzoo.models.windows_loss import WindowLoss, evenly, full_starts
from physzoo.numerics.jacobian import jacobian
from physzoo.numerics.least_squares import LevenbergMarquardt, SumOfSquares

EXACT, QUICK_EXACT = 2e-4, 5e-3  # errors this small beside the field's own change end the fit
VALUES = 48_000  # in a batch of the windows that refine the terms
TERM_COST = 5e-3  # of the squared error
NOISY_HORIZON = 20  # steps
REPEATS = 12
MAX_PARTS = 256
MARGIN = 1.5  # times the data's amplitude, up to which the integrator must be stable
# In the order tried. A term that only trims an error belongs to one mesh; under noise, a true one
# explains little; and over long steps, the first guess must be too simple to go unstable.
SEARCHES = (
    Smoothing(0, 1, 0.1),
    Smoothing(1, 1, 0.03),
    Smoothing(0, 6, 0.03),
    Smoothing(2, 5, 0.01),
    Smoothing(2, 1, 0.1, most=2),
    Smoothing(2, 1, 0.1, most=3),
)


@dataclass
class Attempt:
    score: float
    values: list[Tensor]  # the weights, then each model's loads
    facts: list[dict[str, Any]]


class TermFit:
    """Regressions choose the terms, and least squares on simulated windows refines them."""

    def __init__(
        self, models: Sequence[FieldStep], problem: WindowLoss, fitting: FitOptions
    ) -> None:
        self.models, self.problem, self.fitting = models, problem, fitting
        share = (0.3 if fitting.quick else 1) / len(models)
        self.steps = [Steps(model, seen, share) for model, seen in zip(models, problem.seen)]
        self.exact = QUICK_EXACT if fitting.quick else EXACT
        self.pace = math.sqrt(np.mean([part.pace**2 for part in self.steps]))
        mean_size = np.mean([model.free.numel() for model in models])
        self.horizon = int(np.clip(1.5 / max(self.pace, 1e-3), 3, 4 if fitting.quick else 10))
        self.windows = int(np.clip(VALUES / mean_size / self.horizon, 8, 128))
        self.allowed = models[0].allowed()
        if models[0].options.get("linear"):
            self.allowed &= self.steps[0].is_linear()[:, None]
        self.parts = (
            models[0].facts["parts"] if fitting.warm and (fitting.quick or fitting.final) else 1
        )
        self.best = replace(self._snapshot(), score=self._score())  # a change must pay for itself

    def run(self) -> None:
        if self.pace == 0 or self._is_exact():
            return
        if self.fitting.final:
            return self._refine(1)
        start, found = self.best, []
        for variant in self.models[0].space.variants:
            self._restore(replace(start, facts=[facts | variant for facts in start.facts]))
            found.append(self._regress())
            if self._is_exact():
                break
        snapshot, regression = min(found, key=lambda pair: pair[0].score)
        self._restore(snapshot)
        for attempt in range(1 if self.fitting.quick else 3):
            if self._is_exact():
                break
            before = self.best.score
            if attempt:
                self._propose(regression)
            self._calibrate()
            self._refine(2 if self.fitting.quick else 8)
            if attempt and self.best.score > 0.7 * before:
                break
        self._restore(self.best)
        self._calibrate()

    def keep_linear(self) -> None:
        """Forget the present terms, and take one regression on the linear terms alone."""
        for parameter in self._parameters():
            parameter.zero_()
        columns = [part.columns() for part in self.steps]
        linear = self.allowed & self.steps[0].is_linear()[:, None]
        self._propose(Regression(self.steps, columns, SEARCHES[0], linear))
        self._calibrate()

    @torch.no_grad()
    def shortfall(self) -> float:
        """The whole model's error over one step, as a share of the change in that step."""
        errors = [part.unexplained().square().mean() for part in self.steps]
        return float(torch.stack(errors).mean().sqrt()) / max(self.pace, 1e-300)

    def _regress(self) -> tuple[Attempt, Regression]:
        """Choose how much to smooth, then repeat the regression while it gains."""
        start, is_noisy, tried = self._snapshot(), False, list[tuple[Attempt, Regression]]()
        columns, residuals = [part.columns() for part in self.steps], self._residuals()
        for search in SEARCHES:
            if tried and (self._is_exact() or (search.most < 4 and is_noisy)):
                break
            self._restore(start)
            self._propose(
                regression := Regression(self.steps, columns, search, self.allowed), residuals
            )
            if not self._score() < start.score:
                self._calibrate()
            trial = self._consider()
            if not is_noisy and (is_noisy := self.steps[0].is_noise()) and not self.fitting.quick:
                self._lengthen(start, *(snapshot for snapshot, _ in tried), trial, self.best)
            before = tried[-1][0].score if tried else math.inf
            if trial.score <= (0.99 if is_noisy else 0.9) * before:
                tried.append((trial, regression))
            elif before < 0.01 * start.score and not is_noisy:
                break
        snapshot, regression = tried[-1]
        self._restore(snapshot)
        for attempt in range(REPEATS):
            if attempt % 3 == 0:
                self._calibrate()
            self._propose(regression)
            trial, before = self._consider(), snapshot.score
            snapshot = trial if trial.score < before else snapshot
            if trial.score > 0.8 * before:
                break
        return snapshot, regression

    def _lengthen(self, *snapshots: Attempt) -> None:
        """Under noise, weak terms show only over longer windows. Scores are taken again."""
        self.windows = max(8, self.windows * self.horizon // NOISY_HORIZON)
        self.horizon = NOISY_HORIZON
        for snapshot in snapshots:
            self._restore(snapshot)
            snapshot.score = self._snapshot().score

    def _residuals(self) -> list[Tensor]:
        return [part.residuals().nan_to_num(0, 0, 0).clamp(-1e3, 1e3) for part in self.steps]

    def _propose(self, regression: Regression, residuals: list[Tensor] | None = None) -> None:
        regression.propose(residuals or self._residuals())
        self._stabilise()

    def _stabilise(self) -> None:
        for model in self.models:
            stable = min(model.space.stiffness(model.weights) / 2, MAX_PARTS)
            model.facts["parts"] = max(self.parts, math.ceil(stable))

    def _calibrate(self) -> None:
        """Cut a step into enough parts that twice as many would change little."""
        self.parts = 1
        self._stabilise()
        part = self.steps[0]
        # The last sample is the most violent step, made more so: it need only stay stable.
        extreme = int(part.rate(part.before).flatten(1).abs().amax(1).argmax())
        chosen = [*range(0, len(part.h), max(1, len(part.h) // 5)), extreme, extreme]
        start = part.before[chosen]
        start[-1] *= 1 + (MARGIN - 1) * part.model.free
        # The speck of noise wakes fast modes that are unstable but absent from smooth data.
        start = start + 1e-7 * torch.arange(start.numel()).to(start).square().sin().view_as(start)

        def run(parts: int) -> list[Tensor]:
            states = [start]
            for _ in range(6):
                states.append(part.advanced(states[-1], parts, chosen))
            return states

        parts = part.model.facts["parts"]
        coarse = run(parts)
        while parts <= 16:
            fine = run(2 * parts)
            error = (fine[1] - part.after[chosen])[:-1].square().mean().sqrt().nan_to_num(0)
            bound = 6 * max(0.5 * self.exact * self.pace, 0.02 * min(float(error), self.pace))
            gaps = (fine[-1] - coarse[-1]).flatten(1).square().mean(1)
            is_stable = gaps[-1] < 1 or not fine[-1][-1].isfinite().all()
            if gaps[:-1].mean().sqrt() <= bound and is_stable:
                break
            self.parts = parts = 2 * parts
            coarse = fine
        if not coarse[-1][:-1].isfinite().all():  # it is not the integrator that diverges
            self.parts = 1
        self._stabilise()

    def _refine(self, iterations: int) -> None:
        """Fit the weights of the chosen terms, and a gain on each load, to simulated windows."""
        weights, *loads = origin = [parameter.clone() for parameter in self._parameters()]
        used, loaded = weights != 0, torch.cat([each.flatten(1, -2) for each in loads], 1).any(1)
        sizes = [int(used.sum()), int(loaded.sum())]
        # A few windows that the sites do not resolve must not bend the weights, so large errors
        # count by their logarithm.
        usual = 3 * self._errors().abs().nanmedian() + 1e-300

        def errors(shares: Tensor) -> Tensor:
            for parameter, old in zip(self._parameters(), origin):
                mask, part = (
                    (used, shares[: sizes[0]]) if old is weights else (loaded, shares[sizes[0] :])
                )
                gains = old.new_ones(mask.shape).masked_scatter(mask, part)
                parameter.copy_((old.movedim(0, -2) * gains).movedim(-2, 0))
            return (self._errors().nan_to_num(LOST, LOST, -LOST) / usual).asinh()

        def by_differences(shares: Tensor) -> Tensor:
            return jacobian(lambda points: torch.stack([*map(errors, points)]), shares, 1e-6)[1]

        problem = SumOfSquares(errors, by_differences)
        point = problem.at(weights.new_ones(sum(sizes)))
        for better, gain in islice(
            LevenbergMarquardt(1e-10).steps(problem, point), iterations * any(sizes)
        ):
            point = better
            if gain < 0.01 * problem.objective(point):
                break
        errors(point.weights)
        self._stabilise()
        self._consider()
        self._restore(self.best)

    def _parameters(self) -> list[Tensor]:
        return [self.models[0].weights, *(model.loads for model in self.models)]

    def _errors(self) -> Tensor:
        """Return those of free runs over windows, as one vector whose length is their RMS."""
        count, parts = math.ceil(self.windows / len(self.models)), []
        for model, seen in zip(self.models, self.problem.seen):
            starts = evenly(full_starts(seen, self.horizon), count)
            batch = seen.cut(starts, self.horizon).to(model.scales.center)
            z = Stepper(model).rollout(batch.start.flatten(1), batch.u, batch.dt)
            errors = model.scales.error(z.view_as(batch.x[:, 1:]), batch.x[:, 1:])
            parts.append(errors.flatten() / math.sqrt(errors.numel() * len(self.models)))
        return torch.cat(parts)

    def _score(self) -> float:
        return float(self._errors().square().sum().nan_to_num(math.inf, math.inf))

    def _exact_score(self) -> float:
        return (self.exact * self.pace * self.horizon / 2) ** 2

    def _is_exact(self) -> bool:
        return self.best.score < self._exact_score()

    def _consider(self) -> Attempt:
        snapshot = self._snapshot()
        self.best = snapshot if snapshot.score < self.best.score else self.best
        return snapshot

    def _snapshot(self) -> Attempt:
        cost = 1 + TERM_COST * int(self.models[0].weights.count_nonzero())
        values = [parameter.clone() for parameter in self._parameters()]
        return Attempt(cost * self._score(), values, [dict(m.facts) for m in self.models])

    def _restore(self, snapshot: Attempt) -> None:
        for parameter, value in zip(self._parameters(), snapshot.values):
            parameter.copy_(value)
        for model, facts in zip(self.models, snapshot.facts):
            is_other = any(facts[key] != model.facts[key] for key in model.space.variants[0])
            model.facts.update(facts)
            if is_other:
                model.lay_out()
