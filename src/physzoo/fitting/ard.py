"""How hard each parameter is held to its anchor: only what the data insist on may move.

MacKay, "Bayesian Interpolation" (1992). A term that the rig lacks falls to zero, so it cannot spoil
predictions outside the data. Errors that persist from row to row are weaker evidence than their
number suggests, and the prior is stronger by as much.
"""

import torch
from torch import Tensor

from physzoo.fitting.shooting import Shooting

DOUBT = 0.03  # how much evidence a parameter is lent, so that one that has fallen can rise again
SMALLEST = 0.1  # deviation of the prior of a parameter that the data say nothing about
MOST_PERSISTENT = 10.0  # rows; a poor fit must not make the prior so strong that it stays poor


class ARDPrior:
    """`strength` multiplies the whole prior. It is chosen on held-out runs."""

    def __init__(self, anchor: Tensor) -> None:
        self.anchor, self.each = anchor, torch.ones_like(anchor)
        self.strength, self.persistence = 1.0, 1.0

    @property
    def precision(self) -> Tensor:
        return self.strength * self.persistence * self.each

    def resume(self, weights: Tensor, strength: float) -> None:
        """For weights that were fitted under such a prior."""
        self.strength, self.each = strength, 1 / ((weights - self.anchor).square() + SMALLEST**2)

    def update(self, shooting: Shooting, weights: Tensor) -> None:
        determined = (1 - shooting.prior * shooting.equations.variances()).nan_to_num(1).clamp(0, 1)
        self.each = (determined + DOUBT) / ((weights - self.anchor).square() + DOUBT * SMALLEST**2)
        self.persistence = min(persistence(shooting), MOST_PERSISTENT)
        shooting.prior = self.precision


def persistence(shooting: Shooting) -> float:
    """How many successive errors are worth one independent one."""
    errors = shooting.misses[:, 1:].clamp(-3 * shooting.error, 3 * shooting.error)
    products = (errors[:, 1:] * errors[:, :-1]).sum((0, 1))
    correlation = (products / (errors.square().sum((0, 1)) + 1e-30)).clamp(0, 0.999)
    rows = ((1 + correlation) / (1 - correlation)).clamp(max=max(errors.shape[1] / 2, 1))
    return float(shooting.counts.sum() / (shooting.counts / rows).sum())
