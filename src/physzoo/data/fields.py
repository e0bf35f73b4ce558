"""`read_fields`: runs on a grid, a graph or particles, from files of arrays."""

import math
import re
import warnings
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from physzoo.data.conversion import Conversions, clock_rate
from physzoo.data.field_axes import Arranged
from physzoo.data.field_files import KINDS, Stored, opened, sources_of, stored_as, with_titles
from physzoo.data.streaming import Streamed, Stretch
from physzoo.data.trajectories import Run, Trajectories
from physzoo.errors import PhyszooError, unknown
from physzoo.system.domains import Grid
from physzoo.system.system import System

TIME_NAMES = ("t", "time", "times", "t-coordinate", "valid_time")
WHOLE_STATE = ("data", "tensor")  # names of an array that holds all channels, last
SAMPLE = 32  # times less than `most_bytes` are held of data that are streamed
SPACING = 0.05  # the share by which a file's coordinates may differ from the grid's


def read_fields(
    sources: Any,
    system: System,
    *,
    time: str | None = None,
    step: float | None = None,
    columns: Mapping[str, str] | None = None,
    axes: str | None = None,
    most_bytes: int = 2**31,
) -> Trajectories:
    """Read a file, a folder, a mapping of arrays, or a list of them.

    Each channel is an array (rows, *sites) and each input (rows,), under its own name or the one in
    `columns`, where "velocity[0]" takes a component. A leading axis, or a group in an HDF5 file,
    tells runs apart. `axes` gives another order, such as "xt". Without an array of times, give the
    `step`. A unit in an array's name, or in its attribute `units`, is converted to the channel's.
    Data of over `most_bytes` are streamed.
    """
    if not isinstance(system, System) or system.domain is None:
        raise PhyszooError("read_fields needs a System with a domain.")
    if step is not None and (time is not None or not 0 < step < math.inf):
        raise PhyszooError("step is a positive number of seconds, for files that hold no times.")
    names = {name: name for name in system.names + system.input_names}
    for name in (columns or {}).keys() - names:
        raise unknown("channel", name, names)
    reading = _Reading(system, names | dict(columns or {}), time, step, axes, Conversions(system))
    listed, stretches, found = list(sources_of(sources)), list[Stretch](), list[tuple[str, Run]]()
    rows, most_rows = 0, most_bytes // (8 * system.size * math.prod(system.sites))

    def read(wanted: Sequence[Stretch]) -> list[tuple[str, Run]]:
        runs = []
        for place, own in groupby(wanted, lambda stretch: stretch.source):
            with warnings.catch_warnings(action="ignore"), reading.opened(*listed[place]) as stored:
                runs += [stored[each.run].read(each.start, each.stop) for each in own]
        return runs

    for place, source in enumerate(listed):
        with reading.opened(*source) as stored:
            stretches += [Stretch(place, i, 0, run.rows) for i, run in enumerate(stored)]
            rows += sum(run.rows for run in stored)
            found += [run.read(0, run.rows) for run in stored if rows <= most_rows]
    if rows <= most_rows:
        return Trajectories.from_runs(system, [run for _, run in found], [n for n, _ in found])
    found.clear()
    data = Streamed(system, stretches, read, most_bytes // SAMPLE)
    warnings.warn(
        f"The {rows} rows take over {most_bytes >> 20} MiB, so {data.rows} of them are held. A "
        "network's fit streams the others from the files.",
        stacklevel=2,
    )
    return data


@dataclass
class _StoredRun:
    label: str
    place: int
    t: np.ndarray
    fields: list[tuple[Arranged, Any]]  # each with the conversion of its unit
    u: np.ndarray

    @property
    def rows(self) -> int:
        return len(self.t)

    def read(self, start: int, stop: int) -> tuple[str, Run]:
        x = [convert(field.read(self.place, start, stop)) for field, convert in self.fields]
        run = Run(self.t[start:stop], np.stack(x, -1), self.u[start : stop - 1])
        return f"{self.label} from row {start}" if start else self.label, run


@dataclass
class _Reading:
    system: System
    names: Mapping[str, str]
    time: str | None
    step: float | None
    axes: str | None
    conversions: Conversions

    @contextmanager
    def opened(self, path: str, source: Any) -> Iterator[list[_StoredRun]]:
        with opened(path, source) as arrays:
            yield [
                run
                for name, own in self._groups(self._named(arrays))
                for run in self._runs(f"{path}{name and '/'}{name}", own)
            ]

    def _named(self, arrays: dict[str, Stored]) -> dict[str, Stored]:
        """Add the arrays that are asked for, and the channels of an array that holds all."""
        system, found = self.system, with_titles(arrays, self.names.values())
        titles = [self.names[name] for name in system.names]
        leaves = {key.rpartition("/")[2] for key in arrays}
        for key, stored in arrays.items():
            group, leaf = key[: key.rfind("/") + 1], key.rpartition("/")[2]
            if leaf in WHOLE_STATE and not any(title.split("[")[0] in leaves for title in titles):
                if system.size > 1 and stored.shape[-1:] != (system.size,):
                    raise PhyszooError(
                        f"its shape {stored.shape} does not end in sites and channels."
                    )
                for place, title in enumerate(titles):
                    found[group + title] = stored.part(place) if system.size > 1 else stored
        return found

    def _groups(self, arrays: dict[str, Stored]) -> list[tuple[str, Mapping[str, Stored]]]:
        """Each group that holds the first channel, with its own arrays and those of the file."""
        first = next(iter(self.names.values()))
        groups = [name.removesuffix(first) for name in arrays if f"/{name}".endswith(f"/{first}")]
        groups = [group for group in groups if not KINDS.search(group)]
        inside: dict[str, dict[str, Stored]] = {group: {} for group in groups or [""]}
        for name, stored in arrays.items():
            for end in (match.end() for match in re.finditer("/", name)):
                inside.get(name[:end], {})[name[end:]] = stored
        return [(group.rstrip("/"), ChainMap(own, arrays)) for group, own in inside.items()]

    def _runs(self, label: str, arrays: Mapping[str, Stored]) -> Iterator[_StoredRun]:
        system, names = self.system, self.names

        def stored(title: str, remedy: str = "Name it in columns.") -> Stored:
            return stored_as(arrays, title, remedy)

        stated = {
            name: (title.split("[")[0] if stored(title).component else title, stored(title).unit)
            for name, title in names.items()
        }
        converts: dict[str, Any] = dict.fromkeys(names, np.asarray)
        for name, (convert, notice) in self.conversions.of(stated).items():
            converts[name] = convert
            warnings.warn(notice, stacklevel=5)
        spellings = (key for name in TIME_NAMES for key in (name, name.title(), name.upper()))
        known = (key for key in spellings if key in arrays and key not in names.values())
        title = self.time or next(known, "t")
        clock = None if self.step else stored(title, "Name it in time, or give step.")
        fields = [
            Arranged(names[n], stored(names[n]), system.sites, clock, self.axes)
            for n in system.names
        ]
        if len({field.shape for field in fields}) > 1:
            raise PhyszooError(f"the channels differ in shape: {[f.shape for f in fields]}.")
        count, rows = fields[0].shape[:2]

        def series(title: str, own: Stored, fewest: int, most: int) -> np.ndarray:
            """(runs, rows)."""
            values = own.read().squeeze()
            values = values.reshape(-1, values.shape[-1] if values.ndim else 1)
            values = (
                values.T
                if values.shape == (rows, count) != (count, rows) and not own.is_ordered
                else values
            )
            if len(values) not in (1, count) or not fewest <= values.shape[1] <= most:
                raise PhyszooError(
                    f"{title!r} has {len(values)} run(s) of {values.shape[1]} rows, and the field "
                    f"has {count} of {rows}."
                )
            return np.broadcast_to(values[:, :fewest], (count, fewest))

        if clock is None:
            t = np.broadcast_to((self.step or 1) * np.arange(rows), (count, rows))
        else:  # PDEBench stores one time more than it has rows
            t = series(title, clock, rows, rows + (title == "t-coordinate"))
            t = t / (clock_rate(title, clock.unit) or 1)
        u = [
            converts[n](series(names[n], stored(names[n]), rows - 1, rows))
            for n in system.input_names
        ]
        inputs = np.reshape(u, (len(u), count, rows - 1)).transpose(1, 2, 0)
        if isinstance(system.domain, Grid):
            _check_spacing(system.domain, arrays)
        pairs = [(field, converts[name]) for field, name in zip(fields, system.names)]
        for run in range(count):
            yield _StoredRun(
                f"{label} run {run}" if count > 1 else label, run, t[run], pairs, inputs[run]
            )


def _check_spacing(grid: Grid, arrays: Mapping[str, Stored]) -> None:
    """The file's lengths may have another unit, so only uneven steps are an error."""
    for axis, places in zip("xyz", grid.places):
        stored = arrays.get(axis) or arrays.get(f"{axis}-coordinate")
        if stored and math.prod(stored.shape) == len(places):
            steps = np.abs(np.diff(stored.read().ravel()))
            if np.ptp(steps) > 2 * SPACING * steps.mean():
                raise PhyszooError(
                    f"its {axis} has steps of {steps.min():g} to {steps.max():g}, and a grid's are "
                    "even. Interpolate it to even steps, or declare its points as a Graph."
                )
            if abs(steps.mean() / places[1] - 1) > SPACING:
                warnings.warn(
                    f"The file's {axis} has steps of {steps.mean():g}, and the grid's are "
                    f"{places[1]:g}. Check its extent: a model goes by the grid.",
                    stacklevel=6,
                )
