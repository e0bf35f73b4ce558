"""A table of named columns, with the row numbers that its user sees."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from physzoo.data.arrays import unmasked
from physzoo.data.conversion import ENCODING_REMEDY, UNREADABLE
from physzoo.data.csv_text import unescaped
from physzoo.data.titles import key, stems, tidy
from physzoo.errors import PhyszooError

EMPTY = ("", "nan", "-nan", "na", "n/a", "#n/a", "null", "none")


@dataclass
class Table:
    """`frame` has a column for each of `titles`, by place, and is indexed by row number."""

    source: str
    titles: list[str]
    frame: pd.DataFrame
    units: dict[int, str] = field(default_factory=dict)  # the cells of a row under the titles
    decimal: str = "."
    doubtful: int | None = None  # the column whose last number looks cut short
    notices: list[str] = field(default_factory=list)
    spacing: Callable[[], Any] = tuple  # gives the numbers of the rows that are mere empty lines
    refusal: Callable[[str, str], PhyszooError] | None = None  # `missing`, if it holds only a part

    def find(self, name: str, others: Collection[str] = ()) -> int | None:
        """Return the place of a column: by its title, then without its unit, then in any case.

        A column that bears one of the `others` names exactly is not taken in another case.
        """
        spelled, own = [stems(title) for title in self.titles], tidy(name)
        free = [[] if set(names) & set(others) else [*map(key, names)] for names in spelled]
        for matches in (
            [title.strip() == name for title in self.titles],
            [own in names[:1] for names in spelled],
            [own in names for names in spelled],
            [key(name) in names[:1] for names in free],
            [key(name) in names for names in free],
        ):
            places = [place for place, match in enumerate(matches) if match]
            if len(places) > 1:
                raise PhyszooError(
                    f"{self.source}: columns {places[0] + 1} and {places[1] + 1} are both called "
                    f"{name!r}. Rename one."
                )
            if places:
                return places[0]
        return None

    def missing(self, name: str, remedy: str) -> PhyszooError:
        if self.refusal:
            return self.refusal(name, remedy)
        titles = [title.strip()[:30] for title in self.titles if title.strip()]
        close = difflib.get_close_matches(key(name), {*map(key, titles)} - {key(name)}, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        if any(UNREADABLE in title for title in titles) and not name.isascii():
            hint, remedy = "", f" {ENCODING_REMEDY}"
        if titles == retitled("", len(titles), ()) and not name.isdigit():
            return PhyszooError(
                f"{self.source} has no header, so {name!r} is not found. Name its {len(titles)} "
                "columns (--header t,u,y, or header=)."
            )
        listed = ", ".join(map(repr, titles[:20])) + ", ..." * (len(titles) > 20)
        return PhyszooError(f"{self.source} has no column {name!r}, only {listed}.{hint}{remedy}")

    @contextmanager
    def named(self) -> Iterator[None]:
        """Put the table's name before the errors of code that does not know it."""
        try:
            yield
        except PhyszooError as error:
            raise PhyszooError(f"{self.source}: {error}") from error

    def fault(self, position: int, place: int, problem: str) -> PhyszooError:
        row, title = self.frame.index[position], self.titles[place].strip()
        return PhyszooError(f"{self.source}, row {row}, column {title!r}: {problem}")

    def blank(self, place: int) -> np.ndarray:
        column = self.frame[place]
        if pd.api.types.is_object_dtype(column) or pd.api.types.is_string_dtype(column):
            column = column.mask(column.astype(str).str.strip().str.lower().isin(EMPTY))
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
        if isinstance(cell, complex | np.complexfloating):
            raise TypeError(cell)
        return float(cell)
    if "_" in cell or (decimal == "," and "." in cell):
        raise ValueError(cell)
    return float(cell.replace("\N{MINUS SIGN}", "-").replace(decimal, "."))


def retitled(source: str, width: int, given: Sequence[str]) -> list[str]:
    """Return the titles of a log that has none: those `given`, or the columns' numbers."""
    if given and len(given) != width:
        raise PhyszooError(
            f"{source} has {width} columns, and the header names {len(given)}. Name each one, "
            "also those that are not read."
        )
    return list(given) or [str(place + 1) for place in range(width)]


def from_frame(frame: pd.DataFrame, source: str) -> Table:
    """An index that has a name, or that holds times, counts as a column."""
    timed = isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex)
    if timed and frame.index.name is None:
        frame = frame.rename_axis("timestamp")
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    titles = [unescaped(str(title)) for title in frame.columns]
    frame = frame.set_axis(range(len(titles)), axis=1).set_axis(range(len(frame)))
    return Table(source, titles, frame)


def from_arrays(arrays: Iterable[tuple[str, Any]], source: str, wanted: Collection[str]) -> Table:
    """A vector is a column. The columns of a matrix `x` are called `x:1`, `x:2` and so on."""
    columns: list[tuple[str, np.ndarray]] = []
    for name, values in arrays:
        array = np.squeeze(unmasked(values))
        if array.ndim == 1:
            columns.append((name, array))
        elif array.ndim == 2 and min(array.shape) <= 1000:
            lines = array.T if len(array) >= array.shape[1] else array
            columns += [(f"{name}:{place + 1}", line) for place, line in enumerate(lines)]
    keys = {key(name) for name in wanted}
    lengths = {name: len(array) for name, array in columns if keys & {*map(key, stems(name))}}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name!r} has {length}" for name, length in lengths.items())
        raise PhyszooError(f"{source}: the columns need equally many rows, but {listed}.")
    rows = max(lengths.values() or (len(array) for _, array in columns), default=0)
    kept = [(name, array) for name, array in columns if len(array) == rows]
    frame = pd.DataFrame({place: array for place, (_, array) in enumerate(kept)})
    return from_frame(frame.set_axis([name for name, _ in kept], axis=1), source)
