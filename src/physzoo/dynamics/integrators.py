"""Ways to turn a vector field into a step. Inputs are arguments, held for the whole step."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Field = Callable[[Tensor, Tensor], Tensor]  # (x, u) -> x'

ADAPTIVE = ("dopri5", "dopri8", "bosh3")
MAX_ADAPTIVE_STEPS = 2000
GAUSS_SWEEPS = 5


def ralston(field: Field, x: Tensor, u: Tensor, h: Tensor) -> Tensor:
    """Second order, two evaluations. Here and below, `h` broadcasts against `x`."""
    first = field(x, u)
    second = field(torch.addcmul(x, h, first, value=2 / 3), u)
    return torch.addcmul(x, h, first.lerp(second, 0.75))


def rk4(field: Field, x: Tensor, u: Tensor, h: Tensor) -> Tensor:
    """Fourth order, four evaluations."""
    first = field(x, u)
    second = field(torch.addcmul(x, h, first, value=0.5), u)
    third = field(torch.addcmul(x, h, second, value=0.5), u)
    fourth = field(torch.addcmul(x, h, third), u)
    return torch.addcmul(x, h, torch.add(first + fourth, second + third, alpha=2), value=1 / 6)


def gauss(field: Field, x: Tensor, u: Tensor, h: Tensor) -> Tensor:
    """Fourth order and symplectic: two-stage Gauss-Legendre collocation, in eleven evaluations.

    The stages are found by a fixed number of sweeps. What that leaves is of order h^7.
    """
    first = second = field(x, u)
    for _ in range(GAUSS_SWEEPS):
        first, second = (
            field(torch.addcmul(x, h, first.add(second, alpha=1 - 2 / 3**0.5), value=0.25), u),
            field(torch.addcmul(x, h, second.add(first, alpha=1 + 2 / 3**0.5), value=0.25), u),
        )
    return torch.addcmul(x, h, first + second, value=0.5)


FIXED = {"ralston": ralston, "rk4": rk4, "gauss": gauss}


def semi_implicit(
    field: Field, x: Tensor, u: Tensor, h: Tensor, coordinates: list[int], velocities: list[int]
) -> Tensor:
    """Euler's step, but coordinates move at the new velocities, as in most robot simulators."""
    slope = field(x, u)
    lead = torch.zeros_like(slope).index_copy(
        -1, x.new_tensor(coordinates, dtype=torch.long), slope[..., velocities]
    )
    return torch.addcmul(x, h, torch.addcmul(slope, h, lead))


def adaptive(
    field: Field,
    x: Tensor,
    u: Tensor,
    h: Tensor,
    *,
    method: str = "dopri5",
    tolerance: float = 1e-7,
    scale: Tensor | float = 1.0,
    adjoint_parameters: Sequence[Tensor] | None = None,
) -> Tensor:
    """An error-controlled step by torchdiffeq, to `tolerance` times `scale` or the state's size.

    With `adjoint_parameters`, gradients come from the adjoint method, in constant memory.
    """
    import torchdiffeq

    def scaled(_: Tensor, y: Tensor) -> Tensor:
        return h * field(y * scale, u) / scale  # each sample's step takes one unit of time

    def worst_sample(error: Tensor) -> Tensor:
        return error.flatten(1).square().mean(1).sqrt().max()

    settings = {"method": method, "rtol": tolerance, "atol": tolerance}
    options = {"norm": worst_sample, "max_num_steps": MAX_ADAPTIVE_STEPS}
    span = x.new_tensor([0.0, 1.0])
    try:
        if adjoint_parameters is None:
            path = torchdiffeq.odeint(scaled, x / scale, span, options=options, **settings)
        else:
            sources = (*adjoint_parameters, u, h)
            path = torchdiffeq.odeint_adjoint(
                scaled, x / scale, span, options=options, adjoint_params=sources, **settings
            )
        return path[-1] * scale
    except AssertionError:  # how torchdiffeq gives up
        if len(x) == 1:
            return x * torch.nan
    halves = zip(x.chunk(2), u.chunk(2), h.chunk(2))
    rest = {"method": method, "tolerance": tolerance, "adjoint_parameters": adjoint_parameters}
    return torch.cat([adaptive(field, *half, scale=scale, **rest) for half in halves])  # type: ignore[arg-type]
