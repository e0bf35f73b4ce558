"""`export`: a model or a controller as C, ONNX or CasADi, checked in that target."""

import copy
import math
import re
import warnings
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch

from physzoo.constraints.tracker import array, input_range
from physzoo.dynamics.interface import Dynamics
from physzoo.dynamics.step_length import step_length
from physzoo.errors import PhyszooError, unknown
from physzoo.files import refuse_existing, write_atomically
from physzoo.filtering.compensation import Compensator
from physzoo.hub.cards import title
from physzoo.hub.loading import load_either
from physzoo.hub.routines import Routines
from physzoo.hub.writers import Call
from physzoo.kernels.graph import Untraceable
from physzoo.runtime import one_thread

FORMATS = ("c", "onnx", "casadi")
TOLERANCE = 1e-5  # of a value's size plus its spread
RUNS, STEPS = 3, 3  # of the check
Pair = tuple[np.ndarray, np.ndarray, np.ndarray]  # exported values, the model's, and their spread


class Exported(NamedTuple):
    files: list[Path]
    error: float | None  # the largest relative difference from the model; None if it was not run


def export(
    subject: Any,
    folder: str | Path,
    format: str = "c",
    *,
    dt: float | None = None,
    prefix: str = "physzoo",
    overwrite: bool = False,
) -> Exported:
    """Write a model, an agent or a `Compensator`; or whatever `load` opens from a source.

    C takes the step as an argument. ONNX and CasADi are fixed to `dt`, by default the step of the
    model's data. `prefix` starts each function's name. Nothing is written unless the export, run
    in its target, agrees with the original.
    """
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if not isinstance(prefix, str) or not re.fullmatch(r"[A-Za-z]\w{0,30}(?<!_)", prefix, re.ASCII):
        raise PhyszooError(f"prefix must be a short C name, such as 'arm', not {prefix!r}.")
    if isinstance(subject, str | Path):
        subject = load_either(subject)
    writer = import_module(f"physzoo.hub.writers.{format}")
    with torch.no_grad(), one_thread(), TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        routines = routines_of(subject, dt)
        try:
            files = writer.write(routines, prefix)
        except Untraceable as reason:
            raise _refusal(routines.model, reason) from reason
        paths = [Path(folder, name) for name in files]
        if not overwrite:
            refuse_existing(*paths)
        for name, content in files.items():
            Path(scratch, name).write_bytes(content)
        call = writer.opened(Path(scratch), routines, prefix)
        error = None if call is None else difference(routines, call)
    if error is None:
        warnings.warn("No C compiler was found, so the export was not run.", stacklevel=2)
    elif not error <= TOLERANCE:
        raise PhyszooError(
            f"The {format} export of {title(routines.model)} differs from it by {error:.2g}, so it "
            "was not written. Does a function of yours leave torch, or does the model diverge?"
        )
    for path, content in zip(paths, files.values()):
        write_atomically(path, content, overwrite=True)
    return Exported(paths, error)


def routines_of(subject: Any, dt: float | None = None) -> Routines:
    from physzoo.rl.agent import Agent

    agent = subject if isinstance(subject, Agent) else None
    compensator = subject if isinstance(subject, Compensator) else None
    model = subject.model if agent or compensator else subject
    if not isinstance(model, Dynamics):
        raise PhyszooError(
            f"A {type(subject).__name__} cannot be exported: give a model, an agent or a "
            "Compensator."
        )
    if model.system.domain is not None:
        raise PhyszooError(f"{title(model)} cannot be exported: it lives on a grid or a graph.")
    if model.scales.center.device.type != "cpu":
        raise PhyszooError("Export runs on the CPU: load the model with device='cpu'.")
    if dt is not None and model is not subject:
        raise PhyszooError("A controller has its own step: leave dt out.")
    if agent:
        if agent.settings.safety:
            raise PhyszooError(
                "An agent with safety=True cannot be exported: its SafetyFilter searches for each "
                "action. Turn it off, and guard the limits in the controller."
            )
        if agent.settings.plan or agent.settings.route or agent.settings.primitive is not None:
            raise PhyszooError(
                "An agent with plan, route or primitive cannot be exported: it has no fixed policy."
            )
        dt = agent.dt * agent.action_repeat
        compensator = Compensator(model, dt) if agent.settings.phyfilter else None
    elif compensator:
        dt = compensator.dt
    dt = step_length(model, dt)
    return Routines(model, dt, agent, compensator)


def difference(routines: Routines, call: Call) -> float:
    """The largest relative difference over short runs from random states. Infinite if all fail."""
    random, errors = np.random.default_rng(0), []
    for _ in range(RUNS):
        for ours, theirs, spread in _compared(routines, call, random):
            known = np.isfinite(theirs)
            errors += (np.abs(ours[known] - theirs[known]) / (spread + abs(theirs))[known]).tolist()
    return float(np.nan_to_num(errors or math.inf, nan=math.inf, posinf=math.inf).max())


def _compared(routines: Routines, call: Call, random: np.random.Generator) -> Iterator[Pair]:
    """The original is called as a user calls it, not through the functions that were traced."""
    model, spread = routines.model, array(routines.model.scales.spread)
    wide = np.r_[spread, np.ones(routines.z.shape[1] - len(spread))]

    def near(x: np.ndarray, share: float) -> torch.Tensor:
        moved = np.clip(x + share * spread * random.uniform(-1, 1, len(x)), *model.system.bounds)
        return model.geometry.normalised(model.tensor(moved[None]))

    x = near(array(routines.x)[0], 1)
    state, rows = model.initial(x), []
    if routines.has_hidden:
        yield call("initial", array(x)[0])[0], array(state.flat())[0], wide
    for step in range(STEPS):
        u = model.tensor(random.uniform(*input_range(model))[None])
        rows.append((array(x)[0], array(u)[0]))
        after = model.step(model.initial(x), u, routines.dt)
        yield call("step", *rows[-1])[0], array(after.x)[0], spread
        if not after.x.isfinite().all():
            break
        x = near(array(after.x)[0], 0.01)
        if routines.has_hidden:
            before, state = state, model.step(state, u, routines.dt)
            flat = [array(part.flat())[0] for part in (before, state)]
            yield call("advance", flat[0], rows[-1][1])[0], flat[1], wide
            seen = x.clone()
            seen[0, :step] = torch.nan
            state = model.observe(state, seen)
            yield call("observe", flat[1], array(seen)[0])[0], array(state.flat())[0], wide
    yield from _controlled(routines, call, rows)


def _controlled(
    routines: Routines, call: Call, rows: list[tuple[np.ndarray, np.ndarray]]
) -> Iterator[Pair]:
    reach = np.ptp(input_range(routines.model), axis=0)
    for name, routine in routines.control.items():
        # A copy, so that an episode in progress is not disturbed.
        original: Any = copy.deepcopy(routines.agent or routines.compensator)
        original.reset()
        memory = np.zeros(len(routine.inputs["memory"]))
        for x, u in rows:
            given = (_observation(original.reader, x),) if routines.agent else (x, u)
            action, memory = call(name, memory, *given)
            yield action, (original.act if routines.agent else original)(*given), reach


def _observation(reader: Any, x: np.ndarray) -> np.ndarray:
    observation = np.resize(x, reader.size)
    for value, source in zip(x, reader.sources or ()):
        observation[list(source)] = (np.cos(value), np.sin(value)) if source[1:] else value
    return observation


def _refusal(model: Dynamics, reason: Untraceable) -> PhyszooError:
    cause = "it branches on a value" if "_local_scalar_dense" in str(reason) else reason
    return PhyszooError(
        f"{title(model)} cannot be exported: {cause}. An export has a fixed number of operations, "
        "which rules out adaptive integrators and constraints that have no closed form."
    )
