"""Black-box identification: the order and stability of a linear model, then a nonlinear part."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector

from physzoo.budget import clock, is_spent, seconds_left, share
from physzoo.compile.kernel import trainable
from physzoo.data.splitting import Split
from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.scales import Scales
from physzoo.errors import PhyszooError
from physzoo.estimation.forecasts import pace
from physzoo.fitting.cross_validation import GAIN, HORIZONS, CrossValidation, Folds
from physzoo.fitting.prediction_error import PredictionError, Stage, is_affordable
from physzoo.fitting.residuals import predictability
from physzoo.models.contenders import BASELINE, Contender, is_mechanical
from physzoo.models.fit_options import FitOptions
from physzoo.models.linear import arx
from physzoo.models.linear.innovations import InnovationsForm
from physzoo.models.linear.signals import signals_of
from physzoo.models.linear.subspace import Subspace
from physzoo.runtime import one_thread

ORDERS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64)
HIGHEST = 24  # order, unless the plant has more strong states than half of that
LARGE_GAIN = 0.8  # an unstable model, or one more round with a larger one, must cut the error so
STRONG = 0.1  # a model that lacks a state of this strength is no use
PHASE = 10.0  # radians of typical motion in the first free runs of a nonlinear model
ONE_STEP_ITERATIONS = 12  # of a fit by one-step errors
GROWTH = 1.3  # from one of the ORDERS to the next, on average; each must bring its GAIN
BLOCK_ROWS = (600, 1200, 8000)  # held out in one fold: from these on, 3 folds, 2 and 1 are enough


class Validated(NamedTuple):
    entry: Contender  # with the settings that were found
    validation: CrossValidation
    folds: Folds
    is_white: bool = True  # whether the linear model's innovations are, if this is that


class _Likeliest(NamedTuple):
    model: InnovationsForm
    deviance: float
    criterion: float
    is_white: bool


def fold_count(splits: list[Split]) -> int:
    return (5, 3, 2, 1)[np.searchsorted(BLOCK_ROWS, splits[0][1].rows if splits[0][1] else 0)]


class Identification:
    """`data` and `splits` hold the inputs as they act. `given` are the user's options."""

    def __init__(
        self,
        entry: Contender,
        data: Trajectories,
        splits: list[Split],
        fitting: FitOptions,
        place: torch.device,
    ) -> None:
        self.given = {k: v for k, v in entry.given.items() if k in ("order", "stable")}
        self.entry = replace(entry, family=BASELINE, settings={}, given={})
        self.splits, self.is_thorough = splits[: fold_count(splits)], False
        self.data, self.fitting, self.place = data, fitting, place
        self.scales, self.lead = Scales(data.system).double(), entry.timing.lead == 1
        self.scales.measure(data)
        self.signals = signals_of(data, self.scales, self.lead)
        self.lags: int | None = None  # of the subspace regression, unless it chooses them
        self.subspace = self._subspace(self.signals)
        self.is_fed_back = arx.is_fed_back(self.signals, is_mechanical(data.system))
        self._fits: dict[tuple[int, bool], _Likeliest] = {}
        self._cores: dict[tuple[int, bool], Validated] = {}
        self.is_complete = False  # whether a linear model leaves nothing that free runs could judge

    @torch.no_grad()
    def linear(self, thorough: bool = True) -> Validated:
        """The likelihood proposes an order, and free runs choose among it and its neighbours."""
        self.is_thorough = thorough
        with share(0.4):
            order = self.given.get("order") or self.likeliest_order(thorough)
        choices = [self.given["stable"]] if "stable" in self.given else self._stabilities(order)
        likeliest = self._likeliest(order, choices[0])
        # Under feedback the logged inputs hold the noise, so a biased model has closer free runs.
        self.is_complete = likeliest.is_white and self.is_fed_back
        if self.is_complete or not thorough:
            found = self._validated(order, choices[0], HORIZONS[: 1 if self.is_complete else 2])
            found.validation.model.facts["complete"] = self.is_complete
            return found._replace(is_white=likeliest.is_white)
        best, *others = (self._core(order, stable) for stable in choices)
        best = next(
            (free for free in others if free.folds.error < LARGE_GAIN * best.folds.error), best
        )
        place, stable = np.searchsorted(ORDERS, order), best.entry.settings["stable"]
        for other in () if self.given.get("order") else ORDERS[max(place - 1, 0) : place + 2]:
            if other != order and other <= len(self.subspace.strengths) and not is_spent():
                found = self._core(other, stable)
                is_simpler = other < best.entry.settings["order"]
                if found.folds.error < (1 if is_simpler else GAIN**2) * best.folds.error:
                    best = found
        if not (is_affordable(best.validation.model) or self.given.get("order")):
            for found in self._autoregressions(stable):
                best = found if found.folds.error < GAIN**2 * best.folds.error else best
        return best._replace(is_white=likeliest.is_white)

    @torch.no_grad()
    def nonlinear(self, entry: Contender, linear: Validated) -> Validated:
        """`entry` starts as a linear model. It starts again with more states while that pays."""
        stable, best, error = linear.entry.settings["stable"], None, linear.folds.error
        while True:
            began, least = clock(), best.entry.settings["order"] + 2 if best else 1
            sized = self._sized(entry, stable, error, least)
            if best and sized.settings["order"] <= best.entry.settings["order"]:
                return best
            found, before = self._extended(sized)
            before = best.folds.error if best else before
            best = found if best is None or found.folds.error < before else best
            error = best.folds.error
            if error > LARGE_GAIN * before or 1.5 * (clock() - began) > seconds_left():
                return best

    def _autoregressions(self, stable: bool) -> Iterator[Validated]:
        """Yield short ARX models with all their states.

        Cutting a long one down to its strongest states does harm that only a refinement repairs.
        """
        for lags in (1, 2, 4, 8):
            if (order := lags * int(self.data.measured.sum())) <= ORDERS[-1] and not is_spent():
                whole = copy.copy(self)
                vars(whole).pop("_fold_subspaces", None)
                whole.lags = lags
                whole.subspace = whole._subspace(self.signals)
                yield whole._validated(order, stable, HORIZONS)

    def _sized(self, entry: Contender, stable: bool, error: float, least: int) -> Contender:
        """States that tell less than the `error` serve a noise model alone."""
        strengths = self.subspace.strengths
        compact = max(int((strengths > error).sum()), 1)
        spare = entry.spare_states
        most = max(min(max(compact + spare, least), len(strengths)), 1)
        orders = range(most, min(compact, self.data.system.size, most) - 1, -1)
        entries = [
            replace(entry, settings={**entry.settings, "order": order, "stable": stable})
            for order in ([self.given["order"]] if self.given.get("order") else orders)
        ]
        found = next(filter(self._is_affordable, entries), None)
        if found is None and not entry.is_asked_for:
            raise PhyszooError("too large to fit in the time")
        return found or entries[-1]

    def _extended(self, entry: Contender) -> tuple[Validated, float]:
        """Return its fits, and the error of the linear model that they start from."""
        order, stable = entry.settings["order"], entry.settings["stable"]
        linear = self._cores.get((order, stable)) or self._validated(order, stable, HORIZONS[:2])
        model, core = self._built(entry), linear.validation.model
        model.load_state_dict(core.state_dict(), strict=False)
        model.facts.update(copy.deepcopy(core.facts), complete=False, stage=None)
        validation = CrossValidation(model, self.splits, self.fitting)
        horizon = int(np.clip(PHASE / pace(model), HORIZONS[2], HORIZONS[4]))
        folds = validation.nonlinear(validation.start(linear.folds.weights), horizon)
        return Validated(entry, validation, folds), linear.folds.error

    def likeliest_order(self, thorough: bool) -> int:
        """By the Bayesian information criterion, while each order gains a hundredth or more."""
        strengths = self.subspace.strengths
        least = int((strengths > STRONG).sum())
        least = max(least, int(self.data.measured.sum()))
        orders = [
            n for n in ORDERS if least <= n <= min(len(strengths), max(2 * least, HIGHEST))
        ] or [max(len(strengths), 1)]
        best, failures = orders[0], 0
        for order in orders[1:] if thorough else ():
            if failures == 2 or is_spent():
                break
            is_better = self._likeliest(order).criterion < self._likeliest(best).criterion
            best, failures = (order, 0) if is_better else (best, failures + 1)
        return best

    def _stabilities(self, order: int) -> list[bool]:
        """An unstable model must be far likelier. Leaving more than noise, it must also win."""
        free = self._likeliest(order)
        if (
            _radius(free.model) < 1
            or self._likeliest(order, True).deviance < free.deviance + 2 * arx.DECISIVE
        ):
            return [True]
        return [False] if free.is_white else [True, False]

    def _likeliest(self, order: int, stable: bool = False) -> _Likeliest:
        if stable and (free := self._fits.get((order, False))) and _radius(free.model) < 1:
            return free
        if (order, stable) not in self._fits:
            model = self._started(order, stable)[1]
            anchor, method = parameters_to_vector(trainable(model)), PredictionError(model, 0)
            shooting = method.fit(
                self.data, anchor, Stage(0, 1.0), ONE_STEP_ITERATIONS * is_affordable(model)
            )
            errors = shooting.misses.masked_fill(shooting.missing, torch.nan)[:, 1:].cpu().numpy()
            (x, u, *_), measured = shooting.batch, self.data.measured
            seen = np.nan_to_num(errors[..., measured]).reshape(-1, measured.sum())
            rows, size = int(shooting.counts.max()), seen.shape[1]
            deviance = rows * np.linalg.slogdet(seen.T @ seen / rows + 1e-14 * np.eye(size))[1]
            weights = order * (2 * size + len(self.data.system.inputs))
            cost = max(
                weights * np.log(rows),
                -2 * rows * size * np.log(GAIN) * np.log(order) / np.log(GROWTH),
            )
            given = x[:, :-1].cpu().numpy(), u[..., : len(self.data.system.inputs)].cpu().numpy()
            self._fits[order, stable] = _Likeliest(
                model, deviance, deviance + cost, not predictability(errors, *given)
            )
            self.fitting.tick()
        return self._fits[order, stable]

    def _core(self, order: int, stable: bool) -> Validated:
        if (order, stable) not in self._cores:
            self._cores[order, stable] = self._validated(order, stable, HORIZONS)
        return self._cores[order, stable]

    def _validated(self, order: int, stable: bool, horizons: tuple[int, ...]) -> Validated:
        entry, model = self._started(order, stable)
        validation = CrossValidation(model, self.splits, self.fitting)
        whole, cores = self.subspace.realised(order), []
        for subspace in self._fold_subspaces:
            model.take(subspace.realised(order).turned_to(whole))
            cores.append(validation.weights)
        start = validation.start(cores)
        return Validated(
            entry, validation, validation.linear(start, horizons, must_refine=self.is_complete)
        )

    @cached_property
    def _fold_subspaces(self) -> list[Subspace]:
        columns = np.flatnonzero(self.data.measured).tolist()
        return [
            self._subspace(signals_of(data, self.scales, self.lead, columns))
            for data, _ in self.splits
        ]

    def _subspace(self, signals: arx.Signals) -> Subspace:
        return Subspace(signals, self.lead, self.given.get("order") or 1, self.lags)

    def _started(self, order: int, stable: bool) -> tuple[Contender, InnovationsForm]:
        entry = replace(self.entry, settings={"order": order, "stable": stable})
        model = self._built(entry)
        model.adapt(self.data, self.subspace)
        return entry, model

    def _is_affordable(self, entry: Contender) -> bool:
        with suppress(PhyszooError):  # too many monomials
            return is_affordable(self._built(entry))
        return False

    def _built(self, entry: Contender) -> InnovationsForm:
        model: Any = entry.build(self.data.system).to(self.place)
        return model


@torch.no_grad()
def likeliest_order(data: Trajectories, fitting: FitOptions) -> int:
    acting = data.acting()
    with one_thread():
        search = Identification(
            Contender(BASELINE), acting, [(acting, None)], fitting, torch.device("cpu")
        )
        return search.likeliest_order(thorough=True)


def _radius(model: InnovationsForm) -> float:
    return float(torch.linalg.eigvals(model.matrices()[0]).abs().max())
