"""What a safety filter guards: a model's limits and inequalities, and the user's barriers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.compile.functions import UserFunction
from physzoo.constraints.constraint import Metric, Pointwise, real
from physzoo.constraints.layers import layers, without
from physzoo.constraints.projected import Projected
from physzoo.errors import PhyszooError
from physzoo.models.interface import Dynamics
from physzoo.system.equations import Expression

Function = Callable[[Tensor], Tensor]  # states (batch, *sites, channels) to (batch, *sites)
Barrier = str | Function


def limits_of(model: Dynamics) -> np.ndarray:
    """The bounds (2, channels) that all projections in `model` keep; if none, the system's."""
    found = [layer.projector.bounds for layer in layers(model, Projected)] or [model.system.bounds]
    return np.stack([np.max(found, 0)[0], np.min(found, 0)[1]])


def inequalities_of(model: Dynamics) -> list[Function]:
    """The inequalities of all projections in `model`, each once, and negative where broken."""
    found = {
        repr(constraint.to_dict()): partial(_value, constraint, layer.projector.space)
        for layer in layers(model, Projected)
        for constraint in layer.constraints
        if _is_inequality(constraint)
    }
    return list(found.values())


def has_guards(model: Dynamics) -> bool:
    return bool(np.isfinite(limits_of(model)).any() or inequalities_of(model))


def unstopped(model: Dynamics) -> Dynamics:
    """`model` without the limits and inequalities that would hide every violation ahead.

    Equalities, such as a rod, are part of how it moves, and stay.
    """

    def equalities(layer: Projected, inner: Dynamics) -> Dynamics:
        kept = [constraint for constraint in layer.constraints if not _is_inequality(constraint)]
        limited = np.isfinite(inner.system.bounds).any(0)
        lifted = {name: None for name, is_limited in zip(inner.system.names, limited) if is_limited}
        weights = layer.options["weights"]
        return Projected(inner, kept, limits=lifted, weights=weights) if kept else inner

    return without(model, Projected, equalities)


def given_barriers(model: Dynamics, given: Barrier | Sequence[Barrier]) -> list[Function]:
    """The user's barriers as functions, each tried on states around those of the model's data."""
    entries = given if isinstance(given, list | tuple) else [given]
    functions = [_function(entry, model.system.names) for entry in entries]
    for index, function in enumerate(functions):
        name = f"Barrier {index + 1}"
        x = typical_states(model, 3.0)
        values = checked_values(function, x, name)
        if torch.isin(values, values.new_tensor([-1, 0, 1])).all() and not _has_slope(function, x):
            raise PhyszooError(
                f"{name} only switches between whole numbers, as a comparison does, so it does not "
                "show the border coming. Return a signed distance, such as 0.5 - x[:, 0]."
            )
        if callable(entries[index]) and not isinstance(function, nn.Module):
            functions[index] = UserFunction(function, None, [x])
    return functions


@torch.no_grad()
def checked_values(function: Function, x: Tensor, name: str) -> Tensor:
    """A barrier's values (batch, sites) at `x`."""
    return real(function(x), name, x.shape[:1], x.shape[:-1], (len(x), 1)).reshape(len(x), -1)


def typical_states(model: Dynamics, spreads: float, count: int = 17) -> Tensor:
    """The same random states (count, *sites, channels) each time, around the data's center."""
    system, scales = model.system, model.scales
    draws = np.random.default_rng(0).normal(size=(count, *system.sites, system.size))
    return model.geometry.normalised(scales.center + spreads * scales.spread * model.tensor(draws))


def _function(entry: object, names: tuple[str, ...]) -> Function:
    if callable(entry):
        return entry
    if not isinstance(entry, str):
        raise PhyszooError(
            f"A barrier is equation text or a torch function of the state, not {entry!r}."
        )
    expression = Expression(entry, names)
    if not expression.names:
        raise PhyszooError(f"The barrier {entry!r} reads no channel.")
    return lambda x: expression(dict(zip(names, x.unbind(-1))))


def _has_slope(function: Function, x: Tensor) -> bool:
    with torch.enable_grad():
        try:
            return function(x.clone().requires_grad_()).requires_grad
        except RuntimeError:  # it goes through NumPy
            return False


def _is_inequality(constraint: object) -> TypeGuard[Pointwise]:
    return isinstance(constraint, Pointwise) and not constraint.equal


def _value(constraint: Pointwise, space: Metric, x: Tensor) -> Tensor:
    points = x.reshape(-1, x.shape[-1]).double()
    return constraint.value(points, points, space).view(x.shape[:-1])
