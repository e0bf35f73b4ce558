"""A Fourier neural operator with local kernels beside the spectral ones, and a flux form.

    h ← h + GLU(convolution(h, F⁻¹ R F h))        rate = source(h) - div flux(h)

R is a gain for each channel and wavenumber. Local kernels belong to a resolution, so a field at
another is interpolated to the network's own, and the result back.
Liu-Schiaffini et al., "Neural Operators with Localized Integral and Differential Kernels" (2024).
"""

import math
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, conv2d, conv3d, glu, pad

from physzoo.errors import PhyszooError
from physzoo.models.fields.network import (
    HISTORY,
    PLACE,
    FieldNetwork,
    Standardised,
    layer,
    padded,
)
from physzoo.models.fields.space import Space
from physzoo.models.layers import MAX_WEIGHTS, whole_number
from physzoo.system.domains import Grid, resampling

PADDING = 0.5  # of an axis with ends, so that its spectral kernels do not wrap around
FLUX = 3.0  # the size of a flux beside a source: differences of a smooth one are small
MOST_MODES = 256
FAR = "far"  # the spectral kernels
CONVOLUTIONS = {1: conv1d, 2: conv2d, 3: conv3d}


class GridOperator(nn.Module):
    """From (batch, *sites, inputs) to (batch, *sites, outputs); zero at first."""

    home: Tensor  # the shape of the grid that it learned on

    def __init__(
        self, grid: Grid, inputs: int, outputs: int, width: int, depth: int, modes: int
    ) -> None:
        super().__init__()
        self.wraps, self.extent, axes = grid.wraps, grid.extent, len(grid.shape)
        if axes not in CONVOLUTIONS:
            raise PhyszooError("A network needs a grid of one to three axes.")
        if 3**axes * 3 * width**2 * depth > MAX_WEIGHTS:
            raise PhyszooError(f"A network cannot have width {width} and depth {depth}.")
        modes = whole_number(modes, "modes", 1, 10**4)
        self.modes, self.few, taps = min(modes, MOST_MODES), max(width // 3, 1), 3**axes
        self.register_buffer("home", torch.tensor(grid.shape))
        kernels = (self.modes + 3) * (1 + axes)
        self.lift = layer((inputs + 6 * axes) * taps, width, 0.6)
        self.gains = nn.ModuleList(
            layer(kernels, self.few, 0.5 * kernels**0.5) for _ in range(depth)
        )
        self.gates = nn.ModuleList(
            layer((width + self.few) * taps, 2 * width, 0.6) for _ in range(depth)
        )
        self.last = layer(width * taps, outputs, 0)

    def forward(self, field: Tensor, _: None = None) -> Tensor:
        return self.resampled(self.at_home(self.resampled(field), (PLACE, FAR)), field.shape[1:-1])

    def at_home(self, field: Tensor, uses: Collection[str]) -> Tensor:
        sites = tuple(field.shape[1:-1])
        marks = _marks(sites, self.wraps, PLACE in uses).to(field).expand(*field.shape[:-1], -1)
        hidden = self._local(self.lift, torch.cat([field, marks], -1).movedim(-1, 1))
        lengths, kernels = _kernels(sites, self.wraps, self.extent, self.modes)
        for gain, gate in zip(self.gains, self.gates):
            seen = hidden
            if FAR in uses:
                far = _filtered(
                    hidden[:, : self.few], gain.get_parameter("weight") @ kernels.to(field), lengths
                )
                seen = torch.cat([hidden, far], 1)
            hidden = hidden + glu(self._local(gate, seen), 1)
        return self._local(self.last, hidden).movedim(1, -1)

    def resampled(self, field: Tensor, sites: Sequence[int] | None = None) -> Tensor:
        return resampled(field, sites or self.home.tolist(), self.wraps)

    def _local(self, weights: Any, field: Tensor) -> Tensor:
        """A convolution with the nearest neighbours. Beyond an end, the field keeps its value."""
        for wraps in set(self.wraps):
            sides = [int(own == wraps) for own in self.wraps[::-1] for _ in "ab"]
            field = pad(field, sides, "circular" if wraps else "replicate")
        kernel = weights.weight.unflatten(1, (-1, *(3,) * len(self.wraps)))[:, : field.shape[1]]
        return CONVOLUTIONS[len(self.wraps)](field, kernel, weights.bias)


class GridNetwork(FieldNetwork):
    """A channel that is `closed` has no source, and no flux through an end or a wall."""

    extras = (HISTORY, PLACE, FAR)
    closed: Tensor  # (channels,)

    def __init__(self, grid: Grid, inputs: int, channels: int, *sizes: int) -> None:
        super().__init__()
        self.inputs, self.maps = inputs, Standardised(len(grid.maps))
        seen, outputs = inputs + len(grid.maps) + channels, channels * (1 + len(grid.shape))
        self.operator = GridOperator(grid, seen, outputs, *sizes)
        self.register_buffer("closed", torch.zeros(channels, dtype=torch.bool))

    def forward(self, field: Tensor, space: Space, uses: Collection[str]) -> Tensor:
        operator, free = self.operator, space.get_buffer("free").float()
        fixed = torch.cat([self.maps(space.attributes), 1 - free], -1)
        seen = padded(field.float(), self.inputs), fixed.expand(len(field), *fixed.shape)
        found = operator.at_home(operator.resampled(torch.cat(seen, -1)), uses)
        source, *fluxes = found.split(len(self.closed), -1)
        rate, free = source * ~self.closed, operator.resampled(free[None]) > 0.5
        for dim, (flux, wraps) in enumerate(zip(fluxes, operator.wraps), 1):
            # A site's flux is that through its far face.
            is_open = (free & free.roll(-1, dim)) | ~self.closed
            if not wraps:
                is_open.select(dim, -1).logical_and_(~self.closed)
            flux = flux * (FLUX * is_open)
            before = flux.roll(1, dim)
            if not wraps:
                before.select(dim, 0).zero_()
            rate = rate + before - flux
        return operator.resampled(rate, field.shape[1:-1])


def _filtered(field: Tensor, gains: Tensor, lengths: list[int]) -> Tensor:
    """`gains` (channels, 2 * waves) holds real and imaginary parts."""
    spectrum = torch.fft.rfftn(field, lengths)
    gains = torch.view_as_complex(gains.unflatten(1, (-1, 2))).view(spectrum.shape[1:])
    whole = torch.fft.irfftn(spectrum * gains, lengths)
    return whole[(..., *map(slice, field.shape[2:]))]


def resampled(field: Tensor, sites: Sequence[int], wraps: Sequence[bool]) -> Tensor:
    """A field (batch, *sites, channels) at another resolution."""
    for dim, (points, is_periodic) in enumerate(zip(sites, wraps), 1):
        if field.shape[dim] != points:
            matrix = field.new_tensor(resampling(field.shape[dim], points, is_periodic))
            field = (field.movedim(dim, -1) @ matrix.T).movedim(-1, dim).contiguous()
    return field


@cache
def _marks(sites: tuple[int, ...], wraps: tuple[bool, ...], sees_place: bool) -> Tensor:
    """For each axis, its two ends and its two longest waves: (*sites, 6 * axes)."""
    columns = []
    for axis, (points, is_periodic) in enumerate(zip(sites, wraps)):
        index = torch.arange(points, dtype=torch.float32)
        phase = index * (math.tau / points if is_periodic else math.pi / (points - 1))
        lines = [(index == end).float() * (not is_periodic) for end in (0, points - 1)]
        lines += [wave(n * phase) * sees_place for n in (1, 2) for wave in (torch.cos, torch.sin)]
        shape = [-1 if other == axis else 1 for other in range(len(sites))]
        columns += [line.view(shape).expand(sites) for line in lines]
    return torch.stack(columns, -1)


@cache
def _kernels(
    sites: tuple[int, ...], wraps: tuple[bool, ...], extent: tuple[float, ...], modes: int
) -> tuple[list[int], Tensor]:
    """The padded lengths, and the spectra (kernels, 2 * waves) of which a gain is a blend.

    Each is a shell of wavenumbers or a power law, either even or odd along one axis.
    """
    lengths = [
        n if is_periodic else round((1 + PADDING) * n) for n, is_periodic in zip(sites, wraps)
    ]
    sides = [side * length / n for side, length, n in zip(extent, lengths, sites)]
    lines = [torch.fft.fftfreq(n, side / max(sides) / n) for n, side in zip(lengths, sides)]
    lines[-1] = lines[-1][: lengths[-1] // 2 + 1].abs()
    waves = torch.stack(torch.meshgrid(*lines, indexing="ij")).flatten(1).float()
    size, shells = waves.norm(dim=0), torch.arange(modes + 1.0).float()[:, None]
    inverse = torch.where(size > 0, 1 / size, 0)
    radial = (1 - (size - shells).abs()).clamp(min=0) / (1 + shells) ** 0.5
    radial = torch.cat([radial, torch.stack([inverse, inverse**2])])
    kernels = torch.cat([radial + 0j, *(1j * radial * wave * inverse for wave in waves)])
    return lengths, torch.view_as_real(kernels).flatten(1)
