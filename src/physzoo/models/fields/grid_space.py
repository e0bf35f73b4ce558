"""The terms of a sparse PDE on a grid, under an exponential integrator.

Each channel's own linear terms are diagonal in Fourier space and are integrated exactly, so
diffusion does not limit the step.
"""

import math
from collections.abc import Callable
from functools import reduce
from itertools import compress, zip_longest
from typing import Any

import torch
from torch import Tensor

from physzoo.dynamics.state import per_sample
from physzoo.models.fields.space import Space, stacked
from physzoo.numerics.integrators import etdrk4
from physzoo.sparse.field_terms import FieldTerm, grid_terms, profiles
from physzoo.sparse.fourier import FourierBasis
from physzoo.system.domains import Grid

Transform = Callable[[Tensor], Tensor]


class GridSpace(Space):
    """Inside, fields are (batch, n, *sites)."""

    is_even = True
    passed: Tensor  # (*modes,): 1 where nonlinear terms act
    ceiling: Tensor  # (*modes,): the fastest linear growth allowed
    exact: Tensor  # (terms, channels): 1 where the exponential takes the term
    profiles: Tensor  # (n, *sites)

    def __init__(self, grid: Grid, channels: tuple[str, ...], free: Tensor, facts: dict[str, Any]):
        super().__init__(grid_terms(grid, channels))
        self.grid, self.unit = grid, min(grid.extent) / math.tau
        highest = (
            min(n / length for n, length in zip(grid.shape, grid.extent)) * math.pi * self.unit
        )
        resolved = facts.setdefault("resolved", 0.6 * highest)
        self.variants = ({"dealias": False}, {"dealias": True})[: 1 + all(grid.wraps)]
        derivatives = sorted({d for term in self.terms for d in _derivatives(term)})
        self.basis = basis = FourierBasis(grid, free.movedim(-1, 0), derivatives, self.unit)
        self.profile_names = list(fixed := profiles(grid))
        self.linear = [
            (index, derivatives.index(derivative), channel)
            for index, term in enumerate(self.terms)
            if len(term.factors) == 1
            for derivative, channel in term.factors
            if channel is not None and basis.is_even(derivative)
        ]
        exact = torch.zeros(len(self.terms), len(channels), dtype=torch.float64)
        for index, _, channel in self.linear:
            exact[index, channel] = 1
        cut = 2 / 3 if facts.setdefault("dealias", False) else 2
        self.keep(
            attributes=stacked(grid.maps, grid.shape),
            free=free,
            exact=exact,
            profiles=torch.stack(list(fixed.values())),
            passed=(basis.shares.abs().amax(0) < cut).double(),
            # The data say little about the shortest waves, so those may not grow.
            ceiling=3 * (basis.multiplier("L").abs().sqrt() < resolved).double(),
        )

    def held(self, still: Tensor) -> Tensor:
        """Only a whole end, a whole channel or a masked site counts as held."""
        held = still.flatten(0, -2).all(0).expand_as(still).clone()
        for axis in (axis for axis, wraps in enumerate(self.grid.wraps) if not wraps):
            for end in (0, -1):
                whole = still.select(axis, end).reshape(-1, still.shape[-1]).all(0)
                held.select(axis, end).logical_or_(whole)
        if self.grid.mask is not None:
            held[torch.from_numpy(self.grid.mask)] = True
        return held

    def columns(self, z: Tensor) -> Tensor:
        spectrum, ramp = self.basis.split(z.movedim(-1, 1))
        columns = self._products(self.terms, ramp)(spectrum)
        if not self.basis.ended:
            symbols = torch.stack([self._outer(self._kind(term)) for term in self.terms])
            columns = self.basis.values(self.basis.spectrum(columns) * symbols)
        return columns.movedim(1, -1).contiguous()

    def integrate(self, z: Tensor, weights: Tensor, force: Tensor, h: Tensor, parts: int) -> Tensor:
        spectrum, ramp = self.basis.split(z.movedim(-1, 1))
        shape, symbols = (
            (-1, *(1,) * len(self.basis.dims)),
            torch.view_as_complex(self.basis.symbols),
        )
        exact, others = weights * self.exact, weights * (1 - self.exact)
        rows, kinds, _ = map(list, zip(*self.linear))
        linear = torch.tensordot(exact[rows].T.to(symbols.dtype), symbols[kinds], 1)
        linear = torch.complex(torch.minimum(linear.real, self.ceiling), linear.imag)
        force = force.movedim(-1, 1) + weights[0].view(shape)
        if ramp is not None:
            for index, kind, _ in self.linear:
                force = force + exact[index].view(shape) * self.basis.of_ramp(
                    self.basis.derivatives[kind], ramp
                )
        source = self.basis.spectrum(force)

        explicit = self._explicit(others, source, ramp)
        length = per_sample(h[:1] if (h == h[0]).all() and not h.requires_grad else h, spectrum)
        values = self.basis.values(etdrk4(spectrum, linear, explicit, length / parts, parts))
        return (values if ramp is None else values + ramp).movedim(1, -1)

    def smooth(self, field: Tensor, level: int) -> Tensor:
        basis = self.basis
        spectrum = torch.fft.rfftn(field.movedim(-1, 1), basis.padded, basis.dims)
        gain = (-(4.0**level) * 3 * basis.shares.square().sum(0)).exp()
        return basis.values(spectrum * gain).movedim(1, -1)

    def explicit_order(self, weights: Tensor) -> int:
        """The power of the resolution, 1 or 2, by which the step must shrink on a finer grid."""
        used = (weights * (1 - self.exact)).any(1).tolist()
        found = [d for term in compress(self.terms, used) for d in _derivatives(term)]
        return 1 + any(d == "L" or len(d.strip("I")) > 1 for d in found)

    def _explicit(self, weights: Tensor, source: Tensor, ramp: Tensor | None) -> Transform:
        """From a spectrum to that of `source` plus the terms in use. Few calls make it fast."""
        active = [index for index, used in enumerate(weights.any(1).tolist()) if used and index]
        if not active:
            return lambda spectrum: source
        terms = [self.terms[index] for index in active]
        outers, products = list(dict.fromkeys(map(self._kind, terms))), self._products(terms, ramp)
        groups = [[self._kind(term) == outer for term in terms] for outer in outers]
        mixing = (weights.new_tensor(groups)[:, None] * weights[active].T).flatten(0, 1)
        symbols = torch.stack([self._outer(outer) for outer in outers])[:, None]

        def explicit(spectrum: Tensor) -> Tensor:
            values = (mixing @ products(spectrum).flatten(2)).view(
                len(spectrum), len(outers), -1, *self.grid.shape
            )
            return source + (self.basis.spectrum(values) * symbols).sum(1)

        return explicit

    def _products(self, terms: list[FieldTerm], ramp: Tensor | None) -> Transform:
        """From a spectrum to the product of each term's factors, (batch, terms, *sites)."""
        needed = dict.fromkeys(factor for term in terms for factor in term.factors)
        fields = [(d, channel) for d, channel in needed if channel is not None] or [("", 0)]
        names = [name for name, channel in needed if channel is None]
        fixed = self.profiles[[self.profile_names.index(name) for name in names]]
        fixed = torch.cat([fixed, torch.ones_like(self.profiles[:1])])
        order: list[Any] = [*fields, *((name, None) for name in names), None]
        factors = zip_longest(*(term.factors for term in terms))
        picks = [torch.tensor([*map(order.index, row)], device=fixed.device) for row in factors]
        multipliers = torch.stack([self.basis.multiplier(derivative) for derivative, _ in fields])
        channels = torch.tensor([channel for _, channel in fields], device=fixed.device)
        if ramp is not None:
            ramp = torch.stack(
                [self.basis.of_ramp(d, ramp[:, channel]) for d, channel in fields], 1
            )

        def products(spectrum: Tensor) -> Tensor:
            chosen = spectrum if spectrum.shape[1] == 1 else spectrum.index_select(1, channels)
            values = self.basis.values(chosen * multipliers)
            values = values if ramp is None else values + ramp
            values = torch.cat([values, fixed.expand(len(values), *fixed.shape)], 1)
            return reduce(torch.mul, (values.index_select(1, pick) for pick in picks))

        return products

    def _kind(self, term: FieldTerm) -> str | None:
        """The derivative of a product, which is also filtered; None for a term left as it is."""
        return term.outer if not self.basis.ended and len(term.factors) > 1 else None

    def _outer(self, kind: str | None) -> Tensor:
        return (
            self.basis.multiplier("") if kind is None else self.basis.multiplier(kind) * self.passed
        )


def _derivatives(term: FieldTerm) -> list[str]:
    return [term.outer, *(d for d, channel in term.factors if channel is not None)]
