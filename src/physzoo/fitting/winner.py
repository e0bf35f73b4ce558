"""From a winning trial's fits on the folds to one model of all the data."""

import math
from dataclasses import replace

import numpy as np
import torch

from physzoo.budget import share
from physzoo.data.splitting import Split
from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.stepper import Stepper
from physzoo.fitting.cross_validation import inliers
from physzoo.fitting.diagnostics import Note
from physzoo.fitting.learning import certified, conclude
from physzoo.fitting.scores import free_runs
from physzoo.fitting.trials import Trial
from physzoo.fitting.validation import long_runs
from physzoo.models.delayed import Delayed
from physzoo.models.ensemble import Ensemble
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics
from physzoo.runtime import one_thread


def from_best_fold(
    trial: Trial,
    data: Trajectories,
    splits: list[Split],
    place: torch.device,
    notes: list[Note],
    fitting: FitOptions,
    baseline: Trial | None,
) -> Dynamics:
    """Folds can end in different minima, so the one that errs least on all the data goes on.

    If it beat the `baseline` on its fold, its last fit must do so too.
    """
    models = [fold.model(trial.entry, data.system, place) for fold in trial.folds]
    best = 0
    if len(models) > 1:
        with one_thread():
            errors = [free_runs(Stepper(model.eval()), data)["model"]["error"] for model in models]
        best = min(range(len(models)), key=lambda i: (trial.folds[i].diverges, errors[i]))
    limits = baseline.errors[best : best + 1] if baseline else np.zeros(0)
    limit = min(limits[limits > trial.errors[best]], default=math.inf)
    others = list(zip(models, splits))
    model, (fitted, held) = others.pop(best)
    model = conclude(model, data, fitted, replace(fitting, held_out=held), notes, limit, others)
    return model.pruned(lambda own: inliers([long_runs(Stepper(m), data).error for m in own]))


def from_identified(
    trial: Trial,
    data: Trajectories,
    splits: list[Split],
    place: torch.device,
    notes: list[Note],
    averaged: bool,
) -> Dynamics:
    """The folds were fitted to the inputs as they act, so any delay goes around them here."""

    def timed(model: Dynamics) -> Dynamics:
        return Delayed.around(model, data) if any(data.system.delays) else model

    found = trial.identified
    assert found is not None
    system = data.system.undelayed()
    models = [timed(fold.model(trial.entry, system, place)) for fold in trial.folds]
    most = len(models) if averaged and found.validation.model.is_nonlinear else 1
    with share(0.5), one_thread():
        members = list(map(timed, found.validation.finished(found.folds, data.acting(), most)))
    model = Ensemble(members) if len(members) > 1 else members[0]
    return certified(model, data, list(zip(models, splits)), notes)
