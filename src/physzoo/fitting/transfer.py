"""Fine-tuning: the fit of a similar rig, under a prior that the change is simple.

Other masses rescale the terms that a model has and seldom add new ones. So each tensor θ changes by

    Δ = a θ + b ∘ θ + c

a is one number, and b and c have one for each entry. All are Gaussian, and each tensor's three
variances maximise the evidence. Those that the data do not call for fall to nothing, and what
remains is a handful of unknowns. MacKay, "Bayesian Interpolation" (1992).
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from physzoo.compile.kernel import trainable
from physzoo.fitting.shooting import Shooting
from physzoo.fitting.stages import Stages
from physzoo.models.interface import Dynamics
from physzoo.numerics.normal_equations import NormalEquations

MAX_PARAMETERS = 800  # an update of the prior costs their cube
FIRST_VARIANCES = (0.1, 1e-2, 1e-3)  # of a, b and c
LEAST, MOST = 1e-10, 4.0  # bounds on the prior variance of a change in a weight
THRIFT = 1.5  # a variance grows only on this many times the evidence that chance would give it
SWEEPS, ITERATIONS = 4, 15


def can_transfer(model: Dynamics) -> bool:
    size = sum(parameter.numel() for parameter in trainable(model))
    return size <= MAX_PARAMETERS and model.scales.center.dtype == torch.float64


def transfer(stages: Stages, first_window: int) -> Shooting:
    """Fit in place, from the weights as they are."""
    change = Change(stages.model)
    for steps in sorted({min(first_window * 4**k, stages.longest) for k in range(3)}):
        stride = stages.stride(min(stages.oversampling, steps // 4))
        shooting = Transfer(stages.shooting(change.anchor, steps, 4000, stride), change)
        shooting.solve(ITERATIONS, 1e-4)
        stages.remember(shooting)
    return shooting


class Change:
    """The prior on Δ."""

    def __init__(self, model: Dynamics) -> None:
        tensors = [parameter.detach() for parameter in trainable(model) if parameter.numel()]
        self.anchor = parameters_to_vector(tensors)
        self.members = torch.block_diag(*(t.new_ones(1, t.numel()) for t in tensors))
        self.weights = self.members * self.anchor
        self.variances = self.anchor.new_tensor(FIRST_VARIANCES)[:, None].repeat(1, len(tensors))
        self._invert()

    def update(self, curvature: Tensor, pull: Tensor) -> None:
        """For the log-likelihood  pull · Δ - Δᵀ curvature Δ / 2."""
        unit, right = torch.eye(len(pull)).to(pull), torch.cat([curvature, pull[:, None]], 1)
        for _ in range(SWEEPS):
            solved = torch.linalg.solve_ex(unit + curvature @ self._covariance(), right)[0]
            seen = self._traces(solved[:, -1].outer(solved[:, -1]))
            expected = THRIFT * self._traces(solved[:, :-1]).clamp(min=1e-30)
            factors = (seen / expected).sqrt().nan_to_num(1).clamp(0.2, 5)
            self.variances = (self.variances * factors).clamp(LEAST, MOST)
        self._invert()

    def _traces(self, matrix: Tensor) -> Tensor:
        """Of `matrix` times the covariance that each variance scales, (3, tensors)."""
        common, diagonal = ((self.weights @ matrix) * self.weights).sum(1), matrix.diagonal()
        return torch.stack([common, self.weights.square() @ diagonal, self.members @ diagonal])

    def _covariance(self) -> Tensor:
        common, relative, absolute = self.variances
        each = relative @ self.weights.square() + absolute @ self.members
        return self.weights.T @ (common[:, None] * self.weights) + each.diag()

    def _invert(self) -> None:
        self.precision = torch.cholesky_inverse(torch.linalg.cholesky_ex(self._covariance())[0])


class Transfer(Shooting):
    """The windows of `plain`, with `change` in place of its prior."""

    def __init__(self, plain: Shooting, change: Change) -> None:
        settings = {"starts": plain.starts, "stride": plain.stride, "terms": plain.terms}
        super().__init__(plain.stepper, plain.batch, change.anchor, plain.free_starts, **settings)  # type: ignore[arg-type]
        self.change, self.prior = change, torch.zeros_like(change.anchor)

    def iterate(self) -> Iterator[float]:
        for gain in super().iterate():
            self.change.update(*self._likelihood)
            yield gain

    def linearised(self, point: Any) -> NormalEquations:
        data, moved = super().linearised(point), point.theta - self.anchor
        _, through, curvature = data.reduced(0.0)
        by_weight, by_start = data.parts(data.gradient)
        slope = by_weight - by_start.flatten() @ through.flatten(0, 1)
        self._likelihood = curvature, curvature @ moved - slope
        data.unit = data.curvature.diagonal().mean()  # the prior would dwarf it
        data.curvature += self.change.precision
        by_weight += self.change.precision @ moved
        return data

    def objective(self, point: Any) -> float:
        moved = point.theta - self.anchor
        return super().objective(point) + float(moved @ self.change.precision @ moved) / 2
