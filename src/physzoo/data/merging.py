"""One run from several files, which hold other channels, other stretches of time, or both."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from physzoo.data.tables import Table, from_frame
from physzoo.errors import PhyszooError

TOGETHER = 0.01  # of the shortest usual step: times that lie closer are one


class Part(NamedTuple):
    source: str
    start: Fraction | None  # seconds; None if it has no clock, and follows the part before it
    t: np.ndarray  # from 0
    values: dict[str, np.ndarray]
    is_dated: bool


def merged(parts: Sequence[Part], step: float | None) -> tuple[np.ndarray, Table]:
    """Return every time that some part has, and a table of the channels at those times."""
    for other in (part for part in parts if part.is_dated != parts[0].is_dated):
        raise PhyszooError(
            f"{parts[0].source} and {other.source} cannot be merged: one is dated, and the other "
            "counts from a start of its own."
        )
    zero = min(part.start or 0 for part in parts) if parts[0].is_dated else 0
    times, ends = [], dict[str, float]()
    for part in parts:
        after = max(ends.get(name, 0.0) for name in part.values)
        times.append(part.t + (after if part.start is None else float(part.start - zero)))
        ends |= dict.fromkeys(part.values, times[-1][-1] + (step or 0))
    every = np.sort(np.concatenate(times))
    nearest = TOGETHER * min(np.median(np.diff(t)) for t in times)
    t = every[np.r_[True, np.diff(every) > nearest]]
    columns = {name: np.full(len(t), np.nan) for name in ends}
    for part, own in zip(parts, times):
        rows = np.searchsorted(t, own, "right") - 1
        for name, values in part.values.items():
            before, has = columns[name][rows], ~np.isnan(values)
            if (differs := has & ~np.isnan(before) & (before != values)).any():
                raise PhyszooError(
                    f"{part.source} and an earlier file both hold {name!r} at t = "
                    f"{own[differs.argmax()]:g}, with other values. If they are separate runs, "
                    "do not merge them."
                )
            columns[name][rows[has]] = values[has]
    _refuse_strangers(parts, times)
    source = f"{parts[0].source} and {len(parts) - 1} more" if parts[1:] else parts[0].source
    return t, from_frame(pd.DataFrame(columns), source)


def _refuse_strangers(parts: Sequence[Part], times: list[np.ndarray]) -> None:
    """A channel that shares no time with the others is on another clock. One that two files cover
    at once comes from two runs."""
    spans: dict[str, list[tuple[float, float, str]]] = {}
    for part, t in zip(parts, times):
        for name in part.values:
            spans.setdefault(name, []).append((t[0], t[-1], part.source))
    for name, own in spans.items():
        for (_, end, one), (start, last, other) in pairwise(sorted(own)):
            if min(end, last) - start > (last - start) / 2:
                raise PhyszooError(
                    f"{one} and {other} both hold {name!r} over the same time. If they are "
                    "separate runs, do not merge them."
                )
    latest = max(spans, key=lambda name: min(spans[name]))
    earliest = min(spans, key=lambda name: max(end for _, end, _ in spans[name]))
    if min(spans[latest])[0] > max(end for _, end, _ in spans[earliest]):
        raise PhyszooError(
            f"{earliest!r} ends before {latest!r} begins, so their files cannot be merged. Check "
            "that their clocks have one start and one unit."
        )
