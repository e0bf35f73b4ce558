"""`SafetyFilter`: the smallest change to an action that keeps a control barrier condition.

    h(F(x, u)) >= exp(-rate dt) h(x)        h(x) = min over k of  b(x[k]) - margin[k]

b >= 0 is a limit or a user's barrier, and x[k] is the model's path from x while the inputs brake
against it. h is thus the room left after stopping, which makes it a barrier for bounded inputs and
for positions, on which an input acts only through the velocity. The margin is the model's measured
error, carried along that path. The guarantee is as good as the model, and each barrier's braking
is planned apart from the others'. After Gurriet et al., "An Online Approach to Active Set
Invariance" (2018), and Agrawal and Sreenath, "Discrete Control Barrier Functions" (2017).
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from physzoo.constraints.projected import Projected, unprojected
from physzoo.constraints.quadratic import multipliers
from physzoo.constraints.tracker import Tracker, array, input_range
from physzoo.dynamics.interface import Dynamics
from physzoo.errors import PhyszooError
from physzoo.system.channels import Angle, Velocity
from physzoo.system.equations import Expression

Barrier = str | Callable[[Tensor], Tensor]

SWING = (4, 50)  # the fewest and most steps of braking that are always simulated
LONGEST_BRAKING = 250  # steps
ITERATIONS = 6
PROBE = 0.02  # of an input's scale
FORGETTING = 0.05  # the weight of the latest one-step error in the running mean square


class SafetyFilter:
    """Call it once every `dt` with the measured state and the wanted action; apply the result.

    It guards the system's limits and any `barriers`: equation text, or functions from states
    (batch, *sites, channels) to (batch,), that are negative where it is unsafe. It keeps `margin`
    times the model's error from each, and `clearance` times the channels' spread. Braking is
    planned with the share `effort` of each input's range, and the rest is kept for surprises.

    `feasible` tells whether the last action met the condition; if none could, it brakes fully.
    `calls`, `interventions` and `failures` count since it was built.
    """

    def __init__(
        self,
        model: Dynamics,
        dt: float,
        barriers: Barrier | Sequence[Barrier] = (),
        *,
        rate: float | None = None,
        margin: float = 3.0,
        clearance: float = 0.02,
        effort: float = 0.8,
    ) -> None:
        narrowed = model.projector.bounds if isinstance(model, Projected) else None
        self.model = model = unprojected(model)
        self._tracker = tracker = Tracker(model, dt)
        if not (margin >= 0 and clearance >= 0 and 0 < effort <= 1 and (rate is None or rate > 0)):
            raise PhyszooError(
                "A safety filter needs margin >= 0, clearance >= 0, 0 < effort <= 1 and rate > 0."
            )
        self.margin, self.clearance, self.effort = margin, clearance, effort
        self._kept = 0.5 if rate is None else math.exp(-rate * dt)
        system, scales = model.system, model.scales
        bounds = system.bounds if narrowed is None else narrowed
        self._sides, self._columns = np.nonzero(np.isfinite(bounds))
        self._limits = bounds[self._sides, self._columns]
        barriers = [barriers] if isinstance(barriers, str) or callable(barriers) else barriers
        self._barriers = [b if callable(b) else self._parsed(b) for b in barriers]
        if not len(self._limits) and not self._barriers:
            raise PhyszooError(
                "There is nothing to guard: give a state channel limits, or pass barriers."
            )
        self._spread, self._angles = array(scales.spread), system.indices(Angle)
        self._pairs = system.pairs(Velocity)
        self._weakest, self._strongest = input_range(model)
        frequency = max(float((scales.rate / scales.spread).max()), 1e-300)
        self._swing = int(np.clip(np.pi / (frequency * dt), *SWING))
        self.error = np.zeros(system.size) + model.facts.get("error", 0.0)
        self.calls = self.interventions = self.failures = 0
        self.reset()

    def reset(self) -> None:
        """Start a new episode. The measured `error`, one for each channel, is kept."""
        self._tracker.expected = None
        self.feasible = True

    def __call__(self, x: ArrayLike, u: ArrayLike) -> np.ndarray:
        tracker = self._tracker
        measured, wanted = tracker.checked(x, u)
        self._measure_error(measured)
        z = tracker.observe(measured)
        with np.errstate(invalid="ignore", over="ignore"):
            action, self.feasible = self._nearest_safe(z, wanted)
        self.calls += 1
        self.interventions += bool((action != wanted).any())
        self.failures += not self.feasible
        tracker.commit(z, action)
        return action

    def values(self, x: np.ndarray) -> np.ndarray:
        """Each limit's and barrier's b, (batch, barriers), at `x` (batch, *sites, channels)."""
        gaps = (x[..., self._columns] - self._limits) * (1 - 2 * self._sides)
        parts = [gaps.min(tuple(range(1, x.ndim - 1)))]
        for barrier in self._barriers:
            with torch.no_grad():
                parts.append(
                    array(barrier(self.model.tensor(x))).reshape(len(x), -1).min(1)[:, None]
                )
        return np.concatenate(parts, 1)

    def _nearest_safe(self, z: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, bool]:
        tracker = self._tracker
        probes, nudges = tracker.probes(wanted, PROBE)
        paths = tracker.ahead(z, probes, 2)
        later = self.values(tracker.physical(paths[:, 1]))
        effects = ((later[1:] - later[0]) / nudges[:, None]).T
        # An input with next to no effect on a barrier is left alone while braking.
        helps = np.abs(effects) > 0.05 * np.abs(effects).max(1, keepdims=True)
        ends = np.where(effects > 0, self._strongest, self._weakest)
        middle = (self._strongest + self._weakest) / 2
        brakes = np.where(helps, middle + self.effort * (ends - middle), wanted)
        margins, scale = self._margins(z)

        now, room = self._room(np.stack([z, paths[0, 0]]), brakes, margins)
        floor, tolerance = self._kept * now, 1e-6 * scale
        action, slack = wanted, room - floor
        if (slack >= -tolerance).all():
            return wanted, True
        identity, best = np.eye(len(wanted)), None
        for _ in range(ITERATIONS):
            probes, nudges = tracker.probes(action, PROBE / 10)
            rooms = self._room(tracker.ahead(z, probes)[:, 0], brakes, margins) - floor
            if not np.isfinite(rooms).all():
                break
            slack, slopes = rooms[0], ((rooms[1:] - rooms[0]) / nudges[:, None]).T
            best = action if (slack >= -tolerance).all() else best
            offset = (wanted - action) / tracker.input_scale
            reach = np.concatenate([wanted - tracker.low, tracker.high - wanted])
            rows = np.vstack([slopes, identity, -identity])
            values = np.r_[slack + slopes @ offset, reach / np.tile(tracker.input_scale, 2)]
            step = _shortest_step(rows, values)
            previous, action = action, tracker.clipped(wanted + step * tracker.input_scale)
            if (np.abs(action - previous) < 1e-4 * tracker.input_scale).all():
                if (
                    slack + slopes @ ((action - previous) / tracker.input_scale) >= -tolerance
                ).all():
                    return action, True
                break
        if best is not None:
            return best, True
        worst = np.nan_to_num(slack / scale, nan=-np.inf).argmin()
        return np.where(helps[worst], ends[worst], wanted), False

    def _room(self, starts: np.ndarray, brakes: np.ndarray, margins: np.ndarray) -> np.ndarray:
        """h (starts, barriers): the least b, less its margin, while braking.

        Once b has turned round, a swinging load can still pull it back: the path is followed on.
        """
        tracker, count = self._tracker, len(brakes)
        which, z = np.tile(np.arange(count), len(starts)), starts.repeat(count, 0)
        last = self.values(tracker.physical(starts)).ravel()
        room, left, done = last - margins[0, which], np.arange(len(z)), 0
        while len(left) and done < LONGEST_BRAKING:
            steps, own = max(self._swing, done // 2), which[left]
            path = tracker.ahead(z, brakes[own], steps)
            values = self.values(tracker.physical(path.reshape(-1, path.shape[2])))
            values = values.reshape(len(left), steps, count)[np.arange(len(left)), :, own]
            falling = np.diff(values, prepend=last[:, None]) < 0
            times = tracker.dt * np.arange(done + 1, done + steps + 1)
            values_left = values - margins[0, own, None] - margins[1, own, None] * times
            room[left] = np.minimum(room[left], np.where(falling, values_left, np.inf).min(1))
            going = falling[:, -1] & np.isfinite(values[:, -1])
            left, z, last, done = left[going], path[going, -1], values[going, -1], done + steps
        return room.reshape(len(starts), count)

    def _margins(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each barrier's margin now and its growth in time, (2, barriers); and its scale."""
        x, size = self._tracker.physical(z), len(self._spread)
        nudges = np.vstack([np.zeros(size), np.diag(1e-3 * self._spread)])
        values = self.values(x + nudges.reshape(size + 1, *(1,) * (x.ndim - 1), size))
        slopes = np.abs(values[1:] - values[0]) / (1e-3 * self._spread[:, None])
        drift = np.zeros(size)
        drift[self._pairs[0]] = self.error[self._pairs[1]]
        doubt = [
            self.margin * (self.error + drift * self._tracker.dt) + self.clearance * self._spread,
            self.margin * drift,
        ]
        return np.array(doubt) @ slopes, self._spread @ slopes + 1e-300

    def _measure_error(self, measured: np.ndarray) -> None:
        tracker = self._tracker
        if tracker.expected is None:
            return
        x = tracker.physical(measured)
        gaps = (x[..., self._columns] - self._limits) * (1 - 2 * self._sides)
        if (gaps <= 0).any():  # a stop's blow is no error of the model
            return
        error = x - tracker.physical(tracker.expected)
        error[..., self._angles] = (error[..., self._angles] + np.pi) % (2 * np.pi) - np.pi
        squares = np.square(error).reshape(-1, len(self.error)).max(0)
        mixed = np.sqrt((1 - FORGETTING) * self.error**2 + FORGETTING * squares)
        self.error = np.where(np.isfinite(mixed), mixed, self.error)

    def _parsed(self, text: str) -> Callable[[Tensor], Tensor]:
        names = self.model.system.names
        expression = Expression(text, names)
        if not expression.names:
            raise PhyszooError(f"The barrier {text!r} reads no channel.")
        return lambda x: expression(dict(zip(names, x.unbind(-1))))


def _shortest_step(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The shortest d with `values + rows @ d >= 0`. Rows that no d can affect are left out."""
    lengths = np.linalg.norm(rows, axis=1)
    usable = (lengths > 0) & np.isfinite(values)
    rows, values = rows[usable] / lengths[usable, None], values[usable] / lengths[usable]
    if not len(rows):
        return np.zeros(rows.shape[1])
    return multipliers((rows @ rows.T)[None], values[None], np.zeros(len(rows), bool))[0][0] @ rows
