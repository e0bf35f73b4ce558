"""The small networks of an agent."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from physzoo.numerics.soap import regress

UPDATES, BATCH, RATE = 150, 256, 5e-3  # of an imitation


class Head(nn.Module):
    """Two smooth hidden layers. Its output starts near zero."""

    def __init__(self, inputs: int, outputs: int, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(inputs, width), nn.Linear(width, width)
        self.last = nn.Linear(width, outputs)
        with torch.no_grad():
            for layer in (self.first, self.second):
                nn.init.orthogonal_(layer.weight, max(2, width / layer.in_features) ** 0.5)
            self.last.weight.mul_(0.1)
            self.last.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        x = silu(linear(x, self.first.weight, self.first.bias))
        x = silu(linear(x, self.second.weight, self.second.bias))
        return linear(x, self.last.weight, self.last.bias)


class Primitive(nn.Module):
    """A movement primitive: each phase has an action and feedback gains, and they blend in time.

    The last `phases` inputs are the phases' weights.
    """

    def __init__(self, inputs: int, outputs: int, phases: int) -> None:
        super().__init__()
        self.phases = phases
        self.gains = nn.Linear((inputs - phases + 1) * phases, outputs)
        nn.init.zeros_(self.gains.weight)

    def forward(self, x: Tensor) -> Tensor:
        seen, weights = x[..., : -self.phases], x[..., -self.phases :]
        terms = (seen[..., None] * weights[..., None, :]).flatten(-2)
        return self.gains(torch.cat([terms, weights], -1))


def imitate(network: nn.Module, inputs: Tensor, targets: Tensor) -> None:
    def loss() -> Tensor:
        rows = torch.randint(len(inputs), (BATCH,))
        return (network(inputs[rows]) - targets[rows]).square().mean().sqrt()

    if targets.any():
        regress(network, loss, UPDATES, RATE)
