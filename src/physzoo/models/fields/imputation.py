"""Finds the values at sites that were never measured, together with the terms of a `FieldStep`.

The two are fitted in turn. A guess at such a site that is merely smooth would be fitted as if it
were physics, and spoil the terms everywhere.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.data.windows import Windows
from physzoo.models.fields.step import FieldStep
from physzoo.models.fields.term_fit import TermFit
from physzoo.models.fit_options import FitOptions
from physzoo.models.windows_loss import WindowLoss
from physzoo.system.system import System

ROUNDS, ITERATIONS = 8, 30
PROGRESS = 0.7  # of the squared error, to which a round must cut it
VALUES = 200_000  # stepped at a time


def has_dead_sites(data: Trajectories) -> bool:
    return any(_dead(data.system, x).any() for x in data.x)


def imputed(
    models: Sequence[FieldStep], data: Sequence[Trajectories], fitting: FitOptions
) -> tuple[list[Trajectories], FitOptions]:
    """Return the runs, and the effort with its held-out ones, with values at the dead sites.

    Without terms, those are the smoothest that the neighbours allow.
    """
    held = [fitting.held_out] if fitting.held_out else []
    pairs = list(zip([*models, models[0]], [*data, *held]))
    filled, lowest = [runs.filled() for _, runs in pairs], np.inf
    brief = replace(fitting, quick=True, warm=False, final=False, penalties=(), held_out=None)
    for index in range(ROUNDS * models[0].has_terms):
        if index or not fitting.warm:
            with torch.no_grad():
                TermFit(models, WindowLoss(models, filled[: len(data)], brief), brief).run()
        found = [_stepped(*pair, guess) for pair, guess in zip(pairs, filled)]
        if not (error := sum(error for _, error in found)) < PROGRESS * lowest:
            break
        filled, lowest = [runs for runs, _ in found], error
    whole = [
        Trajectories(runs.system, runs.t, _merged(runs, guess), runs.u, runs.labels)
        for (_, runs), guess in zip(pairs, filled)
    ]
    return whole[: len(data)], replace(fitting, held_out=whole[-1] if held else None)


def _dead(system: System, x: np.ndarray) -> np.ndarray:
    """(*sites, channels). Masked sites, and a channel that no site measures, are not among them."""
    never = np.isnan(x).all(0)
    if system.domain is not None and system.domain.mask is not None:
        return never & ~never[~system.domain.mask].all(0) & ~system.domain.mask[..., None]
    return never & ~never.reshape(-1, x.shape[-1]).all(0)


def _merged(data: Trajectories, guess: Trajectories) -> list[np.ndarray]:
    return [np.where(_dead(data.system, x), filled, x) for x, filled in zip(data.x, guess.x)]


def _stepped(
    model: FieldStep, data: Trajectories, guess: Trajectories
) -> tuple[Trajectories, float]:
    """Return the runs whose dead sites make single steps agree best, and the mean squared error."""
    from scipy.optimize import minimize

    windows, spread = Windows(guess), model.scales.spread
    dead = torch.from_numpy(
        np.concatenate([np.broadcast_to(_dead(data.system, x), x.shape) for x in data.x])
    )
    start, u, dt = map(model.tensor, (windows.guess, windows.u, windows.dt))
    dead, steps = dead.to(start.device), torch.from_numpy(windows.starts())

    def placed(moves: Tensor) -> Tensor:
        return start + spread * torch.zeros_like(start).masked_scatter(dead, moves)

    @torch.enable_grad()
    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        moves, total, gradient = model.tensor(point).requires_grad_(), 0.0, np.zeros_like(point)
        for rows in steps.split(max(VALUES // start[0].numel(), 1)):
            x = placed(moves)
            after = model.step(model.initial(x[rows]), u[rows], dt[rows]).x
            loss = model.scales.error(after, x[rows + 1]).square().sum()
            total += loss.item()
            gradient += torch.autograd.grad(loss, moves)[0].cpu().numpy()
        return total, gradient

    zero, options = np.zeros(int(dead.sum())), {"maxiter": ITERATIONS, "ftol": 0, "gtol": 0}
    if not len(zero):
        return guess, 0.0
    found = minimize(objective, zero, jac=True, method="L-BFGS-B", options=options)
    x = placed(model.tensor(np.nan_to_num(found.x))).cpu().numpy()
    runs = np.split(x, np.cumsum([len(t) for t in data.t])[:-1])
    return Trajectories(data.system, data.t, runs, data.u, data.labels), found.fun / x.size
