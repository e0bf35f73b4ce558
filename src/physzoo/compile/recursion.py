"""Just-in-time compilation of a sweep whose rows need the row before, such as a Riccati recursion.

The interpreter decodes an instruction once for many samples. A recursion has only one sample, so
decoding would take most of its time.
"""

import ctypes
from collections.abc import Callable, Collection
from functools import lru_cache

import numpy as np

from physzoo.compile.graph import Op, ScalarGraph
from physzoo.compile.interpreter import machine_code

MOST_NODES = 50_000  # each may take 8 bytes of the stack, and 40 microseconds to compile
# In LLVM's assembly. {0} is the node's name, and the others are its operands.
ARITHMETIC: dict[int, str] = {
    Op.ADD: "{0} = fadd double {1}, {2}",
    Op.SUB: "{0} = fsub double {1}, {2}",
    Op.MUL: "{0} = fmul double {1}, {2}",
    Op.DIV: "{0} = fdiv double {1}, {2}",
    Op.FMA: "{0} = call double @llvm.fmuladd.f64(double {1}, double {2}, double {3})",
    Op.SQRT: "{0} = call double @llvm.sqrt.f64(double {1})",
    Op.LESS: "{0}c = fcmp olt double {1}, {2}\n{0} = uitofp i1 {0}c to double",
    Op.EQUAL: "{0}c = fcmp oeq double {1}, {2}\n{0} = uitofp i1 {0}c to double",
    Op.SELECT: "{0}c = fcmp oeq double {1}, 0.0\n{0} = select i1 {0}c, double {3}, double {2}",
}
FUNCTION = """
declare double @llvm.fmuladd.f64(double, double, double)
declare double @llvm.sqrt.f64(double)
define void @run(ptr %memory) {{
entry:
br label %body
body:
%row = phi i64 [0, %entry], [%next, %body]
{body}
%next = add i64 %row, 1
%more = icmp ult i64 %next, {rows}
br i1 %more, label %body, label %end
end:
ret void
}}
"""


def can_compile(graph: ScalarGraph, nodes: Collection[int]) -> bool:
    """Return whether the `nodes` are few enough, and all plain arithmetic."""
    used = {graph.nodes[node][0] for node in nodes}
    return len(nodes) <= MOST_NODES and used <= {Op.CONSTANT, Op.INPUT, *ARITHMETIC}


def bound(
    graph: ScalarGraph,
    needed: Collection[int],
    inputs: np.ndarray,
    reads: np.ndarray,
    outputs: np.ndarray,
    writes: np.ndarray,
    memory: np.ndarray,
) -> Callable[[], None]:
    """Return a call that computes the `needed` nodes for each row of `memory` in turn.

    `reads` and `writes` are the addresses of the `inputs` and `outputs`, (rows, nodes).
    """
    if min(reads.min(), writes.min()) < 0 or max(reads.max(), writes.max()) >= len(memory):
        raise ValueError("The sweep does not fit this memory.")  # the machine code checks no bounds
    strides = {*(reads[1] - reads[0]).tolist(), *(writes[1] - writes[0]).tolist()}
    lines = [f"%i{s} = mul i64 %row, {s}" for s in sorted(strides)]
    lines += [f"%r{s} = getelementptr double, ptr %memory, i64 %i{s}" for s in sorted(strides)]
    sources = dict(zip(inputs.tolist(), reads.T.tolist()))

    def name(node: int) -> str:
        if node in graph.constants:
            return f"0x{np.float64(graph.constants[node]).view(np.uint64):016X}"
        return f"%v{node}"

    def pointer(addresses: list[int]) -> str:
        first, stride, label = addresses[0], addresses[1] - addresses[0], f"%p{len(lines)}"
        lines.append(f"{label} = getelementptr double, ptr %r{stride}, i64 {first}")
        return label

    for node in sorted(needed):
        op, *operands = graph.nodes[node]
        if op == Op.INPUT:
            lines.append(f"{name(node)} = load double, ptr {pointer(sources[node])}")
        elif op != Op.CONSTANT:
            lines.append(ARITHMETIC[op].format(*map(name, (node, *operands))))
    for node, addresses in zip(outputs.tolist(), writes.T.tolist()):
        lines.append(f"store double {name(node)}, ptr {pointer(addresses)}")
    run = _compiled(FUNCTION.format(body="\n".join(lines), rows=len(reads)))
    address = memory.ctypes.data_as(ctypes.c_void_p)  # which keeps the array alive
    return lambda: run(address)


@lru_cache(32)  # a copy of a controller binds the same code to other memory
def _compiled(assembly: str) -> Callable[..., None]:
    """Compile without optimisation, which would treble the wait and speed MPC by under a tenth."""
    return machine_code(assembly, ctypes.c_void_p, level=0)
