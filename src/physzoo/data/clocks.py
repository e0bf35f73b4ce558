"""Which column of a table is its clock, and what that clock reads in seconds."""

import re
from collections.abc import Collection
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pandas as pd

from physzoo.data.conversion import clock_rate
from physzoo.data.tables import Table
from physzoo.data.titles import key, statements, stems
from physzoo.data.units import is_known, ticks_per_second
from physzoo.errors import PhyszooError

TIME_NAMES = [
    name + unit for unit in ("", "_s", "_ms", "_us", "_ns") for name in ("t", "time", "timestamp")
] + ["__time"]
REMEDY = " Name the time column (--time, or time=), or give the step (--step, or step=)."
EPOCH = (9e8, 4.2e9)  # seconds from 1970 to the years 1998 and 2103
DAY = 86_400
DATE = re.compile(r"(?i)(?<![a-z])date")
UNIX = 25_569  # a spreadsheet's number for the first day of 1970
SERIAL = (32_874, 73_051)  # a spreadsheet's numbers for the years 1990 and 2100
# The seconds to which a logger's dates may be rounded.
PERIODS = (28_800, 14_400, 7200, 3600, 1800, 900, 600, 300, 60, 30, 10, 5, 1, 0.1, 0.01, 0.001)
# Rates in Hz whose steps are no short decimals, and would pass for whole seconds of a day.
RATES = (15, 30, 60, 75, 90, 120, 150, 240, 300, 360, 600, *(2**n for n in range(4, 14)))


class Clock(NamedTuple):
    place: int
    ticks: np.ndarray  # whole numbers where the log has them, so that nanoseconds stay exact
    rate: float  # ticks in a second
    calendar: bool  # dates and epoch times are counted from the start of each run
    origin: float = 0  # the ticks that were taken off, by which clocks of several files line up


def candidates(table: Table, taken: Collection[int], channels: Collection[str]) -> list[int]:
    """Return the columns that are named like a clock and are no channel, the likeliest first."""
    found, unsure = [], []
    for place, title in enumerate(table.titles):
        name = stems(title)[-1]
        if key(name) not in TIME_NAMES or place in taken or name in channels:
            continue
        is_time = states_time(table, place) if key(name) == "t" else None
        if is_time is False:
            unsure += [place] * (name == "t")  # if nothing else is, it is refused by its unit
        elif name != "T" or is_time:
            found.append((TIME_NAMES.index(key(name)), place))
        elif place == 0:  # anywhere else, a T is likelier a temperature
            unsure.append(place)
    if not found and not unsure:
        raise table.missing("t", REMEDY)
    return [place for _, place in sorted(found)] or unsure[:1]


def states_time(table: Table, place: int) -> bool | None:
    """Return whether a column's unit is one of time, or None if it states no known unit."""
    texts = [t for t in statements(table.titles[place], table.units.get(place, "")) if is_known(t)]
    return any(map(ticks_per_second, texts)) if texts else None


def check_agreement(table: Table, clock: Clock, others: list[int], rows: np.ndarray) -> None:
    """Refuse a second clock by which these rows last another time."""

    def span(clock: Clock) -> float:
        return float(clock.ticks[rows[-1]] - clock.ticks[rows[0]]) / clock.rate

    for place in others:
        other = clock
        with suppress(PhyszooError):  # what cannot be read as a clock is no rival
            other = read_clock(table, place, None)
        # Dates are often logged to the second only.
        leeway = 1.0 if other.calendar and span(other).is_integer() else 0.0
        if abs(span(other) - span(clock)) > 0.05 * span(clock) + leeway:
            first, second = (table.titles[i].strip() for i in (clock.place, place))
            raise PhyszooError(
                f"{table.source}: {first!r} and {second!r} could both be the clock, and they "
                "disagree. Name the time column (--time, or time=)."
            )


def read_clock(table: Table, place: int, unit: str | None) -> Clock:
    column, blank = table.frame[place], table.blank(place)
    if blank.any():
        raise table.fault(int(blank.argmax()), place, "the row has values but no time.")
    if column.dtype.kind == "m":
        return Clock(place, column.dt.as_unit("ns").to_numpy("int64"), 1e9, False)
    first = str(column.iloc[0]).strip()
    if column.dtype.kind == "M" or ":" in first or first[1:].count("-") == 2 or "/" in first:
        return _dates(table, place, first)
    ticks = column.to_numpy("int64") if column.dtype.kind in "iu" else table.numbers(place)
    with table.named():
        stated = clock_rate(table.titles[place], table.units.get(place, ""), unit)
    is_days = round(1 / stated) == DAY if stated else bool(DATE.search(table.titles[place]))
    if (is_days or not stated) and SERIAL[0] < ticks.min() <= ticks.max() < SERIAL[1]:
        return _serial(table, place, ticks, is_days)
    for rate in [stated] if stated else [1, 1e3, 1e6, 1e9]:
        if EPOCH[0] < ticks[0] / rate < EPOCH[1]:
            return Clock(place, ticks, rate, True)
    return Clock(place, ticks, stated or 1, False)


def start(clock: Clock, row: int) -> Fraction:
    """Return the exact time of a row; for a calendar, since 1970."""
    return (Fraction(clock.origin) + Fraction(clock.ticks[row].item())) / Fraction(clock.rate)


def seconds(table: Table, clock: Clock, rows: np.ndarray) -> np.ndarray:
    """Return the times of one run's rows."""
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


def _dates(table: Table, place: int, first: str) -> Clock:
    column = table.frame[place]
    if column.dtype.kind != "M":
        column = column.astype(str).str.strip().str.replace(",", ".")
        column = "2000-01-01 " + column if ":" in first[:3] else column
    stamps = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce")
    if stamps.isna().any():
        position = int(stamps.isna().argmax())
        text = str(table.frame[place].iloc[position])[:40]
        problem = f"{text!r} is not a time. Write seconds, or like 2024-01-31 12:00:00.25."
        raise table.fault(position, place, problem)
    ticks = (stamps - stamps.iloc[0]).dt.as_unit("ns").to_numpy("int64")
    return Clock(place, ticks, 1e9, True, stamps.iloc[0].as_unit("ns").value)


def _serial(table: Table, place: int, ticks: np.ndarray, is_days: bool) -> Clock:
    """Numbers near 45,000 are a spreadsheet's days or a clock's seconds: whichever steps evenly."""
    title = table.titles[place].strip()
    elapsed, steps = (ticks - ticks[0]) * float(DAY), np.diff(ticks)
    origin = (float(ticks[0]) - UNIX) * DAY
    steps = steps[steps > 0] if steps.max(initial=0) > 0 else np.ones(1)
    usual = float(f"{np.median(steps):.3g}")
    even = [usual, *(1 / rate for rate in RATES if abs(rate * usual - 1) < 0.01)]
    misses = (np.abs(steps - step * np.round(steps / step)).max() for step in even)
    is_even = usual >= 1e-4 and min(misses) < 1e-9
    if is_days or not is_even:
        digits = next((n for n in range(10) if np.abs(ticks - ticks.round(n)).max() < 2e-11), 10)
        rounding = 1.2 * DAY * 10.0**-digits
        for period in (period for period in PERIODS if period > 8 * rounding):
            counts = np.round(elapsed / period)
            if np.abs(elapsed - period * counts).max() <= rounding and counts.any():
                table.notices += [f"{title!r} is read as a spreadsheet's dates."] * (not is_days)
                return Clock(place, counts * period, 1, True, round(origin / period) * period)
    if is_days:
        return Clock(place, elapsed, 1, True, origin)
    if not is_even and usual < 8e-4:
        problem = (
            "these could be seconds or a spreadsheet's dates. Give the unit, s or days "
            "(--time-unit, or time_unit=)."
        )
        raise table.fault(0, place, problem)
    if usual in (0.125, 0.25, 0.5, 1):
        table.notices.append(f"{title!r} is read as seconds. For dates, give the time unit days.")
    return Clock(place, ticks, 1, False)
