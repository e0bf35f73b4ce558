"""Runs a small function as one compiled call in a plain torch loop.

A closed form is dozens of operations on a few numbers, and torch charges for each. The kernel is
used only where nothing follows the operations: no gradient, no tracer, no `torch.func`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from physzoo.compile.kernel import Eager, compiled

WORTH_COMPILING = 50  # calls


class Shortcut:
    """`function` maps (batch, n) to (batch, m), and reads nothing that changes later."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function, self.calls = function, 0
        self.kernel: Eager | None = None

    def __call__(self, rows: Tensor) -> Tensor:
        if rows.requires_grad or not rows.is_cpu or is_followed() or not len(rows):
            return self.function(rows)
        if self.kernel is None:
            self.calls += 1
            if self.calls < WORTH_COMPILING:
                return self.function(rows)
            self.kernel = compiled(self.function, rows)
        return self.kernel(rows)


def is_followed() -> bool:
    """Whether operations are being recorded, so that none may be left out for some values."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.jit.is_tracing()
    )
