"""C99 that needs only math.h: no heap, no global state, and no loop but over fixed sizes."""

import ctypes
import math
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np

from physzoo.compile.graph import ZERO, Op
from physzoo.compile.routine import Routine
from physzoo.control.mpc.status import STATUSES
from physzoo.dynamics.process import MAX_SUBSTEPS
from physzoo.errors import PhyszooError
from physzoo.exports.routines import Routines
from physzoo.exports.writers import Call
from physzoo.exports.writers.schedule import schedule_lines
from physzoo.exports.writers.statements import Operation, statements
from physzoo.io.templates import render

FORMS = {
    Op.ADD: "{} + {}",
    Op.SUB: "{} - {}",
    Op.MUL: "{} * {}",
    Op.DIV: "{} / {}",
    Op.FMA: "{} * {} + {}",
    Op.SELECT: "{} != 0 ? {} : {}",
    Op.LESS: "{} < {}",
    Op.EQUAL: "{} == {}",
}
UNCHECKED = "No C compiler was found"
Tables = dict[tuple[tuple[float, ...], ...], str]


def write(routines: Routines, prefix: str) -> dict[str, bytes]:
    tables: Tables = {}
    traced = routines.estimation() | {"part": routines.part()} | routines.control
    functions = [
        _function(prefix, name, routine, tables, name == "part") for name, routine in traced.items()
    ]
    sqp = routines.sqp
    for name, routine in sqp.schedule.routines.items() if sqp else ():
        functions.append(_function(f"{prefix}_mpc", name, routine, tables, True))
    model, system = routines.model, routines.model.system
    values = {
        "p": prefix,
        "P": prefix.upper(),
        "facts": model.facts,
        "system": system,
        "dt": routines.dt,
        "origin": routines.origin,
        "size": routines.z.shape[1],
        "control": {name: routine.inputs for name, routine in routines.control.items()},
        "sqp": sqp,
        "statuses": STATUSES,
        "literal": literal,
        "quaternions": len(model.geometry.quaternions),
    }
    header = render("exports/writers/model.h", **values)
    texts = {
        "channel_names": system.names,
        "channel_units": [channel.unit for channel in system.columns],
        "input_names": system.input_names,
        "input_units": [channel.unit for channel in system.inputs],
    }
    if sqp:
        texts["parameter_names"] = sqp.objective.names
    source = render(
        "exports/writers/model.c",
        header=header,
        texts={name: list(map(quoted, items)) for name, items in texts.items()},
        tables=[_table(name, weights) for weights, name in tables.items()],
        functions=functions,
        most_parts=MAX_SUBSTEPS,
        schedule=sqp and "\n".join(schedule_lines(sqp.schedule.steps, f"{prefix}_mpc")),
        defaults=sqp and [literal(value) for value in sqp.objective.defaults(sqp.stages).ravel()],
        **values,
    )
    return {"model.c": source.encode(), "model.h": header.encode()}


def opened(folder: Path, routines: Routines, prefix: str) -> Call | None:
    """The compiled source; None if this machine has no C compiler."""
    return bound(folder / "model.so", routines, prefix) if built(folder, "model.c") else None


def built(folder: Path, source: str, *flags: str) -> bool:
    """Compile the `source` in `folder` to model.so. False if this machine has no C compiler."""
    compiler = shlex.split(os.environ.get("PHYSZOO_CC") or "cc")
    if not shutil.which(compiler[0]):
        return False
    command = [*compiler, "-std=c99", *flags, "-shared", "-fPIC", source, "-o", "model.so", "-lm"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise PhyszooError(
            f"{compiler[0]} cannot build the export, to check it: {result.stderr[:500]} "
            "Name another compiler in PHYSZOO_CC."
        )
    return True


def bound(path: Path, routines: Routines, prefix: str) -> Call:
    library, pointer = ctypes.CDLL(str(path)), ctypes.POINTER(ctypes.c_double)

    def call(name: str, *inputs: np.ndarray) -> list[np.ndarray]:
        if name == "mpc":
            return _mpc_call(library, prefix, *inputs)
        sizes = [len(inputs[0])] if name == "step" else [routines.z.shape[1]]
        if name in routines.control:
            sizes = [len(nodes) for nodes in routines.control[name].outputs.values()]
        arrays = [np.ascontiguousarray(values, float) for values in inputs]
        outputs = [np.empty(size) for size in sizes]
        before, after = ([a.ctypes.data_as(pointer) for a in group] for group in (arrays, outputs))
        length = [ctypes.c_double(routines.dt)] if name in ("step", "advance") else []
        getattr(library, f"{prefix}_{name}")(*before, *length, *after)
        return outputs

    return call


def _mpc_call(
    library: ctypes.CDLL,
    prefix: str,
    memory: np.ndarray,
    row: np.ndarray,
    values: np.ndarray,
    u: np.ndarray,
) -> list[np.ndarray]:
    """Return the action and the status, after `u` has acted. `memory` changes in place."""
    arrays = [np.array(part, float, order="C") for part in (row, values, u)]
    place, *others = (ctypes.c_void_p(part.ctypes.data) for part in (memory, *arrays))
    getattr(library, f"{prefix}_mpc_applied")(place, others[2])
    status = getattr(library, f"{prefix}_mpc")(place, *others)
    return [arrays[2], np.array([status])]


def literal(value: float) -> str:
    if math.isfinite(value):
        return repr(float(value))
    return "NAN" if math.isnan(value) else "HUGE_VAL" if value > 0 else "-HUGE_VAL"


def quoted(text: str) -> str:
    """A C string in UTF-8. Question marks are escaped too, since two can start a trigraph."""

    def escaped(character: str) -> str:
        if character in '"\\?':
            return "\\" + character
        if character.isprintable():
            return character
        return "".join(f"\\{byte:03o}" for byte in character.encode(errors="replace"))

    return '"' + "".join(map(escaped, str(text))) + '"'


def _function(prefix: str, name: str, routine: Routine, tables: Tables, is_static: bool) -> str:
    """Inputs are read before any output is written, so the two may be the same array."""
    constants = routine.graph.constants
    given = {n: f"{v}[{i}]" for v, nodes in routine.inputs.items() for i, n in enumerate(nodes)}
    read: dict[int, str] = {}

    def value(node: int) -> str:
        if node in given:
            read[node] = given[node]
        return literal(constants[node]) if node in constants else f"t{node}"

    lines = []
    for statement in statements(routine):
        if isinstance(statement, Operation):
            operands = list(map(value, statement.operands))
            call = f"{statement.op.name.lower()}({', '.join(operands)})"
            text = FORMS[statement.op].format(*operands) if statement.op in FORMS else call
            lines.append(f"const double t{statement.node} = {text};")
            continue
        nodes, starts, weights, inputs = statement
        table = tables.setdefault(weights, f"{prefix}_weights_{len(tables)}")
        lines += [
            f"double {', '.join(map(value, nodes))};",
            "{",
            f"    const double in[] = {{{', '.join(map(value, inputs))}}};",
            f"    double out[{len(nodes)}];",
            f"    PHYSZOO_LAYER({table}, {len(nodes)}, {len(inputs)})",
            *(
                f"    t{node} = out[{j}]{'' if start == ZERO else ' + ' + value(start)};"
                for j, (node, start) in enumerate(zip(nodes, starts))
            ),
            "}",
        ]
    for vector, nodes in routine.outputs.items():
        lines += [f"{vector}[{i}] = {value(node)};" for i, node in enumerate(nodes)]
    unused = [f"(void){v};" for v, nodes in routine.inputs.items() if read.keys().isdisjoint(nodes)]
    unused += [f"(void){vector};" for vector, nodes in routine.outputs.items() if not nodes]
    lines = unused + [f"const double t{node} = {read[node]};" for node in sorted(read)] + lines
    arguments = [f"const double *{vector}" for vector in routine.inputs]
    arguments += [f"double *{vector}" for vector in routine.outputs]
    head = f"{'static ' * is_static}void {prefix}_{name}({', '.join(arguments)})"
    return "\n    ".join([head + "\n{", *lines]) + "\n}"


def _table(name: str, weights: tuple[tuple[float, ...], ...]) -> str:
    """Weights that were learned in single precision are stored so, at half the flash."""
    values = np.array(weights)
    with np.errstate(over="ignore"):
        kind = "float" if (values.astype(np.float32) == values).all() else "double"
    rows = "".join(f"    {{{', '.join(map(literal, row))}}},\n" for row in weights)
    return f"static const {kind} {name}[{len(weights)}][{len(weights[0])}] = {{\n{rows}}};"
