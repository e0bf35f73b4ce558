"""Derivatives of a field on a grid, by Fourier transform. Fields are (batch, channels, *sites).

A grid with ends is padded by its mirror image: even about an end that moves, and odd about one that
is held, once the ramp between the held values is taken off.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from physzoo.sparse.field_terms import AXES
from physzoo.system.domains import Grid


class FourierBasis(nn.Module):
    """`free` (channels, *sites) is 0 on held ends. Lengths are in `unit`."""

    symbols: Tensor  # (derivatives, *modes, 2): real and imaginary parts
    shares: Tensor  # (axes, *modes): wavenumbers, as shares of this grid's highest

    def __init__(
        self, grid: Grid, free: Tensor, derivatives: Iterable[str], unit: float = 1.0
    ) -> None:
        super().__init__()
        self.grid, self.axes, self.derivatives = grid, AXES[: len(grid.shape)], list(derivatives)
        self.dims = tuple(range(-len(grid.shape), 0))
        self.spacing = [float(places[1]) / unit for places in grid.places]
        self.ended = [(a, d) for a, d, wraps in zip(self.axes, self.dims, grid.wraps) if not wraps]
        self.padded = self._mirrors(free.cpu())
        shares = [torch.fft.fftfreq(n, dtype=torch.float64) * 2 for n in self.padded]
        shares[-1] = shares[-1][: self.padded[-1] // 2 + 1]
        self._keep("shares", torch.stack(torch.meshgrid(*shares, indexing="ij")))
        self._keep("symbols", torch.stack([self._symbol(d) for d in self.derivatives]))

    def multiplier(self, derivative: str) -> Tensor:
        """Return what a derivative does to each mode."""
        if derivative not in self.derivatives:
            return self.multiplier(derivative[0]) * self.multiplier(derivative[1:])
        return torch.view_as_complex(self.symbols[self.derivatives.index(derivative)])

    def differentiate(self, field: Tensor, derivative: str) -> Tensor:
        spectrum, ramp = self.split(field)
        values = self.values(spectrum * self.multiplier(derivative))
        return values if ramp is None else values + self.of_ramp(derivative, ramp)

    def spectrum(self, values: Tensor) -> Tensor:
        for axis, dim in self.ended:
            values = values.index_select(dim, self.get_buffer(f"mirror_{axis}"))
            values = values * self.get_buffer(f"signs_{axis}")
        return torch.fft.rfftn(values, dim=self.dims)

    def values(self, spectrum: Tensor) -> Tensor:
        values = torch.fft.irfftn(spectrum, self.padded, self.dims)
        return values[(..., *map(slice, self.grid.shape))] if self.ended else values

    def split(self, z: Tensor) -> tuple[Tensor, Tensor | None]:
        """The spectrum of what vanishes on the held ends, and the ramp between their values."""
        if not self.ended:
            return self.spectrum(z), None
        rest = z
        for axis, dim in self.ended:
            low, high = self.get_buffer(f"ramps_{axis}")
            rest = rest - low * rest.narrow(dim, 0, 1) - high * rest.narrow(dim, -1, 1)
        return self.spectrum(rest), z - rest

    def of_ramp(self, derivative: str, ramp: Tensor) -> Tensor:
        """A derivative of the ramp, by differences."""
        if derivative == "L":
            return sum((self.of_ramp(axis * 2, ramp) for axis in self.axes), 0 * ramp)
        if len(derivative) > 2 or "L" in derivative:
            return 0 * ramp
        for axis, dim, h in zip(self.axes, self.dims, self.spacing):
            if derivative.count(axis) == 1:
                ramp = torch.gradient(ramp, spacing=h, dim=dim)[0]
            elif derivative.count(axis) == 2:
                inner = (torch.arange(ramp.shape[dim], device=ramp.device) - 1).clamp(
                    0, ramp.shape[dim] - 3
                )
                ramp = ramp.diff(n=2, dim=dim).index_select(dim, inner) / h**2
        return ramp

    def _mirrors(self, free: Tensor) -> list[int]:
        """Prepare the padding of each axis, and return the padded lengths."""
        lengths = list(self.grid.shape)
        for axis, dim in self.ended:
            points = lengths[dim]
            shape, last = (len(free), *(-1 if d == dim else 1 for d in self.dims)), points - 1
            low, high = (
                (free.select(dim, end).reshape(len(free), -1) == 0).all(1, keepdim=True)
                for end in (0, -1)
            )
            place = torch.arange(last * (2 if low.equal(high) else 4))
            quarter, index = place // last, last - (place % (2 * last) - last).abs()
            flips = (high & ((quarter == 1) | (quarter == 2))) ^ (low & (quarter >= 2))
            zeros = (low & (index == 0)) | (high & (index == last))
            along = torch.linspace(0, 1, points, dtype=torch.float64)
            ramps = [low * (1 - high * along), high * (1 - low * (1 - along))]
            self._keep(f"mirror_{axis}", index)
            self._keep(f"signs_{axis}", ((1 - 2.0 * flips) * ~zeros).double().view(shape))
            self._keep(f"ramps_{axis}", torch.stack([ramp.view(shape) for ramp in ramps]))
            lengths[dim] = len(place)
        return lengths

    def _symbol(self, derivative: str) -> Tensor:
        waves = [share * math.pi / h for share, h in zip(self.shares, self.spacing)]
        square = torch.stack(waves).square().sum(0)
        symbol = (-square) ** derivative.count("L") + 0j
        if "I" in derivative:
            symbol = symbol * torch.where(square > 0, -1 / square, 0)
        for axis, wave, share in zip(self.axes, waves, self.shares):
            order = derivative.count(axis)
            symbol = symbol * 1j**order * wave**order * ((share.abs() < 1) | (order % 2 == 0))
        return torch.view_as_real(symbol)

    def is_even(self, derivative: str) -> bool:
        """Whether it keeps the symmetry of the mirrored ends."""
        return all(derivative.count(axis) % 2 == 0 for axis, _ in self.ended)

    def _keep(self, name: str, values: Tensor) -> None:
        self.register_buffer(name, values, persistent=False)
