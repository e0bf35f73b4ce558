"""Turns part of a graph into instructions, and runs them on many samples side by side."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from physzoo.compile.graph import Op, ScalarGraph
from physzoo.compile.interpreter import BLOCK, CACHE_LINE, Extra, interpreter

NARROW, WIDE = 4, 32  # samples at a time: one vector register of the processor, or eight


class Program:
    """Computes `outputs` from `inputs`, which differ by sample, and `shared`, which do not."""

    def __init__(
        self,
        graph: ScalarGraph,
        inputs: Sequence[int],
        shared: Sequence[int],
        outputs: Sequence[int],
    ) -> None:
        self.inputs, self.shared, self.outputs = len(inputs), len(shared), len(outputs)
        self.constants = np.array(list(graph.constants.values()))
        assembler = _Assembler(graph, inputs, shared, outputs)
        self.code = np.array(assembler.code, dtype=np.uint32).reshape(-1, 5)[::-1].copy()
        self.registers = assembler.registers
        space = np.empty(assembler.weight_count + CACHE_LINE)
        self.weights = space[-space.ctypes.data // 8 % CACHE_LINE :]
        for offset, matrix in assembler.matrices.values():
            _pack(matrix, self.weights[offset:])

    def __call__(self, start: np.ndarray, sequence: np.ndarray, shared: np.ndarray) -> np.ndarray:
        """Run T times over, and return every output, (batch, T, outputs).

        The first inputs are `start` (batch, n) and from then on the first n outputs of the step
        before. The others come from `sequence` (batch, T, rest).
        """
        start, sequence = np.ascontiguousarray(start, float), np.ascontiguousarray(sequence, float)
        run, out = self.bound(start, sequence, shared)
        run()
        return out

    def bound(
        self, start: np.ndarray, sequence: np.ndarray, shared: np.ndarray
    ) -> tuple[Callable[[], None], np.ndarray]:
        """Return a call on these contiguous arrays of doubles, and the array that it fills."""
        (batch, steps, given), carried = sequence.shape, start.shape[1]
        # The machine code checks no bounds.
        fits = len(start) == batch and len(shared) == self.shared and carried <= self.outputs
        if not fits or carried + given < self.inputs:
            raise ValueError(f"{start.shape} and {sequence.shape} do not fit this program.")
        out = np.empty((batch, steps, self.outputs))
        if not out.size:
            return lambda: None, out
        width = NARROW if batch <= NARROW else WIDE
        numbers = (
            np.concatenate([shared, self.constants], dtype=float) if self.shared else self.constants
        )
        registers = np.zeros(self.registers * width + CACHE_LINE)
        arrays = self.code, numbers, self.weights, registers, start, sequence, out
        sizes = len(self.code), batch, steps, carried, given, self.outputs
        return partial(interpreter(width), *arrays, *sizes), out


class _Assembler:
    """Writes `code` backwards: a node takes a register at its last use, and frees it where it is
    made. A node with one use is made just before it, and passed on in the accumulator.
    """

    def __init__(
        self,
        graph: ScalarGraph,
        inputs: Sequence[int],
        shared: Sequence[int],
        outputs: Sequence[int],
    ) -> None:
        self.graph, self.uses = graph, graph.needed(outputs)
        self.places = {node: place for place, node in enumerate(inputs)}
        self.numbers = {node: place for place, node in enumerate([*shared, *graph.constants])}
        self.matrices: dict[int, tuple[int, np.ndarray]] = {}
        self.weight_count = 0
        self.code: list[int] = []
        self.register: dict[int, int] = {}
        self.free: list[int] = []
        # The first registers are scratch space, for the interpreter and for its products.
        self.registers = 1 + max((sum(m.shape) + BLOCK for m in graph.products.values()), default=0)
        stores: dict[int, list[int]] = {}
        for place, node in enumerate(outputs):
            stores.setdefault(node, []).append(place)
        for node in range(max(outputs, default=-1), -1, -1):
            for place in stores.get(node, ()):
                self.code += Extra.STORE, 0, place, 0, 0
            if node in graph.products and self.uses[node]:
                self.product(node)
            elif node in self.register:
                self.free.append(self.register[node])
                self.chain(node, self.register[node])
            elif node in stores:
                self.chain(node, 0)

    def slot(self, node: int) -> int:
        if node not in self.register:
            self.registers += not self.free
            self.register[node] = self.free.pop() if self.free else self.registers - 1
        return self.register[node]

    def chain(self, node: int, target: int) -> None:
        """The instruction for `node`, and those that lead up to it in the accumulator."""
        nodes, numbers, uses, slot = self.graph.nodes, self.numbers, self.uses, self.slot
        while True:
            op, *operands = nodes[node]
            if node in numbers:
                self.code += Op.CONSTANT, 0, numbers[node], 0, target
                return
            if op == Op.INPUT:
                self.code += op, 0, self.places[node], 0, target
                return
            if op == Op.ENTRY:
                rows = len(self.graph.products[operands[0]])
                self.code += Extra.COPY, rows + node - operands[0], 0, 0, target
                return
            a = b = 0
            if op == Op.FMA:
                a, b, first = operands
                a, b = (b, a) if b in numbers else (a, b)
                op, a = (Extra.ADD_SCALED, numbers[a]) if a in numbers else (op, slot(a))
                b = slot(b)
            elif op == Op.MUL or op == Op.ADD:
                first, a = operands
                if first in numbers or (uses[a] == 1 and a not in numbers):
                    first, a = a, first
                is_scaled = op == Op.MUL and a in numbers
                op, a = (Extra.SCALE, numbers[a]) if is_scaled else (op, slot(a))
            else:
                first, *others = operands
                a, b = (*map(slot, others), 0, 0)[:2]
            if uses[first] > 1 or nodes[first][0] == Op.ENTRY:
                self.code += op, slot(first), a, b, target
                return
            self.code += op, 0, a, b, target
            node, target = first, 0

    def product(self, node: int) -> None:
        matrix = self.graph.products[node]
        if id(matrix) not in self.matrices:
            self.matrices[id(matrix)] = self.weight_count, matrix
            self.weight_count += BLOCK * (1 + len(matrix) * -(-matrix.shape[1] // BLOCK))
        self.code += Op.PRODUCT, 0, self.matrices[id(matrix)][0], 0, 0
        for row, operand in enumerate(self.graph.nodes[node][1:], 1):
            self.code += Extra.COPY, self.slot(operand), 0, 0, row


def _pack(matrix: np.ndarray, weights: np.ndarray) -> None:
    """At the start of `weights`, in the order that the interpreter reads."""
    blocks = np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % BLOCK)]).reshape(len(matrix), -1, BLOCK)
    weights[:2] = blocks.shape[:2]
    weights[BLOCK : BLOCK + blocks.size] = blocks.transpose(1, 0, 2).ravel()
