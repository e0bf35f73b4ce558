"""Passes PhyFilter's estimate only where it stands out from the noise of the sensors.

The noise is read from the rows that the filter takes in, so it need not be that of the fitted data.
It reaches the estimate in three ways:

    scatter    the channel's own noise, differenced, so that most of it cancels
    passed     any channel's noise, through the model's rate
    jitter     a coordinate's noise, differenced twice, if its velocity was derived from it
"""

import torch
from torch import Tensor

from physzoo.filtering.phyfilter import readout, update

SIZE = 6  # numbers kept for a channel: four sums of products, their count, and the last scatter
MEMORY = 50  # rows
FEW = 12  # rows: up to here the noise is poorly known, and the first row's has not died away
SHUT, OPEN = 3.0, 4.5  # the estimate, in deviations of its noise


class Gate:
    """For a filter that turns through `phase`, which is ω h, in a usual step."""

    def __init__(self, order: int, terms: int, phase: float) -> None:
        one = torch.ones(1, dtype=torch.float64)
        stages = update(one.new_zeros(1, order), one, phase * one)
        response = readout(update(stages, 0 * one, phase * torch.arange(100.0).double()), terms)
        response = torch.cat([one.new_zeros(2), response])
        # The share of white noise's variance that passes, as it is and differenced once and twice.
        self.gains = [float(response.diff(n).square().sum()) for n in range(3)]

    def updated(self, kept: Tensor, scatter: Tensor, passed: Tensor, jitter: Tensor) -> Tensor:
        """`kept` (..., SIZE) after a row that showed the three noises, each as a rate."""
        products = scatter.square(), scatter * kept[..., -1], passed.square(), jitter.square()
        sums = (1 - 1 / MEMORY) * kept[..., :-1]
        sums = sums + torch.stack([*products, torch.ones_like(scatter)], -1)
        return torch.cat([sums, scatter[..., None]], -1)

    def __call__(self, estimate: Tensor, kept: Tensor) -> Tensor:
        scatter, lagged, passed, jitter, count, _ = kept.unbind(-1)
        # A sensor's differenced noise has a correlation of -0.5. A smoothed slope's is positive.
        derived = (1 + 4 * lagged / torch.where(scatter > 0, scatter, 1.0)).clamp(0, 1)
        total = self.gains[0] * passed + self.gains[1] / 2 * scatter
        count = count.clamp(min=1)
        doubt = 1 + (FEW / count).square()
        # A slope is at its worst in the first rows, where it is one-sided: that is doubted twice.
        variance = doubt * (total + doubt * self.gains[2] * derived * jitter) / count
        ratio = estimate.square() / torch.where(variance > 0, variance, 1.0)
        return estimate * ((ratio - SHUT**2) / (OPEN**2 - SHUT**2)).clamp(0, 1)
