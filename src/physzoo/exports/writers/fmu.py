"""A model as an FMI 2.0 co-simulation unit: its C source, and a binary for this machine."""

import io
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from physzoo.errors import PhyszooError, require
from physzoo.exports.routines import Routines
from physzoo.exports.writers import Call, c
from physzoo.io.templates import render

UNCHECKED = "No C compiler was found: the FMU holds only its source"
BINARIES = {"win32": "win64/{}.dll", "darwin": "darwin64/{}.dylib", "linux": "linux64/{}.so"}


def write(routines: Routines, prefix: str) -> dict[str, bytes]:
    if routines.control:
        raise PhyszooError('An FMU holds a model alone. Export that, or give format="c".')
    system = routines.model.system
    values = {"p": prefix, "P": prefix.upper(), "origin": routines.origin, "system": system}
    values |= {"dt": routines.dt, "start": routines.x[0].tolist(), "literal": c.literal}
    if not all(name.isprintable() for name in system.names + system.input_names):
        raise PhyszooError("A name in an FMU cannot hold a line break or a control character.")
    sources = c.write(routines, prefix) | {
        "unit.c": render("exports/writers/unit.c", **values).encode()
    }
    files = {f"sources/{name}": content for name, content in sources.items()}
    files["modelDescription.xml"] = render("exports/writers/unit.xml", **values).encode()
    with TemporaryDirectory() as scratch:
        for name, content in sources.items():
            Path(scratch, name).write_bytes(content)
        if sys.platform in BINARIES and c.built(Path(scratch), "unit.c", "-O1"):
            binary = BINARIES[sys.platform].format(prefix)
            files[f"binaries/{binary}"] = Path(scratch, "model.so").read_bytes()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():  # with no date, so that equal models give equal files
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
        archive.comment = routines.origin.encode()
    return {"model.fmu": buffer.getvalue()}


def opened(folder: Path, routines: Routines, prefix: str) -> Call | None:
    """The unit in FMPy. It starts from any channels, and takes free runs."""
    fmpy = require("fmpy", "export")
    unpacked = fmpy.extract(folder / "model.fmu", folder / "unit")
    if not Path(unpacked, "binaries").exists():
        return None
    description = fmpy.read_model_description(unpacked, validate=True)
    size, count = routines.x.shape[1], routines.u.shape[1]

    def call(name: str, x: np.ndarray, inputs: np.ndarray) -> list[np.ndarray]:
        unit, rows = fmpy.instantiate_fmu(unpacked, description), []
        unit.setupExperiment(startTime=0.0)
        unit.setReal(range(size + count, 2 * size + count), x.tolist())
        unit.enterInitializationMode()
        unit.exitInitializationMode()
        for step, u in enumerate(inputs):
            unit.setReal(range(size, size + count), u.tolist())
            unit.doStep(step * routines.dt, routines.dt)
            rows.append(unit.getReal(range(size)))
        unit.terminate()
        unit.freeInstance()
        return [np.array(rows)]

    return call
