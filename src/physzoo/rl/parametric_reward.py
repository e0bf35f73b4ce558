"""The broad shape of a reward: a sum of terms, times the exponential of another.

Most rewards are sums or products of a simple function of each channel. This form carries them from
the first few episodes to states that were never seen, which a network alone does not.
"""

from itertools import islice

import torch
from torch import Tensor, nn

from physzoo.numerics.least_squares import LeastSquares, LevenbergMarquardt
from physzoo.numerics.matrices import gram
from physzoo.numerics.normal_equations import NormalEquations

ROWS, ITERATIONS = 2000, 40
BEST_ROWS = 50  # are always among those fitted, since a sparse reward has few
PERSISTENCE = 20  # neighbouring steps that are worth one independent one
MOST_TERMS = 400  # with more, the network is left to itself


class ParametricReward(nn.Module):
    """Features begin with `circular` cosines and sines, then `straight` other channels."""

    weights: Tensor  # (terms, 2): of the sum, and of the exponent

    def __init__(self, circular: int, straight: int, actions: int) -> None:
        super().__init__()
        self.circular, self.straight = circular, straight
        self.register_buffer("weights", torch.zeros(1 + circular + 2 * (straight + actions), 2))

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        return _combined(self._terms(features, actions), self.weights)[0]

    def fit(self, features: Tensor, actions: Tensor, targets: Tensor, leeway: Tensor) -> None:
        """`leeway` scales the errors."""
        if len(self.weights) > MOST_TERMS:
            return
        drawn = torch.randperm(len(targets))[:ROWS].to(targets.device)
        rows = torch.cat([drawn, targets.topk(min(BEST_ROWS, len(targets))).indices])
        terms, weights = self._terms(features[rows], actions[rows]), 0 * self.weights.double()
        problem = _Posterior(terms.double(), targets[rows].double(), 1 / leeway[rows].double())
        for better, _ in islice(LevenbergMarquardt(1e-2).steps(problem, weights), ITERATIONS):
            weights = better
        self.weights.copy_(weights)

    def _terms(self, features: Tensor, actions: Tensor) -> Tensor:
        circular = features[:, : self.circular]
        straight = torch.cat([features[:, self.circular :][:, : self.straight] / 2, actions], 1)
        return torch.cat(
            [torch.ones_like(actions[:, :1]), circular, straight, straight * straight], 1
        )


class _Posterior(LeastSquares[Tensor]):
    """Half of n log(mean squared error) + Σ log(1 + weight²).

    That prior lets a sharp reward take one large weight, where |weights|² would spread it over
    whatever the policy happened to do there.
    """

    def __init__(self, terms: Tensor, targets: Tensor, gains: Tensor) -> None:
        self.terms, self.targets, self.gains = terms, targets, gains

    def objective(self, point: Tensor) -> float:
        errors = (_combined(self.terms, point)[0] - self.targets) * self.gains
        misfit = len(errors) / PERSISTENCE * (errors.square().mean() + 1e-10).log()
        return float(misfit + point.square().log1p().sum()) / 2

    def linearised(self, point: Tensor) -> NormalEquations:
        values, factors = _combined(self.terms, point)
        errors, slopes = (values - self.targets) * self.gains, torch.stack([factors, values], 1)
        rows = (self.terms[..., None] * (slopes * self.gains[:, None])[:, None]).flatten(1)
        precision = 1 / PERSISTENCE / (errors.square().mean() + 1e-10)
        curvature, prior = precision * gram(rows), 1 / (1 + point.flatten().square())
        gradient = precision * errors @ rows + prior * point.flatten()
        return NormalEquations(curvature + torch.diag(prior), gradient, unit=curvature.diagonal())

    def moved(self, point: Tensor, step: Tensor) -> Tensor:
        return point + step.view_as(point)


def _combined(terms: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    total, exponent = (terms @ weights).unbind(1)
    factor = exponent.clamp(max=10).exp()
    return total * factor, factor
