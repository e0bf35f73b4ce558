"""Passes the impulse of a stop through the mass matrix to the other joints.

    M (v after - v before) = normal · impulse

It acts before the projection, which then finds little left to do.
"""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.constraints.constraint import Constraint, Contact, Metric, Pointwise
from physzoo.constraints.impacts import jolted, struck
from physzoo.constraints.inertia import identified
from physzoo.constraints.projector import Limits
from physzoo.constraints.shortcut import is_followed
from physzoo.errors import FitWarning
from physzoo.models.interface import Dynamics
from physzoo.numerics.matrices import placed, solve_positive
from physzoo.system.channels import Momentum, Velocity


class Coupling(nn.Module):
    """Of the `limits` and of those `constraints` that are contacts of joints.

    Where the model's mass matrix is learned, `identify` finds out how far to trust it.
    """

    limits: Limits
    correction: Tensor  # see `Identified`
    is_known: Tensor

    def __init__(
        self, model: Dynamics, limits: Limits, constraints: Sequence[Constraint], space: Metric
    ) -> None:
        super().__init__()
        self.limits, self.space = limits, space
        self.q, self.v = model.system.pairs(Velocity, Momentum)
        self.momenta = [i for i in self.v if i in model.system.indices(Momentum)]
        pointwise = [c for c in constraints if isinstance(c, Pointwise)]
        # An equality shares a contact's impulse, and weights are the user's own masses.
        apart = {i for c in pointwise if c.equal for i in c.columns(space)}
        apart |= set(np.flatnonzero(space.weights != 1).tolist())
        self.contacts = [
            c
            for c in pointwise
            if isinstance(c, Contact) and c.partners(space) and not apart & {*c.columns(space)}
        ]
        is_limited = limits.bounds.isfinite().any(0).cpu().numpy()
        stopped = {i for c in self.contacts for i in c.columns(space)}
        self.stopped = [j for j, i in enumerate(self.q) if is_limited[i] or i in stopped]
        read = {i for c in pointwise for i in c.columns(space)} | {*np.flatnonzero(is_limited)}
        self.reads_momenta = bool(read & {*self.momenta})
        self.is_learned = model.inertia_source == "motion"
        if self.is_learned:
            self.register_buffer("correction", model.tensor(np.zeros((len(self.q),) * 2)))
            self.register_buffer("is_known", model.tensor(0.0))

    def identify(self, model: Dynamics, *, quietly: bool = False) -> None:
        """Work out the mass matrix of a fitted `model`, and warn of what its data leave open."""
        if not self.is_learned or "step" not in model.facts:
            return
        correction, doubt = identified(model, self.stopped)
        self.correction.copy_(model.tensor(0.0 if correction is None else correction))
        self.is_known.fill_(correction is not None)
        if quietly or not doubt:
            return
        stops = " or ".join(repr(model.system.names[self.q[joint]]) for joint in self.stopped)
        warnings.warn(
            "Many mass matrices give this model's motion, so its data do not fix the impulse that "
            f"a stop of {stops} passes to the other joints. {doubt} To be sure, fit diffsim, or "
            "phnn with its energy. With coupled=False each joint stops alone.",
            FitWarning,
            stacklevel=3,
        )

    def forward(
        self, model: Dynamics, x: Tensor, before: Tensor, project: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """`project` of `x` (batch, channels), once the stops that it has passed have acted."""
        if not is_followed() and not self._touches(x):
            return project(x)
        # That of the state before is one which a kernel has worked out already.
        mass = self._mass(model, x if self.momenta else before).to(x)
        if self.momenta:
            x = placed(x, self.v, solve_positive(mass, x[:, self.v]))
        for contact in self.contacts:
            x = struck(x, contact, mass, self.space)
        x = project(jolted(x, self.limits(x), mass, self.q, self.v))
        if self.momenta:
            x = placed(x, self.v, (mass.to(x) @ x[:, self.v, None])[..., 0])
        return x

    def _touches(self, x: Tensor) -> bool:
        low, high = self.limits.bounds
        gaps = [x - low, high - x, *(c.value(x.double(), x, self.space) for c in self.contacts)]
        return any((gap <= 0).any() for gap in gaps)

    def _mass(self, model: Dynamics, x: Tensor) -> Tensor:
        mass = model.inertia(model.tensor(x))
        assert mass is not None
        if not self.is_learned:
            return mass
        corrected = mass + mass @ self.correction @ mass
        return torch.where(self.is_known > 0, corrected, torch.eye(len(self.q)).to(mass))
