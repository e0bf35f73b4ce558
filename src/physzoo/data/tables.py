"""Files and data frames as tables of named columns, with the row numbers that their user sees."""

import csv
import re
import unicodedata
import zipfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from physzoo.data.units import last_word
from physzoo.errors import PhyszooError, require

TEXT = (".csv", ".tsv", ".txt", ".dat", ".log")
BINARY = (".parquet", ".pq", ".npz", ".npy", ".mat")
HEAD = 200  # lines in which the header is looked for
LINE = 100_000  # characters in one of those
UNREADABLE = "\N{REPLACEMENT CHARACTER}"
ENCODING_REMEDY = (
    "The file has another encoding: Excel on Windows writes cp1252 (--encoding, or encoding=)."
)
_WITH_UNIT = re.compile(r"(.*?\S)\s*[\[(]([^\[\]()]*)[\])]")
_EMPTY = ("", "nan", "-nan", "na", "n/a", "#n/a", "null", "none")


def key(name: object) -> str:
    """What two spellings of one name have in common."""
    return unicodedata.normalize("NFKC", str(name)).strip().lstrip("#% ").casefold()


def split_unit(title: object) -> tuple[str, str]:
    """The key and the unit of a title such as "Time [ms]"."""
    match = _WITH_UNIT.fullmatch(key(title))
    return (match[1], match[2].strip()) if match else (key(title), "")


@dataclass
class Table:
    """`frame` has a column for each of `titles`, by place, and is indexed by row number."""

    source: str
    titles: list[str]
    frame: pd.DataFrame
    units: dict[int, str] = field(default_factory=dict)
    decimal: str = "."

    def find(self, name: str) -> int | None:
        """The place of a column: by its exact title, then in any case, then without its unit."""
        for spelled, wanted in (
            ([title.strip() for title in self.titles], name),
            ([key(title) for title in self.titles], key(name)),
            ([split_unit(title)[0] for title in self.titles], key(name)),
        ):
            places = [place for place, title in enumerate(spelled) if title == wanted]
            if len(places) > 1:
                raise PhyszooError(
                    f"{self.source}: columns {places[0] + 1} and {places[1] + 1} are both called "
                    f"{name!r}. Rename one."
                )
            if places:
                return places[0]
        return None

    def unit(self, place: int) -> str:
        """Of the clock or an angle, for which it matters: in brackets, under it or at its end."""
        title, unit = split_unit(self.titles[place])
        unit = unit or self.units.get(place) or last_word(title)
        if UNREADABLE in unit:
            raise PhyszooError(
                f"{self.source}: the unit of the column {self.titles[place]!r} cannot be read. "
                + ENCODING_REMEDY
            )
        return unit

    def fault(self, position: int, place: int, problem: str) -> PhyszooError:
        row, title = self.frame.index[position], self.titles[place].strip()
        return PhyszooError(f"{self.source}, row {row}, column {title!r}: {problem}")

    def blank(self, place: int) -> np.ndarray:
        column = self.frame[place]
        if pd.api.types.is_object_dtype(column) or pd.api.types.is_string_dtype(column):
            column = column.mask(column.astype(str).str.strip().str.lower().isin(_EMPTY))
        return column.isna().to_numpy()

    def numbers(self, place: int) -> np.ndarray:
        """A column as floats, NaN where it is empty."""
        column = self.frame[place]
        if pd.api.types.is_complex_dtype(column):
            raise self.fault(0, place, "it holds complex numbers.")
        if pd.api.types.is_numeric_dtype(column):
            values = column.to_numpy(np.float64, na_value=np.nan)
        else:
            values = self._parsed(place)
        if np.isinf(values).any():
            problem = "the value is infinite. Leave the cell empty if nothing was measured."
            raise self.fault(int(np.isinf(values).argmax()), place, problem)
        return values

    def _parsed(self, place: int) -> np.ndarray:
        cells, values = self.frame[place].tolist(), np.full(len(self.frame), np.nan)
        for position in np.flatnonzero(~self.blank(place)).tolist():
            try:
                values[position] = number(cells[position], self.decimal)
            except (TypeError, ValueError):
                text = str(cells[position]).strip()[:40]
                hint = "Correct it, or leave the cell empty."
                if re.fullmatch(r"[-+\d.,\s']+", text) and re.search(r"\d[.,\s']\d", text):
                    hint = f"Write it like 1234{self.decimal}5, with no thousands separator."
                raise self.fault(position, place, f"{text!r} is not a number. {hint}") from None
        return values


def number(cell: Any, decimal: str = ".") -> float:
    if not isinstance(cell, str):
        return float(cell)
    if "_" in cell or (decimal == "," and "." in cell):
        raise ValueError(cell)
    return float(cell.replace("\N{MINUS SIGN}", "-").replace(decimal, "."))


def read_table(path: Path, wanted: Collection[str], encoding: str) -> Table:
    """`wanted` holds the names of the columns that will be read, by which a header is known."""
    if not path.is_file():
        raise PhyszooError(f"{path}: there is no such file.")
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods"):
        raise PhyszooError(f"{path} is a workbook. Save the sheet as CSV.")
    try:
        if suffix not in BINARY:
            return _read_text(path, {key(name) for name in wanted}, encoding)
        if suffix in (".parquet", ".pq"):
            require("pyarrow", "formats")
            return from_frame(pd.read_parquet(path), str(path))
        arrays = _read_mat(path) if suffix == ".mat" else _read_numpy(path)
        return from_arrays(arrays, str(path), wanted)
    except PhyszooError:
        raise
    except (ValueError, OSError, EOFError, LookupError, csv.Error, zipfile.BadZipFile) as error:
        raise PhyszooError(f"{path} cannot be read: {str(error).strip()}") from error
    except MemoryError as error:
        raise PhyszooError(f"{path} does not fit in memory. Split it. {error}") from error


def from_frame(frame: pd.DataFrame, source: str) -> Table:
    """An index that has a name, or that holds times, counts as a column."""
    timed = isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex)
    if timed and frame.index.name is None:
        frame = frame.rename_axis("timestamp")
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    titles = [str(title) for title in frame.columns]
    frame = frame.set_axis(range(len(titles)), axis=1).set_axis(range(len(frame)))
    return Table(source, titles, frame)


def from_arrays(arrays: Mapping[str, Any], source: str, wanted: Collection[str]) -> Table:
    """A vector is a column. The columns of a matrix `x` are called `x:1`, `x:2` and so on."""
    columns = {}
    for name, values in arrays.items():
        array = np.squeeze(np.asarray(values))
        if array.ndim == 1:
            columns[str(name)] = array
        elif array.ndim == 2 and min(array.shape) <= 1000:
            lines = array.T if len(array) >= array.shape[1] else array
            columns |= {f"{name}:{place + 1}": line for place, line in enumerate(lines)}
    keys = {key(name) for name in wanted}
    lengths = {name: len(array) for name, array in columns.items() if key(name) in keys}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name!r} has {length}" for name, length in lengths.items())
        raise PhyszooError(f"{source}: the columns need equally many rows, but {listed}.")
    rows = max(lengths.values() or map(len, columns.values()), default=0)
    return from_frame(pd.DataFrame({k: v for k, v in columns.items() if len(v) == rows}), source)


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

    def leaves(group: Any) -> Iterator[tuple[str, Any]]:
        for name, value in group.items():
            if name.startswith(("__", "#")) or isinstance(value, list):
                continue
            yield from leaves(value) if hasattr(value, "items") else [(name, np.asarray(value))]

    try:
        if matlab.matfile_version(path)[0] < 2:
            found = list(leaves(loadmat(path, simplify_cells=True)))
        else:
            with require("h5py", "formats").File(path, "r") as file:
                found = list(leaves(file))
    except matlab.MatReadError as error:
        raise ValueError(str(error)) from error
    vectors = [name for name, value in found if value.size > 1]
    for name in vectors:
        if vectors.count(name) > 1:
            raise PhyszooError(f"{path}: several structs hold {name!r}. Save one struct a file.")
    return {name: value for name, value in found if value.size > 1}


def _read_text(path: Path, wanted: set[str], encoding: str) -> Table:
    with path.open(encoding=encoding, errors="replace") as file:
        head = list(islice(iter(lambda: file.readline(LINE), ""), HEAD))
    if not "".join(head).strip():
        raise PhyszooError(f"{path} is empty.")
    if max(map(len, head)) == LINE:
        raise PhyszooError(f"{path} has a line of {LINE} characters or more. Save fewer columns.")

    def places(cells: list[str]) -> list[int]:
        return [i for i, cell in enumerate(cells) if {key(cell), split_unit(cell)[0]} & wanted]

    def evidence(candidate: tuple[int, str]) -> tuple[float, int]:
        """A title above the table may name channels too, so names between spaces count less."""
        cells = _cells(head[candidate[0]], candidate[1])
        found = len({key(cells[place]) for place in places(cells)})
        if candidate[1] == " ":
            return found / 4 - 0.01, len(cells)
        return found * (len(cells) > 1), len(cells)

    filled = [line for line, text in enumerate(head) if text.strip(" \t\n,;|")] or [0]
    header, separator = max(product(filled, ",;\t| "), key=evidence)
    titles = _cells(head[header], separator)
    used = places(titles)
    if not used and "\0" in head[0]:
        raise PhyszooError(f"{path} is not {encoding} text. If it is UTF-16, give that encoding.")

    first, units = header + 1, {}
    below = next((line for line in filled if line > header), None)
    if below is not None:
        cells = _cells(head[below], separator)
        texts = {place: cells[place] for place in used if place < len(cells)}
        if not any(re.match(r"\s*[-+\u2212]?\.?\d(?!/\D)", text) for text in texts.values()):
            first, units = below + 1, {i: key(text).strip("[]()") for i, text in texts.items()}

    rows = (_cells(line, separator) for line in head[first:])
    sample = [cells[place] for cells in rows for place in used if place < len(cells)]
    commas = [cell for cell in sample if re.fullmatch(r"[^:,]*\d,\d[^:,]*", cell)]
    # 1,234 alone could be either; it is refused later unless semicolons say which.
    certain = any(not re.fullmatch(r"\s*-?[1-9]\d{0,2},\d{3}(\.\d*)?\s*", c) for c in commas)
    points = any(re.fullmatch(r"[^:,]*\d\.\d[^:,]*", cell) for cell in sample)
    decimal = "," if not points and (certain or (separator == ";" and commas)) else "."
    try:
        frame = pd.read_csv(
            path,
            sep=r"\s+" if separator == " " else separator,
            header=None,
            names=range(max(len(titles), *(len(_cells(line, separator)) for line in head)) + 1),
            index_col=False,
            skiprows=first,
            skip_blank_lines=False,
            skipinitialspace=True,
            decimal="." if separator == "," else decimal,
            low_memory=False,
            encoding=encoding,
            encoding_errors="replace",
        )
    except pd.errors.EmptyDataError:
        frame = pd.DataFrame(columns=range(len(titles)))
    frame.index = frame.index + first + 1
    if not pd.api.types.is_numeric_dtype(frame[0]):  # such as a logger's closing remarks
        frame = frame[~frame[0].astype(str).str.match(r"(#|%|//)+(\s|$)")]
    table = Table(str(path), titles, frame, units, decimal)
    for place in frame.columns[len(titles) :]:
        if used and not table.blank(place).all():
            raise PhyszooError(
                f"{path}, row {frame.index[table.blank(place).argmin()]}: it has more cells than "
                f"the header's {len(titles)}. A decimal comma needs another separator, such as ';'."
            )
    return table


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = line.replace("\t", " ").strip().lstrip("#% ")
    return next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True), [])
