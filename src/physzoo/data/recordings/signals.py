"""Finds the wanted signals of a recording by name, and lines them up on one clock."""

import difflib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from physzoo.data.tables import Table, from_frame
from physzoo.errors import PhyszooError

NEAR = 0.6  # of a row's step: a sample this near to a row is that row's measurement
MOST_ROWS = 20_000_000
LISTED = 30  # names in a message


class Signal(NamedTuple):
    t: np.ndarray | None  # whole nanoseconds; None if the file gives no clock
    values: np.ndarray
    unit: str = ""


class Recording(NamedTuple):
    """A name is a path, topic first. `read` returns the signals that it is given the names of."""

    names: dict[str, str]  # each signal's topic
    read: Callable[[list[str]], dict[str, Signal]]
    aliases: Mapping[str, str] = {}  # further names, each with the one that it stands for
    notices: Sequence[str] = ()


class Wanted(NamedTuple):
    """The titles of a system's columns, and the `step` of their rows if the user gives one."""

    states: Sequence[str] = ()
    inputs: Sequence[str] = ()
    step: float | None = None


def lined_up(recording: Recording, wanted: Wanted, source: str) -> Table:
    """Return a table with a row for each sample of the fastest state, or for each `step`.

    A slower state is empty between its samples. An input is its mean over each row's step.
    """
    found = {title: _find(recording, title, source) for title in (*wanted.states, *wanted.inputs)}
    names = {title: name for title, name in found.items() if name}
    if not names:
        raise _missing(recording, source, next(iter(found)), "")
    read = recording.read(list(dict.fromkeys(names.values())))
    signals = {
        title: _ordered(read[name], name, wanted.step, source) for title, name in names.items()
    }
    leaders = [signals[title] for title in wanted.states if title in signals] or [*signals.values()]
    ticks = max((t for t, _ in leaders), key=len)
    if wanted.step:
        if (count := (ticks[-1] - ticks[0]) / 1e9 / wanted.step) > MOST_ROWS:
            raise PhyszooError(f"A step of {wanted.step:g} s gives {source} over {MOST_ROWS} rows.")
        ticks = ticks[0] + (1e9 * wanted.step * np.arange(int(count + 1e-6) + 1)).round().astype(
            int
        )
    rows, columns = (ticks - ticks[0]).astype(float), {}
    for title, (t, values) in signals.items():
        own = (t - ticks[0]).astype(float)
        if own[0] > rows[-1] or (own[-1] < 0 and title not in wanted.inputs):
            raise PhyszooError(
                f"{source}: {names[title]!r} shares no time with the other signals. Check that "
                "their clocks have one start."
            )
        columns[title] = (_held if title in wanted.inputs else _sampled)(own, values, rows)
    table = from_frame(pd.DataFrame({"time_ns": ticks} | columns), source)
    table.units = {place: read[name].unit for place, name in enumerate(names.values(), 1)}
    table.notices += recording.notices
    for title, name in names.items():  # so short a name can fit another quantity by chance
        is_guess = (
            len(_parts(title)) == 1 < len(_parts(name)) and name not in recording.aliases.values()
        )
        table.notices += [f"{title!r} is read from {name!r}."] * is_guess
    table.refusal = lambda title, remedy: _missing(recording, source, title, remedy)
    return table


def _parts(name: str) -> list[str]:
    return [part for part in re.split(r"[/.:\[\]]", name.strip()) if part]


def _find(recording: Recording, title: str, source: str) -> str | None:
    """Return the signal whose name is `title` or ends in it, and then in any letter case."""
    own = {name: name for name in recording.names}
    for spelled in (str, str.lower):
        parts = _parts(spelled(title))
        for known, start in ((own, 0), (recording.aliases, -len(parts)), (own, -len(parts))):
            matches = {
                known[name]: None for name in known if _parts(spelled(name))[start:] == parts
            }
            if len(matches) > 1:
                raise PhyszooError(
                    f"{source}: {title!r} could be {_listed(list(matches))}. Say which (--column "
                    "NAME=TITLE, or columns=)."
                )
            if matches:
                return next(iter(matches))
    return None


def _missing(recording: Recording, source: str, title: str, remedy: str) -> PhyszooError:
    """List the signals of the topic that `title` names, or else the topics."""
    parts, names = _parts(title), list(recording.names)
    near = [
        n for n, topic in recording.names.items() if parts[: len(_parts(topic))] == _parts(topic)
    ]
    there = f"It holds {_listed(near or names) or 'no numbers'}."
    if len(near or names) > LISTED and not near:
        topics = list(dict.fromkeys(recording.names.values()))
        there = f"Its topics are {_listed(topics, 200)}, with signals such as {names[0]!r}."
    close = difflib.get_close_matches(title, [*names, *recording.aliases], n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return PhyszooError(f"{source} has no signal {title!r}.{hint} {there}{remedy}")


def _listed(names: list[str], most: int = LISTED) -> str:
    return ", ".join(map(repr, names[:most])) + ", ..." * (len(names) > most)


def _ordered(
    signal: Signal, name: str, step: float | None, source: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return its times and values in order. Of two samples at one time, the later counts."""
    t, values = signal.t, np.asarray(signal.values, float)
    if t is None:
        if not step:
            raise PhyszooError(f"{source} has no clock for {name!r}. Give --step, or step=.")
        t = (1e9 * step * np.arange(len(values))).round().astype(int)
    order = np.argsort(t, kind="stable")
    order = order[~np.isnan(values[order])]
    order = order[np.diff(t[order], append=np.iinfo(np.int64).max // 2) > 0]
    if not len(order):
        raise PhyszooError(f"{source} holds no value of {name!r}.")
    return t[order], values[order]


def _sampled(t: np.ndarray, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Each sample is moved to its row along the line to its neighbour, unless that is a jump, as of
    an angle that wraps."""
    after = np.searchsorted(t, rows).clip(max=len(t) - 1)
    before = (after - 1).clip(min=0)
    nearest = np.where(rows - t[before] < t[after] - rows, before, after)
    is_jump = np.abs(values[after] - values[before]) > np.ptp(values) / 2
    found = np.where(is_jump, values[nearest], np.interp(rows, t, values))
    reach = NEAR * np.median(np.diff(rows)) if len(rows) > 1 else 0
    return np.where(np.abs(t[nearest] - rows) <= reach, found, np.nan)


def _held(t: np.ndarray, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A command holds until the next. Before the first, it is not known."""
    now = np.searchsorted(t, rows, "right") - 1
    found = values[now.clip(min=0)]
    # Each change within a step counts for the part of the step that is left.
    within = np.flatnonzero((t > rows[0]) & (t < rows[-1]))
    steps = np.searchsorted(rows, t[within]) - 1
    left = (rows[steps + 1] - t[within]) / np.diff(rows)[steps]
    np.add.at(found, steps, left * np.diff(values, prepend=values[0])[within])
    has_begun = np.r_[rows[:-1] + np.diff(rows) / 2, rows[-1]] >= t[0]
    return np.where(has_begun, found, np.nan)
