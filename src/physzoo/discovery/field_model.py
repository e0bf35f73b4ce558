"""`FieldDiscovery`: a partial differential equation on a 1-D grid, as a model.

Space is spectral. A channel's own linear terms, which make the equation stiff, are integrated
exactly and the rest to fourth order: Cox and Matthews, "Exponential time differencing for stiff
systems" (2002). A grid that is not periodic is mirrored at its ends.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.discovery.result import Discovery
from physzoo.dynamics.state import State
from physzoo.errors import PhyszooError
from physzoo.models.flow import limit_step
from physzoo.models.interface import Dynamics
from physzoo.sparse.library import ORDERS, slope_names
from physzoo.system.domains import Grid
from physzoo.system.system import System


def line_of(system: System) -> Grid:
    if not isinstance(system.domain, Grid) or len(system.domain.shape) != 1:
        raise PhyszooError("discover takes a grid with one axis, or no domain at all.")
    return system.domain


class FieldDiscovery(Discovery):
    """`held` says whether each channel's ends keep their values. Other ends are insulated."""

    family = "discovered-field"

    def __init__(
        self,
        system: System,
        *,
        derivatives: Mapping[str, str],
        shown: Mapping[str, str],
        constants: Sequence[float],
        held: Sequence[bool],
    ) -> None:
        super().__init__(system, derivatives=derivatives, shown=shown, constants=constants)
        self.options = {name: self.options[name] for name in ("derivatives", "shown", "constants")}
        self.options["held"] = [bool(flag) for flag, _ in zip(held, system.names, strict=True)]
        self.grid = line_of(system)
        self.facts["stiffness"] = [[0.0] * len(ORDERS) for _ in system.names]

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        line, h = self._line(state.x), dt[:, None, None]
        symbol = (self._factors(line)[:, None] * line.new_tensor(self.facts["stiffness"])).sum(-1)

        def values(modes: Tensor) -> Tensor:
            return line + self._values(modes, line)

        def rest(modes: Tensor) -> Tensor:
            return self._modes(self.derivative(values(modes), u)) - symbol * modes

        start = self._modes(state.x - line)
        decay, (half, *_) = (h * symbol / 2).exp(), _phis(h * symbol / 2)
        first = rest(start)
        early = decay * start + h / 2 * half * first
        second = rest(early)
        third = rest(decay * start + h / 2 * half * second)
        fourth = rest(decay * early + h / 2 * half * (2 * third - first))
        one, two, three = _phis(h * symbol)
        change = (one - 3 * two + 4 * three) * first + (2 * two - 4 * three) * (second + third)
        end = decay**2 * start + h * (change + (4 * three - two) * fourth)
        return State(values(end), state.hidden)

    def adapt(self, data: Trajectories) -> None:
        """Split the linearised equation into the part that is integrated exactly and the rest,
        whose fastest rate sets the longest step."""
        Dynamics.adapt(self, data)
        limit_step(self, order=4)
        rows = np.linspace(0, data.rows - 1, 40).astype(int)
        x, u = (self.tensor(np.concatenate(part)[rows]) for part in (data.filled().x, data.u))
        values, size = self._quantities(x, u), self.system.size
        places = {name: (i, 0) for i, name in enumerate(self.system.names)} | slope_names(
            self.system
        )
        stiffness, rest = np.zeros((size, len(ORDERS))), np.zeros((size, size))
        finest, rates = float(self._factors(x).abs()[:, 1].max().sqrt()), self._rates(values, x)
        for name in places.keys() & values.keys():
            (column, order), nudge = places[name], 1e-6 * (float(values[name].abs().max()) or 1)
            moved = self._rates(values | {name: values[name] + nudge}, x)
            slopes = ((moved - rates) / nudge).flatten(0, 1).numpy(force=True)
            if order and (self.grid.periodic or order % 2 == 0):
                stiffness[column, order - 1] = slopes[:, column].mean()
                slopes[:, column] -= stiffness[column, order - 1]
            rest[:, column] += np.abs(slopes).max(0) * finest**order
        fastest, step = np.abs(np.linalg.eigvals(rest)).max(), self.facts["step"]
        longest = np.clip(1 / max(fastest, 1e-300), step / 1000, self.facts["longest_step"])
        self.facts |= {"stiffness": stiffness.tolist(), "longest_step": float(longest)}

    def _quantities(self, x: Tensor, u: Tensor) -> dict[str, Tensor]:
        line = self._line(x)
        modes, factors = self._modes(x - line), self._factors(x)
        used = {name for expression in self.expressions for name in expression.names}
        values = super()._quantities(x, u[:, None])
        for name, (column, order) in slope_names(self.system).items():
            if name in used:
                values[name] = self._values(modes[..., column] * factors[:, order - 1], x)
                if order == 1:
                    values[name] += (line[:, -1:] - line[:, :1])[..., column] / self.grid.extent[0]
        return values

    @property
    def _names(self) -> tuple[str, ...]:
        return (*super()._names, *slope_names(self.system))

    def _factors(self, x: Tensor) -> Tensor:
        """What each derivative does to each mode, (modes, orders)."""
        sites, spacing = x.shape[1], self.grid.extent[0] / (x.shape[1] - (not self.grid.periodic))
        sites = sites if self.grid.periodic else 2 * sites - 2
        numbers = 2j * math.pi * torch.fft.rfftfreq(sites, spacing, dtype=x.dtype, device=x.device)
        factors = numbers[:, None].expand(-1, len(ORDERS)).cumprod(1)
        if sites % 2 == 0:
            factors[-1, ::2] = 0  # the shortest wave has no slope at the sites
        return factors

    def _line(self, x: Tensor) -> Tensor:
        """Straight between held ends, and zero for other channels."""
        along = torch.linspace(0, 1, x.shape[1]).to(x)[:, None]
        return x[:, :1].lerp(x[:, -1:], along) * x.new_tensor(self.options["held"])

    def _modes(self, x: Tensor) -> Tensor:
        if not self.grid.periodic:
            held = x.new_tensor(self.options["held"])
            inside, ends = x[:, 1:-1], x[:, [0, -1]] * (1 - held)
            x = torch.cat([ends[:, :1], inside, ends[:, 1:], inside.flip(1) * (1 - 2 * held)], 1)
        return torch.fft.rfft(x, dim=1)

    def _values(self, modes: Tensor, like: Tensor) -> Tensor:
        sites = like.shape[1]
        return torch.fft.irfft(modes, sites if self.grid.periodic else 2 * sites - 2, 1)[:, :sites]


def _phis(z: Tensor) -> list[Any]:
    """(exp z - 1)/z and the next two of its kind; by their series where that would cancel."""
    is_small = z.abs() < 0.1
    safe, phis = torch.where(is_small, 1, z), [z.exp()]
    for order in (1, 2, 3):
        series = torch.zeros_like(z)
        for power in range(7, -1, -1):
            series = series * z + 1 / math.factorial(power + order)
        phis.append(
            torch.where(is_small, series, (phis[-1] - 1 / math.factorial(order - 1)) / safe)
        )
    return phis[1:]
