"""`export`: a model or a controller as C, ONNX, CasADi or an FMU, checked in that target."""

import re
import warnings
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from physzoo.compile.graph import Untraceable
from physzoo.control.compensator import Compensator
from physzoo.control.mpc.controller import MPC
from physzoo.control.mpc.sqp import RealTimeSQP
from physzoo.dynamics.step_length import step_length
from physzoo.errors import PhyszooError, unknown
from physzoo.estimation.estimator import Estimator
from physzoo.exports.agreement import TOLERANCE, difference, simulated_difference
from physzoo.exports.routines import ROUTINES, STAMP, Routines
from physzoo.exports.writers import file_name
from physzoo.hub.cards import title
from physzoo.hub.loading import load_either
from physzoo.io.files import expanded, locked, refuse_existing, replace_together
from physzoo.models.interface import Dynamics
from physzoo.runtime import one_thread, ordinary_tensors

# Every file that a format may write. The first names the model that it came from.
FILES = {
    "c": ["model.h", "model.c"],
    "onnx": [file_name(routine, "onnx") for routine in (*ROUTINES, "encoder")],
    "fmu": ["model.fmu"],
    "casadi": ["model.json", *(file_name(routine, "casadi") for routine in ROUTINES)],
}
FORMATS = tuple(FILES)


class Exported(NamedTuple):
    files: list[Path]
    error: float | None  # the largest relative difference from the model; None if it was not run


@ordinary_tensors()
def export(
    subject: Any,
    folder: str | Path,
    format: str = "c",
    *,
    dt: float | None = None,
    prefix: str = "physzoo",
    overwrite: bool = False,
) -> Exported:
    """Write a model, an agent, an `MPC`, an `Estimator` or a `Compensator`; or what `load` opens.

    C takes the step as an argument. ONNX and CasADi are fixed to `dt`, by default the step of the
    model's data. `prefix` starts each function's name. Nothing is written unless the export, run
    in its target, agrees with the original over free runs. `overwrite` also removes what is left of
    earlier exports in the folder, but for this model's in other formats.
    """
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if not isinstance(prefix, str) or not re.fullmatch(r"[A-Za-z]\w{0,30}(?<!_)", prefix, re.ASCII):
        raise PhyszooError(f"prefix must be a short C name, such as 'arm', not {prefix!r}.")
    if isinstance(subject, str | Path):
        subject = load_either(subject)
    writer = import_module(f"physzoo.exports.writers.{format}")
    folder = expanded(folder)
    taken = [] if overwrite else [folder / name for name in FILES[format]]
    refuse_existing(*taken)
    with torch.no_grad(), one_thread(), TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        encoder = {}
        if getattr(subject, "camera", None):
            from physzoo.exports.encoder import FILE, encoder_onnx, without_camera

            if format != "onnx":
                raise PhyszooError(f'{format} cannot hold a camera. Give format="onnx".')
            encoder, subject = {FILE: encoder_onnx(subject)}, without_camera(subject)
        routines = routines_of(subject, dt)
        if routines.sqp and format != "c":
            raise PhyszooError(f'An MPC iterates, which {format} cannot hold. Give format="c".')
        try:
            files = writer.write(routines, prefix)
        except Untraceable as reason:
            raise _refusal(routines.model, reason) from reason
        for name, content in files.items():
            Path(scratch, name).write_bytes(content)
        call = writer.opened(Path(scratch), routines, prefix)
        compared = simulated_difference if format == "fmu" else difference
        error = None if call is None else compared(routines, call)
    if error is None:
        warnings.warn(f"{writer.UNCHECKED}, so the export was not run.", stacklevel=2)
    elif not error <= TOLERANCE:
        raise PhyszooError(
            f"The {format} export of {title(routines.model)} differs from it by {error:.2g}, so it "
            "was not written. Does a function of yours give other values from call to call?"
        )
    files |= encoder
    paths = [folder / name for name in files]
    with locked(folder):
        refuse_existing(*taken)
        outdated = _outdated(folder, format, routines.origin) if overwrite else []
        replace_together(dict(zip(paths, files.values())), outdated)
    return Exported(paths, error)


def routines_of(subject: Any, dt: float | None = None) -> Routines:
    from physzoo.rl.agent import Agent

    agent = subject if isinstance(subject, Agent) else None
    compensator = subject if isinstance(subject, Compensator) else None
    estimator = subject if isinstance(subject, Estimator) else None
    mpc = subject if isinstance(subject, MPC) else None
    model = subject.model if agent or compensator or estimator or mpc else subject
    if not isinstance(model, Dynamics):
        raise PhyszooError(
            f"A {type(subject).__name__} cannot be exported: give a model, an agent, an MPC, an "
            "Estimator or a Compensator."
        )
    if model.system.domain is not None:
        raise PhyszooError(f"{title(model)} cannot be exported: it lives on a grid or a graph.")
    if model.scales.center.device.type != "cpu":
        raise PhyszooError("Export runs on the CPU: load the model with device='cpu'.")
    if dt is not None and model is not subject:
        raise PhyszooError("A controller or estimator has its own step: leave dt out.")
    if mpc:
        if not isinstance(mpc.planner, RealTimeSQP):
            raise PhyszooError(
                f"This MPC cannot be exported: it plans by MPPI, since {mpc.reason}."
            )
        return Routines(model, mpc.dt, sqp=mpc.planner)
    if agent:
        if agent.settings.safety:
            raise PhyszooError(
                "An agent with safety=True cannot be exported: its SafetyFilter searches for each "
                "action. Turn it off, and guard the limits in the controller."
            )
        if agent.settings.mpc:
            raise PhyszooError(
                "This agent acts by MPC. Export agent.mpc, which takes its channels."
            )
        if agent.settings.plan or agent.settings.route or agent.settings.primitive is not None:
            raise PhyszooError(
                "An agent with plan, route or primitive cannot be exported: it has no fixed policy."
            )
        dt = agent.dt * agent.action_repeat
        compensator = Compensator(model, dt) if agent.settings.phyfilter else None
        estimator = agent.estimator if agent.reader.unmeasured else None
    elif compensator or estimator:
        dt = subject.dt
        if estimator and (estimator.exact or estimator.filter is None):
            raise PhyszooError("This estimator takes rows as they are: export its model instead.")
    dt = step_length(model, dt)
    return Routines(model, dt, agent, compensator, estimator)


def _outdated(folder: Path, format: str, origin: str) -> list[Path]:
    """Return the files of earlier exports: in this format, or of another model in any format."""
    paths = []
    for kind, names in FILES.items():
        first = folder / names[0]
        stamp = first.is_file() and STAMP.search(first.read_bytes())
        if kind == format or (stamp and stamp[0].decode() != origin):
            paths += [folder / name for name in names]
    return paths


def _refusal(model: Dynamics, reason: Untraceable) -> PhyszooError:
    return PhyszooError(
        f"{title(model)} cannot be exported: {reason}. An export is a fixed sequence of torch "
        "operations, which rules out NumPy, adaptive integrators and constraints that have no "
        "closed form."
    )
