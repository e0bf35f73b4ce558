"""Measured runs of a system, each with its own clock and length."""

import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from physzoo.data import smoothing
from physzoo.data.arrays import by_label, labelled, real_numbers
from physzoo.data.inpainting import inpaint
from physzoo.errors import PhyszooError
from physzoo.system.channels import Angle, Position, Quaternion, Velocity
from physzoo.system.domains import Graph, Grid, Particles
from physzoo.system.system import System

GAP = 20  # times a run's usual step


class Run(NamedTuple):
    """`t` (T,), `x` (T, *sites, channels) and `u` (T, inputs); `u[k]` takes `x[k]` to `x[k+1]`."""

    t: np.ndarray
    x: np.ndarray
    u: np.ndarray

    def rows(self, start: int, stop: int | None = None) -> "Run":
        return Run(self.t[start:stop], self.x[start:stop], self.u[start:stop])


class Trajectories:
    """One array a run in each of `t`, `x` and `u`. NaN in `x` means not measured.

    Frames and mappings are read by their labels, and what is masked is not measured.
    The last row of each `u` matters only with `lead`, and may be left out.
    Indexing and iteration give `Run`s. `labels` name the runs in messages and reports.
    """

    distortion = 1e-6  # the share of a derivative that the sensors' own nonlinearity may explain

    def __init__(
        self,
        system: System,
        t: Sequence[ArrayLike],
        x: Sequence[ArrayLike],
        u: Sequence[ArrayLike] | None = None,
        labels: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(system, System):
            raise PhyszooError(f"Trajectories needs a System first, not {type(system).__name__}.")
        if len(t) and np.ndim(t[0]) == 0:
            raise PhyszooError("Give a list with one array a run: t=[t1], x=[x1], u=[u1].")
        inputs: Sequence[Any] = [None] * len(t) if u is None else u
        if not len(t) == len(x) == len(inputs) > 0:
            raise PhyszooError(
                f"t, x and u need one array for each run, but hold {len(t)}, {len(x)} and "
                f"{len(inputs)}."
            )
        self.system = system
        self.labels = list(labels or (f"Run {index}" for index in range(len(t))))
        self.t, self.x, self.u = [], [], []
        for label, run in zip(self.labels, zip(t, x, inputs), strict=True):
            where = f"{label}: "
            self.t.append(checked_times(run[0], where))
            rows = len(self.t[-1])
            self.x.append(checked_states(system, run[1], where))
            self.u.append(checked_inputs(system, run[2], rows, where))
            if rows < 2 or len(self.x[-1]) != rows:
                raise PhyszooError(
                    f"{where}t has {rows} rows and x has {len(self.x[-1])}; they need the same "
                    "number, at least 2."
                )

    @classmethod
    def from_runs(
        cls, system: System, runs: Iterable[Run], labels: Sequence[str] | None = None
    ) -> "Trajectories":
        runs = list(runs)
        return Trajectories(
            system, [r.t for r in runs], [r.x for r in runs], [r.u for r in runs], labels
        )

    def __len__(self) -> int:
        return len(self.t)

    def __getitem__(self, index: int) -> Run:
        return Run(self.t[index], self.x[index], self.u[index])

    def __iter__(self) -> Iterator[Run]:
        return map(Run, self.t, self.x, self.u)

    def __repr__(self) -> str:
        return f"Trajectories({len(self)} runs, {self.rows} rows of {', '.join(self.system.names)})"

    @property
    def titles(self) -> list[str]:
        """The labels without their folders, for what is saved and may be shared."""
        return [os.path.basename(label) for label in self.labels]

    @property
    def rows(self) -> int:
        return sum(map(len, self.t))

    @property
    def intervals(self) -> np.ndarray:
        """The length of every step of every run."""
        return np.concatenate([np.diff(t) for t in self.t])

    @property
    def measured(self) -> np.ndarray:
        """Whether each channel has a value anywhere, (channels,)."""
        size = self.system.size
        return np.any([~np.isnan(x).reshape(-1, size).all(0) for x in self.x], 0)

    @property
    def has_smooth_inputs(self) -> bool:
        """Whether the inputs that change keep their slope from one row to the next, mostly."""
        first, second = (sum(np.square(np.diff(u, n, 0)).sum(0) for u in self.u) for n in (1, 2))
        return bool(np.any(first) and np.all(second <= 0.5 * first))

    def filled(self, *, smooth: bool = False) -> "Trajectories":
        """A guess at every value, to start a fit from. It looks ahead, so it cannot predict.

        Angles and quaternions run on, gaps are interpolated, and a velocity that was never measured
        is the slope of its coordinate. Any other channel that was never measured is zero. With
        `smooth`, noise is taken out as well.
        """
        x = [np.nan_to_num(guess, copy=False) for guess in guesses(self.system, list(self), smooth)]
        filled = copy.copy(self)
        filled.x = x  # with values under a mask too
        return filled

    def split_at_gaps(self, gap: float = GAP) -> "Trajectories":
        """The stretches between pauses in logging, across which the inputs are not known."""
        runs, labels = [], []
        for label, run in zip(self.labels, self):
            dt = np.diff(run.t)
            edges = [0, *(np.flatnonzero(dt > gap * np.quantile(dt, 0.8, method="lower")) + 1)]
            for a, b in pairwise([*edges, len(run.t)]):
                if b - a >= 2:
                    runs.append(run.rows(a, b))
                    labels.append(f"{label} from row {a}" if a else label)
        is_whole = sum(len(run.t) - 1 for run in runs) == self.rows - len(self)
        return self if is_whole else Trajectories.from_runs(self.system, runs, labels)

    def led(self, share: float = 1) -> "Trajectories":
        """Each step under the input logged at its end, or at this share of the way there."""
        u = [led_inputs(u, share) for u in self.u]
        return Trajectories(self.system, self.t, self.x, u, self.labels)

    def delayed(self, delays: Sequence[float], skip: float = 0.0) -> "Trajectories":
        """Each step under the mean of the inputs that acted on it, so many seconds after logging.

        The first rows of a run are left out, as what acted on them was not logged; at least `skip`
        seconds of them.
        """
        runs, labels = [], []
        for label, (t, x, u) in zip(self.labels, self):
            times, dt = t - t[0], np.diff(t)
            acted = u[:-1].copy()
            for column in np.flatnonzero(delays).tolist():
                impulse = np.r_[0, np.cumsum((u[:-1, column] - u[0, column]) * dt)]
                means = np.diff(np.interp(times - delays[column], times, impulse)) / dt
                acted[:, column] = u[0, column] + means
            first = int(np.searchsorted(times, max(*delays, skip) - 1e-3 * dt.min()))
            if len(t) - first >= 2:
                runs.append(Run(t[first:], x[first:], acted[first:]))
                labels.append(label)
        if not runs:
            raise PhyszooError(
                f"No run is longer than the delay of {max(delays):g}. Check its unit."
            )
        return Trajectories.from_runs(self.system.undelayed(), runs, labels)

    def acting(self) -> "Trajectories":
        """The runs under their inputs as those acted, after the delays that the system declares."""
        return self.delayed(self.system.delays) if any(self.system.delays) else self

    def away_from_limits(self) -> "Trajectories":
        """The stretches between contacts with the system's limits, where motion is smooth."""
        low, high = self.system.bounds
        if not any(((x <= low) | (x >= high)).any() for x in self.x):
            return self
        runs = []
        for run in self:
            touching = ((run.x <= low) | (run.x >= high)).reshape(len(run.t), -1).any(1)
            edges = np.flatnonzero(np.diff(np.r_[True, touching, True]))
            runs += [run.rows(a, b) for a, b in edges.reshape(-1, 2) if b - a >= 2]
        if not runs:
            raise PhyszooError(
                "No two rows in succession lie inside the system's limits. Check the limits and "
                "their units."
            )
        return Trajectories.from_runs(self.system, runs)


def led_inputs(u: np.ndarray, share: float) -> np.ndarray:
    return (1 - share) * u + share * np.concatenate([u[1:], u[-1:]])


def guesses(system: System, runs: Sequence[Run], smooth: bool = False) -> list[np.ndarray]:
    """The states of `Trajectories.filled`, with NaN where there is nothing to go by."""
    filled = [_interpolated(system, run) for run in runs]
    is_field = system.domain is not None

    @cache
    def reach(column: int) -> int:
        signals = [x[:, column] for x in filled if not (is_field or np.isnan(x[0, column]))]
        return smoothing.best_reach(signals)

    slopes = []
    for coordinate, velocity in zip(*system.pairs(Velocity)):
        for run, x in zip(runs, filled):
            if np.isnan(run.x[..., velocity]).all() and len(x) > 1:
                slope = partial(smoothing.slope, t=run.t - run.t[0], reach=reach(coordinate))
                slopes.append((x, velocity, np.apply_along_axis(slope, 0, x[..., coordinate])))
    for (start, spin), (run, x) in product(system.bodies, zip(runs, filled)):
        turns = x[:, start : start + 4]
        if np.isnan(run.x[:, spin : spin + 3]).all() and len(x) > 1 and np.isfinite(turns).all():
            slope = partial(smoothing.slope, t=run.t - run.t[0], reach=reach(start + 1))
            rates = np.apply_along_axis(slope, 0, _turned_so_far(turns))
            slopes += [(x, spin + axis, rates[:, axis]) for axis in range(3)]
    for column in range(system.size if smooth else 0):
        for x in filled if reach(column) else ():
            x[:, column] = smoothing.smoothed(x[:, column], reach(column))
    for x, velocity, values in slopes:
        x[..., velocity] = values
    return filled


def _turned_so_far(quaternions: np.ndarray) -> np.ndarray:
    """The integral (T, 3) of the angular velocity in the body's frame."""
    from scipy.spatial.transform import Rotation

    rotations = Rotation.from_quat(quaternions, scalar_first=True)
    return np.cumsum([np.zeros(3), *(rotations[:-1].inv() * rotations[1:]).as_rotvec()], 0)


def _interpolated(system: System, run: Run) -> np.ndarray:
    x, angles = run.x.copy(), system.indices(Angle)
    for start in system.indices(Quaternion)[::4] if system.domain is None else ():
        part = x[:, start : start + 4]  # it runs on, as q and -q are one orientation
        rows = np.flatnonzero(~np.isnan(part).all(1))
        flips = np.nansum(part[rows[1:]] * part[rows[:-1]], 1) < 0
        part[rows[1:]] *= (-1) ** np.cumsum(flips)[:, None]
    t, flat = run.t - run.t[0], x.reshape(len(x), -1)
    missing = np.isnan(flat)
    is_angle = np.isin(np.arange(flat.shape[1]) % system.size, angles)
    for column in np.flatnonzero((is_angle | missing.any(0)) & ~missing.all(0)):
        known = ~missing[:, column]
        values = np.unwrap(flat[known, column]) if is_angle[column] else flat[known, column]
        flat[:, column] = values if known.all() else np.interp(t, t[known], values)
    if isinstance(system.domain, Grid | Graph):
        inpaint(system.domain, x)
    return x


def checked_times(t: ArrayLike, where: str = "") -> np.ndarray:
    """Return seconds. Durations are converted, and dates are counted from the first."""
    if getattr(getattr(t, "dtype", None), "kind", "") in ("m", "M"):
        stamps = np.asarray(getattr(t, "values", t))
        t = (stamps - stamps[:1] if stamps.dtype.kind == "M" else stamps) / np.timedelta64(1, "s")
    times = real_numbers(t, f"{where}t")
    if times.ndim != 1 or not np.isfinite(times).all():
        raise PhyszooError(f"{where}t must be one finite time for each row.")
    stalled = np.flatnonzero(np.diff(times) <= 0)
    if len(stalled):
        row = stalled[0] + 1
        raise PhyszooError(
            f"{where}time must increase, but row {row} has {times[row]} after {times[row - 1]}."
        )
    return times


def checked_states(system: System, x: ArrayLike, where: str = "") -> np.ndarray:
    states, shape = by_label(x, system.names, f"{where}x"), (*system.sites, system.size)
    if states.shape == shape and labelled(x):
        states = states[None]
    if system.size == 1 and states.ndim and states.shape[1:] == system.sites:
        states = states[..., None]
    if states.shape[1:] != shape:
        raise PhyszooError(
            f"{where}states must be shaped (rows, {', '.join(map(str, shape))}) for the channels "
            f"{', '.join(system.names)}, not {states.shape}."
        )
    if system.domain is not None and system.domain.mask is not None:
        states[:, system.domain.mask] = np.nan
    if isinstance(system.domain, Particles) and system.domain.box:  # they run on, as angles do
        for column, side in zip(system.indices(Position), system.domain.box):
            for path in np.moveaxis(states[..., column], 1, 0):
                path[np.isfinite(path)] = np.unwrap(path[np.isfinite(path)], period=side)
    if np.isinf(states).any():
        row, *_, column = np.argwhere(np.isinf(states))[0]
        raise PhyszooError(f"{where}{system.names[column]!r} is infinite in row {row}.")
    return states


def checked_inputs(system: System, u: ArrayLike | None, rows: int, where: str = "") -> np.ndarray:
    names = system.input_names
    if u is None and names:
        raise PhyszooError(f"{where}the system has inputs ({', '.join(names)}), so u is needed.")
    inputs = np.zeros((rows, 0)) if u is None else by_label(u, names, f"{where}u")
    if inputs.ndim == 1:
        inputs = inputs[None] if labelled(u) else inputs[:, None]
    if inputs.shape not in ((rows, len(names)), (rows - 1, len(names))):
        raise PhyszooError(f"{where}u must be shaped ({rows}, {len(names)}), not {inputs.shape}.")
    last, inputs = inputs[rows - 1 :], inputs[: rows - 1]
    if not np.isfinite(inputs).all():
        row, column = np.argwhere(~np.isfinite(inputs))[0]
        raise PhyszooError(f"{where}the input {names[column]!r} is not finite in row {row}.")
    held = inputs[-1:] if len(inputs) else np.zeros((1, len(names)))
    return np.concatenate([inputs, np.where(np.isfinite(last), last, held) if len(last) else held])
