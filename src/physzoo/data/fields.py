"""`read_fields`: runs on a grid or a graph, from NumPy and HDF5 files."""

import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from physzoo.data.trajectories import Run, Trajectories
from physzoo.errors import PhyszooError, require, unknown
from physzoo.system.system import System

SUFFIXES = (".npy", ".npz", ".h5", ".hdf5")
TIME_NAMES = ("t", "time", "times", "t-coordinate")
MAX_BYTES = 2**31  # of one array, unpacked
DAMAGE = (OSError, ValueError, TypeError, KeyError, EOFError, RuntimeError, MemoryError)


def read_fields(
    sources: Any,
    system: System,
    *,
    time: str | None = None,
    step: float | None = None,
    columns: Mapping[str, str] | None = None,
) -> Trajectories:
    """Read a file, a folder, or a list of them.

    Each channel is an array (rows, *sites) and each input (rows,), under its own name or the one in
    `columns`. A leading axis, or a group in an HDF5 file, tells runs apart. A .npy file holds the
    whole state with channels last. Without an array of times, give the `step`.
    """
    if not isinstance(system, System) or system.domain is None:
        raise PhyszooError("read_fields needs a System with a domain.")
    if step is not None and (time is not None or not 0 < step < math.inf):
        raise PhyszooError("step is a positive number of seconds, for files that hold no times.")
    names = {name: name for name in system.names + system.input_names}
    for name in (columns or {}).keys() - names:
        raise unknown("channel", name, names)
    names |= columns or {}
    runs, labels = [], []
    for path in _paths(sources):
        try:
            with ExitStack() as stack:
                for group, arrays in _groups(_arrays(path, system, names, stack), names):
                    found = list(_runs(arrays, system, names, time, step))
                    suffixes = [f" run {i}" for i in range(len(found))] if found[1:] else [""]
                    labels += [f"{path}{group and '/'}{group}{suffix}" for suffix in suffixes]
                    runs += found
        except PhyszooError as error:
            raise PhyszooError(f"{path}: {error}") from error
        except (*DAMAGE, zipfile.BadZipFile, zlib.error, TokenError, SyntaxError) as error:
            raise PhyszooError(f"{path} is damaged, or holds no plain arrays: {error}") from error
    return Trajectories.from_runs(system, runs, labels)


def _paths(sources: Any) -> list[Path]:
    paths = []
    for source in sources if isinstance(sources, list | tuple) else [sources]:
        if not isinstance(source, str | os.PathLike) or not Path(source).exists():
            raise PhyszooError(f"{str(source)[:200]} is not a file or a folder.")
        inside = sorted(Path(source).glob("[!.]*")) if Path(source).is_dir() else [Path(source)]
        paths += [path for path in inside if path.suffix.lower() in SUFFIXES]
        if not any(path.suffix.lower() in SUFFIXES for path in inside):
            raise PhyszooError(f"{source}: fields are read from {', '.join(SUFFIXES)} files.")
    return paths


def _arrays(
    path: Path, system: System, names: Mapping[str, str], stack: ExitStack
) -> dict[str, Any]:
    """For each name in the file, a function that reads its array."""
    if path.suffix.lower() in (".h5", ".hdf5"):
        h5py, found = require("h5py", "formats"), dict[str, Any]()
        stack.enter_context(h5py.File(path, "r")).visititems(found.__setitem__)
        return {
            name: _reader(item, (), item.nbytes)
            for name, item in found.items()
            if isinstance(item, h5py.Dataset)
        }
    content = np.load(path, mmap_mode="r")
    if isinstance(content, np.ndarray):
        if content.shape[-len(system.sites) - 1 :] != (*system.sites, system.size):
            if system.size > 1:
                raise PhyszooError(f"its shape {content.shape} does not end in sites and channels.")
            content = content[..., None]
        state = enumerate(system.names)
        return {names[name]: _reader(content, (..., i), content.nbytes) for i, name in state}
    sizes = (member.file_size for member in stack.enter_context(content).zip.infolist())
    return {name: _reader(content, name, size) for name, size in zip(content.files, sizes)}


def _reader(holder: Any, key: Any, size: int) -> Any:
    def read() -> np.ndarray:
        if size > MAX_BYTES:
            raise PhyszooError(f"an array is over the limit of {MAX_BYTES >> 30} GiB. Split it.")
        values = np.asarray(holder[key])
        if values.dtype.kind not in "fiub":
            raise PhyszooError(f"an array holds {values.dtype}, not real numbers.")
        return values.astype(float)

    return read


def _groups(arrays: dict[str, Any], names: Mapping[str, str]) -> list[tuple[str, dict[str, Any]]]:
    """Each group that holds the first channel, with its own arrays and those of the whole file."""
    first = next(iter(names.values()))
    groups = [name.removesuffix(first) for name in arrays if f"/{name}".endswith(f"/{first}")]
    return [
        (
            group.rstrip("/"),
            arrays | {n.removeprefix(group): a for n, a in arrays.items() if n.startswith(group)},
        )
        for group in groups or [""]
    ]


def _runs(
    arrays: dict[str, Any],
    system: System,
    names: Mapping[str, str],
    time: str | None,
    step: float | None,
) -> Iterator[Run]:
    def read(name: str, sites: tuple[int, ...], remedy: str) -> np.ndarray:
        """(runs or 1, rows, *sites)."""
        if name not in arrays:
            raise PhyszooError(f"it has no array {name!r}, only {list(arrays)[:20]}. {remedy}")
        values = arrays[name]()
        shape = values.shape[:-1] if values.ndim > 1 and values.shape[-1] == 1 else values.shape
        lead = len(shape) - len(sites)
        if lead not in (1, 2) or shape[lead:] != sites or not values.size:
            wanted = ", ".join(map(str, ["rows", *sites]))
            raise PhyszooError(
                f"{name!r} is shaped {values.shape}, not ({wanted}) or (runs, {wanted})."
            )
        return values.reshape(-1, *shape[lead - 1 :])

    remedy = "Name it in columns."
    fields = [read(names[name], system.sites, remedy) for name in system.names]
    if len({field.shape for field in fields}) > 1:
        raise PhyszooError(f"the channels differ in shape: {[field.shape for field in fields]}.")
    x = np.stack(fields, -1)
    clock = time or next((name for name in TIME_NAMES if name in arrays), "t")
    t = (
        step * np.arange(x.shape[1])[None]
        if step
        else read(clock, (), "Name it in time, or give step.")
    )
    inputs = {names[name]: read(names[name], (), remedy) for name in system.input_names}
    for name, values in ({clock: t} | inputs).items():
        if len(values) not in (1, len(x)) or not 0 <= x.shape[1] - values.shape[1] <= (
            name != clock
        ):
            raise PhyszooError(
                f"{name!r} has {len(values)} run(s) of {values.shape[1]} rows, and the field has "
                f"{len(x)} of {x.shape[1]}."
            )
    for run, states in enumerate(x):
        u = [values[run % len(values), : len(states) - 1] for values in inputs.values()]
        yield Run(t[run % len(t)], states, np.reshape(u, (len(u), len(states) - 1)).T)
