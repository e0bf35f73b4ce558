"""The arrays in a file of fields, by name, each read only as far as it is needed."""

import math
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from io import BytesIO
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from physzoo.data.arrays import unmasked
from physzoo.data.meshes import point_series
from physzoo.errors import PhyszooError, require
from physzoo.io.files import expanded

MESH_STEPS = (".vtu", ".vtk")  # each file holds one row, and a folder of them one run
SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", ".nc", ".nc4", ".mat", ".xdmf", ".xmf")
MAX_BYTES = 2**31  # of an array that cannot be read in parts
# Groups of The Well and of PDEBench that sort arrays by their kind, and not by run.
KINDS = re.compile(r"(?<![^/])(t[012]_fields|dimensions|scalars|grid)/")
DAMAGE = (OSError, ValueError, TypeError, LookupError, EOFError, RuntimeError, MemoryError)
ROUNDING = 1e-6  # of an array's size: an imaginary part below it is left by a Fourier transform


@dataclass(frozen=True)
class Stored:
    """`opened()` can be sliced. `dims` names its axes, where the format does. If it `is_ordered`,
    the format has time before the sites."""

    opened: Callable[[], Any]
    unit: str = ""
    dims: tuple[str, ...] | None = None
    is_ordered: bool = True
    component: tuple[int, ...] = ()  # an index into its last axes

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(self.opened().shape)
        return shape[: len(shape) - len(self.component)]

    def part(self, *index: int) -> "Stored":
        if len(index) > len(self.shape) or any(np.greater_equal(index, self.shape[-len(index) :])):
            raise PhyszooError(f"an array shaped {self.shape} has no component {list(index)}.")
        dims = self.dims and self.dims[: -len(index)]
        return replace(self, component=index + self.component, dims=dims)

    def read(self, index: tuple[Any, ...] = ()) -> np.ndarray:
        index += (slice(None),) * (len(self.shape) - len(index))
        values = unmasked(self.opened()[index + self.component])
        if values.dtype.kind in "mM":
            since = values - values.flat[0] if values.dtype.kind == "M" else values
            return since / np.timedelta64(1, "s")
        if values.dtype.kind == "c" and abs(values.imag).max() <= ROUNDING * abs(values).max():
            values = values.real
        if values.dtype.kind not in "fiub":
            raise PhyszooError(f"an array holds {values.dtype}, not real numbers.")
        return values.astype(float)

    def whole(self) -> np.ndarray:
        """Return all of it, if that is within the limit."""
        return _whole(8 * math.prod(self.shape), self.read)()


def sources_of(sources: Any) -> Iterator[tuple[str, Any]]:
    """Each file, series of mesh files or mapping, with its name in messages."""
    for place, source in enumerate(sources if isinstance(sources, list | tuple) else [sources]):
        if isinstance(source, Mapping):
            yield f"Mapping {place}", source
            continue
        if not isinstance(source, str | os.PathLike) or not expanded(source).exists():
            raise PhyszooError(f"{str(source)[:200]} is not a file or a folder.")
        given = expanded(source)
        inside = sorted(given.glob("[!.]*")) if given.is_dir() else [given]
        steps = [path for path in inside if path.suffix.lower() in MESH_STEPS and given.is_dir()]
        heavy = {
            path.with_suffix(".h5") for path in inside if path.suffix.lower() in (".xdmf", ".xmf")
        }
        files = [path for path in inside if path.suffix.lower() in SUFFIXES and path not in heavy]
        if not (files or steps):
            raise PhyszooError(
                f"{source}: fields are read from {', '.join(SUFFIXES)} files, or from a folder "
                f"with a {' or '.join(MESH_STEPS)} file for each row."
            )
        yield from ((str(path), path) for path in files)
        if not files:
            yield (
                str(given),
                sorted(steps, key=lambda path: [*map(int, re.findall(r"\d+", path.name))]),
            )


@contextmanager
def opened(name: str, source: Path | list[Path] | Mapping[str, Any]) -> Iterator[dict[str, Stored]]:
    """Yield the arrays of a source. Whatever goes wrong in reading them bears its `name`."""
    try:
        with ExitStack() as stack:
            yield _arrays_of(source, stack)
    except PhyszooError as error:
        raise PhyszooError(f"{name}: {error}") from error
    except (*DAMAGE, zipfile.BadZipFile, zlib.error, TokenError, SyntaxError) as error:
        raise PhyszooError(f"{name} is damaged, or holds no plain arrays: {error}") from error


def with_titles(arrays: Mapping[str, Stored], titles: Collection[str]) -> dict[str, Stored]:
    """Add each of `titles` that is an array's name in another case, or a component of one."""
    found, leaves = dict(arrays), {key.rpartition("/")[2] for key in arrays}
    for key, stored in arrays.items():
        group, leaf = key[: key.rfind("/") + 1], key.rpartition("/")[2]
        for title in titles:
            if match := re.fullmatch(rf"{re.escape(leaf)}\[(\d+(?:, ?\d+)*)\]", title):
                found[group + title] = stored.part(*map(int, match[1].split(",")))
            elif leaf.casefold() == title.casefold() and title not in leaves:
                found[group + title] = stored
    return found


def stored_as(arrays: Mapping[str, Stored], title: str, remedy: str) -> Stored:
    if title not in arrays:
        raise PhyszooError(f"it has no array {title!r}, only {list(arrays)[:20]}. {remedy}")
    return arrays[title]


def read_array(path: Path, title: str) -> np.ndarray:
    """Return one whole array of a file, without its axes of length one."""
    [(name, source), *_] = sources_of(path)
    with opened(name, source) as arrays:
        stored = stored_as(with_titles(arrays, [title]), title, "Name it as FILE:ARRAY.")
        return stored.whole().squeeze()


def npz_bytes(samples: Sequence[Mapping[str, np.ndarray]]) -> bytes:
    """Return runs or samples as a .npz file: stacked if they are alike, or each in a group."""
    arrays = {f"{i}/{name}": own[name] for i, own in enumerate(samples) for name in own}
    if len({tuple((name, own[name].shape) for name in own) for own in samples}) == 1:
        arrays = {name: np.stack([own[name] for own in samples]) for name in samples[0]}
    # `np.savez` would take a channel that is named "file" for its own argument.
    with zipfile.ZipFile(content := BytesIO(), "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values, allow_pickle=False)
    return content.getvalue()


def _arrays_of(
    source: Path | list[Path] | Mapping[str, Any], stack: ExitStack
) -> dict[str, Stored]:
    """The array of a .npy file is named "data"."""
    if isinstance(source, Mapping):
        return _labelled(source)
    if isinstance(source, list) or source.suffix.lower() in (".xdmf", ".xmf"):
        return _labelled(point_series(source))
    match source.suffix.lower():
        case ".h5" | ".hdf5":
            return _hdf5(source, stack)
        case ".nc" | ".nc4":
            xarray = require("xarray", "fields")
            raw = {"decode_times": False, "decode_timedelta": False}  # any calendar will do
            return _labelled(stack.enter_context(xarray.open_dataset(source, **raw)))
        case ".mat":
            return _matlab(source, stack)
    content = np.load(source, mmap_mode="r")
    if isinstance(content, np.ndarray):
        return {"data": Stored(lambda: content)}
    sizes = (member.file_size for member in stack.enter_context(content).zip.infolist())
    return {
        name: Stored(_whole(size, partial(content.__getitem__, name)))
        for name, size in zip(content.files, sizes)
    }


def _labelled(source: Any) -> dict[str, Stored]:
    """Those of a mapping, which may be a data set of xarray."""
    found = {}
    for name, values in getattr(source, "variables", source).items():
        if hasattr(values, "dims") and hasattr(values, "attrs"):
            unit = str(values.attrs.get("units", "")).split(" since ")[0]
            found[str(name)] = Stored(partial(_same, values), unit, tuple(values.dims))
        else:
            found[str(name)] = Stored(cache(partial(unmasked, values)))
    return found


def _hdf5(path: Path, stack: ExitStack) -> dict[str, Stored]:
    h5py, items, found = require("h5py", "formats"), dict[str, Any](), {}
    stack.enter_context(h5py.File(path, "r")).visititems(items.__setitem__)
    for title, item in items.items():
        if isinstance(item, h5py.Dataset):
            unit = np.asarray(item.attrs.get("units", item.attrs.get("unit", ""))).item()
            stored = Stored(
                partial(_same, item), unit.decode() if isinstance(unit, bytes) else str(unit)
            )
            found[title] = found[name := KINDS.sub("", title)] = stored
            for place, axis in enumerate("xyz"[: item.shape[-1]] if "t1_fields/" in title else ""):
                found[f"{name}_{axis}"] = stored.part(place)
    return found


def _matlab(path: Path, stack: ExitStack) -> dict[str, Stored]:
    from scipy.io import loadmat, matlab, whosmat

    try:
        version = matlab.matfile_version(path)[0]
    except matlab.MatReadError as error:
        raise ValueError(error) from error
    if version == 2:  # version 7.3 is HDF5, with the axes reversed
        return {
            name: Stored(
                _whole(8 * math.prod(own.shape), partial(_reversed, own)), is_ordered=False
            )
            for name, own in _hdf5(path, stack).items()
        }

    def loaded(name: str) -> np.ndarray:
        return loadmat(path, variable_names=[name])[name]

    return {
        name: Stored(_whole(8 * math.prod(shape), partial(loaded, name)), is_ordered=False)
        for name, shape, _ in whosmat(path)
    }


def _whole(size: int, load: Callable[[], Any]) -> Callable[[], Any]:
    @cache
    def opened() -> Any:
        if size > MAX_BYTES:
            raise PhyszooError(
                f"an array is over the limit of {MAX_BYTES >> 30} GiB. Split it, or save it as "
                "HDF5 or NetCDF, which are read in parts."
            )
        return load()

    return opened


def _same(values: Any) -> Any:
    return values


def _reversed(stored: Stored) -> np.ndarray:
    return stored.opened()[()].T
