"""`fno`: a Fourier neural operator that steps a field on a grid.

A spectral path, x' = L x + N(x) + B u + f, takes the step, and neuraloperator's FNO learns what the
path leaves. Every weight belongs to a wavenumber or a derivative, never to a grid point, so the
model runs at resolutions it never saw. Ends that never move in the data stay exactly where they
are. With `known`, the residual of an equation joins the loss.

Li et al., "Fourier Neural Operator for Parametric Partial Differential Equations" (2021), and
"Physics-Informed Neural Operator for Learning Partial Differential Equations" (2021).
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations_with_replacement
from typing import Self, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from physzoo.data.windows import Batch
from physzoo.dynamics.state import per_sample
from physzoo.errors import PhyszooError
from physzoo.models.fields.field import FieldModel
from physzoo.models.fields.fno_network import FourierNetwork
from physzoo.models.fields.fno_space import Spectral
from physzoo.models.fields.fno_terms import AXES
from physzoo.models.layers import whole_number
from physzoo.numerics.adam import Plan
from physzoo.system.channels import Angle, Quaternion
from physzoo.system.domains import Grid
from physzoo.system.equations import Expression
from physzoo.system.system import System

EQUATION_WEIGHT = 100.0  # an equation has no noise, and its residual spans one step, not a window


class FourierOperator(FieldModel):
    """`known` maps a channel to its whole time derivative, such as "0.01*u_xx - u*u_x"."""

    family = "fno"
    space: Spectral

    def __init__(
        self,
        system: System,
        *,
        width: int = 24,
        depth: int = 3,
        modes: int = 12,
        path: bool = True,
        network: bool | str = "auto",
        known: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(system.domain, Grid) or len(system.sites) > len(AXES):
            raise PhyszooError("fno needs a system with domain=Grid(...) of one to three axes.")
        if min(system.sites) < 4:
            raise PhyszooError("fno needs four or more points on each axis of its grid.")
        if system.indices(Angle, Quaternion):
            raise PhyszooError("fno cannot differentiate a wrapped field. Declare it as a Scalar.")
        if not isinstance(known, Mapping | None):
            raise PhyszooError('known maps a channel to its derivative: {"u": "0.01*u_xx"}.')
        modes = whole_number(modes, "modes", 1, 10**4)
        options = {"width": width, "depth": depth, "modes": modes, "path": path, "network": network}
        super().__init__(system, **options, known=dict(known or {}))
        axes = AXES[: len(system.sites)]
        self.derivatives = {
            f"{name}_{''.join(along)}": (column, "".join(along))
            for column, name in enumerate(system.names)
            for order in range(1, 5)
            for along in combinations_with_replacement(axes, order)
        }
        names = [*system.names, *system.input_names, *axes, *self.derivatives]
        self.known = {system.index(k): Expression(text, names) for k, text in (known or {}).items()}

    @property
    def grid(self) -> Grid:
        return cast(Grid, self.system.domain)

    def new_space(self) -> Spectral:
        grid = self.grid
        highest = (
            min(n / length for n, length in zip(grid.shape, grid.extent)) * min(grid.extent) / 2
        )
        self.facts.setdefault("resolved", 0.6 * highest)
        self.facts.setdefault("dealias", False)
        return Spectral(grid, self.system.names, self.free, self.facts)

    def new_network(self, inputs: int) -> nn.Module:
        # Weights on waves that the data do not resolve would stay random, and act on a finer grid.
        self.facts.setdefault("modes", min(self.options["modes"], 3 * min(self.grid.shape) // 8))
        sizes = self.options["width"], self.options["depth"], self.facts["modes"]
        return FourierNetwork(self.grid, inputs, self.system.size, *sizes)

    def plan(self) -> Plan:
        size = int(np.clip(4096 // math.prod(self.grid.shape), 4, 32))
        few = max(2, size // 2)
        return Plan(((1, 0.85, size), (4, 0.12, few), (12, 0.03, few)), updates=1500, rate=8e-3)

    def hold(self, still: Tensor) -> None:
        """Only a whole end, or a whole channel, counts as held."""
        held = still.flatten(0, -2).all(0).expand_as(still).clone()
        for axis in range(0 if self.grid.periodic else still.ndim - 1):
            for end in (0, -1):
                whole = still.select(axis, end).reshape(-1, still.shape[-1]).all(0)
                held.select(axis, end).logical_or_(whole)
        super().hold(held)

    def carry_to(self, other: Self) -> None:
        if (other.grid.extent, other.grid.periodic) != (self.grid.extent, self.grid.periodic):
            raise PhyszooError(
                f"This model learned a grid of extent {self.grid.extent} with "
                f"periodic={self.grid.periodic}. Only the number of points may change."
            )
        for name in ("loads", "probes", "responses"):
            getattr(other, name).data = resampled(getattr(self, name), self.grid, other.grid.shape)
        held = self.free
        for axis, (old, new) in enumerate(zip(self.grid.shape, other.grid.shape)):
            index = torch.tensor([0, *[old // 2] * (new - 2), old - 1], device=held.device)
            held = held.index_select(axis, index)
        other.free = held
        ratio = max(1, *(new / old for old, new in zip(self.grid.shape, other.grid.shape)))
        finer = ratio ** self.space.explicit_order(self.weights)
        other.facts["parts"] = math.ceil(self.facts["parts"] * finer - 0.1)
        other.lay_out()

    def predict(self, t: ArrayLike, past: ArrayLike, u: ArrayLike | None = None) -> np.ndarray:
        """As for any model, at whatever resolution `past` has."""
        try:
            shape, axes = np.shape(past), len(self.grid.shape)
        except ValueError:
            return super().predict(t, past, u)
        channels = shape[axes + 1 :] or (1,)
        sites = shape[1 : axes + 1]
        if (
            len(sites) < axes
            or channels != (self.system.size,)
            or sites == self.grid.shape
            or min(sites) < 4
        ):
            return super().predict(t, past, u)
        return self.on(replace(self.grid, shape=sites)).predict(t, past, u)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        terms = super().loss(batch)
        return terms | {"equation": self._residual(batch)} if self.known else terms

    def _residual(self, batch: Batch) -> Tensor:
        """Simpson's rule over one step, from blends of two measured states: none is in the data."""
        step, u = self.facts.get("step", 1.0), batch.u[:, 0]
        state = self.initial(
            0.75 * batch.start + 0.5 * batch.start.roll(1, 0) - 0.25 * self.scales.center
        )
        with torch.no_grad():  # a first step lets the model shed the noise
            state = self.step(state, u, step)
        dt = u.new_full((len(u),), step)
        states = [state.x, self.advance(state, u, dt / 2).x, self.advance(state, u, dt).x]
        start, middle, end = (self._derivative(x, u) for x in states)
        columns = list(self.known)
        gap = (states[2] - states[0])[..., columns] - step * (start + 4 * middle + end) / 6
        gap = gap * (self.free / self.scales.spread)[..., columns]
        return EQUATION_WEIGHT * gap.square().mean()

    def _derivative(self, x: Tensor, u: Tensor) -> Tensor:
        values = dict(zip(self.system.names, x.unbind(-1)))
        values |= {name: per_sample(v, x[..., 0]) for name, v in zip(self.system.input_names, u.T)}
        places = [
            torch.arange(n).to(x) * length / (n - (not self.grid.periodic))
            for n, length in zip(self.grid.shape, self.grid.extent)
        ]
        values = dict(zip(AXES, torch.meshgrid(*places, indexing="ij"))) | values
        for name in set().union(*(equation.names for equation in self.known.values())) - set(
            values
        ):
            column, along = self.derivatives[name]
            values[name] = self.space.differentiate(x, along)[..., column]
        slopes = [equation(values).expand(x.shape[:-1]) for equation in self.known.values()]
        return torch.stack(slopes, -1)


def resampled(fields: Tensor, grid: Grid, shape: tuple[int, ...]) -> Tensor:
    """`fields` (n, *sites, channels) at another resolution."""
    from scipy.interpolate import make_interp_spline
    from scipy.signal import resample

    if not len(fields):
        return fields.new_zeros(0, *shape, fields.shape[-1])
    values = fields.detach().cpu().numpy()
    for axis, (old, new) in enumerate(zip(grid.shape, shape), 1):
        if grid.periodic:
            values = resample(values, new, axis=axis)
        else:
            spline = make_interp_spline(np.linspace(0, 1, old), values, min(3, old - 1), axis=axis)
            values = spline(np.linspace(0, 1, new))
    return torch.from_numpy(np.ascontiguousarray(values)).to(fields)
