"""ONNX graphs in double precision, over a batch of any size."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from physzoo.compile.graph import Op
from physzoo.compile.routine import Routine
from physzoo.errors import require
from physzoo.exports.routines import Routines
from physzoo.exports.writers import Call, described, file_name
from physzoo.exports.writers.statements import Layer, Operation, statements

OPSET, IR_VERSION = 17, 8
FLOAT, DOUBLE = 1, 11  # ONNX's numbers for them


def write(routines: Routines, prefix: str) -> dict[str, bytes]:
    onnx = require("onnx", "export")
    require("onnxruntime", "export")
    notes = {name: json.dumps(value) for name, value in described(routines).items()}
    files = {}
    for name, routine in routines.fixed().items():
        model = onnx.helper.make_model(
            _Builder(routine).graph(f"{prefix}_{name}"),
            producer_name="physzoo",
            ir_version=IR_VERSION,
            opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        )
        onnx.helper.set_model_props(model, notes)
        files[file_name(name, "onnx")] = model.SerializeToString()
    return files


def opened(folder: Path, routines: Routines, prefix: str) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = {
        path.name: onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        for path in folder.glob("*.onnx")
    }

    def call(name: str, *inputs: np.ndarray) -> list[np.ndarray]:
        session = sessions[file_name(name, "onnx")]
        rows = [values[None] for values in inputs if values.size]
        feed = {place.name: row for place, row in zip(session.get_inputs(), rows)}
        return [result[0] for result in session.run(None, feed)]

    return call


class _Builder:
    """Each scalar is a column, (batch, 1). A comparison stays boolean until a number is needed."""

    def __init__(self, routine: Routine) -> None:
        from onnx import helper, numpy_helper

        self.routine, self.helper, self.tensor = routine, helper, numpy_helper.from_array
        self.nodes: list[Any] = []
        self.constants: dict[tuple[Any, ...], Any] = {}
        self.numbers: dict[int, str] = {}
        self.truths: dict[int, str] = {}

    def graph(self, name: str) -> Any:
        inputs = {vector: nodes for vector, nodes in self.routine.inputs.items() if nodes}
        for vector, nodes in inputs.items():
            self.split(vector, nodes)
        for statement in statements(self.routine):
            self.scalar(statement) if isinstance(statement, Operation) else self.layer(statement)
        column = self.number(next(iter(inputs.values()))[0])
        for vector, nodes in self.routine.outputs.items():
            columns = [
                self.add("Expand", self.number(node), self.add("Shape", column))
                if node in self.routine.graph.constants
                else self.number(node)
                for node in nodes
            ]
            self.nodes.append(self.helper.make_node("Concat", columns, [vector], axis=1))
        taken, given = (
            [self.helper.make_tensor_value_info(v, DOUBLE, ["batch", len(n)]) for v, n in e.items()]
            for e in (inputs, self.routine.outputs)
        )
        return self.helper.make_graph(self.nodes, name, taken, given, list(self.constants.values()))

    def scalar(self, statement: Operation) -> None:
        node, op, operands = statement
        if op == Op.SELECT and operands[0] in self.truths:
            branches = map(self.number, operands[1:])
            self.numbers[node] = self.add("Where", self.truths[operands[0]], *branches)
            return
        a, *rest = map(self.number, operands)
        match op:
            case Op.LESS | Op.EQUAL:
                self.truths[node] = self.add(op.name.title(), a, *rest)
            case Op.SELECT:
                self.numbers[node] = self.add("Where", self.add("Equal", a, 0.0), *rest[::-1])
            case Op.FMA:
                self.numbers[node] = self.add("Add", self.add("Mul", a, rest[0]), rest[1])
            case Op.ATAN2:
                self.numbers[node] = self.atan2(a, *rest)
            case _:
                self.numbers[node] = self.add(op.name.title(), a, *rest)

    def layer(self, layer: Layer) -> None:
        row = self.add("Concat", *map(self.number, layer.operands), axis=1)
        known = self.routine.graph.constants
        bias = self.constant([known.get(node, 0.0) for node in layer.starts])
        sums = self.add("Gemm", row, self.constant(layer.weights), bias, transB=1)
        self.split(sums, layer.nodes)
        for node, start in zip(layer.nodes, layer.starts):
            if start not in known:
                self.numbers[node] = self.add("Add", self.numbers[node], self.number(start))

    def atan2(self, y: str, x: str) -> str:
        """ONNX Runtime has Atan in single precision only, so a Newton step follows it."""
        add = self.add
        is_origin = add("And", add("Equal", x, 0.0), add("Equal", y, 0.0))
        x = add("Where", is_origin, 1.0, add("Where", add("Equal", x, 0.0), 0.0, x))
        angle = add("Cast", add("Atan", add("Cast", add("Div", y, x), to=FLOAT)), to=DOUBLE)
        half_turn = add("Where", add("Less", y, 0.0), -math.pi, math.pi)
        angle = add("Where", add("Less", x, 0.0), add("Add", angle, half_turn), angle)
        cos, sin = add("Cos", angle), add("Sin", angle)
        across = add("Sub", add("Mul", y, cos), add("Mul", x, sin))
        along = add("Add", add("Mul", x, cos), add("Mul", y, sin))
        return add("Add", angle, add("Div", across, along))

    def number(self, node: int) -> str:
        if node in self.routine.graph.constants:
            return self.constant(self.routine.graph.constants[node])
        if node not in self.numbers:
            self.numbers[node] = self.add("Cast", self.truths[node], to=DOUBLE)
        return self.numbers[node]

    def constant(self, values: ArrayLike) -> str:
        array = np.array(values, float)
        key = array.shape, array.tobytes()
        if key not in self.constants:
            self.constants[key] = self.tensor(array, f"c{len(self.constants)}")
        return self.constants[key].name

    def split(self, row: str, nodes: list[int]) -> None:
        self.numbers |= {node: f"t{node}" for node in nodes}
        self.nodes.append(self.helper.make_node("Split", [row], [f"t{n}" for n in nodes], axis=1))

    def add(self, kind: str, *operands: str | float, **attributes: Any) -> str:
        if kind == "Cos":  # ONNX Runtime long had none in double precision
            return self.add("Sin", self.add("Add", *operands, math.pi / 2))
        names = [name if isinstance(name, str) else self.constant(name) for name in operands]
        self.nodes.append(self.helper.make_node(kind, names, [f"v{len(self.nodes)}"], **attributes))
        return f"v{len(self.nodes) - 1}"
