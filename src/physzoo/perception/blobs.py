"""The look of a machine: coloured Gaussian blobs, of which its pixels are a sample.

Myronenko and Song, "Point Set Registration: Coherent Point Drift" (2010).
"""

import torch
from torch import Tensor, nn

from physzoo.perception.foreground import Cloud, squared_distances

BLOBS = 24
SHARPEST = 0.55  # pixels: a narrower blob would stick to the grid
STRAY = -9.0  # the logarithm of the density of pixels that belong to no blob


class Blobs(nn.Module):
    """Places are in units of `unit` pixels."""

    def __init__(self, unit: float) -> None:
        super().__init__()
        self.unit = unit
        self.sizes, self.shares = nn.Parameter(torch.zeros(BLOBS)), nn.Parameter(torch.zeros(BLOBS))
        self.colours = nn.Parameter(torch.zeros(BLOBS, 3))
        self.tolerance = nn.Parameter(torch.tensor(-1.0))  # the logarithm of a colour's deviation

    def variances(self, blur: Tensor | float = 0.0) -> Tensor:
        """(BLOBS,), with the variance `blur` added."""
        return (2 * (2 * self.sizes).exp() + SHARPEST**2) / self.unit**2 + blur

    def densities(self, cloud: Cloud, centres: Tensor, blur: Tensor | float = 0.0) -> Tensor:
        """Return logarithms (batch, points, BLOBS + 1). The last is that of being stray."""
        variances, hue = self.variances(blur), (2 * self.tolerance).exp() + 0.04
        colours = self.colours[None]
        misses = squared_distances(cloud.places, centres) / variances
        misses = misses + squared_distances(cloud.colours, colours) / hue
        logs = self.shares.log_softmax(0) - variances.log() - 1.5 * hue.log() - misses / 2
        return torch.cat([logs.clamp(min=-60), torch.full_like(logs[..., :1], STRAY)], 2)

    def misfit(self, cloud: Cloud, centres: Tensor, blur: Tensor | float = 0.0) -> Tensor:
        """Return the mean negative log-likelihood of a pixel, (batch,)."""
        logs = self.densities(cloud, centres, blur).logsumexp(2)
        return -(logs * cloud.weights).sum(1) / (cloud.weights.sum(1) + 1e-3)
