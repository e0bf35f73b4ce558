"""The spectral path of `fno`: products of Fourier multipliers, under an exponential integrator.

Each channel's own linear terms are diagonal in Fourier space and are integrated exactly, so
diffusion does not limit the step. A grid with ends is padded by its mirror image: even about an
end that moves, and odd about one that is held.
"""

import math
from collections.abc import Callable
from functools import reduce
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from physzoo.dynamics.state import per_sample
from physzoo.models.fields.field import Space
from physzoo.models.fields.fno_terms import AXES, GridTerm, library, profiles
from physzoo.numerics.integrators import etdrk4
from physzoo.system.domains import Grid

Transform = Callable[[Tensor], Tensor]


class Spectral(Space):
    """Inside, fields are (batch, n, *sites)."""

    symbols: Tensor  # (derivatives, *modes, 2): real and imaginary parts
    passed: Tensor  # (*modes,): 1 where nonlinear terms act
    radius: Tensor  # (*modes,): wavenumber, as a share of this grid's highest
    ceiling: Tensor  # (*modes,): the fastest linear growth allowed
    free: Tensor  # (channels, *sites)
    exact: Tensor  # (terms, channels): 1 where the exponential takes the term
    profiles: Tensor  # (n, *sites)

    def __init__(self, grid: Grid, channels: tuple[str, ...], free: Tensor, facts: dict[str, Any]):
        super().__init__()
        self.grid, self.axes = grid, AXES[: len(grid.shape)]
        self.dims = tuple(range(-len(grid.shape), 0))
        self.terms = library(grid, len(channels))
        self.names = [term.name(channels) for term in self.terms]
        self.variants = ({"dealias": False}, {"dealias": True})[: 1 + grid.periodic]
        self._keep("free", free.movedim(-1, 0).cpu())
        self.profile_names = list(fixed := profiles(grid))
        self._keep("profiles", torch.stack(list(fixed.values())))
        unit = min(grid.extent) / math.tau
        self.spacing = [
            e / unit / (n - (not grid.periodic)) for n, e in zip(grid.shape, grid.extent)
        ]
        self.padded = list(grid.shape) if grid.periodic else self._mirrors()
        shares = [torch.fft.fftfreq(n, dtype=torch.float64) * 2 for n in self.padded]
        shares[-1] = shares[-1][: self.padded[-1] // 2 + 1]
        shares = list(torch.meshgrid(*shares, indexing="ij"))
        waves = [share * math.pi / h for share, h in zip(shares, self.spacing)]
        square = torch.stack(waves).square().sum(0)
        self.derivatives = sorted(
            {t.outer for t in self.terms}
            | {d for t in self.terms for d, c in t.factors if c is not None}
        )
        self._keep(
            "symbols", torch.stack([self._symbol(d, waves, shares) for d in self.derivatives])
        )
        self._keep("radius", torch.stack(shares).square().sum(0).sqrt())
        highest = torch.stack(shares).abs().amax(0)
        self._keep("passed", (highest < (2 / 3 if facts["dealias"] else 2)).double())
        # The data say little about the shortest waves, so those may not grow.
        self._keep("ceiling", torch.where(square.sqrt() < facts["resolved"], 3.0, 0.0).double())
        self.linear = [
            (index, self.derivatives.index(derivative), channel)
            for index, term in enumerate(self.terms)
            if len(term.factors) == 1
            for derivative, channel in term.factors
            if channel is not None and (grid.periodic or self._is_even(derivative))
        ]
        exact = torch.zeros(len(self.terms), len(channels), dtype=torch.float64)
        for index, _, channel in self.linear:
            exact[index, channel] = 1
        self._keep("exact", exact)

    def columns(self, z: Tensor) -> Tensor:
        spectrum, lift = self._split(z.movedim(-1, 1))
        columns = self._products(self.terms, lift)(spectrum)
        if self.grid.periodic:
            symbols = torch.stack([self._outer(self._kind(term)) for term in self.terms])
            columns = self._values(self._spectrum(columns) * symbols)
        return columns.movedim(1, -1).contiguous()

    def integrate(self, z: Tensor, weights: Tensor, force: Tensor, h: Tensor, parts: int) -> Tensor:
        spectrum, lift = self._split(z.movedim(-1, 1))
        shape, symbols = (-1, *(1,) * len(self.dims)), torch.view_as_complex(self.symbols)
        exact, others = weights * self.exact, weights * (1 - self.exact)
        rows, kinds, _ = map(list, zip(*self.linear))
        linear = torch.tensordot(exact[rows].T.to(symbols.dtype), symbols[kinds], 1)
        linear = torch.complex(torch.minimum(linear.real, self.ceiling), linear.imag)
        force = force.movedim(-1, 1) + weights[0].view(shape)
        if lift is not None:
            for index, kind, _ in self.linear:
                force = force + exact[index].view(shape) * self._plain(self.derivatives[kind], lift)
        source = self._spectrum(self._pad(force))

        explicit = self._explicit(others, source, lift)
        length = per_sample(h[:1] if (h == h[0]).all() and not h.requires_grad else h, spectrum)
        values = self._values(etdrk4(spectrum, linear, explicit, length / parts, parts))
        return (values if lift is None else values + lift).movedim(1, -1)

    def smooth(self, field: Tensor, level: int) -> Tensor:
        spectrum = torch.fft.rfftn(field.movedim(-1, 1), self.padded, self.dims)
        return self._values(spectrum * (-(4.0**level) * 3 * self.radius**2).exp()).movedim(1, -1)

    def explicit_order(self, weights: Tensor) -> int:
        """The power of the resolution, 1 or 2, by which the step must shrink on a finer grid."""
        used = (weights * (1 - self.exact)).any(1).tolist()
        terms = [term for term, is_used in zip(self.terms, used) if is_used]
        derivatives = [
            d for t in terms for d in (t.outer, *(d for d, c in t.factors if c is not None))
        ]
        return 1 + any(d == "L" or len(d.strip("I")) > 1 for d in derivatives)

    def differentiate(self, field: Tensor, derivative: str) -> Tensor:
        """Along the axes named in `derivative`, in the user's unit of length."""
        spectrum, lift = self._split(field.movedim(-1, 1))
        for axis in derivative:
            spectrum = spectrum * self._multiplier(axis)
        values = self._values(spectrum) + (0 if lift is None else self._plain(derivative, lift))
        return values.movedim(1, -1) * (math.tau / min(self.grid.extent)) ** len(derivative)

    def _explicit(self, weights: Tensor, source: Tensor, lift: Tensor | None) -> Transform:
        """From a spectrum to that of `source` plus the terms in use. Few calls make it fast."""
        active = [index for index, used in enumerate(weights.any(1).tolist()) if used and index]
        if not active:
            return lambda spectrum: source
        terms = [self.terms[index] for index in active]
        outers, products = list(dict.fromkeys(map(self._kind, terms))), self._products(terms, lift)
        groups = [[self._kind(term) == outer for term in terms] for outer in outers]
        mixing = (weights.new_tensor(groups)[:, None] * weights[active].T).flatten(0, 1)
        symbols = torch.stack([self._outer(outer) for outer in outers])[:, None]

        def explicit(spectrum: Tensor) -> Tensor:
            values = (mixing @ products(spectrum).flatten(2)).view(
                len(spectrum), len(outers), -1, *self.grid.shape
            )
            return source + (self._spectrum(self._pad(values)) * symbols).sum(1)

        return explicit

    def _products(self, terms: list[GridTerm], lift: Tensor | None) -> Transform:
        """From a spectrum to the product of each term's factors, (batch, terms, *sites)."""
        needed = dict.fromkeys(factor for term in terms for factor in term.factors)
        fields = [(d, channel) for d, channel in needed if channel is not None] or [("", 0)]
        names = [name for name, channel in needed if channel is None]
        fixed = self.profiles[[self.profile_names.index(name) for name in names]]
        fixed = torch.cat([fixed, torch.ones_like(self.profiles[:1])])
        order: list[Any] = [*fields, *((name, None) for name in names), None]
        factors = zip_longest(*(term.factors for term in terms))
        picks = [torch.tensor([*map(order.index, row)], device=fixed.device) for row in factors]
        multipliers = torch.stack([self._multiplier(derivative) for derivative, _ in fields])
        channels = torch.tensor([channel for _, channel in fields], device=fixed.device)
        if lift is not None:
            lift = torch.stack([self._plain(d, lift[:, channel]) for d, channel in fields], 1)

        def products(spectrum: Tensor) -> Tensor:
            chosen = spectrum if spectrum.shape[1] == 1 else spectrum.index_select(1, channels)
            values = self._values(chosen * multipliers)
            values = values if lift is None else values + lift
            values = torch.cat([values, fixed.expand(len(values), *fixed.shape)], 1)
            return reduce(torch.mul, (values.index_select(1, pick) for pick in picks))

        return products

    def _kind(self, term: GridTerm) -> str | None:
        """The derivative of a product, which is also filtered; None for a term left as it is."""
        return term.outer if self.grid.periodic and len(term.factors) > 1 else None

    def _multiplier(self, derivative: str) -> Tensor:
        return torch.view_as_complex(self.symbols[self.derivatives.index(derivative)])

    def _outer(self, kind: str | None) -> Tensor:
        return self._multiplier("") if kind is None else self._multiplier(kind) * self.passed

    def _spectrum(self, values: Tensor) -> Tensor:
        return torch.fft.rfftn(values, dim=self.dims)

    def _values(self, spectrum: Tensor) -> Tensor:
        values = torch.fft.irfftn(spectrum, self.padded, self.dims)
        return values if self.grid.periodic else values[(..., *map(slice, self.grid.shape))]

    def _split(self, z: Tensor) -> tuple[Tensor, Tensor | None]:
        """The spectrum of what vanishes on the held ends, and the ramp between their values."""
        if self.grid.periodic:
            return self._spectrum(z), None
        rest = z
        for axis, dim in zip(self.axes, self.dims):
            low, high = self.get_buffer(f"ramps_{axis}")
            rest = rest - low * rest.narrow(dim, 0, 1) - high * rest.narrow(dim, -1, 1)
        return self._spectrum(self._pad(rest)), z - rest

    def _pad(self, values: Tensor) -> Tensor:
        for axis, dim in zip(() if self.grid.periodic else self.axes, self.dims):
            values = values.index_select(dim, self.get_buffer(f"mirror_{axis}"))
            values = values * self.get_buffer(f"signs_{axis}")
        return values

    def _plain(self, derivative: str, lift: Tensor) -> Tensor:
        """A derivative of the ramp, by differences."""
        if derivative == "L":
            return sum((self._plain(axis * 2, lift) for axis in self.axes), 0 * lift)
        if len(derivative) > 2 or "L" in derivative:
            return 0 * lift
        for axis, dim, h in zip(self.axes, self.dims, self.spacing):
            if derivative.count(axis) == 1:
                lift = torch.gradient(lift, spacing=h, dim=dim)[0]
            elif derivative.count(axis) == 2:
                inner = (torch.arange(lift.shape[dim], device=lift.device) - 1).clamp(
                    0, lift.shape[dim] - 3
                )
                lift = lift.diff(n=2, dim=dim).index_select(dim, inner) / h**2
        return lift

    def _mirrors(self) -> list[int]:
        """Prepare the padding of each axis, and return the padded lengths."""
        lengths = []
        for axis, dim, points in zip(self.axes, self.dims, self.grid.shape):
            shape, last = (len(self.free), *(-1 if d == dim else 1 for d in self.dims)), points - 1
            low, high = (
                (self.free.select(dim, end).reshape(len(self.free), -1) == 0).all(1, keepdim=True)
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
            lengths.append(len(place))
        return lengths

    def _symbol(self, derivative: str, waves: list[Tensor], shares: list[Tensor]) -> Tensor:
        square = torch.stack(waves).square().sum(0)
        symbol = (-square) ** derivative.count("L") + 0j
        if "I" in derivative:
            symbol = symbol * torch.where(square > 0, -1 / square, 0)
        for axis, wave, share in zip(self.axes, waves, shares):
            order = derivative.count(axis)
            symbol = symbol * 1j**order * wave**order * ((share.abs() < 1) | (order % 2 == 0))
        return torch.view_as_real(symbol)

    def _is_even(self, derivative: str) -> bool:
        return all(derivative.count(axis) % 2 == 0 for axis in self.axes)

    def _keep(self, name: str, values: Tensor) -> None:
        self.register_buffer(name, values, persistent=False)
