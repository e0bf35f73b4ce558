"""The broad shape of a reward: a sum of terms, times the exponential of another.

Most rewards are sums or products of a simple function of each channel. This form carries them from
the first few episodes to states that were never seen, which a network alone does not.
"""

import torch
from torch import Tensor, nn

ROWS, ITERATIONS = 2000, 40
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
        """Levenberg-Marquardt on n log(mean squared error) + Σ log(1 + weight²).

        That prior lets a sharp reward take one large weight, where |weights|² would spread it over
        whatever the policy happened to do there. `leeway` scales errors.
        """
        if len(self.weights) > MOST_TERMS:
            return
        rows = torch.cat(
            [
                torch.randperm(len(targets))[:ROWS].to(targets.device),
                targets.topk(min(50, len(targets))).indices,
            ]
        )
        terms = self._terms(features[rows], actions[rows]).double()
        targets, gains = targets[rows].double(), 1 / leeway[rows].double()
        worth = len(rows) / 20  # neighbouring steps are far from independent

        def cost(weights: Tensor) -> Tensor:
            errors = (_combined(terms, weights)[0] - targets) * gains
            return worth * (errors.square().mean() + 1e-10).log() + weights.square().log1p().sum()

        weights, damping = torch.zeros_like(self.weights, dtype=torch.float64), 1e-2
        for _ in range(ITERATIONS):
            values, factors = _combined(terms, weights)
            errors, slopes = (values - targets) * gains, torch.stack([factors, values], 1)
            jacobian = (terms[..., None] * (slopes * gains[:, None])[:, None]).flatten(1)
            precision = worth / (errors.square().sum() + 1e-10 * len(rows))
            curvature = precision * jacobian.T @ jacobian
            prior = 1 / (1 + weights.flatten().square())
            gradient = precision * jacobian.T @ errors + prior * weights.flatten()
            for _ in range(8):
                damped = curvature + torch.diag(prior + damping * curvature.diagonal())
                trial = weights - torch.linalg.solve_ex(damped, gradient)[0].view_as(weights)
                if cost(trial) < cost(weights):
                    weights, damping = trial, damping / 5
                    break
                damping *= 8
        self.weights.copy_(weights)

    def _terms(self, features: Tensor, actions: Tensor) -> Tensor:
        circular = features[:, : self.circular]
        straight = torch.cat([features[:, self.circular :][:, : self.straight] / 2, actions], 1)
        return torch.cat(
            [torch.ones_like(actions[:, :1]), circular, straight, straight * straight], 1
        )


def _combined(terms: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    total, exponent = (terms @ weights).unbind(1)
    factor = exponent.clamp(max=10).exp()
    return total * factor, factor
