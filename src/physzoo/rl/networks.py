"""The small networks of an agent, and their optimiser."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu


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


class Adam(nn.Module):
    """Adam on one flat vector, with clipping. A gradient that is not finite is passed over.

    torch's own imports its compiler, which takes over a second, and keeps its moments outside
    `state_dict`, where a checkpoint would miss them.
    """

    moments: Tensor
    count: Tensor

    def __init__(self, parameters: Iterable[nn.Parameter], betas: tuple[float, float]) -> None:
        super().__init__()
        self.tuned, self.betas = list(parameters), betas
        self.sizes = [parameter.numel() for parameter in self.tuned]
        self.register_buffer("moments", self.tuned[0].new_zeros(2, sum(self.sizes)))
        self.register_buffer("count", torch.tensor(0))

    def descend(self, loss: Tensor, rate: float) -> None:
        parts = torch.autograd.grad(loss, self.tuned, materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in parts])
        norm = float(gradient.norm())
        if not norm < torch.inf:
            return
        gradient /= max(norm, 1.0)
        self.count += 1
        (first, second), count = self.betas, int(self.count)
        mean, square = self.moments
        mean.lerp_(gradient, 1 - first)
        square.lerp_(gradient * gradient, 1 - second)
        step = mean / (square / (1 - second**count)).sqrt_().add_(1e-10)
        step *= rate / (1 - first**count)
        for parameter, change in zip(self.tuned, step.split(self.sizes)):
            parameter.data.view(-1).sub_(change)
