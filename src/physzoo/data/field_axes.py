"""Which axis of a stored array counts the runs, which the rows, and which the sites."""

from itertools import permutations

import numpy as np

from physzoo.data.field_files import Stored
from physzoo.errors import PhyszooError

LETTERS = "rtxyz"  # runs, time, and the axes of the sites


class Arranged:
    """A stored array, read as (runs, rows, *sites). `clock` is that of the rows, if there is one.

    `axes` has one of `LETTERS` for each stored axis, and leaves out those of length one.
    """

    def __init__(
        self,
        name: str,
        stored: Stored,
        sites: tuple[int, ...],
        clock: Stored | None = None,
        axes: str | None = None,
    ) -> None:
        self.stored, shape = stored, stored.shape
        long = [axis for axis, length in enumerate(shape) if length != 1]
        wanted = LETTERS[1 : 2 + len(sites)]
        if axes and (len(axes) != len(long) or sorted(axes.replace("r", "", 1)) != sorted(wanted)):
            raise PhyszooError(
                f"axes={axes!r} must have a letter for each axis of {name!r}, shaped {shape}: "
                f"{', '.join(wanted)}, and r for any runs."
            )
        # Each order has the axis of the runs if there is one, that of time, and those of the sites.
        orders = list(permutations(long)) if len(long) - len(sites) in (1, 2) else []
        orders = [o for o in orders if tuple(shape[a] for a in o[len(o) - len(sites) :]) == sites]
        time = -len(sites) - 1
        if axes:
            given = tuple(long[axes.index(letter)] for letter in LETTERS if letter in axes)
            orders = [order for order in orders if order == given]
        elif clock and stored.dims and clock.dims and clock.dims[-1] in stored.dims:
            orders = [order for order in orders if stored.dims[order[time]] == clock.dims[-1]]
        elif stored.is_ordered:
            orders = [order for order in orders if list(order) == long]
        elif clock:
            orders = [order for order in orders if shape[order[time]] in clock.shape]
        if not orders or 0 in shape:
            shown = ", ".join(map(str, ["rows", *sites]))
            raise PhyszooError(f"{name!r} is shaped {shape}, not ({shown}) or (runs, {shown}).")
        if len({order[time] for order in orders}) > 1:
            raise PhyszooError(
                f"{name!r} is shaped {shape}, so more than one of its axes could be time. Name "
                f"them in their order, as in axes={wanted[1:] + 't'!r}."
            )
        self.order = orders[0]  # of like axes of the sites, the first stays the first
        self.has_runs = len(long) - len(sites) == 2
        self.shape = (1,) * (not self.has_runs) + tuple(shape[axis] for axis in self.order)

    def read(self, run: int, start: int, stop: int) -> np.ndarray:
        """(rows, *sites). An array with no axis of runs serves them all."""
        index: list[int | slice] = [0] * len(self.stored.shape)
        rest = self.order[self.has_runs :]
        for axis in rest:
            index[axis] = slice(start, stop) if axis == rest[0] else slice(None)
        if self.has_runs:
            index[self.order[0]] = run
        return self.stored.read(tuple(index)).transpose(np.argsort(np.argsort(rest)))
