"""The agent's model: refitted each round, and challenged by other families while it is inexact."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from physzoo.constraints.projected import Projected
from physzoo.control.barriers import limits_of
from physzoo.data.splitting import interleaved_split
from physzoo.data.trajectories import Trajectories
from physzoo.errors import PhyszooError
from physzoo.fitting.learning import learn, warm_start
from physzoo.models.contenders import agent_contenders
from physzoo.models.ensemble import Ensemble
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics
from physzoo.models.table import build
from physzoo.rl.model_errors import relative_errors
from physzoo.rl.settings import Settings

PERFECT = 0.002  # a relative error on new episodes that a refit could not mend
EXACT = 0.02  # a relative error that leaves another model nothing to gain
CLEARLY = 0.8  # of the best error so far, for a model that assumes less to take its place
ROUGH = 0.06  # a relative error below which a smooth model is kept, for the sake of its gradients
HOPELESS = 1.5  # times the best error: a family that is not tried again
JUDGED = 6  # decisions of each free run
STRETCH, FOLDS = 14, 4  # decisions that are held out together; one stretch in so many
# A quick fit can stop in a poor minimum, which refits never leave. So the first is repeated from
# new weights until its error, in spreads, is small, or two fits agree on it.
STARTS, ACCURATE, AGREEMENT = 4, 2e-4, 0.15


class _Entry(NamedTuple):
    error: float
    name: str
    model: Dynamics

    @property
    def is_good(self) -> bool:
        return self.model.is_smooth and self.error < ROUGH


class ModelChoice:
    """`given` is a model to start from, which is refitted and never replaced."""

    def __init__(
        self, settings: Settings, given: Dynamics | None, device: str, repeat: int
    ) -> None:
        self.settings, self.given, self.device, self.repeat = settings, given, device, repeat

    def first(self, data: Trajectories, fitting: FitOptions) -> Dynamics:
        if self.given is not None:
            model = _limited(warm_start(self.given)).to(self.device)
            learn(model, data, replace(fitting, warm="step" in model.facts))
            return model
        fits: list[tuple[float, Dynamics]] = []
        for _ in range(STARTS):
            model = next(self._contenders(data))[1]
            learn(model, data, fitting)
            error = float((model.tensor(model.facts.get("error", 0)) / model.scales.spread).max())
            is_confirmed = any(abs(error - other) < AGREEMENT * error for other, _ in fits)
            fits.append((error, model))
            if not fitting.quick or error < ACCURATE or is_confirmed:
                break
        model = min(fits, key=lambda fit: fit[0])[1]
        return self.challenged(model, data, fitting, False) if fitting.quick else model

    def is_exact(self, model: Dynamics, data: Trajectories) -> bool:
        """Between the limits, for a model that leaves those to projection."""
        return (
            self._error(model, data if model.has_stops else data.away_from_limits(), data) < EXACT
        )

    def smooth_error(self, data: Trajectories, fitting: FitOptions) -> float:
        """That of the first contender on the runs that it has learned, or 0 if it is not smooth."""
        model = next(self._contenders(data))[1]
        if not model.is_smooth:
            return 0.0
        learn(model, data, fitting)
        return float(relative_errors(model, data, JUDGED * self.repeat)[-1])

    def refitted(
        self, model: Dynamics, data: Trajectories, fitting: FitOptions, is_open: bool, is_last: bool
    ) -> Dynamics:
        """Another model may come back if `is_open`, or if a channel has begun to move.

        A smooth one that needs no refit gets a last one, since the user is handed it too.
        """
        if self.settings.route and (twin := model.smooth_twin()):  # a route needs cheap derivatives
            learn(model := _limited(twin).to(self.device), data, fitting)
            model.facts["contender"] = twin.family
            return model
        if model.facts.get("errors_ahead", [1])[-1] < PERFECT and not (is_last and model.is_smooth):
            return model
        learn(model, data, replace(fitting, warm=True))
        if self.given is None and model.scales.set_moving(model.scales.of(data)).any():
            return self.first(data, fitting)
        return (
            self.challenged(model, data, fitting, True) if is_open and self.given is None else model
        )

    def challenged(
        self, model: Dynamics, data: Trajectories, fitting: FitOptions, by_own: bool
    ) -> Dynamics:
        """Return `model`, or a new one that does clearly better on stretches that it has not seen.

        With `by_own`, a small model meets a new one of its own family too: it may be stuck in a
        poor minimum, or with the scales of its first data.
        """
        name, hopeless = model.facts.get("contender", ""), set(model.facts.get("hopeless", ()))
        fitted, held = interleaved_split(
            data, STRETCH * self.repeat * (3 if _needs_past(model, data) else 1), FOLDS
        )
        if held is None or (model.is_smooth and self.is_exact(model, data)):
            return model
        ranked = [_Entry(self._error(model, held, data), name, model)]
        for own, rival in self._contenders(data):
            is_new = own != name or (by_own and rival.learner() == "second-order")
            is_needed = rival.is_smooth or not any(entry.is_good for entry in ranked)
            if is_new and is_needed and own not in hopeless:
                rival.ignore(model.facts.get("ignored", ()))
                with suppress(PhyszooError):
                    learn(rival, fitted, fitting)
                    ranked.append(_Entry(self._error(rival, held, data), own, rival))
        finalists = [entry for entry in ranked if entry.is_good] or ranked
        least = min(entry.error for entry in finalists)
        favour = (
            CLEARLY if finalists[0].error < 2 * ROUGH or not finalists[0].model.is_smooth else 1
        )
        best = next(entry.model for entry in finalists if favour * entry.error <= least)
        if best is not model:
            learn(best, data, replace(fitting, warm=True))
        if not best.is_smooth:  # a large network only gains on the others as the data grow
            hopeless |= {entry.name for entry in ranked if entry.error > HOPELESS * least}
        best.facts["hopeless"] = sorted(hopeless)
        return best

    def _error(self, model: Dynamics, data: Trajectories, usual: Trajectories) -> float:
        return float(relative_errors(model, data, JUDGED * self.repeat, usual)[-1])

    def _contenders(self, data: Trajectories) -> Iterator[tuple[str, Dynamics]]:
        """Yield unfitted models. If there is none, raise the first refusal."""
        settings, refusals, built = self.settings, [], 0
        usuals = agent_contenders(data, settings.needs_smooth_model)
        for name, usual in usuals if settings.model == "auto" else [(settings.model, {})]:
            try:
                options = usual | settings.options
                members = [build(name, data.system, **options) for _ in range(settings.ensemble)]
            except PhyszooError as refusal:
                refusals.append(refusal)
                continue
            model = _limited(Ensemble(members) if len(members) > 1 else members[0])
            model.facts["contender"], built = name, built + 1
            yield name, model.to(self.device)
        if not built:
            raise refusals[0]


def _needs_past(model: Dynamics, data: Trajectories) -> bool:
    return bool(model.lag or not data.measured.all())


def _limited(model: Dynamics) -> Dynamics:
    """Projection goes outermost, and keeps whatever limits an inner one has set."""
    bounds, names = limits_of(model), model.system.names
    if isinstance(model, Projected) or model.has_stops or not np.isfinite(bounds).any():
        return model
    ends = bounds.T.tolist()
    changed = np.flatnonzero((bounds != model.system.bounds).any(0))
    return Projected(model, limits={names[i]: tuple(ends[i]) for i in changed})
