"""Arithmetic on several samples side by side, written out as LLVM vector instructions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

DOUBLE = ir.DoubleType()
# Pi in three parts. The first two have few digits, so their multiples are exact.
PI = 3.1415926534682512, 1.2154201012607932e-10, 4.044532497591901e-21


@dataclass(frozen=True)
class Lanes:
    """A vector of doubles in a function that is being built. Each operation adds its code there."""

    builder: ir.IRBuilder
    vector: ir.Value

    def __add__(self, other: "Operand") -> "Lanes":
        return self._apply(self.builder.fadd, other)

    def __sub__(self, other: "Operand") -> "Lanes":
        return self._apply(self.builder.fsub, other)

    def __mul__(self, other: "Operand") -> "Lanes":
        return self._apply(self.builder.fmul, other)

    def __truediv__(self, other: "Operand") -> "Lanes":
        return self._apply(self.builder.fdiv, other)

    def fma(self, factor: "Operand", term: "Operand") -> "Lanes":
        return self.call("fmuladd", factor, term)

    def call(self, name: str, *others: "Operand") -> "Lanes":
        """An intrinsic of LLVM, such as sqrt."""
        kind = self.vector.type
        signature = ir.FunctionType(kind, [kind] * (1 + len(others)))
        full_name = f"llvm.{name}.v{kind.count}f64"
        function = self.builder.module.declare_intrinsic(full_name, fnty=signature)
        return self._apply(lambda *vectors: self.builder.call(function, vectors), *others)

    def choose(self, relation: str, other: "Operand", yes: "Operand", no: "Operand") -> "Lanes":
        """`yes` where the relation, such as "<", holds. It never does with NaN."""
        compare, select = self.builder.fcmp_ordered, self.builder.select
        return self._apply(lambda a, b, c, d: select(compare(relation, a, b), c, d), other, yes, no)

    def clamp(self, bound: float) -> "Lanes":
        below = self.choose(">", bound, bound, self)
        return below.choose("<", -bound, -bound, below)

    def polynomial(self, coefficients: list[float]) -> "Lanes":
        """From the constant term up."""
        total = self.fma(coefficients[-1], coefficients[-2])
        for coefficient in reversed(coefficients[:-2]):
            total = self.fma(total, coefficient)
        return total

    def tanh(self) -> "Lanes":
        """Accurate to 1e-15."""
        small = self.clamp(20.0) * (2 / 512)
        y = small * small.polynomial([1 / math.factorial(n) for n in range(1, 10)])
        for _ in range(9):
            y *= y + 2  # exp(2 a) - 1 from exp(a) - 1
        return y / (y + 2)

    def sine(self, shift: float) -> "Lanes":
        """sin(x + shift pi), for a shift of 0 or 1/2. It errs by less than x's own last digit."""
        half_turns = self.fma(1 / math.pi, shift + 0.5).call("floor")
        count, rest = half_turns - shift, self
        for part in PI:
            rest = count.fma(-part, rest)
        rest = rest.clamp(1.6)  # where x is too large to have a phase
        square, pairs = rest * rest, half_turns * 0.5
        series = square.polynomial([(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 11)])
        value = (rest * square).fma(series, rest).clamp(1.0)
        return pairs.choose("==", pairs.call("floor"), value, value * -1.0)

    def _apply(self, emit: Callable[..., Any], *others: "Operand") -> "Lanes":
        kind = self.vector.type
        vectors = [
            other.vector if isinstance(other, Lanes) else kind([DOUBLE(float(other))] * kind.count)
            for other in others
        ]
        return Lanes(self.builder, emit(self.vector, *vectors))


Operand = Lanes | float
