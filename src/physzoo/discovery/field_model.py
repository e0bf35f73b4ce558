"""`FieldDiscovery`: a partial differential equation on a line or a plane, as a model.

Space is spectral. A channel's own linear terms, which make the equation stiff, are integrated
exactly and the rest to fourth order. A grid that is not periodic is mirrored at its ends.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.discovery.result import Discovery
from physzoo.dynamics.state import State, per_sample
from physzoo.errors import PhyszooError
from physzoo.models.flow import limit_step
from physzoo.models.interface import Dynamics
from physzoo.numerics.integrators import etdrk4
from physzoo.numerics.jacobian import jacobian
from physzoo.numerics.matrices import array
from physzoo.sparse.fourier import FourierBasis
from physzoo.sparse.library import DERIVATIVES, derivative_names
from physzoo.sparse.terms import NUDGE
from physzoo.system.domains import Grid
from physzoo.system.system import System

STABLE = 2.0  # the fastest rate times a step; fourth-order steps are stable up to 2.8


def grid_of(system: System) -> Grid:
    if not isinstance(system.domain, Grid) or len(system.domain.shape) not in DERIVATIVES:
        raise PhyszooError("discover takes a grid with one or two axes, or no domain at all.")
    if system.domain.maps or system.domain.mask is not None:
        raise PhyszooError("discover takes a grid without maps or a mask. Fit fno on this one.")
    return system.domain


class FieldDiscovery(Discovery):
    """`held` says whether each channel's ends keep their values, by one flag or by (axes, 2).
    Other ends are insulated."""

    family = "discovered-field"

    def __init__(
        self,
        system: System,
        *,
        derivatives: Mapping[str, str],
        shown: Mapping[str, str],
        constants: Sequence[float],
        held: Sequence[Any],
    ) -> None:
        super().__init__(system, derivatives=derivatives, shown=shown, constants=constants)
        self.options = {name: self.options[name] for name in ("derivatives", "shown", "constants")}
        grid, self.options["held"] = grid_of(system), np.array(held, bool).tolist()
        self.alongs, free = DERIVATIVES[len(grid.shape)], torch.ones(system.size, *grid.shape)
        for own, flags in zip(free, self.options["held"], strict=True):
            for axis, side in np.argwhere(np.broadcast_to(flags, (own.ndim, 2))).tolist():
                own.select(axis, -side).zero_()
        self.basis = FourierBasis(grid, free, ("", *self.alongs))
        self.facts["stiffness"] = [[0.0] * len(self.alongs) for _ in system.names]
        used = {name for expression in self.expressions for name in expression.names}
        self.read = {name: (column, "") for column, name in enumerate(system.names)}
        self.read |= {name: at for name, at in derivative_names(system).items() if name in used}

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        basis, x = self.basis, state.x
        symbols = torch.view_as_complex(basis.symbols[1:])
        linear = torch.tensordot(symbols.new_tensor(self.facts["stiffness"]), symbols, 1)
        start, ramp = basis.split(x.movedim(-1, 1))
        read = self._reader(ramp, u)

        def explicit(spectrum: Tensor) -> Tensor:
            return basis.spectrum(self._rates(read(spectrum), x).movedim(-1, 1)) - linear * spectrum

        end = basis.values(etdrk4(start, linear, explicit, per_sample(dt, x), 1))
        return State((end if ramp is None else end + ramp).movedim(1, -1), state.hidden)

    def adapt(self, data: Trajectories) -> None:
        """Split the linearised equation into the part that is integrated exactly and the rest,
        whose fastest rate sets the longest step."""
        Dynamics.adapt(self, data)
        limit_step(self, order=4)
        rows = np.linspace(0, data.rows - 1, 40).astype(int)
        x, u = (self.tensor(np.concatenate(part)[rows]) for part in (data.filled().x, data.u))
        values, size = self._quantities(x, u), self.system.size
        stiffness, rest = np.zeros((size, len(self.alongs))), np.zeros((size, size))
        finest = math.pi / min(self.basis.spacing)

        def rates(points: Tensor) -> Tensor:
            inputs = {name: value[..., None] for name, value in values.items()}
            return self._rates(inputs | dict(zip(self.read, points.unbind(-1))), points)

        points = torch.stack([values[name] for name in self.read], -1)
        _, by_value = jacobian(
            rates, points, NUDGE * points.abs().flatten(0, -2).amax(0).clamp(min=1e-100)
        )
        for (column, along), by in zip(
            self.read.values(), array(by_value).T.reshape(len(self.read), size, -1)
        ):
            if along and self.basis.is_even(along):
                stiffness[column, self.alongs.index(along)] = by[column].mean()
                by[column] -= by[column].mean()
            rest[:, column] += np.abs(by).max(1) * finest ** len(along)
        fastest, step = np.abs(np.linalg.eigvals(rest)).max(), self.facts["step"]
        longest = np.clip(STABLE / max(fastest, 1e-300), step / 1000, self.facts["longest_step"])
        self.facts |= {"stiffness": stiffness.tolist(), "longest_step": float(longest)}

    def _quantities(self, x: Tensor, u: Tensor) -> dict[str, Tensor]:
        spectrum, ramp = self.basis.split(x.movedim(-1, 1))
        return self._reader(ramp, u)(spectrum)

    def _reader(self, ramp: Tensor | None, u: Tensor) -> Callable[[Tensor], dict[str, Tensor]]:
        """Return the map from a spectrum to all that the equations read, in one transform."""
        basis, places = self.basis, self.read.values()
        columns = torch.tensor([column for column, _ in places], device=u.device)
        multipliers = torch.stack([basis.multiplier(along) for _, along in places])
        inputs = dict(zip(self.system.input_names, u.T[(..., *(None,) * len(basis.dims))]))
        if ramp is not None:
            ramp = torch.stack([basis.of_ramp(d, ramp[:, column]) for column, d in places], 1)

        def read(spectrum: Tensor) -> dict[str, Tensor]:
            values = basis.values(spectrum.index_select(1, columns) * multipliers)
            return inputs | dict(
                zip(self.read, (values if ramp is None else values + ramp).unbind(1))
            )

        return read

    @property
    def _names(self) -> tuple[str, ...]:
        return (*super()._names, *derivative_names(self.system))
