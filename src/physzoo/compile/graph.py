"""A straight-line program over scalars, with folding, sharing and reverse-mode derivatives."""

import math
from collections import Counter
from collections.abc import Sequence
from copy import copy
from enum import IntEnum

import numpy as np


class Untraceable(Exception):
    """The function is too large for a scalar program, or does something that one cannot."""


class ValueRead(Untraceable):
    """Python reads a tensor's value, to branch on it or to compute with it outside torch."""


class Op(IntEnum):
    CONSTANT = 0
    INPUT = 1
    ADD = 2
    SUB = 3
    MUL = 4
    DIV = 5
    FMA = 6  # a * b + c
    SELECT = 7  # b if a else c
    LESS = 8
    EQUAL = 9
    SQRT = 10
    EXP = 11
    LOG = 12
    SIN = 13
    COS = 14
    TANH = 15
    FLOOR = 16
    ATAN2 = 17
    POW = 18
    PRODUCT = 19  # its operands, as a row, times a matrix in `ScalarGraph.products`
    ENTRY = 20  # of the product that is its operand; a product's entries follow it, in order


ZERO, ONE = 0, 1
_FOLD = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.LESS: np.less,
    Op.EQUAL: np.equal,
    Op.SQRT: np.sqrt,
    Op.EXP: np.exp,
    Op.LOG: np.log,
    Op.SIN: np.sin,
    Op.COS: np.cos,
    Op.TANH: np.tanh,
    Op.FLOOR: np.floor,
    Op.ATAN2: np.arctan2,
    Op.POW: np.power,
}


class ScalarGraph:
    """A node is an index into `nodes`, which holds `(op, *operands)` in an order fit to run.

    It holds up to `limit` nodes, and up to `room` numbers in the matrices of products.
    """

    def __init__(self, limit: int, room: int = 0) -> None:
        self.limit, self.room = limit, room
        self.products: dict[int, np.ndarray] = {}
        self._matrices: dict[tuple[int, bytes], np.ndarray] = {}
        self.nodes: list[tuple[int, ...]] = []
        self.constants: dict[int, float] = {}
        self._by_value: dict[float, int] = {}
        self._shared: dict[tuple[int, ...], int] = {}
        self.constant(0.0)
        self.constant(1.0)

    def continued(self, limit: int, room: int) -> "ScalarGraph":
        """Return a copy that takes so many further nodes, and numbers in matrices."""
        other = ScalarGraph(0)
        vars(other).update({name: copy(part) for name, part in vars(self).items()})
        other.limit, other.room = len(self.nodes) + limit, room
        return other

    def constant(self, value: float) -> int:
        value = float(value)
        if value not in self._by_value:
            self._by_value[value] = len(self.nodes)
            self.constants[len(self.nodes)] = value
            self.nodes.append((Op.CONSTANT,))
        return self._by_value[value]

    def inputs(self, count: int) -> list[int]:
        self.nodes += [(Op.INPUT,)] * count
        return list(range(len(self.nodes) - count, len(self.nodes)))

    def apply(self, op: Op, *operands: int) -> int:
        if operands[0] in self.constants and operands[-1] in self.constants and op in _FOLD:
            with np.errstate(all="ignore"):
                return self.constant(_FOLD[op](*(self.constants[node] for node in operands)))
        key = (op, *operands)
        node = self._shared.get(key)
        if node is None:
            node = self._shared[key] = len(self.nodes)
            self.nodes.append(key)
            if node > self.limit:
                raise Untraceable(f"it takes more than {self.limit} scalar operations")
        return node

    def product(self, row: Sequence[int], matrix: np.ndarray) -> list[int]:
        """The nodes of `row @ matrix`, for a matrix of numbers."""
        if not any(row):
            return [ZERO] * matrix.shape[1]
        key = len(matrix), matrix.astype(float, copy=False).tobytes()
        if key not in self._matrices:
            self._matrices[key] = np.frombuffer(key[1]).reshape(matrix.shape)
            self.room -= matrix.size
        node = len(self.nodes)
        if self.room < 0 or node > self.limit:
            raise Untraceable("its matrices are too large")
        self.products[node] = self._matrices[key]
        self.nodes += [(Op.PRODUCT, *row), *[(Op.ENTRY, node)] * matrix.shape[1]]
        return list(range(node + 1, len(self.nodes)))

    @property
    def work(self) -> int:
        """The scalar operations in all of it."""
        return len(self.nodes) + sum(matrix.size for matrix in self.products.values())

    def needed(self, outputs: Sequence[int]) -> Counter[int]:
        """How often each node is read on the way to `outputs`; nodes that are not are left out."""
        uses = Counter(outputs)
        for node in range(max(outputs, default=-1), -1, -1):
            if node in uses:
                for operand in self.nodes[node][1:]:
                    uses[operand] += 1
        return uses

    def add(self, a: int, b: int) -> int:
        return b if a == ZERO else a if b == ZERO else self.apply(Op.ADD, a, b)

    def sub(self, a: int, b: int) -> int:
        return a if b == ZERO else self.apply(Op.SUB, a, b)

    def neg(self, a: int) -> int:
        return self.sub(ZERO, a)

    def mul(self, a: int, b: int) -> int:
        if a > b:
            a, b = b, a
        return ZERO if a == ZERO else b if a == ONE else self.apply(Op.MUL, a, b)

    def div(self, a: int, b: int) -> int:
        return a if a == ZERO or b == ONE else self.apply(Op.DIV, a, b)

    def fma(self, a: int, b: int, c: int) -> int:
        if c == ZERO or a <= ONE or b <= ONE or (a in self.constants and b in self.constants):
            return self.add(self.mul(a, b), c)
        return self.apply(Op.FMA, a, b, c)

    def select(self, condition: int, a: int, b: int) -> int:
        if condition in self.constants:
            return b if condition == ZERO else a
        return a if a == b else self.apply(Op.SELECT, condition, a, b)

    def less(self, a: int, b: int) -> int:
        if self.constants.get(a) == math.inf or self.constants.get(b) == -math.inf:
            return ZERO
        return self.apply(Op.LESS, a, b)

    def power(self, a: int, b: int) -> int:
        exponent = self.constants.get(b, math.nan)
        if exponent == 0.5:
            return self.apply(Op.SQRT, a)
        if exponent not in range(-8, 9):
            return self.apply(Op.POW, a, b)
        product = ONE
        for _ in range(abs(int(exponent))):
            product = self.mul(product, a)
        return product if exponent >= 0 else self.div(ONE, product)

    def gradient(
        self, outputs: Sequence[int], weights: Sequence[int], inputs: Sequence[int]
    ) -> list[int]:
        """The derivative of the weighted sum of `outputs` with respect to each of `inputs`."""
        adjoint = [ZERO] * len(self.nodes)
        for output, weight in zip(outputs, weights):
            adjoint[output] = self.add(adjoint[output], weight)
        for node in range(max(outputs, default=ONE), ONE, -1):
            if node in self.products:
                matrix = self.products[node]
                pulled = self.product(adjoint[node + 1 : node + 1 + matrix.shape[1]], matrix.T)
                for operand, share in zip(self.nodes[node][1:], pulled):
                    adjoint[operand] = self.add(adjoint[operand], share)
            seed = adjoint[node]
            if seed == ZERO:
                continue
            op, *operands = self.nodes[node]
            for place, operand in enumerate(operands):
                if operand in self.constants:
                    continue
                if op != Op.SELECT:
                    slope = self._slope(node, op, operands, place)
                    adjoint[operand] = self.fma(seed, slope, adjoint[operand])
                elif place:
                    branches = (seed, ZERO) if place == 1 else (ZERO, seed)
                    taken = self.select(operands[0], *branches)
                    adjoint[operand] = self.add(adjoint[operand], taken)
        return [adjoint[node] for node in inputs]

    def _slope(self, node: int, op: int, operands: list[int], place: int) -> int:
        """The partial derivative of a node with respect to one operand."""
        if op == Op.FMA or op == Op.MUL:
            return ONE if place == 2 else operands[1 - place]
        a, b = operands[0], operands[-1]
        match op:
            case Op.ADD:
                return ONE
            case Op.SUB:
                return self.constant(1 - 2 * place)
            case Op.DIV:
                return self.div(self.neg(node) if place else ONE, b)
            case Op.SQRT:
                return self._finite(node, self.div(self.constant(0.5), node))
            case Op.EXP:
                return node
            case Op.LOG:
                return self.div(ONE, a)
            case Op.SIN:
                return self.apply(Op.COS, a)
            case Op.COS:
                return self.neg(self.apply(Op.SIN, a))
            case Op.TANH:
                return self.sub(ONE, self.mul(node, node))
            case Op.ATAN2:
                return self.div(self.neg(a) if place else b, self.fma(a, a, self.mul(b, b)))
            case Op.POW if place:
                return self._finite(a, self.mul(node, self.apply(Op.LOG, a)))
            case Op.POW:
                return self._finite(a, self.mul(b, self.power(a, self.sub(b, ONE))))
        return ZERO

    def _finite(self, base: int, slope: int) -> int:
        """A root's slope is infinite at zero, which would turn a whole Jacobian into NaN."""
        return self.select(base, slope, ZERO)
