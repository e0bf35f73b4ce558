"""CasADi functions of SX expressions, which differentiate to any order and generate code."""

import json
import math
import operator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from physzoo.compile.graph import Op
from physzoo.compile.routine import Routine
from physzoo.errors import require
from physzoo.exports.routines import Routines
from physzoo.exports.writers import Call, described, file_name
from physzoo.exports.writers.statements import Operation, statements


def write(routines: Routines, prefix: str) -> dict[str, bytes]:
    require("casadi", "export")
    files = {"model.json": json.dumps(described(routines), indent=1).encode()}
    for name, routine in routines.fixed().items():
        files[file_name(name, "casadi")] = _saved(function_of(f"{prefix}_{name}", routine))
    return files


def opened(folder: Path, routines: Routines, prefix: str) -> Call:
    import casadi

    functions = {path.name: casadi.Function.load(str(path)) for path in folder.glob("*.casadi")}

    def call(name: str, *inputs: np.ndarray) -> list[np.ndarray]:
        results = functions[file_name(name, "casadi")].call(list(map(casadi.DM, inputs)))
        return [result.full().ravel() for result in results]

    return call


def function_of(name: str, routine: Routine) -> Any:
    import casadi

    forms: dict[Op, Any] = {
        Op.ADD: operator.add,
        Op.SUB: operator.sub,
        Op.MUL: operator.mul,
        Op.DIV: operator.truediv,
        Op.POW: operator.pow,
        Op.FMA: lambda a, b, c: a * b + c,
        Op.SELECT: casadi.if_else,
        Op.LESS: operator.lt,
        # a == a is how a graph asks for NaN, and CasADi would simplify it to true.
        Op.EQUAL: lambda a, b: a <= math.inf if a is b else a == b,
    }
    symbols = {
        vector: casadi.SX.sym(vector, len(nodes)) for vector, nodes in routine.inputs.items()
    }
    values: dict[int, Any] = dict(routine.graph.constants)
    for vector, nodes in routine.inputs.items():
        values.update(zip(nodes, symbols[vector].nonzeros()))
    for statement in statements(routine):
        operands = [values[node] for node in statement.operands]
        if isinstance(statement, Operation):
            form = forms.get(statement.op) or getattr(casadi, statement.op.name.lower())
            values[statement.node] = form(*operands)
        else:
            sums = casadi.DM(np.array(statement.weights)) @ casadi.vcat(operands)
            sums += casadi.vcat([values[node] for node in statement.starts])
            values.update(zip(statement.nodes, sums.nonzeros()))
    outputs = [casadi.SX(casadi.vcat([values[n] for n in v])) for v in routine.outputs.values()]
    return casadi.Function(name, list(symbols.values()), outputs, [*symbols], [*routine.outputs])


def _saved(function: Any) -> bytes:
    """What `Function.load` reads, which `serialize` does not give."""
    with TemporaryDirectory() as scratch:
        path = Path(scratch, "function")
        function.save(str(path))
        return path.read_bytes()
