"""The nearest state that meets several constraints together, by sequential quadratic programming.

Coordinates are placed first and their velocities corrected next, as a constraint force would. What
else reads those velocities, such as an energy, is then met together with all the rest.

The derivative comes from the optimality conditions at the solution, not from the iterations. The
solution is local: from far outside a set that is not convex, a nearer one may exist.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from physzoo.compile.kernel import Eager, compiled
from physzoo.constraints.constraint import Contact, Metric, Pointwise
from physzoo.constraints.impacts import impact
from physzoo.numerics.jacobian import jacobian
from physzoo.numerics.quadratic import RIDGE, multipliers

FLAT_ITERATIONS = 4  # a small move is found without the constraints' curvature
ITERATIONS = 40  # towards the nearest point; the later ones seek any that is allowed
RESTORING_ITERATIONS = 20  # after those, any state that meets the constraints will do
STEP_TOLERANCE = 1e-9  # of the channels' spread
TOLERANCE = 1e-8  # in a constraint's own unit, beyond rounding
NUDGE = 1e-4  # of a spread, for differences


class Solver:
    """Its rows are each constraint's value, then the rate of each that has velocities."""

    def __init__(self, constraints: Sequence[Pointwise], space: Metric) -> None:
        constraints = [*constraints, *(extra for c in constraints for extra in c.implied())]
        self.constraints, self.space = constraints, space
        self.places = [i for i, c in enumerate(constraints) if c.partners(space)]
        self.joints = [constraints[i] for i in self.places]
        self.equal = np.array([c.equal for c in self.constraints + self.joints])
        self.columns = sorted(
            {i for c in constraints for i in c.columns(space) + c.partners(space)}
        )
        rates = {i for joint in self.joints for i in joint.partners(space)}
        early = [rates.isdisjoint(c.columns(space)) for c in constraints]
        self.first = np.array(early + [False] * len(self.joints))
        self.is_rough = any(isinstance(c, Contact) and c.friction for c in self.joints)
        # Divided by `reach`, distance is Euclidean.
        self.reach = space.weights[self.columns] ** -0.5

    def __call__(self, x: Tensor, before: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The projected `x` (batch, channels); whether it is feasible; whether the solve ended."""
        finite = (x.isfinite() & before.isfinite()).all(1)
        if not finite.any():  # this branch also stops a tracer, which cannot follow NumPy
            return x, finite, finite
        count = len(self.constraints)
        enabled = np.tile(self.first, (len(x), 1))
        x, values, feasible, converged = self._nearest(x, before, enabled)
        touching = (values[:, self.places] < TOLERANCE) | self.equal[count:]
        enabled[:, :count], enabled[:, count:] = True, touching
        hits = (touching & (self.equal[count:] | (values[:, count:] < 0))).any()
        if hits:
            x = impact(x, torch.from_numpy(touching).to(x.device), self.joints, self.space)
        if not self.first[:count].all() or (hits and self.is_rough):
            x, _, feasible, again = self._nearest(x, before, enabled)
            converged &= again
        return x, torch.from_numpy(feasible).to(finite), torch.from_numpy(converged).to(finite)

    def _nearest(
        self, x: Tensor, before: Tensor, enabled: np.ndarray
    ) -> tuple[Tensor, np.ndarray, np.ndarray, np.ndarray]:
        given = torch.cat([x, before], 1)
        start = given.detach().cpu().numpy()
        with np.errstate(all="ignore"):
            found, forces, converged = self._iterate(start, enabled)
            values, slopes = self._linearised(found)
            excess = np.where(self.equal, np.abs(values), -values) * enabled
            rounding = 1e-13 * np.nan_to_num(np.abs(slopes * found[:, None])).sum(2)
            feasible = (excess <= TOLERANCE + rounding).all(1)
            change = given.new_tensor(found - start)[:, self.columns]
            if given.requires_grad and torch.is_grad_enabled():
                derivative = np.zeros((len(x), len(self.columns), given.shape[1]))
                parts = found[feasible], slopes[feasible], forces[feasible], enabled[feasible]
                derivative[feasible] = np.nan_to_num(self._derivative(*parts))
                nothing = (given - given.detach()).nan_to_num()
                followed = (given.new_tensor(derivative) @ nothing[..., None])[..., 0]
                change = change + followed - nothing[:, self.columns]
        return x + self.space.placed(change, self.columns), values, feasible, converged

    def _iterate(self, start: np.ndarray, enabled: np.ndarray) -> tuple[np.ndarray, ...]:
        """The points found, the multiplier of each row, and whether each search came to rest."""
        points, forces = start.copy(), np.zeros(enabled.shape)
        converged, columns = np.zeros(len(start), bool), self.columns
        left = np.flatnonzero(np.isfinite(start).all(1))
        for iteration in range(ITERATIONS + RESTORING_ITERATIONS):
            here, on = points[left], enabled[left]
            values, slopes = self._linearised(here)
            slopes = np.nan_to_num(slopes[..., columns]) * self.reach * on[..., None]
            step = (start[left] - here)[:, columns] / self.reach * (iteration < ITERATIONS)
            ways = slopes
            if FLAT_ITERATIONS <= iteration < ITERATIONS:
                roots, axes = np.linalg.eigh(self._curvature(here, forces[left]))
                inverse = axes / np.clip(np.abs(roots), 0.02, 1e8)[:, None] @ axes.mT
                step, ways = (inverse @ step[..., None])[..., 0], slopes @ inverse
            gram = ways @ slopes.mT
            sizes = np.sqrt(np.abs(gram.diagonal(0, 1, 2)))
            usable = (sizes > 0) & np.isfinite(values)
            sizes = np.where(usable, sizes, np.inf)
            reached = np.where(usable, values + (slopes @ step[..., None])[..., 0], 0.0)
            gram = gram / sizes[..., None] / sizes[:, None]
            found = multipliers(gram, reached / sizes, self.equal)[0]
            step = (step + ((found / sizes)[:, None] @ ways)[:, 0]) * self.reach
            # Where the linearised constraints contradict each other, the multipliers mean nothing.
            is_sound = np.abs(found).max(1) <= 1e6 * np.abs(reached / sizes).max(1)
            forces[left] = found / sizes * is_sound[:, None]
            points[left[:, None], columns] += np.nan_to_num(step, posinf=0, neginf=0)
            rounding = 1e-14 * np.abs(here[:, columns])
            resting = (
                np.abs(step) <= STEP_TOLERANCE * self.space.spread[self.columns] + rounding
            ).all(1)
            converged[left] = resting & (iteration < ITERATIONS)
            left = left[~resting]
            if not len(left):
                break
        return points, forces, converged

    def _curvature(self, points: np.ndarray, forces: np.ndarray) -> np.ndarray:
        """The Hessian of the Lagrangian, (batch, columns, columns)."""
        size, steps = len(self.columns), NUDGE * self.space.spread[self.columns]

        def pulls(shifts: np.ndarray) -> np.ndarray:
            around = points[:, None] + shifts @ np.eye(points.shape[1])[self.columns]
            slopes = np.nan_to_num(self._slopes(around.reshape(-1, points.shape[1])))
            slopes = slopes.reshape(*around.shape[:2], *slopes.shape[1:])[..., self.columns]
            return np.einsum("br,bnrc->bnc", forces, slopes)

        bends = jacobian(pulls, 0 * steps, steps, central=True)[1] * np.outer(
            self.reach, self.reach
        )
        return np.eye(size) - np.nan_to_num((bends + bends.mT) / 2, posinf=0, neginf=0)

    def _derivative(
        self, points: np.ndarray, slopes: np.ndarray, forces: np.ndarray, enabled: np.ndarray
    ) -> np.ndarray:
        """Of the solution's columns by the state given and the state before it."""
        size, rows, channels = len(self.columns), len(self.equal), self.space.system.size
        active = (forces != 0) | (self.equal & enabled)
        sizes = np.linalg.norm(slopes[..., self.columns] * self.reach, axis=2, keepdims=True)
        slopes = np.nan_to_num(slopes / sizes, posinf=0, neginf=0) * active[..., None]
        normals = slopes[..., self.columns] * self.reach
        corner = -np.eye(rows) * np.where(active, RIDGE, 1.0)[..., None]
        matrix = np.block([[self._curvature(points, forces), normals.mT], [normals, corner]])
        right = np.zeros((len(points), size + rows, points.shape[1]))
        right[:, np.arange(size), self.columns] = 1 / self.reach
        right[:, size:, channels:] = -slopes[..., channels:]
        solved = torch.linalg.solve_ex(torch.from_numpy(matrix), torch.from_numpy(right))[0]
        return solved.numpy()[:, :size] * self.reach[:, None]

    def _linearised(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with torch.no_grad():
            return self._kernel(torch.from_numpy(points)).numpy(), self._slopes(points)

    def _slopes(self, points: np.ndarray) -> np.ndarray:
        if not len(points):
            return np.zeros((0, len(self.equal), points.shape[1]))
        return self._kernel.jacobian(torch.from_numpy(points), points.shape[1]).numpy()

    def _rows(self, points: Tensor) -> Tensor:
        x, before = points.chunk(2, 1)
        values = [c.value(x, before, self.space) for c in self.constraints]
        rates = [(c.rate_gradient(x, self.space) * x).sum(1) for c in self.joints]
        return torch.stack(values + rates, 1)

    @cached_property
    def _kernel(self) -> Eager:
        return compiled(self._rows, torch.from_numpy(np.tile(self.space.spread, (1, 2))))
