"""Runs scalar programs, many samples side by side.

The interpreter is compiled once by Numba and cached on disk, so a new model costs no compilation
and no C++ compiler is needed.
"""

import math
from collections.abc import Sequence

import numpy as np
from numba import njit, uint64

from physzoo.kernels.graph import Graph, Op

LOAD, STORE = 100, 101
LANES = 64


class Program:
    """Computes `outputs` from `inputs`, which differ by sample, and `shared`, which do not."""

    def __init__(
        self, graph: Graph, inputs: Sequence[int], shared: Sequence[int], outputs: Sequence[int]
    ) -> None:
        self.outputs = len(outputs)
        nodes, places = graph.nodes, {node: place for place, node in enumerate(inputs)}
        stores: dict[int, list[int]] = {}
        for place, node in enumerate(outputs):
            stores.setdefault(node, []).append(place)

        # Walk backwards: a node takes a register at its last use and frees it where it is made.
        fixed = [*shared, *graph.constants]
        self.constants = np.array(list(graph.constants.values()))
        register = {node: slot for slot, node in enumerate(fixed)}
        self.registers = len(fixed)
        free: list[int] = []
        code: list[int] = []

        def slot(node: int) -> int:
            if node not in register:
                self.registers += not free
                register[node] = free.pop() if free else self.registers - 1
            return register[node]

        for node in range(max(outputs, default=-1), -1, -1):
            for place in stores.get(node, ()):
                code += STORE, place, slot(node), 0, 0
            target = register.get(node, -1)
            if target < len(fixed):
                continue
            op, *operands = nodes[node]
            if op == Op.INPUT:
                code += LOAD, target, places[node], 0, 0
            else:
                code += (op, target, *map(slot, operands), 0, 0)[:5]
            free.append(target)
        self.code = np.array(code, dtype=np.uint32).reshape(-1, 5)[::-1].copy()

    def __call__(self, start: np.ndarray, sequence: np.ndarray, shared: np.ndarray) -> np.ndarray:
        """Run T times over, and return every output, (batch, T, outputs).

        The first inputs are `start` (batch, n) and from then on the first n outputs of the step
        before. The others come from `sequence` (batch, T, rest).
        """
        out = np.empty((*sequence.shape[:2], self.outputs))
        # For None, Numba compiles a version without the loops over lanes.
        lanes = min(len(out), LANES) if len(out) > 2 else None
        start, sequence = np.ascontiguousarray(start, float), np.ascontiguousarray(sequence, float)
        _run(self.code, shared, self.constants, start, sequence, out, self.registers, lanes)
        return out


@njit(inline="always", fastmath={"contract"}, error_model="numpy")
def _tanh(x: float) -> float:
    """Accurate to 1e-15 and, unlike the C library's, it vectorises."""
    small = (20.0 if x > 20.0 else -20.0 if x < -20.0 else x) * (2 / 512)
    y = 1 / 40320 + small * (1 / 362880)
    y = 1 / 120 + small * (1 / 720 + small * (1 / 5040 + small * y))
    y = small * (1 + small * (1 / 2 + small * (1 / 6 + small * (1 / 24 + small * y))))
    for _ in range(9):
        y *= y + 2  # exp(2 a) - 1 from exp(a) - 1
    return y / (y + 2)


@njit(cache=True, nogil=True, fastmath={"contract"}, error_model="numpy")
def _run(
    code: np.ndarray,
    shared: np.ndarray,
    constants: np.ndarray,
    start: np.ndarray,
    sequence: np.ndarray,
    out: np.ndarray,
    registers: int,
    lanes: int | None,
) -> None:
    width, carried = uint64(1 if lanes is None else lanes), uint64(start.shape[1])
    r = np.empty(uint64(registers) * width)
    for place in range(len(shared) + len(constants)):
        value = shared[place] if place < len(shared) else constants[place - len(shared)]
        for i in range(width):
            r[uint64(place) * width + i] = value
    for first in range(uint64(0), uint64(len(out)), width):
        live = width if lanes is None else min(width, uint64(len(out)) - first)
        for step in range(out.shape[1]):
            for line in range(len(code)):
                op, to, source = code[line, 0], code[line, 1], code[line, 2]
                d, a = to * width, source * width
                b, c = code[line, 3] * width, code[line, 4] * width
                if op == Op.FMA.value:
                    for i in range(live):
                        r[d + i] = r[a + i] * r[b + i] + r[c + i]
                elif op == Op.MUL.value:
                    for i in range(live):
                        r[d + i] = r[a + i] * r[b + i]
                elif op == Op.ADD.value:
                    for i in range(live):
                        r[d + i] = r[a + i] + r[b + i]
                elif op == Op.SUB.value:
                    for i in range(live):
                        r[d + i] = r[a + i] - r[b + i]
                elif op == Op.DIV.value:
                    for i in range(live):
                        r[d + i] = r[a + i] / r[b + i]
                elif op == Op.TANH.value:
                    for i in range(live):
                        r[d + i] = _tanh(r[a + i])
                elif op == Op.SELECT.value:
                    for i in range(live):
                        r[d + i] = r[b + i] if r[a + i] != 0 else r[c + i]
                elif op == STORE:
                    for i in range(live):
                        out[first + i, step, to] = r[a + i]
                elif op == LOAD and source >= carried:
                    for i in range(live):
                        r[d + i] = sequence[first + i, step, source - carried]
                elif op == LOAD:
                    for i in range(live):
                        sample = first + i
                        r[d + i] = out[sample, step - 1, source] if step else start[sample, source]
                elif op == Op.LESS.value:
                    for i in range(live):
                        r[d + i] = r[a + i] < r[b + i]
                elif op == Op.SQRT.value:
                    for i in range(live):
                        r[d + i] = math.sqrt(r[a + i])
                else:
                    for i in range(live):
                        r[d + i] = _rare(op, r[a + i], r[b + i])


@njit(inline="always", error_model="numpy")
def _rare(op: int, a: float, b: float) -> float:
    if op == Op.SIN.value:
        return math.sin(a)
    if op == Op.COS.value:
        return math.cos(a)
    if op == Op.EQUAL.value:
        return 1.0 if a == b else 0.0
    if op == Op.EXP.value:
        return math.exp(a)
    if op == Op.LOG.value:
        return math.log(a)
    if op == Op.FLOOR.value:
        return np.floor(a)
    if op == Op.ATAN2.value:
        return math.atan2(a, b)
    return a**b
