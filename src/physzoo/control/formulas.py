"""A user's reward, cost, constraint or feature, given as equation text or as a function."""

import inspect
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from physzoo.compile.functions import UserFunction
from physzoo.errors import PhyszooError, unknown
from physzoo.system.equations import Expression
from physzoo.system.system import System

Given = str | Sequence[str] | Callable[..., Tensor]


class Formula:
    """Maps states (batch, *sites, channels), and inputs if it `reads_inputs`, to (batch, n).

    Text is reduced `over_sites`, and may also name the quantities in `derived`. With
    `parameters`, the last argument holds their values, (batch, parameters). A function gets those
    that it names, as keywords. `reads` has the parameters that are used.
    """

    def __init__(
        self,
        given: Given,
        system: System,
        setting: str,
        *,
        reads_inputs: bool = False,
        derived: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
        parameters: Sequence[str] = (),
        over_sites: Callable[..., Tensor] = torch.mean,
    ) -> None:
        self.given, self.system, self.setting = given, system, setting
        names = system.names + system.input_names * reads_inputs
        derived = {name: value for name, value in (derived or {}).items() if name not in names}
        texts = [] if callable(given) else given if isinstance(given, list | tuple) else [given]
        self.expressions = [Expression(text, [*names, *derived, *parameters]) for text in texts]  # type: ignore[arg-type]
        read = {name for expression in self.expressions for name in expression.names}
        self.derived = {name: value for name, value in derived.items() if name in read}
        self.parameters, self.over_sites = list(parameters), over_sites
        if callable(given) and parameters:
            read = _keywords(given, parameters, setting)
            self.given = lambda x, u, values: given(
                x, u, **{n: v for n, v in zip(parameters, values.unbind(1)) if n in read}
            )
        self.reads = read.intersection(parameters)

    def __call__(self, x: Tensor, *u: Tensor) -> Tensor:
        if callable(self.given):
            return self._called(self.given, x, *u)
        values = dict(zip(self.system.names, x.reshape(len(x), -1, x.shape[-1]).unbind(2)))
        values |= {name: function(x)[:, None] for name, function in self.derived.items()}
        for names, columns in zip((self.system.input_names, self.parameters), u):
            values |= dict(zip(names, columns[:, None].unbind(2)))
        zero = x.new_zeros(len(x), 1)
        return torch.stack(
            [self.over_sites(zero + term(values), 1) for term in self.expressions], 1
        )

    def checked(self, count: int | None, x: Tensor, *u: Tensor) -> "Formula":
        """Try it at `x` and `u`, where it must give `count` numbers, if that is not None."""
        if count not in (None, found := self(x, *u).shape[1]):
            raise PhyszooError(f"{self.setting} must give {count} number(s) a state, not {found}.")
        if callable(self.given):
            self.given = UserFunction(self.given, self.setting, [x, *u])
        return self

    def _called(self, function: Callable[..., Tensor], x: Tensor, *u: Tensor) -> Tensor:
        result = function(x, *u)
        if not isinstance(result, Tensor) or result.shape[:1] != x.shape[:1]:
            raise PhyszooError(
                f"The function given as {self.setting} takes a batch of states as a torch tensor, "
                "and must return a tensor with one row for each."
            )
        return result.reshape(len(x), -1).to(x)


def _keywords(function: Callable[..., Tensor], parameters: Sequence[str], setting: str) -> set[str]:
    """Return the `parameters` that a function of states and inputs takes."""
    arguments = list(inspect.signature(function).parameters.values())
    if any(argument.kind == argument.VAR_KEYWORD for argument in arguments):
        return set(parameters)
    for argument in arguments[2:]:
        if argument.default is argument.empty and argument.name not in parameters:
            raise unknown(f"parameter of {setting}:", argument.name, parameters)
    return {argument.name for argument in arguments[2:]}
