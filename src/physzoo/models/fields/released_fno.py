"""neuraloperator's FNO, as the models and operators that 0.2.0 saved hold it."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from physzoo.errors import PhyszooError, require
from physzoo.models.fields.network import FieldNetwork
from physzoo.models.layers import MAX_WEIGHTS
from physzoo.system.domains import Grid

PADDING = 0.125  # of each side of a grid that is not periodic


class FourierNetwork(FieldNetwork):
    """From (batch, *sites, inputs) to (batch, *sites, outputs) at any resolution; zero at first."""

    is_released = True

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
        )
        for parameter in self.operator.projection.fcs[-1].parameters():
            nn.init.zeros_(parameter)
        self.register_state_dict_post_hook(_drop_metadata)

    def forward(self, field: Tensor, space: Any = None, uses: Any = ()) -> Tensor:
        """Axes but the last are made even: neuraloperator 2.0 shifts an odd one's spectrum."""
        sites, field = field.shape[1:-1], field.float()
        places = [
            torch.arange(n).to(field) * (math.tau / n if self.periodic else math.pi / (n - 1))
            for n in sites
        ]
        angles = torch.stack(torch.meshgrid(*places, indexing="ij"), -1)
        where = torch.cat([angles.cos(), angles.sin()], -1).expand(*field.shape[:-1], -1)
        hidden = self.operator.lifting(torch.cat([field, where], -1).movedim(-1, 1).contiguous())
        extras = [*(n % 2 for n in sites[:-1]), 0]
        margins = [round(PADDING * n) for n in sites]
        if self.periodic:
            hidden = _resampled(hidden, [n + extra for n, extra in zip(sites, extras)])
        else:
            sides = [(margin, margin + extra) for margin, extra in zip(margins, extras)]
            hidden = nn.functional.pad(hidden, [side for pair in sides[::-1] for side in pair])
        for layer in range(self.operator.n_layers):
            hidden = self.operator.fno_blocks(hidden, layer)
        if self.periodic:
            hidden = _resampled(hidden, sites)
        else:
            hidden = hidden[
                (..., *(slice(margin, margin + n) for margin, n in zip(margins, sites)))
            ]
        return self.operator.projection(hidden).movedim(1, -1)


def _resampled(hidden: Tensor, sites: Sequence[int]) -> Tensor:
    for dim, points in enumerate(sites, 2):
        if hidden.shape[dim] != points:
            spectrum = torch.fft.rfft(hidden, dim=dim, norm="forward")
            hidden = torch.fft.irfft(spectrum, points, dim, norm="forward")
    return hidden.contiguous()


def _drop_metadata(module: nn.Module, weights: dict[str, Any], *rest: Any) -> None:
    """neuraloperator puts its constructor's arguments among the tensors."""
    weights.pop("_metadata", None)
