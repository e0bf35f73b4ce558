"""From paths, patterns, frames and mappings to tables."""

import csv
import glob
import os
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from physzoo.data.arrays import labelled
from physzoo.data.recordings.formats import is_recording, read_recording
from physzoo.data.recordings.signals import Wanted
from physzoo.data.tables import Table, from_arrays, from_frame, retitled
from physzoo.data.text_tables import read_text
from physzoo.errors import PhyszooError, require
from physzoo.io.files import expanded

BINARY = (".parquet", ".pq", ".npz", ".npy", ".mat")
FOLDER_SUFFIXES = (".csv", ".tsv", *BINARY)
DAMAGE = (ValueError, OSError, EOFError, LookupError, csv.Error, zipfile.BadZipFile, zlib.error)


def read_tables(
    sources: Any, wanted: Collection[str], encoding: str, header: Sequence[str], signals: Wanted
) -> Iterator[Table]:
    """`wanted` holds the names of the columns that will be read, by which a header is known.

    `header` names all the columns, in place of any titles that they have. `signals` are what is
    taken from a recording.
    """

    def read(path: Path) -> Table:
        if is_recording(path) and path.exists():
            return read_recording(path, signals)
        return _read_table(path, wanted, encoding, header)

    for table in _tables(sources, wanted, header, read):
        table.titles = retitled(table.source, len(table.titles), header) if header else table.titles
        yield table


def _tables(
    sources: Any, wanted: Collection[str], header: Sequence[str], read: Callable[[Path], Table]
) -> Iterator[Table]:
    single = isinstance(sources, str | os.PathLike | Mapping | np.ndarray)
    single = single or hasattr(sources, "columns") or not isinstance(sources, Iterable)
    listed = [sources] if single else list(sources)
    if not listed:
        raise PhyszooError("No logs were given.")
    for place, source in enumerate(listed):
        if isinstance(source, pd.DataFrame):
            yield from_frame(source, f"Data frame {place}")
        elif isinstance(source, str | os.PathLike):
            yield from map(read, _paths(expanded(source)))
        elif header and isinstance(source, np.ndarray) and source.ndim == 2:
            yield from_frame(pd.DataFrame(source), f"Array {place}")
        elif (columns := labelled(source)) is not None:
            yield from_arrays(columns, f"Table {place}", wanted)
        else:
            raise PhyszooError(
                f"A log is a path or a data frame, not {type(source).__name__}. Arrays without "
                "names go to Trajectories."
            )


def _paths(source: Path) -> list[Path]:
    if not source.is_dir() or is_recording(source):
        matches = [] if source.exists() else sorted(glob.glob(str(source)))
        return [Path(match) for match in matches] or [source]
    found = sorted(source.glob("[!.]*"))
    if files := [path for path in found if path.suffix.lower() in FOLDER_SUFFIXES]:
        return files
    if files := list(filter(is_recording, found)):
        return files
    raise PhyszooError(f"{source} holds no CSV, TSV, Parquet, NumPy or MAT file, and no recording.")


def _read_table(path: Path, wanted: Collection[str], encoding: str, header: Sequence[str]) -> Table:
    if not path.is_file():
        raise PhyszooError(f"{path}: there is no such file.")
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods"):
        raise PhyszooError(f"{path} is a workbook. Save the sheet as CSV.")
    try:
        if suffix not in BINARY:
            return read_text(path, wanted, encoding, header)
        if suffix in (".parquet", ".pq"):
            require("pyarrow", "formats")
            return from_frame(pd.read_parquet(path), str(path))
        arrays = _read_mat(path) if suffix == ".mat" else _read_numpy(path)
        return from_arrays(arrays.items(), str(path), wanted)
    except PhyszooError:
        raise
    except DAMAGE as error:
        raise PhyszooError(f"{path} cannot be read: {str(error).strip()}") from error
    except MemoryError as error:
        raise PhyszooError(f"{path} does not fit in memory. Split it. {error}") from error


def _read_numpy(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        content = np.load(file, allow_pickle=False)
        if not isinstance(content, np.ndarray):
            return dict(content)
    if content.dtype.names:
        return {name: content[name] for name in content.dtype.names}
    return {"column": content}


def _read_mat(path: Path) -> dict[str, Any]:
    from scipy.io import loadmat, matlab

    def array(value: Any) -> np.ndarray:
        """Version 7.3 stores a complex number as a pair."""
        found = np.asarray(value)
        is_complex = found.dtype.names == ("real", "imag")
        return found["real"] + 1j * found["imag"] if is_complex else found

    def leaves(group: Any) -> Iterator[tuple[str, Any]]:
        for name, value in group.items():
            if name.startswith(("__", "#")) or isinstance(value, list):
                continue
            yield from leaves(value) if hasattr(value, "items") else [(name, array(value))]

    try:
        if matlab.matfile_version(path)[0] < 2:
            found = list(leaves(loadmat(path, simplify_cells=True)))
        else:
            with require("h5py", "formats").File(path, "r") as file:
                found = list(leaves(file))
    except (matlab.MatReadError, TypeError) as error:
        raise ValueError(str(error)) from error
    vectors = [name for name, value in found if value.size > 1]
    for name in vectors:
        if vectors.count(name) > 1:
            raise PhyszooError(f"{path}: several structs hold {name!r}. Save one struct a file.")
    return {name: value for name, value in found if value.size > 1}
