"""`FieldModel`: how `pde`, `fno` and `gnn` are fitted, and moved to another grid or graph."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import ArrayLike

from physzoo.data.trajectories import Trajectories
from physzoo.errors import PhyszooError
from physzoo.models.fields.fitting import fit_field
from physzoo.models.fields.network import FieldNetwork
from physzoo.models.fields.step import FieldStep
from physzoo.models.fields.transfer import carry
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Learner
from physzoo.runtime import seeded
from physzoo.sparse.field_terms import AXES
from physzoo.system.channels import Angle, Quaternion
from physzoo.system.domains import Domain, Graph, Grid
from physzoo.system.system import System

FEWEST_POINTS = 4  # on an axis of a grid


class FieldModel(FieldStep):
    def __init__(self, system: System, **options: Any) -> None:
        name, network = self.family, options.get("network", False)
        if isinstance(system.domain, Grid):
            if len(system.sites) > len(AXES) or min(system.sites) < FEWEST_POINTS:
                raise PhyszooError(
                    f"{name} needs a grid of one to three axes, with four or more points on each."
                )
            if system.indices(Angle, Quaternion):
                raise PhyszooError(
                    f"{name} cannot differentiate a wrapped field. Declare it as a Scalar."
                )
        elif system.indices(Quaternion):
            raise PhyszooError(f"{name} has no messages for a quaternion. Declare four Scalars.")
        if network not in ("auto", True, False):
            raise PhyszooError(f'network must be "auto", True or False, not {network!r}.')
        super().__init__(system, **options)

    def learner(self) -> Learner:
        return self._learn

    def _learn(self, data: Trajectories, fitting: FitOptions) -> None:
        self.learn_together([data], fitting)

    def learn_together(self, data: Sequence[Trajectories], fitting: FitOptions) -> None:
        if data[0].system.domain != self.system.domain:
            raise PhyszooError(
                "The data lie on another domain than the model. Fit model.on(data.system.domain)."
            )
        if fitting.penalties and self.wanted is not True:
            raise PhyszooError(
                "Penalties act only on a network, so fit fno or gnn with network=True."
            )
        fit_field([self, *(self.on(runs.system.domain) for runs in data[1:])], data, fitting)

    def on(self, domain: Domain | None) -> Self:
        """A copy of this model for another resolution, graph or number of particles."""
        if type(domain) is not type(self.system.domain):
            raise PhyszooError(f"This model runs on a {type(self.system.domain).__name__}.")
        with seeded(0):
            other = type(self)(replace(self.system, domain=domain), **self.options).to(self.free)
        other.facts.update(copy.deepcopy(self.facts))
        other.scales = copy.deepcopy(self.scales)
        if self.network is not None:
            _refuse_other_attributes(self.system.domain, domain)
            other.lay_out()
            with seeded(0):
                other.add_network(self.network.is_released)
            cast(FieldNetwork, other.network).take(self.network)
        with torch.no_grad():
            other.weights.copy_(self.weights)
            other.gain.copy_(self.gain)
            carry(self, other)
        return other.train(self.training)

    def terms(self) -> dict[str, list[str]]:
        """The names of the terms that the fit kept for each channel."""
        return {
            name: [term.name for term, weight in zip(self.space.terms, column) if weight]
            for name, column in zip(self.system.names, self.weights.T.tolist())
        }

    def network_free_terms(self) -> dict[str, list[str]] | None:
        return self.terms() if self.network is None and "step" in self.facts else None

    def predict(self, t: ArrayLike, past: ArrayLike, u: ArrayLike | None = None) -> np.ndarray:
        """As for any model; on a grid, at whatever resolution `past` has."""
        grid, axes = self.system.domain, len(self.system.sites)
        try:
            shape = np.shape(past)
        except ValueError:
            shape = ()
        sites, channels = shape[1 : axes + 1], shape[axes + 1 :] or (1,)
        is_field = len(sites) == axes and channels == (self.system.size,)
        if (
            isinstance(grid, Grid)
            and is_field
            and sites != grid.shape
            and min(sites) >= FEWEST_POINTS
        ):
            return self.on(grid.resized(sites)).predict(t, past, u)
        return super().predict(t, past, u)


def _refuse_other_attributes(old: Domain | None, new: Domain | None) -> None:
    def names(domain: Any) -> list[str]:
        return [*domain.attributes, *(domain.edge_attributes if isinstance(domain, Graph) else ())]

    if names(old) != names(new):
        raise PhyszooError(f"This model reads the attributes {names(old)}, not {names(new)}.")
