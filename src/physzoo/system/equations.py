"""Equation text: arithmetic on named quantities, parsed against a whitelist and never executed.

A name that is not an identifier goes in backticks: "-9.81*sin(`pole angle`)".
Text longer than `MAX_LENGTH` characters, or with more than `MAX_DEPTH` nested or chained
operations, is refused.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from physzoo.errors import PhyszooError, unknown

if TYPE_CHECKING:
    from torch import Tensor

MAX_LENGTH = 20_000
MAX_DEPTH = 200
TOO_DEEP = f"it has more than {MAX_DEPTH} nested or chained operations"

# name in the text: (arguments, name in torch and NumPy, name in SymPy)
FUNCTIONS = {
    "sin": (1, "sin", "sin"),
    "cos": (1, "cos", "cos"),
    "tan": (1, "tan", "tan"),
    "atan": (1, "atan", "atan"),
    "atan2": (2, "atan2", "atan2"),
    "sinh": (1, "sinh", "sinh"),
    "cosh": (1, "cosh", "cosh"),
    "tanh": (1, "tanh", "tanh"),
    "exp": (1, "exp", "exp"),
    "log": (1, "log", "log"),
    "sqrt": (1, "sqrt", "sqrt"),
    "abs": (1, "abs", "Abs"),
    "sign": (1, "sign", "sign"),
    "min": (2, "minimum", "Min"),
    "max": (2, "maximum", "Max"),
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_NAME = re.compile(r"`((?:[^`]|``)+)`|(?<![\w.])([^\W\d]\w*)")

# A number, a quantity's name, or (operator or function name, *operands).
Tree = float | str | tuple[Any, ...]


def quoted(name: str) -> str:
    """A name as it is written in equation text."""
    return name if re.fullmatch(r"[^\W\d]\w*", name) else f"`{name.replace('`', '``')}`"


def substituted(text: str, replacements: Mapping[str, str]) -> str:
    """`text` with other text in place of some names."""
    return _NAME.sub(lambda match: replacements.get(_word(match), match[0]), text)


def words(text: str) -> set[str]:
    """The names of the quantities and functions in `text`."""
    return {_word(match) for match in _NAME.finditer(text)}


def _word(match: re.Match[str]) -> str:
    return match[2] or match[1].replace("``", "`")


class Expression:
    """Parsed text. `names` holds the quantities it reads; any outside `allowed` is refused."""

    def __init__(self, text: str, allowed: Iterable[str]) -> None:
        if not isinstance(text, str) or len(text) > MAX_LENGTH:
            raise PhyszooError(f"An equation must be text of at most {MAX_LENGTH} characters.")
        self.text, self._allowed = text, list(allowed)
        self.names: set[str] = set()
        # Names are swapped for placeholders, so that Python's keywords and its folding of Unicode
        # cannot change what a user's name means.
        self._words: dict[str, str] = {}
        source = " ".join(_NAME.sub(self._placeholder, text).replace("^", "**").split())
        try:
            if not re.fullmatch(r"[0-9neE.,()+\-*/ ]*", source):
                raise SyntaxError
            root = ast.parse(source, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            is_deep = isinstance(error, RecursionError | MemoryError) or "nested" in str(error)
            raise self._refusal(
                TOO_DEEP if is_deep else "it is not an arithmetic expression"
            ) from None
        self.tree = self._convert(root, 0)

    def __call__(self, values: Mapping[str, "Tensor"]) -> "Tensor":
        """Evaluate on tensors. The result broadcasts against them."""
        import torch

        like = next(iter(values.values()))
        return self.fold(values, like.new_tensor, lambda name: getattr(torch, FUNCTIONS[name][1]))

    def numpy(self, values: Mapping[str, Any]) -> Any:
        """Evaluate on NumPy arrays. The result broadcasts against them."""
        import numpy as np

        return self.fold(values, np.float64, lambda name: getattr(np, FUNCTIONS[name][1]))

    def sympy(self) -> Any:
        """The expression over `sympy.Symbol(name)`."""
        import sympy

        def number(value: float) -> Any:
            return sympy.Integer(value) if value in range(-16, 17) else sympy.Float(value)

        def bounded(result: Any) -> Any:
            """SymPy is exact, and would never finish a tower such as ((x + x)**16)**16..."""
            factor, rest = result.as_coeff_Mul()
            if result.is_number and not (result.is_real and abs(result.evalf()) < 1e300):
                raise self._refusal("a part of it is not a finite real number")
            is_long = factor.is_Rational and max(abs(factor.p), factor.q) > 1000
            return factor.evalf() * rest if is_long else result

        def function(name: str) -> Callable[..., Any]:
            return getattr(sympy, FUNCTIONS[name][2])

        symbols = {name: sympy.Symbol(name) for name in self.names}
        try:
            return self.fold(symbols, number, function, bounded)
        except PhyszooError:
            raise
        except (RecursionError, ArithmeticError, TypeError, ValueError) as error:
            raise self._refusal(f"SymPy cannot hold it ({type(error).__name__})") from error

    def fold(
        self,
        values: Mapping[str, Any],
        number: Callable[[float], Any],
        function: Callable[[str], Callable[..., Any]],
        check: Callable[[Any], Any] | None = None,
    ) -> Any:
        """Evaluate with any kind of value that has arithmetic operators. Each operation's result
        passes through `check`."""

        def visit(tree: Tree) -> Any:
            if isinstance(tree, str):
                return values[tree]
            if not isinstance(tree, tuple):
                return number(tree)
            head, *operands = tree
            result = (function(head) if isinstance(head, str) else head)(*map(visit, operands))
            return result if check is None else check(result)

        return visit(self.tree)

    def _placeholder(self, match: re.Match[str]) -> str:
        key = f"n{len(self._words)}"
        self._words[key] = _word(match)
        return f" {key} "

    def _convert(self, node: ast.expr, depth: int) -> Tree:
        if depth > MAX_DEPTH:
            raise self._refusal(TOO_DEEP)
        match node:
            case ast.Constant(value=int() | float() as value) if abs(value) < 1e300:
                return float(value)
            case ast.Name(id=key) if key in self._words:
                return self._quantity(self._words[key])
            case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _OPERATORS:
                return self._apply(_OPERATORS[type(sign)], [operand], depth)
            case ast.BinOp(op=symbol, left=left, right=right) if type(symbol) in _OPERATORS:
                return self._apply(_OPERATORS[type(symbol)], [left, right], depth)
            case ast.Call(func=ast.Name(id=key), args=operands, keywords=[]) if key in self._words:
                name = self._words[key]
                if name not in FUNCTIONS:
                    raise unknown("function", name[:80], FUNCTIONS)
                if len(operands) != FUNCTIONS[name][0]:
                    raise self._refusal(f"{name} takes {FUNCTIONS[name][0]} argument(s)")
                return (name, *(self._convert(operand, depth + 1) for operand in operands))
        raise self._refusal("only finite numbers, names, + - * / ** and functions are allowed")

    def _apply(self, symbol: Callable[..., Any], nodes: list[ast.expr], depth: int) -> Tree:
        operands = [self._convert(node, depth + 1) for node in nodes]
        if not all(isinstance(operand, float) for operand in operands):
            return (symbol, *operands)
        try:
            value = symbol(*operands)
        except ArithmeticError:
            value = math.nan
        if not isinstance(value, float) or not math.isfinite(value):
            raise self._refusal("a part of it is not a finite real number")
        return value

    def _quantity(self, name: str) -> Tree:
        if name in self._allowed:
            self.names.add(name)
            return name
        if name == "pi":
            return math.pi
        raise unknown("name in an equation:", name[:80], self._allowed)

    def _refusal(self, reason: str) -> PhyszooError:
        return PhyszooError(f"Cannot read the equation {self.text[:80]!r}: {reason}.")
