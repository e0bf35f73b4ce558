"""Named columns of numbers that have no clock, such as measurements at scattered points."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from physzoo.data.recordings.signals import Wanted
from physzoo.data.sources import read_tables
from physzoo.data.text_tables import CUT_SHORT
from physzoo.errors import PhyszooError

UTF8 = "utf-8-sig"  # with or without the mark that spreadsheets put first


def read_columns(
    sources: Any,
    needed: Sequence[str],
    optional: Sequence[str],
    encoding: str = UTF8,
    header: Sequence[str] = (),
) -> dict[str, np.ndarray]:
    """Return the rows of all the tables. An `optional` column is NaN where it is missing."""
    names, parts = [*needed, *optional], []
    for table in read_tables(sources, names, encoding, header, Wanted(names)):
        places = {name: place for name in names if (place := table.find(name, names)) is not None}
        for name in (name for name in needed if name not in places):
            raise table.missing(name, "")
        values = np.full((len(table.frame), len(names)), np.nan)
        for name, place in places.items():
            values[:, names.index(name)] = table.numbers(place)
        rows = np.flatnonzero(~np.isnan(values).all(1))
        if table.doubtful in places.values():
            rows, table.notices = rows[:-1], [*table.notices, CUT_SHORT]
        if not len(rows):
            raise PhyszooError(f"{table.source} has no rows of data.")
        for row, column in np.argwhere(np.isnan(values[rows, : len(needed)])):
            raise table.fault(rows[row], places[names[column]], "the cell is empty.")
        for notice in dict.fromkeys(table.notices):
            warnings.warn(f"{table.source}: {notice}", stacklevel=2)
        parts.append(values[rows])
    return dict(zip(names, np.concatenate(parts).T))
