"""A bonus for going where the data have not decided what happens, or what it earns."""

import math

import torch
from torch import Tensor, nn

UNITS, MEMBERS = 128, 16
REACH = 1.0  # the distance between features over which one visit teaches little of the other


class ExplorationBonus(nn.Module):
    """The disagreement of random functions that are all fitted to the visited states.

    They are linear in random cosines, so one solve fits them all. Osband et al., "Randomized Prior
    Functions for Deep Reinforcement Learning" (2018).
    """

    weight: Tensor  # of the bonus, in spans of reward
    waves: Tensor
    phases: Tensor
    priors: Tensor
    members: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.tensor(0.0))
        self.register_buffer("waves", torch.randn(features, UNITS) / REACH)
        self.register_buffer("phases", math.tau * torch.rand(UNITS))
        self.register_buffer("priors", torch.randn(UNITS, MEMBERS) * (2 / UNITS) ** 0.5)
        self.register_buffer("members", self.priors.clone())

    def forward(self, features: Tensor) -> Tensor:
        """(...,), from 0 where there are data to about 1 far from them."""
        return ((self._units(features) @ self.members).square().mean(-1) + 1e-8).sqrt()

    def fit(self, features: Tensor) -> None:
        units = self._units(features).double()
        precision = units.T @ units * (2 / UNITS) + torch.eye(UNITS).to(units)
        members = torch.linalg.cholesky(precision).mT
        members = torch.linalg.solve_triangular(members, self.priors.double(), upper=True)
        # However many data there are, the least known states keep a bonus near 1.
        spread = (members.square().mean(1).sum() / 2).sqrt()
        self.members.copy_(members / spread)

    def _units(self, features: Tensor) -> Tensor:
        # Bounded, or running away would be new for ever.
        return (features.tanh() @ self.waves + self.phases).cos()
