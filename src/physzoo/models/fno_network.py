"""neuraloperator's FNO, on fields with channels last and with weights that safetensors can hold."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from physzoo.errors import PhyszooError, require
from physzoo.system.domains import Grid

MAX_WEIGHTS = 10**8
PADDING = 0.125  # of each side of a grid that is not periodic


class FourierNetwork(nn.Module):
    """From (batch, *sites, inputs) to (batch, *sites, outputs) at any resolution; zero at first."""

    def __init__(
        self, grid: Grid, inputs: int, outputs: int, width: int, depth: int, modes: int
    ) -> None:
        super().__init__()
        axes, self.periodic = len(grid.shape), grid.periodic
        sizes = all(isinstance(size, int) and size >= 1 for size in (width - 1, depth, modes))
        if not sizes or width**2 * depth * (2 * modes) ** axes > MAX_WEIGHTS:
            raise PhyszooError(
                f"A network cannot have width {width}, depth {depth}, {modes} modes."
            )
        with warnings.catch_warnings():  # the import changes the global warning filters
            models = require("neuralop.models", "fields")
        self.operator = models.FNO(
            n_modes=(2 * modes,) * axes,
            in_channels=inputs + 2 * axes,
            out_channels=outputs,
            hidden_channels=width,
            n_layers=depth,
            positional_embedding=None,
            domain_padding=None if grid.periodic else PADDING,
        )
        for parameter in self.operator.projection.fcs[-1].parameters():
            nn.init.zeros_(parameter)
        self.register_state_dict_post_hook(_drop_metadata)

    def forward(self, field: Tensor, space: Any = None) -> Tensor:
        places = [
            torch.arange(n).to(field) * (math.tau / n if self.periodic else math.pi / (n - 1))
            for n in field.shape[1:-1]
        ]
        angles = torch.stack(torch.meshgrid(*places, indexing="ij"), -1)
        where = torch.cat([angles.cos(), angles.sin()], -1).expand(*field.shape[:-1], -1)
        return self.operator(torch.cat([field, where], -1).movedim(-1, 1).contiguous()).movedim(
            1, -1
        )


def _drop_metadata(module: nn.Module, weights: dict[str, Any], *rest: Any) -> None:
    """neuraloperator puts its constructor's arguments among the tensors."""
    weights.pop("_metadata", None)
