"""`report`: one HTML file that shows how far to trust a model."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.stepper import Stepper, stepper_for
from physzoo.dynamics.threads import threads_for
from physzoo.errors import DivergenceError
from physzoo.estimation.forecasts import Forecasts, affordable, aligned, pace, spread_origins
from physzoo.fitting.scores import Scores, evaluate, free_runs, usual_past
from physzoo.io.files import refuse_existing, write_atomically
from physzoo.models.interface import Dynamics
from physzoo.perception.video import Footage
from physzoo.reports import analysis, figures
from physzoo.reports.frames import strips
from physzoo.reports.templates import rendered
from physzoo.uncertainty.bands import Band, band

RUNS, CHANNELS = 3, 8  # that are drawn


@torch.no_grad()
def report(
    model: Dynamics,
    data: Trajectories,
    path: str | Path,
    *,
    fitted: bool = False,
    scores: Scores | None = None,
    overwrite: bool = False,
) -> None:
    """Draw `model` on `data`. With `fitted`, these are the runs that it was fitted on."""
    if not overwrite:
        refuse_existing(path)
    with threads_for(model):
        page = _page(model, data, fitted, scores)
    write_atomically(path, page, overwrite=overwrite)


def _page(model: Dynamics, data: Trajectories, fitted: bool, scores: Scores | None) -> str:
    stepped, facts = aligned(model, data).split_at_gaps(), model.facts
    stepper = stepper_for(model, data.rows)
    titles = [
        f"{name} ({channel.unit})" if channel.unit else name
        for name, channel in zip(model.system.names, model.system.columns)
    ]
    names = {int(place): titles[place] for place in np.flatnonzero(data.measured)[:CHANNELS]}
    is_held_out = fitted and "held_out" in facts
    errors = facts["held_out"] if is_held_out else free_runs(stepper, stepped)
    scores = scores or evaluate(model, data, horizon=errors["times"][-1] / 4 if fitted else None)
    moment, is_field = int(np.clip(1 / pace(model), 1, 200)), model.system.domain is not None
    runs = [] if is_field else list(_free_runs(model, data, scores.level))
    pictures = [(run.label, figures.free_run(run, names, scores.level)) for run in runs]
    with suppress(DivergenceError):
        pictures += [(data.titles[-1], figures.field(model, data[-1]))] if is_field else []
    return rendered(
        "page.html",
        family=model.family,
        data=data,
        fitted=fitted,
        is_held_out=is_held_out,
        scores=scores,
        notes=[note["message"] for note in facts.get("notes", ())] + scores.notes,
        ranking=facts.get("ranking"),
        runs=pictures,
        strips=isinstance(data, Footage) and strips(model, data.camera, data[0], data.frames[0]),
        by_horizon=figures.by_horizon(errors, names),
        moment=moment,
        residuals=figures.residuals(*_residuals(stepper, stepped, moment), names),
        whiteness=analysis.whiteness(stepper, stepped, names),
        response=analysis.response(model, names),
        constants=analysis.constants(model),
        energy=_energy(model, data, runs),
    )


def _free_runs(model: Dynamics, data: Trajectories, level: float) -> Iterator[figures.FreeRun]:
    rows = int(np.clip(100 / pace(model), 500, 20_000))
    for place in np.unique(np.linspace(0, len(data) - 1, RUNS).astype(int)):
        t, x, u = data[place].rows(0, rows)
        past = usual_past(len(t))
        if np.isnan(x[:past]).all():
            continue
        with suppress(DivergenceError), warnings.catch_warnings(action="ignore"):
            if "bands" in model.facts:
                found = band(model, t, x[:past], u, level)
            else:
                found = Band(*[model.predict(t, x[:past], u)] * 3)
            miss = model.geometry.difference(model.tensor(x), model.tensor(found.x)).cpu().numpy()
            yield figures.FreeRun(data.titles[place], t, found.x + miss, found, past)


def _residuals(stepper: Stepper, data: Trajectories, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Predictions `steps` ahead from many rows, and their errors."""
    model = stepper.model
    count, steps = affordable(stepper, 300, steps)
    forecasts = Forecasts(model, data, spread_origins(data, count, 20, steps), 20, steps)
    errors = forecasts.errors(stepper)[:, -1] * model.scales.spread.cpu().numpy()
    parts = forecasts.x[:, -1].cpu().numpy() + errors, errors
    predicted, errors = (part.reshape(-1, model.system.size) for part in parts)
    kept = slice(None, None, len(errors) // figures.POINTS + 1)
    return predicted[kept], errors[kept]


def _energy(model: Dynamics, data: Trajectories, runs: list[figures.FreeRun]) -> str | None:
    curves = []
    for run in runs:
        logged = Trajectories(data.system, [run.t], [run.measured], [data.u[0][[0] * len(run.t)]])
        states = logged.filled(smooth=True).x[0], run.band.x
        measured, predicted = (model.energy(model.tensor(x)) for x in states)
        if measured is not None and predicted is not None:
            curves.append((run.t, measured.cpu().numpy(), predicted.cpu().numpy()))
    return figures.energy(curves) if curves else None
