"""Fourth-order exponential steps of x' = linear · x + explicit(x), element by element.

Cox and Matthews, "Exponential time differencing for stiff systems" (2002).
"""

from collections.abc import Callable

import torch
from torch import Tensor


def exponential_steps(
    x: Tensor, linear: Tensor, explicit: Callable[[Tensor], Tensor], h: Tensor, count: int
) -> Tensor:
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
