"""`FieldNetwork`: what a step needs of its network, and the parts that the networks share."""

from collections.abc import Collection
from typing import ClassVar

import torch
from torch import Tensor, nn

from physzoo.models.fields.space import Space

# What a network may read beside the state. Each breaks a symmetry, so it must earn its place.
HISTORY, PLACE, OWN = "history", "place", "own"
CODE = 2  # own weights, by which a site or an edge tells the layers of itself
BOLD = 4.0  # each of those is seen by few rows, so they take larger steps


class FieldNetwork(nn.Module):
    """From a field (batch, *sites, inputs) to the rates of its first channels; zero at first.

    Those channels are the state, in spreads. Inputs that are left off the end count as zero.
    """

    extras: ClassVar[tuple[str, ...]] = ()
    is_released: ClassVar[bool] = False  # whether it is one of those that 0.2.0 saved
    is_flow: ClassVar[bool] = False  # whether it is integrated over a step, or takes it at once

    def forward(self, field: Tensor, space: Space, uses: Collection[str]) -> Tensor:
        raise NotImplementedError

    def adapt(self, field: Tensor, space: Space) -> None:
        """Take the sizes of its inputs from a sample."""
        meters = [module for module in self.modules() if isinstance(module, Standardised)]
        for meter in meters:
            meter.is_measuring = True
        with torch.no_grad():
            self(field, space, self.extras)
        for meter in meters:
            meter.is_measuring = False

    def take(self, other: "FieldNetwork") -> None:
        """Copy the weights of one on another domain, but for those of its own sites."""
        weights = {k: v for k, v in other.state_dict().items() if not k.startswith("own_")}
        self.load_state_dict(weights, strict=False)


class Standardised(nn.Module):
    """Brings each of `size` inputs to single precision and to the order of one."""

    center: Tensor
    spread: Tensor

    def __init__(self, size: int, is_centred: bool = True) -> None:
        super().__init__()
        self.is_measuring, self.is_centred = False, is_centred
        self.register_buffer("center", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(size, dtype=torch.float64))

    def forward(self, values: Tensor) -> Tensor:
        if self.is_measuring and values.numel():
            rows = values.flatten(0, -2).double()
            self.center.copy_(rows.mean(0) * self.is_centred)
            spread, size = (part.square().mean(0).sqrt() for part in (rows - self.center, rows))
            self.spread.copy_(torch.where(spread > 1e-6 * size, spread, size + (size == 0)))
        return ((values - self.center.to(values)) / self.spread.to(values)).float()


class Gated(nn.Module):
    """One layer of a · sigmoid(b). It can multiply two inputs, and grows no faster than they do."""

    def __init__(self, inputs: int, width: int, outputs: int, size: float = 1.0) -> None:
        super().__init__()
        self.first, self.last = layer(inputs, 2 * width, 2), layer(width, outputs, size)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(nn.functional.glu(self.first(x)))


def layer(inputs: int, outputs: int, size: float = 1.0) -> nn.Linear:
    """A linear layer whose first weights are `size` times the usual."""
    made = nn.Linear(inputs, outputs, dtype=torch.float32)
    with torch.no_grad():
        made.weight.mul_(1.7 * size)
        made.bias.mul_(size)
    return made


def padded(field: Tensor, inputs: int) -> Tensor:
    return nn.functional.pad(field, (0, inputs - field.shape[-1]))
