"""A small network that finds keypoints in a cloud of pixels.

It sees only distances, so it turns and shifts with the picture about the hub. It thus finds a pole
that stands upright, though it has only seen it hang.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from physzoo.perception.foreground import FEATURES, Cloud, squared_distances

KEYPOINTS, WIDTH, ROUNDS = 8, 40, 3  # small enough to learn in a few seconds


class Keypoints(nn.Module):
    """A keypoint is a weighted mean of the pixels. Each round is shown those of the one before."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(FEATURES, WIDTH)
        shown = [1] + [KEYPOINTS] * (ROUNDS - 1)
        self.layers = nn.ModuleList(nn.Linear(WIDTH + count + 1, WIDTH) for count in shown)
        self.heads = nn.ModuleList(nn.Linear(WIDTH, KEYPOINTS) for _ in shown)

    def forward(self, cloud: Cloud, hub: Tensor) -> Tensor:
        """Return places (batch, KEYPOINTS, 2)."""
        places, prior = cloud.places, (cloud.weights + 1e-9).log()[..., None]
        hidden, points = silu(self.first(cloud.features)), prior.softmax(1).transpose(1, 2) @ places
        for layer, head in zip(self.layers, self.heads):
            shown = torch.cat([points, hub.expand_as(points[:, :1])], 1)
            distances = (squared_distances(places, shown) + 0.03).sqrt() - 1.5
            hidden = hidden + silu(layer(torch.cat([hidden, distances], 2)))
            points = (head(hidden) + prior).transpose(1, 2).softmax(2) @ places
        return points
