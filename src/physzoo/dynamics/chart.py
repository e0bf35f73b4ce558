"""Local coordinates of a model's flat states, in which errors, noise and Jacobians are taken."""

import torch
from torch import Tensor

from physzoo.dynamics.process import Process
from physzoo.dynamics.state import State
from physzoo.numerics.jacobian import jacobian


class Chart:
    """The unknowns are the state's columns, three for a quaternion and none for an output that
    follows from them; then the first `hidden` entries of the hidden state. All are in spreads.

    `rows` lists the columns that stand for a measurement's coordinates, and `entries` the places
    in a flat state that stand for the unknowns. `columns` adds the outputs to those.
    """

    def __init__(self, model: Process, hidden: int = 0) -> None:
        self.model, self.channels, self.rows = model, model.system.size, model.geometry.tangent
        self.entries = [column for column in self.rows if column not in model.derived]
        self.entries += range(self.channels, self.channels + hidden)
        self.columns = self.entries + model.derived
        self.size, self.width = len(self.entries), self.channels + hidden
        self.scale = torch.cat([model.scales.spread, model.scales.spread.new_ones(hidden)])
        for start in model.geometry.quaternions:
            # A rotation is twice as long as the chord of its quaternion.
            self.scale[start : start + 4] = 2 * self.scale[start : start + 4].square().mean().sqrt()
        self._basis = torch.diag(self.scale)[self.entries]

    def plus(self, z: Tensor, change: Tensor) -> Tensor:
        """Return `z` (..., flat size) moved by `change` (..., size). Outputs stay as they were."""
        change, channels = change @ self._basis, self.channels
        x = self.model.geometry.plus(z[..., :channels], change[..., :channels])
        hidden = z[..., channels : self.width] + change[..., channels:]
        return torch.cat([x, hidden, z[..., self.width :].expand(*x.shape[:-1], -1)], -1)

    def minus(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the change (..., size) that leads from the flat states `b` to `a`."""
        x = self.model.geometry.minus(a[..., : self.channels], b[..., : self.channels])
        hidden = (a - b)[..., self.channels : self.width]
        return (torch.cat([x, hidden], -1) / self.scale)[..., self.entries]

    def with_outputs(self, z: Tensor) -> Tensor:
        if not self.model.derived:
            return z
        state = State.from_flat(z.flatten(0, -2), self.model.system)
        return self.model.with_outputs(state).flat().view(z.shape)

    def offsets(self, z: Tensor, row: Tensor) -> Tensor:
        """Return how far the channels of `z` lie from `row`, (..., rows); NaN if not measured."""
        change = self.model.geometry.minus(z[..., : self.channels], row)
        return (change / self.scale[: self.channels])[..., self.rows]

    def sensitivity(self, z: Tensor) -> Tensor:
        """Return the Jacobian (..., rows, size) of a measurement, at states with their outputs."""
        if not self.model.derived:
            return torch.eye(len(self.rows), self.size).to(z)

        def measured(change: Tensor) -> Tensor:
            here = z[..., None, :]
            return self.offsets(
                self.with_outputs(self.plus(here, change)), here[..., : self.channels]
            )

        return jacobian(measured, z.new_zeros(*z.shape[:-1], self.size), nudge(z))[1]


def nudge(like: Tensor) -> float:
    """Return the step, in spreads, of a forward difference at this precision."""
    return torch.finfo(like.dtype).eps ** 0.4
