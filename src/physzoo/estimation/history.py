"""A model's state at the end of some measured rows, found from those rows alone.

Every row passes through `model.observe`, which is all that exact and complete rows need. Noise and
unmeasured channels are then dealt with by the smoother, at the levels in `facts["estimation"]`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from physzoo.data.trajectories import Run, guesses
from physzoo.data.windows import Batch, padded
from physzoo.dynamics.chart import Chart
from physzoo.dynamics.process import Process
from physzoo.dynamics.state import State
from physzoo.dynamics.stepper import Stepper
from physzoo.estimation.smoother import Smoother
from physzoo.system.channels import Velocity

SMOOTHED_STEPS = 200  # of a past, at most; the time of a pass grows with them
PASS_SECONDS = 0.01  # of the smoother over one history; a costly model gets fewer rows
MAX_UNKNOWNS = 40  # in a row
SURPRISE = 10.0  # times the usual cost: the model does not describe these rows, so trust it less


class Histories:
    """Histories of any lengths, padded at their ends with steps of zero."""

    def __init__(self, model: Process, runs: Sequence[Run]) -> None:
        self.guess = model.tensor(padded([guesses(model.system, [r])[0] for r in runs], np.nan))
        x = model.tensor(padded([run.x for run in runs], np.nan))
        u = model.tensor(padded([run.u[:-1] for run in runs], 0.0))
        dt = model.tensor(padded([np.diff(run.t) for run in runs], 0.0))
        self.batch = Batch(x, u, dt, self.guess[:, 0])
        self.first_inputs = model.tensor(np.array([run.u[0] for run in runs]))
        self.last = torch.tensor([len(run.t) - 1 for run in runs], device=x.device)

    def followed(self, stepper: Stepper) -> Tensor:
        """The flat state at each row, (batch, rows, size), by `observe` alone."""
        x, u, dt, start = self.batch
        model, state = stepper.model, stepper.model.initial(start)
        if not model.facts.get("from_rest"):
            state = model.with_held_inputs(state, self.first_inputs)
        z = state.flat()[:, None]
        if not dt.shape[1]:
            return z
        is_unmeasured = x.isnan().all(tuple(range(1, x.ndim - 1)), keepdim=True)
        rows = torch.where(is_unmeasured, self.guess, x)
        return torch.cat([z, stepper.rollout(z[:, 0], u, dt, rows[:, 1:])], 1)

    def smoother(
        self, stepper: Stepper, z: Tensor, hidden: int, most: int | None = None
    ) -> tuple[Smoother, Tensor]:
        """A smoother of each history's last rows, from the states `z`; and which rows those are."""
        x, u, dt, start = self.batch
        cost = stepper.model.cost * stepper.size + 1e-12
        steps = min(most or int(np.clip(PASS_SECONDS / cost, 6, SMOOTHED_STEPS)), dt.shape[1])
        first = (self.last - steps).clamp(min=0)
        rows = first[:, None] + torch.arange(steps + 1, device=first.device)
        each = torch.arange(len(x), device=first.device)[:, None]
        z, guess = z[each, rows], self.guess[each, rows]
        # A state that ran away between sparse measurements is a poor place to start from.
        scales, size = stepper.model.scales, x.shape[2]
        lost = ~(scales.error(z[..., :size], guess).abs() < 3) & ~guess.isnan()
        z[..., :size] = torch.where(lost, guess, z[..., :size])
        batch = Batch(x[each, rows], u[each, rows[:, :-1]], dt[each, rows[:, :-1]], start)
        if hidden:
            # Where `observe` has lost the hidden state, no guess is the better start.
            blank = z.clone()
            blank[..., size : size + hidden] = 0
            is_blank = ~(_misfit(stepper, batch, z) < _misfit(stepper, batch, blank))
            z = torch.where(is_blank[:, None, None], blank, z)
        return Smoother(stepper, batch, z, Chart(stepper.model, hidden)), rows

    def estimated(
        self, stepper: Stepper, settings: dict[str, Any] | None = None, whole: bool = False
    ) -> Tensor:
        """The flat state at each row. Unless `whole`, only what the last row needs is smoothed."""
        if parts := stepper.parts_apart:
            found = [self.estimated(part, None, whole) for part in parts]
            states = [State.from_flat(z.flatten(0, 1), stepper.model.system) for z in found]
            return stepper.model.joined(states).flat().unflatten(0, found[0].shape[:2])
        model, z = stepper.model, self.followed(stepper)
        if z.shape[1] == 1 or not can_smooth(model):
            return z
        settings = settings or model.facts.get("estimation") or default_settings(model)
        each = torch.arange(len(z), device=z.device)
        complete = not self.batch.x[each, self.last].isnan().any()
        hidden = latent_states(model, settings)
        if not whole and (~self.batch.x.isnan().any(2)).sum(1).min() > model.settling and complete:
            return z
        always = whole or hidden or settings["always"]
        if complete and not always and (not settings["tuned"] or z.shape[1] < 8):
            return z
        smoother, rows = self.smoother(stepper, z, hidden, z.shape[1] if whole else None)
        noise, seen = np.array(settings["noise"]), smoother.noise_seen()
        noisier = seen > np.maximum(3 * noise, settings["drift"][: len(noise)]).clip(min=1e-3)
        if complete and not always and not noisier.any():
            return z
        noise = np.where(noisier, seen, noise)
        drift = np.tile(settings["drift"], (len(z), 1))
        if settings.get("fitted"):  # its observer has left only the first state in doubt
            z[each[:, None], rows] = smoother.solve(noise, drift, iterations=2)[0]
            return z
        for _ in range(4):
            smooth, cost = smoother.solve(noise, drift)
            excess = np.nan_to_num(cost / settings["cost"], nan=1e6).clip(max=1e6)
            if (excess <= SURPRISE).all():
                break
            drift[excess > SURPRISE] *= 3 * np.sqrt(excess[excess > SURPRISE, None])
        z[each[:, None], rows] = smooth
        return z

    def shake(self, noise: np.ndarray) -> None:
        """Add white noise of these deviations (channels,) to the measurements, in place."""
        shifts = torch.tensor(noise * np.random.default_rng(0).normal(size=self.guess.shape))
        self.guess += shifts.to(self.guess)
        self.batch.x.add_(shifts.to(self.guess))

    def ends(self, z: Tensor) -> Tensor:
        return z[torch.arange(len(z), device=z.device), self.last]


def _misfit(stepper: Stepper, batch: Batch, z: Tensor) -> Tensor:
    """How badly single steps from the states `z` meet the next rows, (batch,)."""
    u, dt = batch.u.flatten(0, 1)[:, None], batch.dt.flatten()[:, None]
    after = stepper.rollout(z[:, :-1].flatten(0, 1), u, dt).view_as(z[:, 1:])
    size = batch.x.shape[2]
    return stepper.model.scales.error(after[..., :size], z[:, 1:, :size]).square().sum((1, 2))


def can_smooth(model: Process) -> bool:
    return model.system.domain is None and model.system.size <= MAX_UNKNOWNS


def latent_states(model: Process, settings: dict[str, Any]) -> int:
    """Return how many hidden entries are estimated: those that `settings` has noise for."""
    return min(len(settings["drift"]) - model.system.size, model.latent_states)


def default_settings(model: Process, hidden: int = 0) -> dict[str, Any]:
    """Levels for a model that is wrong by a few parts in a hundred."""
    scales, system = model.scales, model.system
    pace = (scales.rate / scales.spread).cpu().double().numpy() * model.facts.get("step", 1.0)
    pace = pace.clip(0.1 * pace.max() + 1e-6, 1)
    drift = 0.03 * np.r_[pace, np.full(hidden, pace.max())]
    turning = [(start + part, spin) for start, spin in system.bodies for part in range(4)]
    for coordinate, velocity in [*zip(*system.pairs(Velocity)), *turning]:
        drift[coordinate] = drift[velocity] * pace[coordinate] / 3
    noise = [1e-4] * system.size
    return {"noise": noise, "drift": drift.tolist(), "cost": 1.0, "always": False, "tuned": False}
