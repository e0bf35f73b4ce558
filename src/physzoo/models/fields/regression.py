"""Sparse regression of a field's rate of change on the terms of a path.

The terms are averaged over the two ends of each step. That is only second-order accurate, so the
target is the present path's own value plus what its integrator misses: repeated, this converges to
the weights that are exact for whole steps. The loads are eliminated site by site.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from physzoo.data.windows import Windows
from physzoo.dynamics.state import State, per_sample
from physzoo.models.fields.step import FieldStep
from physzoo.models.windows_loss import evenly

ENTRIES = 2_500_000  # of the table of terms, over all domains
WORTH_A_LOAD = 0.05  # the share of the squared error that a source at every site must explain
MAX_TERMS = 24  # for one channel
STRETCH = 8  # steps that are taken in succession, so that they can be averaged


class Smoothing(NamedTuple):
    level: int  # of smoothing over the sites
    span: float  # of smoothing over time, in steps
    worth: float  # the share of the squared error that a term must explain
    most: int = MAX_TERMS


class Steps:
    """Single steps of one model's runs, in short stretches that are spread evenly over them."""

    def __init__(self, model: FieldStep, windows: Windows, share: float) -> None:
        self.model, step = model, model.facts["step"]
        starts = windows.starts()
        starts = starts[windows.dt[starts] <= 2 * max(step, windows.dt[starts].min())]
        count = share * ENTRIES / (model.free[..., 0].numel() * max(len(model.space.terms), 40))
        count = min(max(int(count), 32 + 16 * len(model.system.inputs)), 2000)
        if count < len(starts):
            firsts = evenly(np.arange(len(starts) - STRETCH + 1), count // STRETCH)
            starts = starts[np.unique(firsts[:, None] + np.arange(STRETCH))]
        self.rows = starts
        self.before, self.after = (
            model.scaled(model.tensor(windows.guess[rows])) for rows in (starts, starts + 1)
        )
        self.drive = model.drive(model.tensor(windows.u[starts]))
        self.h = model.tensor(windows.dt[starts] / step)
        self.run = torch.as_tensor(np.cumsum(windows.row == 0)[starts] - 1, device=self.h.device)
        self.pace = self.rate(self.before).square().mean().sqrt().item()

    def rate(self, z: Tensor) -> Tensor:
        return (self.after - z) / per_sample(self.h, z) * self.model.free

    def advanced(self, z: Tensor, parts: int, chosen: slice | list[int] = slice(None)) -> Tensor:
        model = self.model
        force = torch.tensordot(self.drive[chosen], model.loads, 1)
        return model.space.integrate(z, model.weights, force, self.h[chosen], parts)

    def missed(self) -> Tensor:
        """The rate of change that the path does not account for."""
        return self.rate(self.advanced(self.before, self.model.facts["parts"]))

    def unexplained(self) -> Tensor:
        """The rate of change that the whole model does not account for."""
        model, scales, states = self.model, self.model.scales, []
        size = max(1, 100_000 // model.free.numel())
        for z, drive, h in zip(*(part.split(size) for part in (self.before, self.drive, self.h))):
            state = State(z * scales.spread + scales.center, z.new_zeros(len(z), 0))
            u, dt = drive[:, :-1] * scales.input_spread, h * model.facts["step"]
            states.append(model.scaled(model.step(state, u, dt).x))
        return self.rate(torch.cat(states)).nan_to_num(0, 0, 0)

    def averaging(self, span: float) -> Tensor:
        """A sparse matrix that averages each step with those around it in its run."""
        rows = torch.as_tensor(self.rows).to(self.h)
        gaps = (rows[:, None] - rows) / max(span, 1e-3)
        shares = (-gaps.square() / 2).exp() * (gaps.abs() <= 2.5) * (self.run[:, None] == self.run)
        return (shares / shares.sum(1).max()).to_sparse()

    def is_noise(self) -> bool:
        """Whether what the model misses in one step tends to be undone in the next."""
        rest, follows = self.unexplained(), torch.as_tensor(np.diff(self.rows) == 1)
        return bool(
            (rest[1:] * rest[:-1])[follows].sum() < -0.25 * rest[1:][follows].square().sum()
        )

    @cached_property
    def degrees(self) -> Tensor:
        """For each term: 0 if it does not depend on the state, 1 if it is linear, or else 2."""
        z = self.before[:1]
        low, middle, high = self.model.space.columns(torch.cat([0 * z, z, 2 * z])).flatten(1, -2)
        slope, bend = (high - low).norm(dim=0), (low - 2 * middle + high).norm(dim=0)
        return (slope > 1e-9 * high.norm(dim=0)).long() + (bend > 1e-9 * high.norm(dim=0))

    def columns(self) -> Tensor:
        return (self.model.space.columns(self.before) + self.model.space.columns(self.after)) / 2


class Regression:
    """Over one or more domains, whose models share `weights` and have `loads` of their own."""

    def __init__(
        self, steps: Sequence[Steps], columns: Sequence[Tensor], search: Smoothing, allowed: Tensor
    ) -> None:
        self.steps, self.columns, self.search, self.allowed = steps, columns, search, allowed
        self.model = steps[0].model
        self.averages = {part: part.averaging(search.span) for part in steps if search.span}
        self.smoothed = [self._smoothed(part, table) for part, table in zip(steps, columns)]
        self.rows = sum(table[..., 0].numel() for table in self.smoothed)
        whole = sum(table.flatten(0, 1).T @ table.flatten(0, 1) for table in self.smoothed)
        self.sizes = torch.as_tensor(whole).diagonal().sqrt().clamp(min=1e-150)
        # Each of these is indexed by whether a constant load is fitted, then by domain.
        self.inverses = [
            [_inverse(self._averaged(part, part.drive), loaded) for part in steps]
            for loaded in (0, 1)
        ]
        self.shadows = [
            [
                torch.tensordot(q.T, table, 1).flatten(0, 1)
                for (q, _), table in zip(inverses, self.smoothed)
            ]
            for inverses in self.inverses
        ]
        self.grams = [
            (whole - sum(shadow.T @ shadow for shadow in shadows))
            / self.sizes
            / self.sizes[:, None]
            for shadows in self.shadows
        ]
        self.loaded = [0] * self.model.system.size

    def propose(self, missed: Sequence[Tensor]) -> None:
        """Set the weights and loads that would explain `missed` too."""
        model, targets = self.model, []
        for part, table, rest in zip(self.steps, self.columns, missed):
            force = torch.tensordot(part.drive, part.model.loads, 1)
            targets.append((table @ model.weights + force + rest) * part.model.free)
        smoothed = [self._smoothed(part, target) for part, target in zip(self.steps, targets)]
        chance = (
            3 * (1 + self.search.span) * len(self.steps) / sum(len(part.h) for part in self.steps)
        )
        for channel, allowed in enumerate(self.allowed.T):
            wanted = [target[..., channel] for target in smoothed]
            fits = [self._solve(wanted, allowed, loaded) for loaded in range(1 + int(allowed[0]))]
            helps = fits[-1][1] < fits[0][1] * (1 - WORTH_A_LOAD - chance)
            self.loaded[channel] = loaded = int(helps)
            model.weights[:, channel] = weights = fits[loaded][0]
            for part, table, target, (q, r) in zip(
                self.steps, self.columns, targets, self.inverses[loaded]
            ):
                rest = self._averaged(part, target[..., channel] - table @ weights)
                loads = torch.tensordot(r @ q.T, rest, 1)
                part.model.loads[..., channel] = loads * part.model.free[..., channel]

    def whitening(self, channel: int) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Directions in which the squared error of `channel` curves about equally.

        They are columns over the weights; for each domain, the loads that go with each; and for
        each domain, columns over the loads of any one site.
        """
        loaded, kept = self.loaded[channel], self.model.weights[:, channel] != 0
        values, vectors = torch.linalg.eigh(self.grams[loaded][kept][:, kept])
        directions = values.new_zeros(len(kept), len(values))
        directions[kept] = vectors / values.clamp(min=1e-9).sqrt() / self.sizes[kept, None]
        offsets = [
            -torch.tensordot(r @ q.T, self._averaged(part, table @ directions), 1)
            * part.model.free[..., channel, None]
            for (q, r), table, part in zip(self.inverses[loaded], self.columns, self.steps)
        ]
        return directions, offsets, [r for _, r in self.inverses[loaded]]

    def _smoothed(self, part: Steps, field: Tensor) -> Tensor:
        free = part.model.free
        moving = free.flatten(0, -2).any(0)
        field = field * free[..., moving].prod(-1, keepdim=True)
        if self.search.level:
            field = part.model.space.smooth(field, self.search.level)
        return self._averaged(part, field).flatten(1, -2)

    def _averaged(self, part: Steps, values: Tensor) -> Tensor:
        if not self.averages:
            return values
        return (self.averages[part] @ values.flatten(1)).view(values.shape)

    def _solve(self, wanted: list[Tensor], allowed: Tensor, loaded: int) -> tuple[Tensor, float]:
        right, total, whole = torch.zeros_like(self.sizes), 0.0, 0.0
        for target, table, shadow, (q, _) in zip(
            wanted, self.smoothed, self.shadows[loaded], self.inverses[loaded]
        ):
            explained = (q.T @ target).flatten()
            right += table.flatten(0, 1).T @ target.flatten() - shadow.T @ explained
            whole += float(target.square().sum())
            total -= float(explained.square().sum())
        degrees = self.steps[0].degrees.cpu().numpy()
        weights, error = select(
            self.grams[loaded].cpu().numpy(),
            (right / self.sizes).cpu().numpy(),
            max(whole + total, 0.0),
            allowed.cpu().numpy(),
            floor=3e-6 * whole,
            # The state is centred, so a linear term needs a constant beside it, however small.
            worth=max(self.search.worth, 20 / self.rows) * np.where(degrees > 0, 1, 0.05),
            limit=self.search.most,
        )
        return self.model.tensor(weights) / self.sizes, error


def select(
    gram: np.ndarray,
    right: np.ndarray,
    total: float,
    allowed: np.ndarray,
    floor: float,
    worth: np.ndarray,
    limit: int,
) -> tuple[np.ndarray, float]:
    """Stepwise least squares on columns of length at most one: the weights and the squared error.

    Terms enter cheaply, because some help only together, and stay if they explain the share `worth`
    of the error. Of two that explain the same, the earlier is taken.
    """
    chosen: list[int] = []
    preference = allowed * (1 - 1e-7 * np.arange(len(right)))
    for share, most in ((worth / 20, limit), (worth, 0)):
        for _ in range(4 * MAX_TERMS):
            root = np.linalg.inv(np.linalg.cholesky(gram[np.ix_(chosen, chosen)]))
            inverse = root.T @ root
            fitted, across = inverse @ right[chosen], gram[:, chosen]
            error = max(total - fitted @ right[chosen], 0.0) + floor
            weights = np.zeros_like(right)
            weights[chosen] = fitted
            losses = fitted**2 / inverse.diagonal() / share[chosen]
            if chosen and losses.min() < 0.9 * error:
                del chosen[int(losses.argmin())]
                continue
            novelty = gram.diagonal() - np.square(across @ root.T).sum(1)
            gains = (right - across @ fitted) ** 2 / np.where(novelty > 1e-8, novelty, np.inf)
            best = int((gains * preference).argmax())
            if len(chosen) >= most or not gains[best] * preference[best] > share[best] * error:
                break
            chosen.append(best)
    return weights, error


def _inverse(drive: Tensor, loaded: int) -> tuple[Tensor, Tensor]:
    """Orthonormal `q` and `r`, with `r @ q.T` the pseudo-inverse of the inputs (and the one)."""
    used = torch.cat([drive[:, :-1], loaded * drive[:, -1:]], 1)
    q, values, rows = torch.linalg.svd(used, full_matrices=False)
    kept = values > 1e-6 * len(drive) ** 0.5
    return q[:, kept], rows[kept].T / values[kept]
