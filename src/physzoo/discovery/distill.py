"""`distill`: short equations for a fitted model, or for any function of the state."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from physzoo.data.sentinels import without_sentinels
from physzoo.data.trajectories import Run, Trajectories
from physzoo.discovery.candidates import Explicit
from physzoo.discovery.discover import announced, check, deepen, discover, quietly, searched
from physzoo.discovery.findings import findings
from physzoo.discovery.likelihood import Likelihood
from physzoo.discovery.refine import finished
from physzoo.discovery.result import Discovery
from physzoo.discovery.term_constraints import TermConstraints, Terms
from physzoo.discovery.track import Track
from physzoo.errors import PhyszooError
from physzoo.models.interface import Dynamics

SAMPLES = 1500  # rows at which the model is read
HISTORY, WINDOW = 10, 50  # rows that a model is shown, and rows that it then predicts


def distill(
    source: Dynamics | Callable[[torch.Tensor, torch.Tensor], Any],
    data: Trajectories,
    *,
    add: Terms = None,
    keep: Terms = None,
    forbid: Terms = None,
    max_terms: int = 8,
    tolerance: float = 0.03,
) -> Discovery:
    """Equations that mimic `source`, to within `tolerance`, where `data` have been.

    `source` is a model, or a function such as a ude's `learned_term`, from tensors x (batch,
    channels) and u (batch, inputs) to rates shaped like x.
    """
    check(data, max_terms, tolerance)
    if not callable(source) or data.system.domain is not None:
        raise PhyszooError(
            "distill takes a model or a function of (x, u), and runs with no grid or graph."
        )
    data = without_sentinels(data)[0]
    if isinstance(source, Dynamics):
        runs = _imagined(source, data)
        return discover(
            runs, add=add, keep=keep, forbid=forbid, max_terms=max_terms, tolerance=tolerance
        )
    with quietly():
        form = Explicit(data.system, {}, kinematics=False)
        constraints = TermConstraints(data.system, form.channels, None, add, keep, forbid)
        track = _sampled(source, data)
        moved = (track.measured[1::2] != track.measured[::2]).any(0)
        form.channels = np.flatnonzero(moved).tolist() or form.channels
        likelihood = Likelihood(form, track, tolerance, 0)
        search, library = searched(likelihood, constraints, 1.0, max_terms, "explicit")
        deepen(search)
        found = findings(search, library.still)
        return announced(finished(search, found, data, None, 1.0))


def _imagined(model: Dynamics, data: Trajectories) -> Trajectories:
    """The model's free runs from places along the measured ones."""
    if (model.system.names, model.system.input_names) != (
        data.system.names,
        data.system.input_names,
    ):
        raise PhyszooError("The model and the data must have the same channels.")
    pieces = [
        run.rows(i, i + HISTORY + WINDOW) for run in data for i in range(0, len(run.t) - 2, WINDOW)
    ]
    runs = []
    for index in np.unique(np.linspace(0, len(pieces) - 1, SAMPLES // WINDOW).astype(int)):
        t, x, u = pieces[index]
        shown = min(HISTORY, len(t) // 3)
        if not np.isnan(x[:shown]).all():
            runs.append(Run(t, model.predict(t, x[:shown], u), u).rows(shown))
    return Trajectories.from_runs(data.system, runs)


def _sampled(function: Callable[..., Any], data: Trajectories) -> Track:
    """Each sample becomes one Euler step, too short for the rate to change along it."""
    rows = np.unique(np.linspace(0, data.rows - 1, SAMPLES).astype(int))
    x, u = np.concatenate(data.filled().x)[rows], np.concatenate(data.u)[rows]
    with torch.no_grad():
        rates = np.asarray(function(torch.from_numpy(x), torch.from_numpy(u)), float)
    if rates.shape != x.shape or not np.isfinite(rates).all():
        raise PhyszooError(f"The function must return finite rates shaped like x, {x.shape}.")
    fastest = (rates.std(0) + np.abs(rates.mean(0))) / (np.abs(x).max(0) + 1e-300)
    dt = 1e-4 / (fastest[x.any(0)].max(initial=0) or 1)
    states = np.stack([x, x + dt * rates], 1).reshape(-1, x.shape[1])
    euler = np.tile([1.0, 0, 0], (x.shape[1], 1))
    return Track(states, states, 2 * np.arange(len(x)), np.full(len(x), dt), u, euler, 0 * states)
