"""`read_fields`: runs on a grid or a graph, from NumPy and HDF5 files."""

import math
import os
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from physzoo.data.arrays import unmasked
from physzoo.data.conversion import Conversions, clock_rate
from physzoo.data.trajectories import Run, Trajectories
from physzoo.errors import PhyszooError, require, unknown
from physzoo.io.files import expanded
from physzoo.system.system import System

SUFFIXES = (".npy", ".npz", ".h5", ".hdf5")
TIME_NAMES = ("t", "time", "times", "t-coordinate")
MAX_BYTES = 2**31  # of one array, unpacked
DAMAGE = (OSError, ValueError, TypeError, KeyError, EOFError, RuntimeError, MemoryError)


class _Array(NamedTuple):
    """An array that is read only if it is needed."""

    holder: Any
    key: Any
    size: int
    attribute: Any = ""

    @property
    def unit(self) -> str:
        text = np.asarray(self.attribute).item()
        return text.decode() if isinstance(text, bytes) else str(text)

    def read(self) -> np.ndarray:
        if self.size > MAX_BYTES:
            raise PhyszooError(f"an array is over the limit of {MAX_BYTES >> 30} GiB. Split it.")
        values = unmasked(self.holder[self.key])
        if values.dtype.kind not in "fiub":
            raise PhyszooError(f"an array holds {values.dtype}, not real numbers.")
        return values.astype(float)


def read_fields(
    sources: Any,
    system: System,
    *,
    time: str | None = None,
    step: float | None = None,
    columns: Mapping[str, str] | None = None,
) -> Trajectories:
    """Read a file, a folder, a mapping of arrays, or a list of them.

    Each channel is an array (rows, *sites) and each input (rows,), under its own name or the one in
    `columns`. A leading axis, or a group in an HDF5 file, tells runs apart. A .npy file holds the
    whole state with channels last. Without an array of times, give the `step`. A unit in an
    array's name, or in its HDF5 attribute `units`, is converted to the channel's.
    """
    if not isinstance(system, System) or system.domain is None:
        raise PhyszooError("read_fields needs a System with a domain.")
    if step is not None and (time is not None or not 0 < step < math.inf):
        raise PhyszooError("step is a positive number of seconds, for files that hold no times.")
    names = {name: name for name in system.names + system.input_names}
    for name in (columns or {}).keys() - names:
        raise unknown("channel", name, names)
    names |= columns or {}
    runs, labels, conversions = [], [], Conversions(system)
    for path, source in _sources(sources):
        try:
            with ExitStack() as stack:
                for group, arrays in _groups(_arrays(source, system, names, stack), names):
                    found = list(_runs(arrays, system, names, time, step, conversions))
                    suffixes = [f" run {i}" for i in range(len(found))] if found[1:] else [""]
                    labels += [f"{path}{group and '/'}{group}{suffix}" for suffix in suffixes]
                    runs += found
        except PhyszooError as error:
            raise PhyszooError(f"{path}: {error}") from error
        except (*DAMAGE, zipfile.BadZipFile, zlib.error, TokenError, SyntaxError) as error:
            raise PhyszooError(f"{path} is damaged, or holds no plain arrays: {error}") from error
    return Trajectories.from_runs(system, runs, labels)


def _sources(sources: Any) -> Iterator[tuple[str, Any]]:
    """Each file or mapping, with its name in messages."""
    for place, source in enumerate(sources if isinstance(sources, list | tuple) else [sources]):
        if isinstance(source, Mapping):
            yield f"Mapping {place}", source
            continue
        if not isinstance(source, str | os.PathLike) or not expanded(source).exists():
            raise PhyszooError(f"{str(source)[:200]} is not a file or a folder.")
        given = expanded(source)
        inside = sorted(given.glob("[!.]*")) if given.is_dir() else [given]
        yield from ((str(path), path) for path in inside if path.suffix.lower() in SUFFIXES)
        if not any(path.suffix.lower() in SUFFIXES for path in inside):
            raise PhyszooError(f"{source}: fields are read from {', '.join(SUFFIXES)} files.")


def _arrays(
    path: Path | Mapping[str, Any], system: System, names: Mapping[str, str], stack: ExitStack
) -> dict[str, Any]:
    """For each name in the file, the way to its array."""
    if isinstance(path, Mapping):
        return {str(name): _Array(path, name, 0) for name in path}
    if path.suffix.lower() in (".h5", ".hdf5"):
        h5py, found = require("h5py", "formats"), dict[str, Any]()
        stack.enter_context(h5py.File(path, "r")).visititems(found.__setitem__)
        return {
            name: _Array(item, (), item.nbytes, item.attrs.get("units", item.attrs.get("unit", "")))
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
        return {names[name]: _Array(content, (..., i), content.nbytes) for i, name in state}
    sizes = (member.file_size for member in stack.enter_context(content).zip.infolist())
    return {name: _Array(content, name, size) for name, size in zip(content.files, sizes)}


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
    conversions: Conversions,
) -> Iterator[Run]:
    def read(name: str, sites: tuple[int, ...], remedy: str) -> np.ndarray:
        """(runs or 1, rows, *sites)."""
        if name not in arrays:
            raise PhyszooError(f"it has no array {name!r}, only {list(arrays)[:20]}. {remedy}")
        values = arrays[name].read()
        shape = values.shape[:-1] if values.ndim > 1 and values.shape[-1] == 1 else values.shape
        lead = len(shape) - len(sites)
        if lead not in (1, 2) or shape[lead:] != sites or not values.size:
            wanted = ", ".join(map(str, ["rows", *sites]))
            raise PhyszooError(
                f"{name!r} is shaped {values.shape}, not ({wanted}) or (runs, {wanted})."
            )
        return values.reshape(-1, *shape[lead - 1 :])

    remedy = "Name it in columns."
    arrived = {n: read(names[n], system.sites if n in system.names else (), remedy) for n in names}
    stated = {name: (title, arrays[title].unit) for name, title in names.items()}
    for name, (convert, notice) in conversions.of(stated).items():
        arrived[name] = convert(arrived[name])
        warnings.warn(notice, stacklevel=3)
    fields = [arrived[name] for name in system.names]
    if len({field.shape for field in fields}) > 1:
        raise PhyszooError(f"the channels differ in shape: {[field.shape for field in fields]}.")
    x = np.stack(fields, -1)
    free = [name for name in TIME_NAMES if name not in names.values()]
    clock = time or next((name for name in free if name in arrays), free[0])
    if step:
        t = step * np.arange(x.shape[1])[None]
    else:
        t = read(clock, (), "Name it in time, or give step.")
        t = t / (clock_rate(clock, arrays[clock].unit) or 1)
    inputs = {names[name]: arrived[name] for name in system.input_names}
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
