"""Finds and takes off wrappers, however deep they lie among other wrappers and ensembles."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from physzoo.errors import PhyszooError
from physzoo.models.interface import Dynamics
from physzoo.models.wrapper import Wrapper

Layer = TypeVar("Layer", bound=Wrapper)


def layers(model: Dynamics, kind: type[Layer]) -> list[Layer]:
    """The wrappers of this kind in `model`, the outermost first."""
    if not isinstance(model, Dynamics):
        raise PhyszooError(f"A model is needed here, not {model!r}.")
    return [part for part in model.modules() if isinstance(part, kind)]


def without(
    model: Dynamics,
    kind: type[Layer],
    instead: Callable[[Layer, Dynamics], Dynamics] = lambda layer, inner: inner,
) -> Dynamics:
    """`model` with each wrapper of this kind replaced by `instead(wrapper, what it wraps)`.

    The result shares its weights with `model`, which is left as it is.
    """

    def rebuilt(part: nn.Module) -> Any:
        if isinstance(part, kind):
            return instead(part, rebuilt(part.model))
        if not any(isinstance(child, kind) for child in part.modules()):
            return part
        clone = copy.copy(part)
        clone._modules = {name: rebuilt(child) for name, child in part.named_children()}
        if isinstance(clone, Dynamics):
            clone.parts_replaced()
        return clone

    return rebuilt(model) if layers(model, kind) else model
