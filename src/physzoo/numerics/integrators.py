"""Ways to turn a vector field into a step. Inputs are arguments, held for the whole step.

The fixed steps are our own because they can be traced: a compiled free run is up to 90 times as
fast as torchdiffeq's (benchmarks/free_run.py). The adaptive ones are torchdiffeq's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from physzoo.numerics.jacobian import jacobian
from physzoo.numerics.matrices import inverted

Field = Callable[[Tensor, Tensor], Tensor]  # (x, u) -> x'

ADAPTIVE = ("dopri5", "dopri8", "bosh3")
MAX_ADAPTIVE_STEPS = 2000  # torchdiffeq's own limit is in effect none
GAUSS_SWEEPS = 5  # of the fixed point; a fixed number, so that the step traces


def ralston(field: Field, x: Tensor, u: Tensor, h: Tensor) -> Tensor:
    """Second order, two evaluations. Here and below, `h` broadcasts against `x`."""
    first = field(x, u)
    second = field(torch.addcmul(x, h, first, value=2 / 3), u)
    return torch.addcmul(x, h, first.lerp(second, 0.75))


def rk4(field: Callable[[Any, Any], Any], x: Any, u: Any, h: Any) -> Any:
    """Fourth order, four evaluations. It takes NumPy arrays as well."""
    first = field(x, u)
    second = field(_along(x, h, first, 0.5), u)
    third = field(_along(x, h, second, 0.5), u)
    fourth = field(_along(x, h, third, 1), u)
    return _along(x, h, first + fourth + 2 * (second + third), 1 / 6)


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


def field_jacobian(field: Field, x: Tensor, u: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return x' (batch, n) and its Jacobian, by differences that are small beside `scale`."""

    def rates(points: Tensor) -> Tensor:
        held = u[:, None].expand(-1, points.shape[1], -1).flatten(0, 1)
        return field(points.flatten(0, 1), held).unflatten(0, points.shape[:2])

    return jacobian(rates, x, 1e-5 * scale)


def linearly_implicit(field: Field, x: Tensor, u: Tensor, h: Tensor, scale: Tensor) -> Tensor:
    """Fourth order and stable on stiff equations: linearly implicit Euler steps, extrapolated.

    Hairer and Wanner, "Solving Ordinary Differential Equations II" (1996), section IV.9.
    """
    first, slopes = field_jacobian(field, x, u, scale)
    total = torch.zeros_like(x)
    for count, weight in enumerate((-1 / 6, 4, -27 / 2, 32 / 3), 1):
        inverse = inverted(torch.eye(x.shape[1]).to(x) - h[..., None] / count * slopes)
        change = torch.zeros_like(x)
        for part in range(count):
            rate = field(x + change, u) if part else first
            change = change + (inverse @ rate[..., None])[..., 0] * (h / count)
        total = total + weight * change
    return x + total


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


def etdrk4(
    x: Tensor, linear: Tensor, explicit: Callable[[Tensor], Tensor], h: Tensor, count: int
) -> Tensor:
    """Take `count` steps of x' = linear · x + explicit(x), element by element, to fourth order.

    Cox and Matthews, "Exponential time differencing for stiff systems" (2002).
    """
    half, reach, whole, first, middle, last = _coefficients(linear, h)
    for _ in range(count):
        start, halfway = explicit(x), half * x
        a = halfway.addcmul(reach, start)
        at_a = explicit(a)
        at_b = explicit(halfway.addcmul(reach, at_a))
        at_c = explicit((half * a).addcmul(reach, 2 * at_b - start))
        x = (whole * x).addcmul(first, start).addcmul(middle, at_a + at_b).addcmul(last, at_c)
    return x


def _coefficients(linear: Tensor, h: Tensor) -> tuple[Tensor, ...]:
    z = linear * h
    half, is_small = (z / 2).exp(), z.abs() < 0.02
    whole, safe, small = half * half, torch.where(is_small, 1, z), torch.where(is_small, z, 0)
    series = 1 / 6 + small * (1 / 24 + small * (1 / 120 + small * (1 / 720 + small / 5040)))
    third = torch.where(is_small, series, (((whole - 1) / safe - 1) / safe - 0.5) / safe)
    second = 0.5 + z * third
    first = 1 + z * second
    weights = first - 3 * second + 4 * third, 2 * second - 4 * third, 4 * third - second
    reach = torch.where(is_small, first / (torch.where(is_small, half, 1) + 1), (half - 1) / safe)
    return half, h * reach, whole, *(h * weight for weight in weights)


def _along(x: Any, h: Any, rate: Any, share: float) -> Any:
    return torch.addcmul(x, h, rate, value=share) if isinstance(x, Tensor) else x + share * h * rate
