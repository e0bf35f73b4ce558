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

from physzoo.control.barriers import (
    Barrier,
    Function,
    checked_values,
    given_barriers,
    inequalities_of,
    limits_of,
    typical_states,
    unstopped,
)
from physzoo.control.certificate import Certificate
from physzoo.control.horizon import strides
from physzoo.control.observer import PROBE, Observer, input_range
from physzoo.control.sensors import Sensors
from physzoo.errors import PhyszooError
from physzoo.models.interface import Dynamics
from physzoo.numerics.jacobian import jacobian
from physzoo.numerics.matrices import array
from physzoo.numerics.stage_qp import shortest_step
from physzoo.system.channels import Momentum, Velocity

FEWEST_STEPS = 4  # of braking, that are simulated at a time
BEYOND = 100  # times the simulated braking: how long a fall that does not slow is taken to last
ITERATIONS = 4  # linearisations in a call, at most, which bounds its time
VIOLATION = 1e3  # the price of missing a condition by an input's scale, beside a squared change
SEARCHED = 8  # actions on each side of the wanted one, if the iterations find none
FORGETTING = 0.05  # the weight of the latest one-step error in the running mean square


class Braking(NamedTuple):
    """One way of braking for each limit, and two opposite ones for each barrier that may curve."""

    ways: np.ndarray  # (barriers, inputs): 1 if more of an input raises b, -1 if less, or 0
    actions: np.ndarray  # (brakes, inputs)
    pushes: np.ndarray  # (brakes, *sites, channels): what a little of each does to the state


class SafetyFilter:
    """Call it once every `dt` with the measured state and the wanted action; apply the result.

    It guards the limits and the inequalities of every `Projected` in the model, or else the
    system's limits; and any `barriers`: equation text, or functions from states (batch, *sites,
    channels) to real numbers (batch,), that are negative where it is unsafe. It keeps `margin`
    times the model's error from each, and `clearance` times the channels' spread. Braking is
    planned with the share `effort` of each input's range, and the rest is kept for surprises.

    `feasible` tells whether the last action met the condition; if none could, it is the least bad.
    A measurement may hold NaN. `dead` names the channels that have been unknown for too long, and
    nothing is feasible while there are any.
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
        bounds, inequalities = limits_of(model), inequalities_of(model)
        self.model = model = unstopped(model)
        self._observer = Observer(model, dt)
        if not (margin >= 0 and clearance >= 0 and 0 < effort <= 1 and (rate is None or rate > 0)):
            raise PhyszooError(
                "A safety filter needs margin >= 0, clearance >= 0, 0 < effort <= 1 and rate > 0."
            )
        self.margin, self.clearance, self.effort = margin, clearance, effort
        self._kept = 0.5 if rate is None else math.exp(-rate * dt)
        system, scales = model.system, model.scales
        self._sides, self._columns = np.nonzero(np.isfinite(bounds))
        self._limits = bounds[self._sides, self._columns]
        given = given_barriers(model, barriers)
        self._barriers = given + inequalities
        counts = len(self._limits), len(given), len(inequalities)
        self._is_stop = np.repeat([True, False, True], counts)
        if not len(self._limits) and not self._barriers:
            raise PhyszooError(
                "There is nothing to guard: give a state channel limits, or pass barriers."
            )
        places = enumerate(self._barriers, len(self._limits))
        written = [place for place, barrier in places if not isinstance(barrier, Certificate)]
        self._braked = np.array([*range(len(self._limits)), *written, *written], int)
        self._shortest_step = shortest_step(len(system.inputs), sum(counts), VIOLATION)
        self._is_reversed = np.arange(len(self._braked)) >= len(self._limits) + len(written)
        self._is_place = ~np.isin(np.arange(system.size), system.indices(Velocity, Momentum))
        # The first, gentle data may cover little of the room between two limits.
        room = np.nan_to_num(bounds[1] - bounds[0], posinf=0) / 4
        self._spread = np.clip(room, array(scales.spread), 5 * array(scales.spread))
        self._pairs = system.pairs(Velocity)
        self._weakest, self._strongest = input_range(model)
        frequency = max(float((scales.rate / scales.spread).max()), 1e-300)
        self._lag = math.ceil(max(system.delays) / dt)  # calls before an action acts
        self._strides = np.r_[np.ones(self._lag), strides(self._observer)]
        self._times, self._swing = dt * self._strides.cumsum(), np.pi / frequency
        with np.errstate(invalid="ignore"):
            read = [self._slopes(x) > 0 for x in array(typical_states(model, 1.0, 4))]
        self._sensors = Sensors(self._observer, frequency, np.any(read, (0, 2)))
        self.error = np.zeros(system.size) + model.facts.get("error", 0.0)
        self.calls = self.interventions = self.failures = 0
        self.reset()

    def reset(self) -> None:
        """Start a new episode. The measured `error`, one for each channel, is kept."""
        self._sensors.reset()
        self.feasible = True
        self.dead: list[str] = []

    def __call__(self, x: ArrayLike, u: ArrayLike) -> np.ndarray:
        observer = self._observer
        measured, wanted = observer.checked(x, u)
        wanted = observer.clipped(wanted)
        with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
            z, surprise = self._sensors.observe(measured)
            self._measure_error(self._present_values(z), surprise)
            action, is_safe = self._nearest_safe(z, wanted)
        self.dead = [self.model.system.names[i] for i in np.flatnonzero(self._sensors.dead)]
        self.feasible = is_safe and not self.dead
        self.calls += 1
        self.interventions += bool((action != wanted).any())
        self.failures += not self.feasible
        observer.commit(z, action)
        return action

    def values(self, x: np.ndarray, over_sites: Callable[..., np.ndarray] = np.min) -> np.ndarray:
        """Each limit's and barrier's b, (batch, barriers), at `x` (batch, *sites, channels)."""
        gaps = (x[..., self._columns] - self._limits) * (1 - 2 * self._sides)
        parts = [gaps if x.ndim == 2 else over_sites(gaps, tuple(range(1, x.ndim - 1)))]
        for barrier in self._barriers:
            values = checked_values(barrier, self.model.tensor(x), "A barrier")
            parts.append(over_sites(array(values), 1)[:, None])
        return np.concatenate(parts, 1)

    def _nearest_safe(self, z: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, bool]:
        observer = self._observer
        margins, scale = self._margins(z)
        plan, after = self._plan(z, wanted)
        now, room = self._room(np.stack([z, after]), plan, margins)
        floor, tolerance = self._kept * np.where(np.isfinite(now), now, 0), 1e-6 * scale
        action, slack = wanted, room - floor
        if (slack >= -tolerance).all():
            return wanted, True

        def slacks(actions: np.ndarray) -> np.ndarray:
            return self._room(observer.ahead(z, actions)[:, 0], plan, margins) - floor

        worst = np.nan_to_num(slack / scale, nan=-np.inf).argmin()
        tried = []
        for _ in range(ITERATIONS):
            slack, slopes = jacobian(slacks, action, observer.nudges(action, PROBE / 10))
            if not np.isfinite(slopes).all():
                break
            slopes, offset = slopes * observer.input_scale, (wanted - action) / observer.input_scale
            reach = np.concatenate([wanted - observer.low, observer.high - wanted])
            values = np.r_[slack + slopes @ offset, reach / np.tile(observer.input_scale, 2)]
            step = np.nan_to_num(self._shortest_step(slopes, values))
            previous, action = action, observer.clipped(wanted + step * observer.input_scale)
            tried.append(action)
            moved = (action - previous) / observer.input_scale
            if (np.abs(moved) < 1e-4).all():
                if (slack + slopes @ moved >= -tolerance).all():
                    return action, True
                break
        # h has kinks, on which those steps can stall. Search towards full braking, and away.
        ends = np.stack([self._braking(plan.ways[worst], wanted, sign) for sign in (1, -1)])
        line = wanted + np.linspace(1, 0, SEARCHED, False)[:, None] * (ends[:, None] - wanted)
        actions = observer.clipped(np.vstack([*line, *tried]))
        least = np.nan_to_num(slacks(actions) / scale, nan=-np.inf).min(1)
        distances = np.square((actions - wanted) / observer.input_scale).sum(1)
        if (safe := least >= -1e-6).any():
            return actions[safe][distances[safe].argmin()], True
        return actions[least.argmax()], False

    def _plan(self, z: np.ndarray, wanted: np.ndarray) -> tuple[Braking, np.ndarray]:
        """How to brake from `z`, and the state to which `wanted` leads."""
        observer, count = self._observer, len(self._is_stop)
        over_sites: list[Callable] = [np.min, np.mean]

        def reached(actions: np.ndarray) -> np.ndarray:
            after, *_, later = observer.ahead(z, actions, np.ones(2 + self._lag)).swapaxes(0, 1)
            values = (
                self.values(observer.physical(later), each)
                for each in over_sites[: len(observer.shape)]
            )
            return np.hstack([after, later, *values])

        here, slopes = jacobian(reached, wanted, observer.nudges(wanted, PROBE))
        _, moves, effects = np.split(slopes * observer.input_scale, [len(z), 2 * len(z)])
        # An input that does not reach a field's worst site brakes for the other sites.
        ways = _ways(effects[:count])
        ways = np.where(ways == 0, _ways(effects[-count:]), ways)
        signed = ways[self._braked] * np.where(self._is_reversed, -1, 1)[:, None]
        pushes = observer.physical(PROBE * signed @ moves.T)
        return Braking(ways, self._braking(signed, wanted, self.effort), pushes), here[: len(z)]

    def _braking(self, ways: np.ndarray, wanted: np.ndarray, effort: float) -> np.ndarray:
        middle, half = (self._strongest + self._weakest) / 2, (self._strongest - self._weakest) / 2
        return np.where(ways == 0, wanted, middle + effort * half * ways)

    def _room(self, starts: np.ndarray, plan: Braking, margins: np.ndarray) -> np.ndarray:
        """h (starts, barriers): the least b, less its margin, while braking.

        Once b has turned round, a swinging load can still pull it back: the path is followed on.
        h is NaN where b stops being a number while it falls.
        """
        observer, paths = self._observer, len(self._braked)
        first = self.values(observer.physical(starts))
        room, done = first - margins[0], 0
        start, brake = np.divmod(np.arange(len(starts) * paths), max(paths, 1))
        z, last = starts[start], first[start, self._braked[brake]]
        while len(z) and done < len(self._times):
            chunk, own = self._chunk(done), self._braked[brake]
            times, steps = self._times[chunk], len(self._times[chunk])
            path = observer.ahead(z, plan.actions[brake], self._strides[chunk])
            x = observer.physical(path)
            values = self._own_values(x, own)
            counts = np.diff(values, prepend=last[:, None]) < 0
            going = counts[:, -1]
            if self._is_reversed.any():
                # A fall that the push makes worse is on a barrier's far side: the reversed push
                # brakes against that, for as long as it opposes the motion.
                push, is_reversed = plan.pushes[brake, None], self._is_reversed[brake]
                moves = np.diff(x, axis=1, prepend=observer.physical(z)[:, None]) * self._is_place
                opposed = (moves * push / self._spread**2).reshape(len(z), steps, -1).sum(2) < 0
                opposed = np.logical_and.accumulate(opposed, 1) | ~is_reversed[:, None]
                counts &= opposed & (self._own_values(x + push, own) >= values)
                going = np.where(is_reversed, opposed[:, -1], counts[:, -1])
            is_lost = ~np.isfinite(values)
            fell = np.column_stack([np.full(len(z), done > 0) | ~self._is_reversed[brake], counts])
            left = values - margins[0, own, None] - margins[1, own, None] * times
            left = np.where(is_lost & fell[:, :-1], np.nan, np.where(counts, left, np.inf))
            going, done = going & ~is_lost[:, -1], done + steps
            if done == len(self._times):
                left[going, -1] -= _further_fall(values[going], times)
            np.minimum.at(room, (start, own), left.min(1))
            start, brake, z, last = start[going], brake[going], path[going, -1], values[going, -1]
        return room

    def _chunk(self, done: int) -> slice:
        """The next steps to simulate: half a typical swing at least, and never a last few alone."""
        now = self._times[done - 1] if done else self._lag * self._observer.dt
        end = np.searchsorted(self._times, now + max(self._swing, now / 2), "right")
        end = max(end, done + FEWEST_STEPS)
        return slice(done, end if end + FEWEST_STEPS <= len(self._times) else None)

    def _own_values(self, x: np.ndarray, own: np.ndarray) -> np.ndarray:
        """b (paths, steps) of each path's `own` barrier, at `x` (paths, steps, *sites, n)."""
        values = self.values(x.reshape(-1, *x.shape[2:])).reshape(*x.shape[:2], -1)
        return values[np.arange(len(x)), :, own]

    def _margins(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each barrier's margin now and its growth in time, (2, barriers); and its scale."""
        slopes, dt = self._slopes(self._observer.physical(z)), self._observer.dt
        # Each call that a channel goes unknown adds an error, which its coordinate then sums.
        steps = 1 + np.nan_to_num(self._sensors.missed, posinf=0)
        error, drift = self.error * steps, np.zeros(len(steps))
        drift[self._pairs[0]] = error[self._pairs[1]]
        doubt = [
            self.margin * (error + drift * steps * dt) + self.clearance * self._spread,
            self.margin * drift,
        ]
        return np.array(doubt) @ slopes, self._spread @ slopes + 1e-300

    def _slopes(self, x: np.ndarray) -> np.ndarray:
        """The size of each barrier's slope by each channel, (channels, barriers), at one state."""

        def shifted(shifts: np.ndarray) -> np.ndarray:
            return self.values(x + np.expand_dims(shifts, tuple(range(1, x.ndim))))

        return np.abs(jacobian(shifted, 0 * self._spread, 1e-3 * self._spread)[1].T)

    def _measure_error(self, values: np.ndarray, surprise: np.ndarray) -> None:
        if (values[self._is_stop] <= 0).any():  # a stop's blow is no error of the model
            return
        squares = np.square(surprise).reshape(-1, len(self.error)).max(0)
        mixed = np.sqrt((1 - FORGETTING) * self.error**2 + FORGETTING * squares)
        self.error = np.where(np.isfinite(mixed), mixed, self.error)

    def _present_values(self, z: np.ndarray) -> np.ndarray:
        """b (barriers,) in the state `z`. A guess at an unknown channel is no barrier's fault."""
        values = self.values(self._observer.physical(z)[None])[0]
        if not (np.isfinite(values).all() or self._sensors.missed.any()):
            index = np.isfinite(values).argmin()
            raise PhyszooError(
                f"Barrier {index + 1 - len(self._limits)} is {values[index]} in this state. "
                "It must be a real number everywhere, and negative where it is unsafe."
            )
        return values


def trespass(model: Dynamics, x: Tensor, bounds: np.ndarray, more: Sequence[Function]) -> Tensor:
    """A cost (batch,) that teaches a policy to leave the filter idle.

    It is zero until the last fifth of the way from the middle to one of `bounds` (2, channels), and
    near 1 at the bound. The barriers in `more` count likewise, in their spreads.
    """
    low, high = x.new_tensor(bounds)
    zone = torch.where((high - low).isfinite(), (high - low) / 2, model.scales.spread.to(x)) / 5
    depths = [(low - x).maximum(x - high) / zone]
    for barrier in more:
        sizes = barrier(typical_states(model, 1.0)).nan_to_num()
        depths.append(
            (-5 * barrier(x) / sizes.std().clamp(min=1e-30)).nan_to_num().to(x)[..., None]
        )
    depth = (1 + torch.cat(depths, -1)).relu()
    costs = (1 + 3 * depth.square()).log()
    return costs.reshape(len(x), -1, depth.shape[-1]).mean(1).sum(1) / 1.4


def _further_fall(values: np.ndarray, times: np.ndarray) -> np.ndarray:
    """How far b (paths, steps) falls after the last of `times`, if its rate decays as it began to.

    That is twice as far as a steady deceleration would take it.
    """
    marks = [0, len(times) // 2, -1]
    earlier, later = (-np.diff(values[:, marks]) / np.diff(times[marks])).T
    slowing = (earlier - later) / ((times[-1] - times[0]) / 2)
    rate = ((values[:, -2] - values[:, -1]) / (times[-1] - times[-2])).clip(0)
    return rate**2 / np.maximum(slowing, rate / (BEYOND * times[-1]) + 1e-300)


def _ways(effects: np.ndarray) -> np.ndarray:
    """`Braking.ways`, from the Jacobian of b. An input with next to no effect is left alone."""
    effects = np.nan_to_num(effects)
    return np.sign(effects) * (np.abs(effects) > 0.05 * np.abs(effects).max(1, keepdims=True))
