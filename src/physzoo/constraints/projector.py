"""Decides how a set of constraints is met: in closed form where possible, otherwise jointly."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.constraints.constraint import Constraint, Contact, Metric, Pointwise
from physzoo.constraints.fields import Boundary, Conserved, FieldRules
from physzoo.constraints.impacts import held_back, impact
from physzoo.constraints.shapes import Plane, Sphere
from physzoo.constraints.solver import TOLERANCE, Solver
from physzoo.errors import PhyszooError
from physzoo.system.channels import Momentum, Quaternion, Velocity
from physzoo.system.system import System


class Nearest(NamedTuple):
    x: Tensor
    feasible: Tensor | None  # (batch,); None if there are only closed forms, which cannot fail
    converged: Tensor | None


class Limits(nn.Module):
    """A coordinate that reaches a limit stops there: its velocity may point only away from it."""

    bounds: Tensor
    is_rate: Tensor

    def __init__(self, system: System, bounds: Tensor) -> None:
        super().__init__()
        partner = dict(zip(*reversed(system.pairs(Velocity, Momentum))))
        self.coordinate = [partner.get(i, i) for i in range(system.size)]
        is_rate = torch.tensor([i in partner for i in range(system.size)], device=bounds.device)
        self.register_buffer("bounds", bounds, persistent=False)
        self.register_buffer("is_rate", is_rate, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        low, high = self.bounds
        at_low, at_high = (x <= low)[..., self.coordinate], (x >= high)[..., self.coordinate]
        blocked = self.is_rate & ((at_low & (x < 0)) | (at_high & (x > 0)))
        return torch.where(blocked, 0.0, x).clamp(low, high)


class Projector:
    """Works in float64 on states (batch, *sites, channels)."""

    def __init__(
        self, constraints: Sequence[Constraint], bounds: np.ndarray, space: Metric
    ) -> None:
        system, self.space, self.bounds = space.system, space, bounds
        self.pointwise = [c for c in constraints if isinstance(c, Pointwise)] + [
            Sphere(c.names, 0.0, 1.0, "on") for c in system.state if isinstance(c, Quaternion)
        ]
        rules = [c for c in constraints if isinstance(c, Boundary | Conserved)]
        self.fields = [
            FieldRules([rule for rule in rules if rule.channel == name], system, bounds)
            for name in dict.fromkeys(rule.channel for rule in rules)
        ]
        moved = [{*c.columns(space), *c.partners(space)} for c in self.pointwise]
        limits = [
            Plane([system.names[i]], [1 - 2 * side], (1 - 2 * side) * bounds[side, i])
            for side, i in np.argwhere(np.isfinite(bounds)).tolist()
        ]
        stopped = [{*limit.columns(space), *limit.partners(space)} for limit in limits]
        uses = Counter(i for columns in moved + stopped for i in columns)
        self.alone = [
            constraint
            for constraint, columns in zip(self.pointwise, moved)
            if constraint.has_closed_form(space) and all(uses[i] == 1 for i in columns)
        ]
        joint = [c for c in self.pointwise if not any(c is other for other in self.alone)]
        shared = {i for c in joint for i in c.columns(space) + c.partners(space)}
        shared |= {i for columns in stopped if columns & shared for i in columns}
        joint += [limit for limit, columns in zip(limits, stopped) if columns & shared]
        self.solver = Solver(joint, space) if joint else None
        # What the solver or a field's rules keep within limits is not clamped before they act.
        self.own_bounds = bounds.copy()
        self.own_bounds[:, [*shared, *(rules.column for rules in self.fields)]] = [
            [-np.inf],
            [np.inf],
        ]
        self.limits = Limits(system, torch.from_numpy(self.own_bounds))
        self.rough = [c for c in self.pointwise if isinstance(c, Contact) and c.friction]
        for contact in (c for c in self.pointwise if isinstance(c, Contact)):
            if (contact.friction or contact.restitution) and not contact.partners(space):
                raise PhyszooError(f"{contact} needs a velocity for each channel that it reads.")
        for field in self.fields:
            if any(field.column in columns for columns in moved):
                raise PhyszooError(
                    f"A boundary or a total of {system.names[field.column]!r} can be combined with "
                    "limits, but with no other constraint on that channel."
                )

    def __call__(self, x: Tensor, before: Tensor) -> Nearest:
        space, shape = self.space, x.shape
        x, before = (part.reshape(-1, shape[-1]) for part in (x, before))
        feasible = converged = None
        for contact in self.rough:
            x = held_back(x, before, contact, space)
        for constraint in self.alone:
            touching, x = constraint.value(x, before, space) <= 0, constraint.nearest(x, space)
            if constraint.partners(space):
                x = impact(x, touching[:, None], [constraint], space)
        if self.solver is not None:
            x, *flags = self.solver(x, before)
            feasible, converged = (flag.view(shape[0], -1).all(1) for flag in flags)
        if np.isfinite(self.own_bounds).any():
            x = self.limits.to(x.device)(x)
        if self.fields:
            x, before = (part.reshape(shape[0], -1, shape[-1]) for part in (x, before))
            channels, met = list(x.unbind(2)), []
            for field in self.fields:
                earlier = before[..., field.column]
                channels[field.column] = values = field.nearest(channels[field.column], earlier)
                values = values.clamp(field.low, field.high)
                rounding = 1e-13 * values.abs().amax(1)
                met.append(field.violation(values, earlier) <= TOLERANCE + rounding)
            x = torch.stack(channels, 2)
            feasible = torch.stack(met + ([] if feasible is None else [feasible])).all(0)
        if feasible is not None:
            x = x.clamp(*x.new_tensor(self.bounds))  # limits hold to the last digit
        return Nearest(x.reshape(shape), feasible, converged)

    def closed(self, rows: Tensor) -> Tensor:
        """The projection by closed forms, of states and those before them side by side."""
        return self(*rows.chunk(2, 1)).x

    def violation(self, x: Tensor, before: Tensor) -> Tensor:
        """The largest excess over any constraint, each in its own unit, (batch,)."""
        batch, (low, high) = len(x), x.new_tensor(self.bounds)
        x, before = (part.reshape(-1, x.shape[-1]) for part in (x, before))
        parts = [(low - x).maximum(x - high)]
        for constraint in self.pointwise:
            value = constraint.value(x, before, self.space)
            parts.append(value.abs() if constraint.equal else -value)
            if constraint.equal and constraint.partners(self.space):
                parts.append((constraint.rate_gradient(x, self.space) * x).sum(1).abs())
        for field in self.fields:
            parts.append(
                field.violation(*(p[:, field.column].view(batch, -1) for p in (x, before)))
            )
        return torch.cat([part.reshape(batch, -1) for part in parts], 1).amax(1).relu()
