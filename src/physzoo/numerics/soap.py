"""SOAP: Adam in the eigenvectors of each layer's gradient covariances.

An agent or a field's network needs far fewer updates with it, and those are most of a fit's time.
Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam" (2024).
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

REFRESH = 10  # steps between updates of the eigenvectors
LARGEST = 300  # rows or columns; a longer side keeps its own axes
THRIFT = 4  # a `stride` that is nearly as good as 1, for a wide network
WARM_UP = 10  # steps
AVERAGING = 0.03  # the weight of each gradient in the covariances


class Soap(nn.Module):
    """For a network of linear layers. A gradient that is not finite is passed over.

    The covariances take in one gradient of every `stride`. If it is `one_sided`, it turns only
    each layer's inputs.
    """

    count: Tensor

    def __init__(
        self,
        network: nn.Module,
        betas: tuple[float, float],
        stride: int = 1,
        one_sided: bool = False,
    ) -> None:
        super().__init__()
        linears = [m for m in network.modules() if isinstance(m, nn.Linear) and m.bias is not None]
        self.tuned = [tensor for layer in linears for tensor in (layer.weight, layer.bias)]
        self.layers = nn.ModuleList(
            _Layer(layer.weight, betas, stride, one_sided) for layer in linears
        )
        self.register_buffer("count", torch.tensor(0))

    def descend(self, loss: Tensor, rate: float) -> None:
        parts = torch.autograd.grad(loss, self.tuned, materialize_grads=True)
        norm = float(torch.stack(torch._foreach_norm(parts)).norm())
        if 0 < norm < torch.inf:
            self.step(parts, rate, max(norm, 1.0))

    def step(self, parts: Sequence[Tensor], rate: float, size: float = 1.0) -> None:
        """Step against a gradient over `size`, which has a part for each of `tuned`."""
        self.count += 1
        count = int(self.count)
        for index, layer in enumerate(self.layers):
            gradient = torch.cat([parts[2 * index], parts[2 * index + 1][:, None]], 1)
            step = layer(gradient.div_(size), count)
            self.tuned[2 * index].data.sub_(step[:, :-1], alpha=rate)
            self.tuned[2 * index + 1].data.sub_(step[:, -1], alpha=rate)


def regress(
    network: nn.Module, loss: Callable[[], Tensor], updates: int, rate: float, stride: int = 1
) -> None:
    """Descend a stochastic `loss`, at a rate that rises briefly to `rate` and then falls to 0."""
    optimizer = Soap(network, (0.9, 0.99), stride)
    with torch.enable_grad():
        for index in range(updates):
            share = min((index + 1) / WARM_UP, 1) * (1 + math.cos(math.pi * index / updates)) / 2
            optimizer.descend(loss(), rate * share)


class _Side(nn.Module):
    """The covariance of a gradient's rows, and its eigenvectors."""

    covariance: Tensor
    axes: Tensor

    def __init__(self, like: Tensor, size: int, is_wanted: bool) -> None:
        super().__init__()
        self.is_turned = is_wanted and 1 < size <= LARGEST
        size *= self.is_turned
        self.register_buffer("covariance", like.new_zeros(size, size))
        self.register_buffer("axes", torch.eye(size).to(like))

    def refreshed(self, mean: Tensor, square: Tensor) -> tuple[Tensor, Tensor]:
        """Take one step of the power method, and bring the moments' rows to the new axes."""
        image = self.covariance @ self.axes
        strengths = (self.axes * image).sum(0)
        order = strengths.argsort(descending=True)
        image = image + (1e-6 * strengths.max() + 1e-30) * self.axes
        axes = torch.linalg.qr(image[:, order] / image.abs().max())[0]
        turn = axes.T @ self.axes
        self.axes.copy_(axes)
        return turn @ mean, turn.square() @ square


class _Layer(nn.Module):
    mean: Tensor
    square: Tensor

    def __init__(
        self, weight: Tensor, betas: tuple[float, float], stride: int, one_sided: bool
    ) -> None:
        super().__init__()
        rows, columns, self.betas = len(weight), weight.shape[1] + 1, betas
        self.rows, self.columns = _Side(weight, rows, not one_sided), _Side(weight, columns, True)
        self.stride = stride
        self.register_buffer("mean", weight.new_zeros(rows, columns))
        self.register_buffer("square", weight.new_zeros(rows, columns))

    def forward(self, gradient: Tensor, count: int) -> Tensor:
        """The step for a gradient (outputs, inputs + 1)."""
        (first, second), mean, square = self.betas, self.mean, self.square
        sides = [(self.rows, torch.Tensor.detach), (self.columns, torch.Tensor.t)]
        sides = [(side, view) for side, view in sides if side.is_turned]
        turned = gradient
        for side, view in sides:
            rows = view(gradient)
            if count % self.stride == 0 or count < 4:
                side.covariance.addmm_(rows, rows.T, beta=1 - AVERAGING, alpha=AVERAGING)
            if count % (REFRESH * self.stride) == 0 or count < 4:
                for moment, new in zip((mean, square), side.refreshed(view(mean), view(square))):
                    view(moment).copy_(new)
            turned = view(side.axes.T @ view(turned))
        mean.lerp_(turned, 1 - first)
        square.lerp_(turned * turned, 1 - second)
        step = mean / square.sqrt().add_(1e-10)
        for side, view in sides:
            step = view(side.axes @ view(step))
        return step * ((1 - second**count) ** 0.5 / (1 - first**count))
