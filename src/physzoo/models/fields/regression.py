"""Sparse regression of a field's rate of change on the terms of a sparse PDE.

The terms are averaged over the two ends of each step. That is only second-order accurate, so the
target is the present terms' own value plus what the integrator misses: repeated, this converges to
the weights that are exact for whole steps. The loads are eliminated site by site.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from physzoo.data.windows import Windows
from physzoo.dynamics.state import per_sample
from physzoo.models.fields.step import FieldStep
from physzoo.models.windows_loss import evenly
from physzoo.numerics.matrices import array
from physzoo.sparse.subsets import Subsets
from physzoo.sparse.weak_form import WeakForm

ENTRIES = 2_500_000  # of the table of terms, over all domains
WORTH_A_LOAD = 0.05  # the share of the squared error that a source at every site must explain
MAX_TERMS = 24  # for one channel
STRETCH = 8  # steps that are taken in succession, so that they can be averaged
DEPENDENT = 1e-10  # what is left of a unit column that the loads or the other terms make up
EVIDENCE, BEAM = 100, 4  # the scale of the scores of subsets, and how many the search carries along


class Smoothing(NamedTuple):
    level: int  # of smoothing over the sites
    length: int  # steps under the weak form's bump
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

    def residuals(self) -> Tensor:
        """The rate of change that the terms do not account for."""
        return self.rate(self.advanced(self.before, self.model.facts["parts"]))

    def unexplained(self) -> Tensor:
        """The rate of change that the whole model does not account for."""
        model, scales, states = self.model, self.model.scales, []
        size = max(1, 100_000 // model.free.numel())
        for z, drive, h in zip(*(part.split(size) for part in (self.before, self.drive, self.h))):
            state = model.initial(z * scales.spread + scales.center)
            u, dt = drive[:, :-1] * scales.input_spread, h * model.facts["step"]
            states.append(model.scaled(model.step(state, u, dt).x))
        return self.rate(torch.cat(states)).nan_to_num(0, 0, 0)

    def averaging(self, length: int) -> Any:
        """Return the sparse matrix of the weak form over these steps."""
        dt = np.full(self.rows[-1] + 1, np.inf)
        dt[self.rows] = array(self.h)
        longest = np.bincount(self.rows - np.arange(len(self.rows))).max()
        return WeakForm(dt, min(length, longest)).matrix[:, self.rows]

    def is_noise(self) -> bool:
        """Whether what the model misses in one step tends to be undone in the next."""
        rest, follows = self.unexplained(), torch.as_tensor(np.diff(self.rows) == 1)
        return bool(
            (rest[1:] * rest[:-1])[follows].sum() < -0.25 * rest[1:][follows].square().sum()
        )

    def is_linear(self) -> Tensor:
        """Return which terms are constant or linear in the state."""
        z = self.before[:1]
        low, middle, high = self.model.space.columns(torch.cat([0 * z, z, 2 * z])).flatten(1, -2)
        return (low - 2 * middle + high).norm(dim=0) <= 1e-9 * high.norm(dim=0)

    def columns(self) -> Tensor:
        return (self.model.space.columns(self.before) + self.model.space.columns(self.after)) / 2


class Regression:
    """Over one or more domains, whose models share `weights` and have `loads` of their own."""

    def __init__(
        self, steps: Sequence[Steps], columns: Sequence[Tensor], search: Smoothing, allowed: Tensor
    ) -> None:
        self.steps, self.columns, self.search, self.allowed = steps, columns, search, allowed
        self.model = steps[0].model
        self.averages = {part: part.averaging(search.length) for part in steps}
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

    def propose(self, residuals: Sequence[Tensor]) -> None:
        """Set the weights and loads that would explain `missed` too."""
        model, targets = self.model, []
        for part, table, rest in zip(self.steps, self.columns, residuals):
            force = torch.tensordot(part.drive, part.model.loads, 1)
            targets.append((table @ model.weights + force + rest) * part.model.free)
        smoothed = [self._smoothed(part, target) for part, target in zip(self.steps, targets)]
        chance = 3 * self.search.length * len(self.steps) / sum(len(part.h) for part in self.steps)
        for channel, allowed in enumerate(self.allowed.T):
            wanted = [target[..., channel] for target in smoothed]
            fits = [self._solve(wanted, allowed, loaded) for loaded in range(1 + int(allowed[0]))]
            helps = fits[-1][1] < fits[0][1] * (1 - WORTH_A_LOAD - chance)
            loaded = int(helps)
            model.weights[:, channel] = weights = fits[loaded][0]
            for part, table, target, (q, r) in zip(
                self.steps, self.columns, targets, self.inverses[loaded]
            ):
                rest = self._averaged(part, target[..., channel] - table @ weights)
                loads = torch.tensordot(r @ q.T, rest, 1)
                part.model.loads[..., channel] = loads * part.model.free[..., channel]

    def _smoothed(self, part: Steps, field: Tensor) -> Tensor:
        free = part.model.free
        moving = free.flatten(0, -2).any(0)
        field = field * free[..., moving].prod(-1, keepdim=True)
        if self.search.level:
            field = part.model.space.smooth(field, self.search.level)
        return self._averaged(part, field).flatten(1, -2)

    def _averaged(self, part: Steps, values: Tensor) -> Tensor:
        if self.search.length == 1:
            return values
        averages = self.averages[part] @ array(values.flatten(1))
        return self.model.tensor(averages).view(len(averages), *values.shape[1:])

    def _solve(self, wanted: list[Tensor], allowed: Tensor, loaded: int) -> tuple[Tensor, float]:
        right, total, whole = torch.zeros_like(self.sizes), 0.0, 0.0
        for target, table, shadow, (q, _) in zip(
            wanted, self.smoothed, self.shadows[loaded], self.inverses[loaded]
        ):
            explained = (q.T @ target).flatten()
            right += table.flatten(0, 1).T @ target.flatten() - shadow.T @ explained
            whole += float(target.square().sum())
            total -= float(explained.square().sum())
        gram, weights = array(self.grams[loaded]), torch.zeros_like(right)
        offered = np.flatnonzero(allowed.cpu().numpy() & (gram.diagonal() > DEPENDENT))
        # A square root of the normal equations stands in for the table of all sites.
        root = np.linalg.cholesky(gram[offered][:, offered] + DEPENDENT * np.eye(len(offered)))
        aim = np.linalg.solve(root, array(right / self.sizes)[offered])
        rest = max(whole + total - aim @ aim, 0) + 3e-6 * whole
        # The state is centred, so a linear term needs a constant beside it, however small.
        worth = max(self.search.worth, 20 / self.rows) * np.where(offered, 1, 0.05)
        # Of two terms that explain the same, the simpler comes first.
        costs = EVIDENCE * worth * (1 + 1e-4 * offered) * self.model.space.prices()[offered]
        chosen = list(Subsets(root.T, aim, costs, EVIDENCE, rest).best(self.search.most, BEAM))
        values = np.linalg.lstsq(root.T[:, chosen], aim)[0]
        weights[offered[chosen]] = self.model.tensor(values)
        return weights / self.sizes, rest + np.sum((aim - root.T[:, chosen] @ values) ** 2)


def _inverse(drive: Tensor, loaded: int) -> tuple[Tensor, Tensor]:
    """Orthonormal `q` and `r`, with `r @ q.T` the pseudo-inverse of the inputs (and the one)."""
    used = torch.cat([drive[:, :-1], loaded * drive[:, -1:]], 1)
    q, values, rows = torch.linalg.svd(used, full_matrices=False)
    kept = values > 1e-6 * len(drive) ** 0.5
    return q[:, kept], rows[kept].T / values[kept]
