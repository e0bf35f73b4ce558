"""Torch operations written out as scalar nodes. Arrays here hold node numbers."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from physzoo.compile.graph import ONE, ZERO, Op, ScalarGraph


def elementwise(g: ScalarGraph) -> dict[str, Callable[..., int]]:
    """Each function takes the operands of the torch operation of its name, in torch's order."""
    sqrt, exp, log, sin, cos, tanh, floor, equal, atan2 = (
        partial(g.apply, Op[name])
        for name in ("SQRT", "EXP", "LOG", "SIN", "COS", "TANH", "FLOOR", "EQUAL", "ATAN2")
    )
    half, twenty = g.constant(0.5), g.constant(20)

    def invert(a: int) -> int:
        return g.select(a, ZERO, ONE)

    def either(a: int, b: int) -> int:
        return g.select(a, ONE, g.select(b, ONE, ZERO))

    def both(a: int, b: int) -> int:
        return g.select(a, g.select(b, ONE, ZERO), ZERO)

    def maximum(a: int, b: int) -> int:
        return g.select(g.less(a, b), b, a)

    def minimum(a: int, b: int) -> int:
        return g.select(g.less(b, a), b, a)

    def clamp(a: int, low: int | None = None, high: int | None = None) -> int:
        a = a if low is None else maximum(a, low)
        return a if high is None else minimum(a, high)

    def sign(a: int) -> int:
        return g.sub(g.less(ZERO, a), g.less(a, ZERO))

    def sigmoid(a: int) -> int:
        return g.fma(half, tanh(g.mul(half, a)), half)

    def softplus(a: int, beta: int = ONE, threshold: int = twenty) -> int:
        scaled = g.mul(a, beta)
        soft = log(g.add(ONE, exp(minimum(scaled, threshold))))
        return g.select(g.less(threshold, scaled), a, g.div(soft, beta))

    def nan_to_num(a: int, nan: int | None = None, *ends: int | None) -> int:
        high, low = (*ends, None, None)[:2]
        for sentinel, end in ((math.inf, high), (-math.inf, low)):
            end = g.constant(np.nan_to_num(sentinel)) if end is None else end
            a = g.select(equal(a, g.constant(sentinel)), end, a)
        return g.select(equal(a, a), a, nan or ZERO)

    return {
        "add": lambda a, b, alpha=ONE: g.fma(b, alpha, a),
        "sub": lambda a, b, alpha=ONE: g.sub(a, g.mul(b, alpha)),
        "rsub": lambda a, b, alpha=ONE: g.sub(b, g.mul(a, alpha)),
        "mul": g.mul,
        "div": g.div,
        "neg": g.neg,
        "pow": g.power,
        "reciprocal": partial(g.div, ONE),
        "addcmul": lambda a, b, c, value=ONE: g.fma(g.mul(b, value), c, a),
        "lerp": lambda a, b, weight: g.fma(weight, g.sub(b, a), a),
        "remainder": lambda a, b: g.sub(a, g.mul(b, floor(g.div(a, b)))),
        "sqrt": sqrt,
        "rsqrt": lambda a: g.div(ONE, sqrt(a)),
        "exp": exp,
        "expm1": lambda a: g.mul(tanh(g.mul(half, a)), g.add(exp(a), ONE)),
        "log": log,
        "log1p": lambda a: log(g.add(ONE, a)),
        "sin": sin,
        "cos": cos,
        "tan": lambda a: g.div(sin(a), cos(a)),
        "atan": lambda a: atan2(a, ONE),
        "atan2": atan2,
        "sinh": lambda a: g.mul(half, g.sub(exp(a), exp(g.neg(a)))),
        "cosh": lambda a: g.mul(half, g.add(exp(a), exp(g.neg(a)))),
        "tanh": tanh,
        "tanh_backward": lambda seed, y: g.mul(seed, g.sub(ONE, g.mul(y, y))),
        "sigmoid": sigmoid,
        "silu": lambda a: g.mul(a, sigmoid(a)),
        "softplus": softplus,
        "relu": lambda a: maximum(a, ZERO),
        "floor": floor,
        "ceil": lambda a: g.neg(floor(g.neg(a))),
        "abs": lambda a: g.mul(a, sign(a)),
        "sign": sign,
        "sgn": sign,
        "maximum": maximum,
        "minimum": minimum,
        "clamp": clamp,
        "clamp_min": maximum,
        "clamp_max": minimum,
        "where": g.select,
        "masked_fill": lambda a, mask, value: g.select(mask, value, a),
        "nan_to_num": nan_to_num,
        "isnan": lambda a: invert(equal(a, a)),
        "lt": g.less,
        "gt": lambda a, b: g.less(b, a),
        "le": lambda a, b: either(g.less(a, b), equal(a, b)),
        "ge": lambda a, b: either(g.less(b, a), equal(a, b)),
        "eq": equal,
        "ne": lambda a, b: invert(equal(a, b)),
        "logical_not": invert,
        "bitwise_not": invert,
        "logical_and": both,
        "bitwise_and": both,
        "logical_or": either,
        "bitwise_or": either,
    }


# reduction: (the elementwise operation that it repeats, its value over nothing)
REDUCTIONS = {
    "sum": ("add", 0.0),
    "mean": ("add", 0.0),
    "prod": ("mul", 1.0),
    "amax": ("maximum", None),
    "amin": ("minimum", None),
    "any": ("logical_or", 0.0),
    "all": ("logical_and", 1.0),
}


def matmul(
    g: ScalarGraph, a: np.ndarray, b: np.ndarray, start: np.ndarray | int = ZERO
) -> np.ndarray:
    """`a @ b + start` for two matrices."""
    starts = np.broadcast_to(start, (len(a), b.shape[1])).tolist()
    columns, fma = b.T.tolist(), g.fma
    result = np.empty((len(a), len(columns)), dtype=np.int64)
    for i, row in enumerate(a.tolist()):
        for j, column in enumerate(columns):
            total = starts[i][j]
            for left, right in zip(row, column):
                total = fma(left, right, total)
            result[i, j] = total
    return result


def cholesky(g: ScalarGraph, matrix: np.ndarray) -> np.ndarray:
    entries, size = matrix.tolist(), len(matrix)
    lower = [[ZERO] * size for _ in range(size)]
    for i in range(size):
        for j in range(i + 1):
            rest = g.sub(entries[i][j], _dot(g, lower[i][:j], lower[j][:j]))
            lower[i][j] = g.apply(Op.SQRT, rest) if i == j else g.div(rest, lower[j][j])
    return np.array(lower)


def solve_triangular(
    g: ScalarGraph, matrix: np.ndarray, right: np.ndarray, upper: bool
) -> np.ndarray:
    if upper:
        return solve_triangular(g, matrix[::-1, ::-1], right[::-1], False)[::-1]
    solution = []
    for column in right.T.tolist():
        known: list[int] = []
        for i, row in enumerate(matrix.tolist()):
            known.append(g.div(g.sub(column[i], _dot(g, row, known)), row[i]))
        solution.append(known)
    return np.array(solution).T


def cholesky_solve(g: ScalarGraph, right: np.ndarray, lower: np.ndarray) -> np.ndarray:
    return solve_triangular(g, lower.T, solve_triangular(g, lower, right, False), True)


def solve(g: ScalarGraph, matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Gaussian elimination. Rows are swapped by selection, so pivoting needs no branch."""
    size, rows = len(matrix), np.hstack([matrix, right]).tolist()
    for i in range(size):
        for j in range(i + 1, size):
            swap = g.less(g.mul(rows[i][i], rows[i][i]), g.mul(rows[j][i], rows[j][i]))
            pairs = list(zip(rows[i], rows[j]))
            rows[i] = [g.select(swap, b, a) for a, b in pairs]
            rows[j] = [g.select(swap, a, b) for a, b in pairs]
        for j in range(i + 1, size):
            factor = g.neg(g.div(rows[j][i], rows[i][i]))
            rows[j] = [g.fma(factor, a, b) for a, b in zip(rows[i], rows[j])]
    reduced = np.array(rows)
    return solve_triangular(g, reduced[:, :size], reduced[:, size:], True)


def _dot(g: ScalarGraph, a: list[int], b: list[int]) -> int:
    return reduce(lambda total, pair: g.fma(pair[0], pair[1], total), zip(a, b), ZERO)
