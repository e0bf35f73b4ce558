"""Nonlinear least squares by Levenberg-Marquardt, over any kind of normal equations.

SciPy's `least_squares` takes one dense or sparse Jacobian. It can neither eliminate each window's
first state, nor reweight between steps, nor solve a batch; on a PINN's 700 weights its SVD also
costs several times our Cholesky factor. After Transtrum and Sethna, "Improvements to the
Levenberg-Marquardt algorithm for nonlinear least-squares minimization" (2012).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from physzoo.budget import is_spent
from physzoo.numerics.matrices import gram
from physzoo.numerics.normal_equations import NormalEquations

TRIES = 12  # of a larger damping, before a point counts as the minimum
LEAST_DAMPING = 1e-14  # below which it is lost in the rounding of the curvature
FACTORS = np.array([5, 1.5, 0.5, 0.2])  # of the damping, by how well a step kept its promise

Point = TypeVar("Point")


class Equations(Protocol):
    """Normal equations: dense, with a Schur complement, or banded. Steps can be added."""

    gradient: Any

    def solver(self, damping: Any) -> Callable[[Any], Any]:
        """Return the map from a gradient to the damped Newton step against it."""

    def promised(self, step: Any) -> Any:
        """Return the fall of the objective along `step`, if the residuals were linear."""


class LeastSquares(ABC, Generic[Point]):
    """One problem, or a batch of them whose objective is an array."""

    negligible = 0.0  # a fall of the objective that is not worth another try

    @abstractmethod
    def linearised(self, point: Point) -> Equations:
        """Return the normal equations at `point`. Weights may change here, and only here."""

    @abstractmethod
    def objective(self, point: Point) -> Any: ...

    @abstractmethod
    def moved(self, point: Point, step: Any) -> Point: ...

    def correction(
        self, point: Point, step: Any, reached: Point, solve: Callable[[Any], Any]
    ) -> Any | None:
        """Return a further step against what `step` did beyond the Jacobian, if that is known."""
        return None

    def chosen(self, is_better: np.ndarray, trial: Point, point: Point) -> Point:
        """Return `trial` for the problems where it is better, and `point` for the others."""
        return trial if is_better.all() else point


class LevenbergMarquardt:
    """The damping carries over from step to step. At zero it is Gauss-Newton: every step is taken,
    and its gain is the one that it promised."""

    def __init__(self, damping: float | np.ndarray = 1e-3) -> None:
        self.damping = np.asarray(damping)

    def step(self, problem: LeastSquares[Point], point: Point) -> tuple[Point, Any]:
        """Return a better point and the fall of the objective, or the same point and no fall."""
        equations, before = problem.linearised(point), problem.objective(point)
        for _ in range(TRIES):
            solve = equations.solver(self.damping)
            step = solve(equations.gradient)
            trial = problem.moved(point, step)
            promised = equations.promised(step)
            if not self.damping.any():
                return trial, promised
            gain = np.asarray(before - problem.objective(trial))
            is_curved = not (gain >= 0.75 * promised).all()
            if is_curved and (bend := problem.correction(point, step, trial, solve)) is not None:
                bent = problem.moved(point, step + bend)
                further = np.asarray(before - problem.objective(bent))
                is_better = (further > gain) | np.isnan(gain)
                trial, gain = problem.chosen(is_better, bent, trial), np.fmax(gain, further)
            factor = FACTORS[(gain > 0) * (1 + (gain > 0.25 * promised) + (gain > 0.6 * promised))]
            self.damping = (self.damping * factor).clip(LEAST_DAMPING, 1 / LEAST_DAMPING)
            if (gain > 0).any() or np.all(promised < problem.negligible):
                break
        return problem.chosen(gain > 0, trial, point), np.fmax(gain, 0)

    def steps(self, problem: LeastSquares[Point], point: Point) -> Iterator[tuple[Point, Any]]:
        """Yield each better point with its gain, for as long as there is one, and time."""
        while not is_spent():
            point, gain = self.step(problem, point)
            if not np.any(gain):
                return
            yield point, gain


class Evaluated(NamedTuple):
    weights: Tensor
    residuals: Tensor


class SumOfSquares(LeastSquares[Evaluated]):
    """Half the sum of the squared `residuals(weights)`, whose derivative is `jacobian(weights)`."""

    def __init__(
        self, residuals: Callable[[Tensor], Tensor], jacobian: Callable[[Tensor], Tensor]
    ) -> None:
        self.residuals, self.jacobian = residuals, jacobian

    def at(self, weights: Tensor) -> Evaluated:
        return Evaluated(weights, self.residuals(weights))

    def linearised(self, point: Evaluated) -> Equations:
        self._rows = self.jacobian(point.weights)
        return NormalEquations(gram(self._rows), point.residuals @ self._rows)

    def objective(self, point: Evaluated) -> float:
        return float(point.residuals @ point.residuals) / 2

    def moved(self, point: Evaluated, step: Tensor) -> Evaluated:
        return self.at(point.weights + step)

    def correction(
        self, point: Evaluated, step: Tensor, reached: Evaluated, solve: Callable[[Tensor], Tensor]
    ) -> Tensor | None:
        unforeseen = reached.residuals - torch.addmv(point.residuals, self._rows, step)
        bend = solve(unforeseen @ self._rows)
        return bend if bend.norm() < step.norm() else None
