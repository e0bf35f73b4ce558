"""Models of one shape, stepped in one vectorised call."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from physzoo.dynamics.state import State
from physzoo.models.interface import Dynamics

# What a fit reports of itself. No step reads these.
REPORTS = {
    "error",
    "loss",
    "window",
    "estimation",
    "bands",
    "range",
    "notes",
    "held_out",
    "ranking",
}
FEWEST = 3  # models, below which vectorising costs more than it saves
MOST_SAMPLES = 1024  # above which the time goes into arithmetic, and not into calls


def advance_each(
    models: Sequence[Dynamics],
    states: Sequence[State],
    u: Tensor,
    dt: Tensor,
    generator: torch.Generator | None,
) -> list[State]:
    """Each model's step from its own state."""
    # A trace has one sample, and its kernel is one call however the members are written down.
    if len(models) >= FEWEST and 1 < len(u) <= MOST_SAMPLES and _are_alike(models):
        holder = _Advance(models[0])
        named = [dict(chain(m.named_parameters("model"), m.named_buffers("model"))) for m in models]
        stacked = {name: torch.stack([own[name] for own in named]) for name in named[0]}

        def advance(tensors: dict[str, Tensor], state: State) -> State:
            arguments = state, u, dt, generator
            return torch.func.functional_call(holder, tensors, arguments, tie_weights=False)

        try:
            starts = State(*map(torch.stack, zip(*states)))
            ends = torch.vmap(advance, randomness="different")(stacked, starts)
            return list(map(State, *ends))
        except (RuntimeError, ValueError):  # a step that branches on values, as adaptive ones do
            pass
    return [model.advance(state, u, dt, generator) for model, state in zip(models, states)]


def _are_alike(models: Sequence[Dynamics]) -> bool:
    def form(model: Dynamics) -> tuple[object, ...]:
        facts = {name: value for name, value in model.facts.items() if name not in REPORTS}
        return type(model), model.options, facts

    first = form(models[0])
    is_plain = not any(isinstance(part, Dynamics) for part in [*models[0].modules()][1:])
    return is_plain and models[0].system.domain is None and all(form(m) == first for m in models)


class _Advance(nn.Module):
    def __init__(self, model: Dynamics) -> None:
        super().__init__()
        self.model = model
        self.forward = model.advance  # type: ignore[method-assign]
