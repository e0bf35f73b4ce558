"""`read_logs`: from a rig's files to runs. Columns are matched by name."""

import difflib
import glob
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from physzoo.data import tables
from physzoo.data.tables import Table, from_arrays, from_frame, key, read_table
from physzoo.data.trajectories import Run, Trajectories
from physzoo.data.units import PER_SECOND, in_radians, last_word, ticks_per_second
from physzoo.errors import PhyszooError, unknown
from physzoo.system.channels import Angle, Momentum, Velocity
from physzoo.system.system import System

TIME_NAMES = [
    name + unit for unit in ("", "_s", "_ms", "_us", "_ns") for name in ("t", "time", "timestamp")
]
FOLDER_SUFFIXES = (*tables.TEXT[:2], *tables.BINARY)
EPOCH = (9e8, 4.2e9)  # seconds from 1970 to the years 1998 and 2103


class _Clock(NamedTuple):
    place: int
    ticks: np.ndarray  # whole numbers where the log has them, so that nanoseconds stay exact
    rate: float  # ticks in a second
    calendar: bool  # dates and epoch times are counted from the start of each run


def read_logs(
    sources: Any,
    system: System,
    *,
    time: str | None = None,
    time_unit: str | None = None,
    step: float | None = None,
    run: str | None = None,
    columns: Mapping[str, str] | None = None,
    unmeasured: Collection[str] = (),
    encoding: str = "utf-8-sig",
) -> Trajectories:
    """Read a file, a folder, a data frame or a mapping of arrays, or a list of them.

    `time` names the time column (by default t, time or timestamp); without one, give the `step`
    in seconds. `run` names a column that tells runs apart (by default run, if there is one).
    `columns` maps a channel to its column where the names differ. The channels in `unmeasured`
    are not read.
    """
    if not isinstance(system, System):
        raise PhyszooError(f"read_logs needs a System, not {type(system).__name__}.")
    if system.domain is not None:
        from physzoo.data.fields import read_fields

        if time_unit or run or unmeasured:
            raise PhyszooError("Fields are read with time, step and columns only.")
        return read_fields(sources, system, time=time, step=step, columns=columns)
    channels = system.names + system.input_names
    unmeasured = [unmeasured] if isinstance(unmeasured, str) else list(unmeasured)
    for name in columns or ():
        if name not in channels:
            raise unknown("channel", name, channels)
    for name in unmeasured:
        system.index(name)
    if time_unit is not None and time_unit not in PER_SECOND:
        raise unknown("unit of time", time_unit, PER_SECOND)
    if step is not None and (time is not None or not 0 < step < np.inf):
        raise PhyszooError("step is a positive number of seconds, for logs with no time column.")
    titles = {name: str((columns or {}).get(name, name)) for name in channels}
    titles = {name: title for name, title in titles.items() if name not in unmeasured}
    clocks = [time] if time else [name for name in TIME_NAMES if name not in titles.values()]

    runs, labels = [], []
    notices = defaultdict(list)  # each with the sources that it is true of
    for table in _tables(sources, [*titles.values(), *clocks, run or "run"], encoding):
        places = _places(table, system, titles)
        if absent := [name for name in titles if name not in places]:
            notice = f"no column {', '.join(map(repr, absent))}, so it is taken as not measured."
            notices[notice].append(table.source)
        clock = None if step else _clock(table, clocks)
        grouping = table.find(run or "run")
        if not run and grouping in places.values():
            grouping = None
        if run and grouping is None:
            raise _missing(table, run, "")
        used = [*places.values(), *([] if clock is None else [clock])]
        table.frame = table.frame[~np.all([table.blank(place) for place in used], 0)]
        if table.frame.empty:
            raise PhyszooError(f"{table.source} has no rows of data.")
        values = {name: table.numbers(place) for name, place in places.items()}
        for name, size in _angular_units(table, system, places).items():
            values[name] = size * values[name]
            notices[f"{name!r} is converted to radians."].append(table.source)
        if all(np.isnan(values[name]).all() for name in system.names if name in values):
            raise PhyszooError(f"{table.source} holds no value of {', '.join(system.names)}.")
        ticks = None if clock is None else _readings(table, clock, time_unit)
        for label, rows in _groups(table, grouping):
            t = _seconds(table, ticks, rows) if ticks else np.arange(len(rows)) * (step or 1)
            nothing = np.full(len(rows), np.nan)
            x = np.stack([values[n][rows] if n in values else nothing for n in system.names], 1)
            u = [_held(table, places[name], values[name], rows) for name in system.input_names]
            runs.append(Run(t, x, np.stack(u, 1) if u else np.zeros((len(rows), 0))))
            labels.append(label)
    for notice, (first, *others) in notices.items():
        warnings.warn(f"{first}{f' and {len(others)} more' * bool(others)}: {notice}", stacklevel=2)
    return Trajectories.from_runs(system, runs, labels)


def _tables(sources: Any, wanted: list[str], encoding: str) -> Iterator[Table]:
    single = isinstance(sources, str | os.PathLike | Mapping) or hasattr(sources, "columns")
    listed = [sources] if single or not isinstance(sources, Iterable) else list(sources)
    if not listed:
        raise PhyszooError("No logs were given.")
    for place, source in enumerate(listed):
        if isinstance(source, pd.DataFrame):
            yield from_frame(source, f"Data frame {place}")
        elif isinstance(source, Mapping):
            yield from_arrays(source, f"Table {place}", wanted)
        elif hasattr(source, "columns"):  # Polars, Arrow and the like
            names = getattr(source, "column_names", source.columns)
            yield from_arrays({name: source[name] for name in names}, f"Table {place}", wanted)
        elif not isinstance(source, str | os.PathLike):
            raise PhyszooError(
                f"A log is a path or a data frame, not {type(source).__name__}. Arrays without "
                "names go to Trajectories."
            )
        elif Path(source).is_dir():
            found = sorted(Path(source).glob("[!.]*"))
            files = [path for path in found if path.suffix.lower() in FOLDER_SUFFIXES]
            if not files:
                raise PhyszooError(f"{source} holds no CSV, TSV, Parquet, NumPy or MAT file.")
            yield from (read_table(path, wanted, encoding) for path in files)
        else:
            pattern = os.path.expanduser(source)  # no shell has expanded it in Python or on Windows
            matches = [] if Path(source).exists() else sorted(glob.glob(pattern))
            yield from (read_table(Path(path), wanted, encoding) for path in matches or [pattern])


def _places(table: Table, system: System, titles: Mapping[str, str]) -> dict[str, int]:
    """The column of each channel. Only a velocity or a momentum may be absent."""
    places: dict[str, int] = {}
    kinds = dict(zip(system.names, system.columns))
    for name, title in titles.items():
        place = table.find(title)
        if place is None and title == name and isinstance(kinds.get(name), Velocity | Momentum):
            continue
        if place is None or place in places.values():
            remedy = f" Say which column holds it (--column {name}=TITLE, or columns=)"
            other = ", or that none does (--unmeasured, or unmeasured=)." if name in kinds else "."
            raise _missing(table, title, remedy + other)
        places[name] = place
    return places


def _angular_units(table: Table, system: System, places: Mapping[str, int]) -> dict[str, float]:
    """The factor to radians of each angle and angular velocity whose title names another unit."""
    sizes, angles = {}, {system.names[column] for column in system.indices(Angle)}
    for channel in system.state:
        name, of = channel.name, channel.of if isinstance(channel, Velocity) else channel.name
        if of not in angles or name not in places:
            continue
        title, unit = table.titles[places[name]].strip(), table.unit(places[name])
        own, stated = tables.split_unit(name)
        if in_radians(key(channel.unit)) or in_radians(stated or last_word(own)):
            raise PhyszooError(
                f"Angles are held in radians, and the name or unit of {name!r} says otherwise. "
                f"Declare it without, and say which column holds it (--column NAME={title}, or "
                "columns=)."
            )
        if size := in_radians(unit):
            sizes[name] = size
        elif re.match(r"°|deg(rees?|s)?\b", unit):
            raise PhyszooError(f"{table.source}: {title!r} is in degrees. Convert it to radians.")
    return sizes


def _clock(table: Table, names: list[str]) -> int:
    for name in names:
        if (place := table.find(name)) is not None:
            return place
    remedy = " Name the time column (--time, or time=), or give the step (--step, or step=)."
    raise _missing(table, names[0] if names else "t", remedy)


def _missing(table: Table, name: str, remedy: str) -> PhyszooError:
    titles = [title.strip()[:30] for title in table.titles if title.strip()]
    close = difflib.get_close_matches(key(name), map(key, titles), n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    if any(tables.UNREADABLE in title for title in titles) and not name.isascii():
        hint, remedy = "", f" {tables.ENCODING_REMEDY}"
    listed = ", ".join(map(repr, titles[:20])) + ", ..." * (len(titles) > 20)
    return PhyszooError(f"{table.source} has no column {name!r}, only {listed}.{hint}{remedy}")


def _readings(table: Table, place: int, unit: str | None) -> _Clock:
    column, blank = table.frame[place], table.blank(place)
    if blank.any():
        raise table.fault(int(blank.argmax()), place, "the row has values but no time.")
    if column.dtype.kind == "m":
        return _Clock(place, column.dt.as_unit("ns").to_numpy("int64"), 1e9, False)
    first = str(column.iloc[0]).strip()
    if column.dtype.kind == "M" or ":" in first or first[1:].count("-") == 2 or "/" in first:
        if column.dtype.kind != "M":
            column = column.astype(str).str.strip().str.replace(",", ".")
            column = "2000-01-01 " + column if ":" in first[:3] else column
        stamps = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce")
        if stamps.isna().any():
            position = int(stamps.isna().argmax())
            text = str(table.frame[place].iloc[position])[:40]
            problem = f"{text!r} is not a time. Write seconds, or like 2024-01-31 12:00:00.25."
            raise table.fault(position, place, problem)
        return _Clock(
            place, (stamps - stamps.iloc[0]).dt.as_unit("ns").to_numpy("int64"), 1e9, True
        )
    ticks = column.to_numpy("int64") if column.dtype.kind in "iu" else table.numbers(place)
    stated = ticks_per_second(unit or table.unit(place))
    for rate in [stated] if stated else [1, 1e3, 1e6, 1e9]:
        if EPOCH[0] < ticks[0] / rate < EPOCH[1]:
            return _Clock(place, ticks, rate, True)
    return _Clock(place, ticks, stated or 1, False)


def _seconds(table: Table, clock: _Clock, rows: np.ndarray) -> np.ndarray:
    place, ticks = clock.place, clock.ticks[rows]
    stalled = np.flatnonzero(np.diff(ticks) <= 0)
    if len(stalled):
        before, after = rows[stalled[0]], rows[stalled[0] + 1]
        cells = table.frame[place]
        if ticks[stalled[0]] == ticks[stalled[0] + 1]:
            problem = f"the time {cells.iloc[after]} is repeated. Remove one of the two rows."
        else:
            problem = (
                f"time goes backward, from {cells.iloc[before]} to {cells.iloc[after]}. If a new "
                "run starts here, name the column that tells runs apart (--run, or run=)."
            )
        raise table.fault(after, place, problem)
    if not clock.calendar:
        return ticks / clock.rate
    t = (ticks - ticks[0]) / clock.rate
    # A float resolves epoch seconds to 0.24 microseconds, which would show as jitter.
    return t.round(6) if ticks.dtype.kind == "f" and np.diff(t).min() > 1e-5 else t


def _groups(table: Table, place: int | None) -> Iterator[tuple[str, np.ndarray]]:
    """Each run's label and the positions of its rows."""
    codes, names = np.zeros(len(table.frame), int), [table.source]
    if place is not None:
        if (blank := table.blank(place)).any():
            raise table.fault(int(blank.argmax()), place, "the row belongs to no run.")
        column = table.frame[place]
        column = column if column.dtype.kind in "iuf" else column.astype(str).str.strip()
        codes, values = pd.factorize(column)
        names = [f"{table.source}, run {value}".removesuffix(".0") for value in values]
    order = np.argsort(codes, kind="stable")
    for name, rows in zip(names, np.split(order, np.cumsum(np.bincount(codes))[:-1])):
        if len(rows) < 2:
            raise PhyszooError(
                f"{name} has one row ({table.frame.index[rows[0]]}); a run needs two."
            )
        yield name, rows


def _held(table: Table, place: int, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """An input keeps its last value through empty cells."""
    values = values[rows]
    empty = np.isnan(values)
    if empty[0]:
        problem = "a run's first row needs its inputs; later empty cells keep the last value."
        raise table.fault(rows[0], place, problem)
    return values[np.maximum.accumulate(np.where(empty, 0, np.arange(len(values))))]
