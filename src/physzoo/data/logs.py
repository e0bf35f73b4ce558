"""`read_logs`: from a rig's files to runs. Columns are matched by name."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from physzoo.data import clocks
from physzoo.data.conversion import Conversions
from physzoo.data.merging import Part, merged
from physzoo.data.recordings.signals import Wanted
from physzoo.data.sources import read_tables
from physzoo.data.tables import Table
from physzoo.data.text_tables import CUT_SHORT
from physzoo.data.titles import stems
from physzoo.data.trajectories import Run, Trajectories
from physzoo.data.units import PER_SECOND, ticks_per_second
from physzoo.errors import PhyszooError, unknown
from physzoo.system.channels import AngularVelocity, Momentum, Velocity
from physzoo.system.system import System


def read_logs(
    sources: Any,
    system: System,
    *,
    time: str | None = None,
    time_unit: str | None = None,
    step: float | None = None,
    run: str | None = None,
    columns: Mapping[str, str] | None = None,
    units: Mapping[str, str] | None = None,
    unmeasured: Collection[str] = (),
    encoding: str = "utf-8-sig",
    header: Sequence[str] | str = (),
    merge: bool = False,
    axes: str | None = None,
) -> Trajectories:
    """Read a file, a bag, a folder, a data frame or a mapping of arrays, or a list of them.

    `time` names the time column (by default t, time or timestamp); without one, give the `step`
    in seconds. `run` names a column that tells runs apart (by default run, if there is one).
    `columns` maps a channel to its column where the names differ, and `units` to the unit of that
    column where its title does not tell. The channels in `unmeasured` are not read. `header`
    names the columns of logs that have no titles. With `merge`, all sources are parts of one run.
    A system with a domain is read by `read_fields`, which takes `axes`.
    """
    if not isinstance(system, System):
        raise PhyszooError(f"read_logs needs a System, not {type(system).__name__}.")
    if system.domain is not None:
        from physzoo.data.fields import read_fields

        if time_unit or run or units or unmeasured or header or merge:
            raise PhyszooError("Fields are read with time, step, columns and axes only.")
        return read_fields(sources, system, time=time, step=step, columns=columns, axes=axes)
    if axes:
        raise PhyszooError("axes is for fields, and this system has no domain.")
    channels = system.names + system.input_names
    unmeasured = [unmeasured] if isinstance(unmeasured, str) else list(unmeasured)
    for name in columns or ():
        if name not in channels:
            raise unknown("channel", name, channels)
    for name in unmeasured:
        system.index(name)
    if time_unit is not None and not ticks_per_second(str(time_unit)):
        raise unknown("unit of time", time_unit, [*PER_SECOND, "days"])
    if step is not None and (time is not None or not 0 < step < np.inf):
        raise PhyszooError("step is a positive number of seconds, for logs with no time column.")
    titles = {name: str((columns or {}).get(name, name)) for name in channels}
    titles = {name: title for name, title in titles.items() if name not in unmeasured}
    time = time and str(time)
    header = [
        str(name).strip() for name in (header.split(",") if isinstance(header, str) else header)
    ]
    wanted = [*titles.values(), *([time] if time else clocks.TIME_NAMES), run or "run"]
    conversions = Conversions(system, units)

    runs, labels = [], []
    notices = defaultdict(list)  # each with the sources that it is true of
    parts: list[Part] = []
    states = [titles[name] for name in system.names if name in titles]
    signals = Wanted(states, [titles[name] for name in system.input_names], step)
    for table in read_tables(sources, wanted, encoding, header, signals):
        places = _present(table, titles, time) if merge else _places(table, system, titles, time)
        grouping = table.find(run or "run")
        if not run and grouping in places.values():
            grouping = None
        if run and grouping is None:
            raise table.missing(run, "")
        timers = [] if step else _timers(table, time, places, [*unmeasured, *titles.values()])
        _keep_samples(table, system, places, timers, grouping)
        values = _values(table, system, places, conversions, merge)
        clock = clocks.read_clock(table, timers[0], time_unit) if timers else None
        groups = list(_groups(table, grouping))
        if merge and len(groups) > 1:
            raise PhyszooError(f"{table.source} holds several runs, and merge makes one.")
        for label, logged in groups:
            start = 0 if merge else _start(table, system, places, values, logged)
            rows = logged[start:]
            if clock:
                t = clocks.seconds(table, clock, rows)
                clocks.check_agreement(table, clock, timers[1:], rows)
                timers = timers[:1]  # one run shows whether they agree
            else:
                t = np.arange(start, len(logged)) * (step or 1)
            if merge:
                began = clock and clocks.start(clock, rows[0])
                own = {name: column[rows] for name, column in values.items()}
                parts.append(Part(label, began, t - t[0], own, bool(clock and clock.calendar)))
            else:
                runs.append(_run(system, t, values, logged))
                labels.append(label)
        for notice in dict.fromkeys(table.notices):
            notices[notice].append(table.source)
    if merge:
        t, table = merged(parts, step)
        places = _places(table, system, {name: name for name in titles}, None)
        values, logged = {n: table.numbers(i) for n, i in places.items()}, np.arange(len(t))
        runs = [_run(system, t[_start(table, system, places, values, logged) :], values, logged)]
        labels = [table.source]
        notices.update(dict.fromkeys(table.notices, labels))
    for notice, (first, *others) in notices.items():
        warnings.warn(f"{first}{f' and {len(others)} more' * bool(others)}: {notice}", stacklevel=2)
    return Trajectories.from_runs(system, runs, labels)


def _run(
    system: System, t: np.ndarray, values: Mapping[str, np.ndarray], logged: np.ndarray
) -> Run:
    """`t` holds the times of the last of the `logged` rows."""
    rows, nothing = logged[-len(t) :], np.full(len(t), np.nan)
    x = np.stack([values[n][rows] if n in values else nothing for n in system.names], 1)
    u = [_held(values[name][logged])[-len(t) :] for name in system.input_names]
    return Run(t, x, np.stack(u, 1) if u else np.zeros((len(t), 0)))


def _present(table: Table, titles: Mapping[str, str], time: str | None) -> dict[str, int]:
    """The columns of those channels that one of several files holds."""
    found = {
        name: table.find(title, [*titles.values(), time or "t"]) for name, title in titles.items()
    }
    if places := {name: place for name, place in found.items() if place is not None}:
        return places
    raise table.missing(next(iter(titles.values())), " It holds none of the channels.")


def _places(
    table: Table, system: System, titles: Mapping[str, str], time: str | None
) -> dict[str, int]:
    """The column of each channel. A velocity or a momentum may be absent, and so may the whole
    state of a system with outputs."""
    places: dict[str, int] = {}
    kinds = dict(zip(system.names, system.columns))
    # A column t is no channel T in another case, unless its unit says so.
    small = [place for place, title in enumerate(table.titles) if stems(title)[-1] == "t"]
    is_clock = not any(clocks.states_time(table, place) is False for place in small)
    reserved = [*titles.values(), *([time] if time else ["t"] * is_clock)]
    state = [name for name in system.names[: system.size - len(system.outputs)] if name in titles]
    is_unseen = system.derived and all(table.find(titles[n], reserved) is None for n in state)
    for name, title in titles.items():
        place = table.find(title, reserved)
        is_rate = isinstance(kinds.get(name), Velocity | Momentum | AngularVelocity)
        if place is None and title == name and (is_rate or (is_unseen and name in state)):
            continue
        if place is None or place in places.values():
            remedy = f" Say which column holds it (--column {name}=TITLE, or columns=)"
            other = ", or that none does (--unmeasured, or unmeasured=)." if name in kinds else "."
            other += " If another file does, merge them (--merge, or merge=True)."
            raise table.missing(title, remedy + other)
        places[name] = place
    if absent := ", ".join(repr(name) for name in titles if name not in places):
        table.notices.append(f"no column {absent}, so it is taken as not measured.")
    return places


def _timers(
    table: Table, time: str | None, places: Mapping[str, int], channels: list[str]
) -> list[int]:
    """The clock's column, then any others that could be it."""
    if not time:
        return clocks.candidates(table, places.values(), channels)
    if (place := table.find(time, channels)) is None:
        raise table.missing(time, clocks.REMEDY)
    return [place]


def _keep_samples(
    table: Table, system: System, places: Mapping[str, int], timers: list[int], run: int | None
) -> None:
    """Drop the rows that stand for no sample. With no clock, a row of empty cells is one."""
    marks = timers[:1] or ([] if run is None else [run])
    empty = np.all([table.blank(place) for place in (*places.values(), *marks)], 0)
    if not marks and empty.any():
        empty &= table.frame.index.isin(table.spacing())
    # The inputs of the last row are never used.
    if table.doubtful in [*marks, *(places[name] for name in system.names if name in places)]:
        empty[np.flatnonzero(~empty)[-1:]] = True
        table.notices.append(CUT_SHORT)
    if empty.all():
        raise PhyszooError(f"{table.source} has no rows of data.")
    if empty.any():
        table.frame = table.frame[~empty]


def _values(
    table: Table, system: System, places: Mapping[str, int], conversions: Conversions, is_part: bool
) -> dict[str, np.ndarray]:
    """Each channel's column, in the channel's unit."""
    values = {name: table.numbers(place) for name, place in places.items()}
    stated = {name: (table.titles[i], table.units.get(i, "")) for name, i in places.items()}
    with table.named():
        for name, (convert, notice) in conversions.of(stated).items():
            values[name] = convert(values[name])
            table.notices.append(notice)
    state = [values[name] for name in system.names if name in values]
    if (state or not is_part) and all(np.isnan(column).all() for column in state):
        raise PhyszooError(f"{table.source} holds no value of {', '.join(system.names)}.")
    return values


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


def _start(
    table: Table,
    system: System,
    places: Mapping[str, int],
    values: Mapping[str, np.ndarray],
    rows: np.ndarray,
) -> int:
    """How many of a run's rows pass before every input has been logged."""
    start = 0
    for name in system.input_names:
        known = ~np.isnan(values[name][rows[:-1]])
        if not known.any():
            problem = "this input has no value before the last row of the run that starts here."
            raise table.fault(rows[0], places[name], problem)
        if not known[0]:
            table.notices.append(f"{name!r} starts late, so the rows before it are left out.")
            start = max(start, int(known.argmax()))
    return start


def _held(values: np.ndarray) -> np.ndarray:
    """An input keeps its last value through empty cells."""
    return values[np.maximum.accumulate(np.where(np.isnan(values), 0, np.arange(len(values))))]
