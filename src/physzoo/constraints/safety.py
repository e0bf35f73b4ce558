"""`SafetyFilter`: the smallest change to an action that keeps a control barrier condition.

    h(F(x, u)) >= exp(-rate dt) h(x)        h(x) = min over k of  b(x[k]) - margin[k]

b >= 0 is a limit or a user's barrier, and x[k] is the model's path from x while the inputs brake
against it. h is thus the room left after stopping, which makes it a barrier for bounded inputs and
for positions, on which an input acts only through the velocity. The margin is the model's measured
error, carried along that path. The guarantee is as good as the model, and each barrier's braking
is planned apart from the others'. A `Certificate` is a barrier already: its h is b less the margin.
After Gurriet et al., "An Online Approach to Active Set
Invariance" (2018), and Agrawal and Sreenath, "Discrete Control Barrier Functions" (2017).
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from physzoo.constraints.certificate import Certificate
from physzoo.constraints.projected import Projected, unprojected
from physzoo.constraints.quadratic import shortest_step
from physzoo.constraints.tracker import PROBE, Tracker, array, input_range
from physzoo.dynamics.interface import Dynamics
from physzoo.errors import PhyszooError
from physzoo.system.channels import Angle, Momentum, Velocity
from physzoo.system.equations import Expression

Barrier = str | Callable[[Tensor], Tensor]

SWING = (4, 50)  # the fewest and most steps of braking that are always simulated
LONGEST_BRAKING = 250  # steps
ITERATIONS = 4
SEARCHED = 8  # actions on each side of the wanted one, if the iterations find none
FORGETTING = 0.05  # the weight of the latest one-step error in the running mean square


class Plan(NamedTuple):
    """One way of braking for each limit, and two opposite ones for each barrier that may curve."""

    ways: np.ndarray  # (barriers, inputs): 1 if more of an input raises b, -1 if less, or 0
    actions: np.ndarray  # (brakes, inputs)
    pushes: np.ndarray  # (brakes, *sites, channels): what a little of each does to the state


class SafetyFilter:
    """Call it once every `dt` with the measured state and the wanted action; apply the result.

    It guards the system's limits and any `barriers`: equation text, or functions from states
    (batch, *sites, channels) to (batch,), that are negative where it is unsafe. It keeps `margin`
    times the model's error from each, and `clearance` times the channels' spread. Braking is
    planned with the share `effort` of each input's range, and the rest is kept for surprises.

    `feasible` tells whether the last action met the condition; if none could, it is the least bad.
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
        self._tracker = Tracker(model, dt)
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
        places = enumerate(self._barriers, len(self._limits))
        written = [place for place, barrier in places if not isinstance(barrier, Certificate)]
        self._braked = np.array([*range(len(self._limits)), *written, *written], int)
        self._is_reversed = np.arange(len(self._braked)) >= len(self._limits) + len(written)
        self._is_place = ~np.isin(np.arange(system.size), system.indices(Velocity, Momentum))
        # The first, gentle data may cover little of the room between two limits.
        room = np.nan_to_num(bounds[1] - bounds[0], posinf=0) / 4
        self._spread = np.clip(room, array(scales.spread), 5 * array(scales.spread))
        self._angles = system.indices(Angle)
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
        wanted = tracker.clipped(wanted)
        self._measure_error(measured)
        z = tracker.observe(measured)
        with np.errstate(invalid="ignore", over="ignore"):
            action, self.feasible = self._nearest_safe(z, wanted)
        self.calls += 1
        self.interventions += bool((action != wanted).any())
        self.failures += not self.feasible
        tracker.commit(z, action)
        return action

    def values(self, x: np.ndarray, over_sites: Callable[..., np.ndarray] = np.min) -> np.ndarray:
        """Each limit's and barrier's b, (batch, barriers), at `x` (batch, *sites, channels)."""
        gaps = (x[..., self._columns] - self._limits) * (1 - 2 * self._sides)
        parts = [gaps if x.ndim == 2 else over_sites(gaps, tuple(range(1, x.ndim - 1)))]
        for barrier in self._barriers:
            with torch.no_grad():
                values = barrier(self.model.tensor(x))
            if not isinstance(values, Tensor) or values.shape[:1] != x.shape[:1]:
                raise PhyszooError("A barrier's function must return a tensor shaped (batch,).")
            parts.append(over_sites(array(values).reshape(len(x), -1), 1)[:, None])
        return np.concatenate(parts, 1)

    def _nearest_safe(self, z: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, bool]:
        tracker = self._tracker
        margins, scale = self._margins(z)
        plan, after = self._plan(z, wanted)
        now, room = self._room(np.stack([z, after]), plan, margins)
        floor, tolerance = self._kept * now, 1e-6 * scale
        action, slack = wanted, room - floor
        if (slack >= -tolerance).all():
            return wanted, True

        def slacks(actions: np.ndarray) -> np.ndarray:
            return self._room(tracker.ahead(z, actions)[:, 0], plan, margins) - floor

        identity, worst = np.eye(len(wanted)), np.nan_to_num(slack / scale, nan=-np.inf).argmin()
        tried = []
        for _ in range(ITERATIONS):
            probes, nudges = tracker.probes(action, PROBE / 10)
            rooms = slacks(probes)
            if not np.isfinite(rooms).all():
                break
            slack, slopes = rooms[0], ((rooms[1:] - rooms[0]) / nudges[:, None]).T
            offset = (wanted - action) / tracker.input_scale
            reach = np.concatenate([wanted - tracker.low, tracker.high - wanted])
            rows = np.vstack([slopes, identity, -identity])
            values = np.r_[slack + slopes @ offset, reach / np.tile(tracker.input_scale, 2)]
            step = shortest_step(rows, values)
            previous, action = action, tracker.clipped(wanted + step * tracker.input_scale)
            tried.append(action)
            moved = (action - previous) / tracker.input_scale
            if (np.abs(moved) < 1e-4).all():
                if (slack + slopes @ moved >= -tolerance).all():
                    return action, True
                break
        # h has kinks, on which those steps can stall. Search towards full braking, and away.
        ends = np.stack([self._braking(plan.ways[worst], wanted, sign) for sign in (1, -1)])
        line = wanted + np.linspace(1, 0, SEARCHED, False)[:, None] * (ends[:, None] - wanted)
        actions = tracker.clipped(np.vstack([*line, *tried]))
        least = np.nan_to_num(slacks(actions) / scale, nan=-np.inf).min(1)
        distances = np.square((actions - wanted) / tracker.input_scale).sum(1)
        if (safe := least >= -1e-6).any():
            return actions[safe][distances[safe].argmin()], True
        return actions[least.argmax()], False

    def _plan(self, z: np.ndarray, wanted: np.ndarray) -> tuple[Plan, np.ndarray]:
        """How to brake from `z`, and the state to which `wanted` leads."""
        tracker = self._tracker
        probes, nudges = tracker.probes(wanted, PROBE)
        paths = tracker.ahead(z, probes, 2)
        x = tracker.physical(paths[:, 1])
        ways = _ways(self.values(x), nudges)
        if x.ndim > 2:  # an input that does not reach the worst site brakes for the other sites
            ways = np.where(ways == 0, _ways(self.values(x, np.mean), nudges), ways)
        signed = ways[self._braked] * np.where(self._is_reversed, -1, 1)[:, None]
        pushes = np.tensordot(signed * PROBE / nudges, x[1:] - x[0], 1)
        return Plan(ways, self._braking(signed, wanted, self.effort), pushes), paths[0, 0]

    def _braking(self, ways: np.ndarray, wanted: np.ndarray, effort: float) -> np.ndarray:
        middle, half = (self._strongest + self._weakest) / 2, (self._strongest - self._weakest) / 2
        return np.where(ways == 0, wanted, middle + effort * half * ways)

    def _room(self, starts: np.ndarray, plan: Plan, margins: np.ndarray) -> np.ndarray:
        """h (starts, barriers): the least b, less its margin, while braking.

        Once b has turned round, a swinging load can still pull it back: the path is followed on.
        """
        tracker, paths = self._tracker, len(self._braked)
        first = self.values(tracker.physical(starts))
        room, done = first - margins[0], 0
        start, brake = np.divmod(np.arange(len(starts) * paths), max(paths, 1))
        z, last = starts[start], first[start, self._braked[brake]]
        while len(z) and done < LONGEST_BRAKING:
            steps, own = max(self._swing, done // 2), self._braked[brake]
            path = tracker.ahead(z, plan.actions[brake], steps)
            x = tracker.physical(path)
            values = self._own_values(x, own)
            counts = np.diff(values, prepend=last[:, None]) < 0
            going = counts[:, -1]
            if self._is_reversed.any():
                # A fall that the push makes worse is on a barrier's far side: the reversed push
                # brakes against that, for as long as it opposes the motion.
                push, is_reversed = plan.pushes[brake, None], self._is_reversed[brake]
                moves = np.diff(x, axis=1, prepend=tracker.physical(z)[:, None]) * self._is_place
                opposed = (moves * push / self._spread**2).reshape(len(z), steps, -1).sum(2) < 0
                opposed = np.logical_and.accumulate(opposed, 1) | ~is_reversed[:, None]
                counts &= opposed & (self._own_values(x + push, own) >= values)
                going = np.where(is_reversed, opposed[:, -1], counts[:, -1])
            times = tracker.dt * np.arange(done + 1, done + steps + 1)
            left = values - margins[0, own, None] - margins[1, own, None] * times
            np.minimum.at(room, (start, own), np.where(counts, left, np.inf).min(1))
            going, done = going & np.isfinite(values[:, -1]), done + steps
            start, brake, z, last = start[going], brake[going], path[going, -1], values[going, -1]
        return room

    def _own_values(self, x: np.ndarray, own: np.ndarray) -> np.ndarray:
        """b (paths, steps) of each path's `own` barrier, at `x` (paths, steps, *sites, n)."""
        values = self.values(x.reshape(-1, *x.shape[2:])).reshape(*x.shape[:2], -1)
        return values[np.arange(len(x)), :, own]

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


def trespass(model: Dynamics, x: Tensor) -> Tensor:
    """A cost (batch,) that teaches a policy to leave the filter idle.

    It is zero until the last fifth of the way from the middle to a limit, and near 1 at the limit.
    """
    low, high = x.new_tensor(model.system.bounds)
    zone = torch.where((high - low).isfinite(), (high - low) / 2, model.scales.spread.to(x)) / 5
    depth = (1 + (low - x).maximum(x - high) / zone).relu()
    return (1 + 3 * depth.square()).log().reshape(len(x), -1, len(zone)).mean(1).sum(1) / 1.4


def _ways(values: np.ndarray, nudges: np.ndarray) -> np.ndarray:
    """`Plan.ways`, from b at the probes. An input with next to no effect is left alone."""
    effects = ((values[1:] - values[0]) / nudges[:, None]).T
    return np.sign(effects) * (np.abs(effects) > 0.05 * np.abs(effects).max(1, keepdims=True))
