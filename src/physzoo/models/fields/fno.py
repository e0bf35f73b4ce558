"""`fno`: a Fourier neural operator that steps a field on a grid.

    x ← x + h · FNO(x, u)

With `path`, the known terms of `pde` take the step first, and the operator learns what they leave.
No weight belongs to a grid point, so the model runs at resolutions it never saw. Ends that never
move in the data stay exactly where they are. With `known`, the residual of an equation joins the
loss.

Li et al., "Fourier Neural Operator for Parametric Partial Differential Equations" (2021), and
"Physics-Informed Neural Operator for Learning Partial Differential Equations" (2021).
"""

from collections.abc import Mapping
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from physzoo.data.windows import Batch
from physzoo.dynamics.state import per_sample
from physzoo.errors import PhyszooError
from physzoo.models.fields.field import FieldModel
from physzoo.models.fields.grid_network import GridNetwork
from physzoo.models.fields.grid_space import GridSpace
from physzoo.models.fields.network import FieldNetwork
from physzoo.models.fields.released_fno import FourierNetwork
from physzoo.models.layers import whole_number
from physzoo.sparse.field_terms import AXES
from physzoo.system.domains import Grid
from physzoo.system.equations import Expression
from physzoo.system.system import System

EQUATION_WEIGHT = 100.0  # an equation has no noise, and its residual spans one step, not a window


class FourierOperator(FieldModel):
    """`known` maps a channel to its whole time derivative, such as "0.01*u_xx - u*u_x"."""

    family = "fno"
    space: GridSpace

    def __init__(
        self,
        system: System,
        *,
        width: int = 24,
        depth: int = 3,
        modes: int = 12,
        path: bool = True,
        network: bool | str = True,
        known: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(system.domain, Grid):
            raise PhyszooError("fno needs a system with domain=Grid(...) of one to three axes.")
        if not isinstance(known, Mapping | None):
            raise PhyszooError('known maps a channel to its derivative: {"u": "0.01*u_xx"}.')
        super().__init__(
            system,
            width=whole_number(width, "width", 2, 512),
            depth=whole_number(depth, "depth", 1, 32),
            modes=whole_number(modes, "modes", 1, 10**4),
            path=path,
            network=network,
            known=dict(known or {}),
        )
        self.grid = system.domain
        axes = AXES[: len(system.sites)]
        self.derivatives = {
            f"{name}_{''.join(along)}": (column, "".join(along))
            for column, name in enumerate(system.names)
            for order in range(1, 5)
            for along in combinations_with_replacement(axes, order)
        }
        names = [*system.names, *system.input_names, *axes, *self.derivatives]
        self.known = {system.index(k): Expression(text, names) for k, text in (known or {}).items()}

    def new_network(self, inputs: int) -> FieldNetwork:
        sizes = (self.options[name] for name in ("width", "depth", "modes"))
        return GridNetwork(self.grid, inputs, self.system.size, *sizes)

    def released_network(self, inputs: int) -> FieldNetwork:
        sizes = self.options["width"], self.options["depth"], self.facts["modes"]
        return FourierNetwork(self.grid, inputs, self.system.size, *sizes)

    def physics_loss(self, batch: Batch) -> dict[str, Tensor]:
        return {"equation": self._residual(batch)} if self.known else {}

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
        places = map(x.new_tensor, self.grid.places)
        values = dict(zip(AXES, torch.meshgrid(*places, indexing="ij"))) | values
        used = {name for equation in self.known.values() for name in equation.names}
        for name in used - values.keys():
            column, along = self.derivatives[name]
            derived = self.space.basis.differentiate(x.movedim(-1, 1), along)
            values[name] = derived[:, column] / self.space.unit ** len(along)
        rates = [equation(values).expand(x.shape[:-1]) for equation in self.known.values()]
        return torch.stack(rates, -1)
