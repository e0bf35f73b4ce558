"""Known physics as the families take it: equation text over the system's names."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from physzoo.compile.functions import UserFunction
from physzoo.errors import PhyszooError
from physzoo.system.equations import Expression, quoted, words
from physzoo.system.system import System


def saved_form(known: Any) -> Any:
    """A function as it is; else a dict of channel to text, from text, SymPy or a discovery."""
    known = getattr(known, "text", known)
    if callable(known):
        return known
    if not isinstance(known, Mapping | None):
        raise PhyszooError('known must be a function, or a dict such as {"w": "-9.81*sin(q)"}.')
    return {channel: as_text(equation) for channel, equation in (known or {}).items()}


def as_text(equation: Any) -> str:
    if not hasattr(equation, "free_symbols"):
        return str(equation)
    import sympy

    symbols = list(equation.free_symbols)
    masked = equation.xreplace({s: sympy.Symbol(f"@{i}") for i, s in enumerate(symbols)})
    text = re.sub(r"\b(Abs|Min|Max)\(", lambda m: m[0].lower(), sympy.sstr(masked, full_prec=True))
    text = re.sub(r"\bE\b", "exp(1)", text)
    return re.sub(r"@(\d+)", lambda m: quoted(symbols[int(m[1])].name), text)


def used_numbers(numbers: Any, known: Any) -> Any:
    """Return those entries of a mapping that `known` may read."""
    if callable(known := saved_form(known)) or not isinstance(numbers, Mapping):
        return numbers
    used = words(" ".join(known.values()))
    return {name: value for name, value in numbers.items() if name in used}


def parsed(text: str, system: System, numbers: Iterable[str] = ()) -> Expression:
    return Expression(text, [*system.names, *system.input_names, *numbers])


def values_by_name(system: System, x: Tensor, u: Tensor) -> dict[str, Tensor]:
    """Each column of `x` (..., channels) and of `u` (..., inputs)."""
    return dict(zip(system.names, x.unbind(-1))) | dict(zip(system.input_names, u.unbind(-1)))


def checked_numbers(given: Mapping[str, float] | None, option: str) -> dict[str, float]:
    try:
        numbers = {str(name): float(value) for name, value in (given or {}).items()}
    except (AttributeError, TypeError, ValueError):
        numbers = {"": math.nan}
    if not all(map(math.isfinite, numbers.values())):
        raise PhyszooError(f"{option} must map names to finite numbers, not {given!r}.")
    return numbers


def of_state(
    given: str | Callable[..., Tensor], system: System, option: str
) -> Callable[[Tensor], Tensor]:
    """A quantity as a torch function from x (..., channels) to (...)."""
    if not callable(given) or hasattr(given, "free_symbols"):
        expression = Expression(as_text(given), system.names)
        return lambda x: 0 * x[..., 0] + expression(dict(zip(system.names, x.unbind(-1))))
    example = torch.ones(3, *system.sites, system.size, dtype=torch.float64)
    try:
        value = given(example)
    except (TypeError, IndexError, RuntimeError) as error:
        raise PhyszooError(
            f"{option}(x) failed on a tensor {tuple(example.shape)}: {error!r}"
        ) from error
    if not isinstance(value, Tensor) or value.shape not in ((3,), example.shape[:-1]):
        raise PhyszooError(f"{option}(x) must return a torch tensor with one value for each row.")
    return UserFunction(given, option, [example])


@torch.no_grad()
def check_field(field: Callable[[Tensor, Tensor], Tensor], x: Tensor, u: Tensor, call: str) -> None:
    """Try a user's function for x' once, so that a mistake in it is named before a fit begins."""
    try:
        slope = field(x, u)
    except (TypeError, IndexError, KeyError, RuntimeError) as error:
        raise PhyszooError(
            f"{call} failed on tensors shaped {tuple(x.shape)} and {tuple(u.shape)}: {error!r}"
        ) from error
    if not isinstance(slope, Tensor) or slope.shape != x.shape:
        raise PhyszooError(f"{call} must return a torch tensor shaped like x, (batch, channels).")
