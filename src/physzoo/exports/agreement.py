"""Runs an export in its target beside the original, and measures how far they part.

The original is called as a user calls it, not through the functions that were traced.
"""

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from physzoo.control.barriers import typical_states
from physzoo.control.mpc.status import UNFINISHED
from physzoo.control.observer import input_range
from physzoo.dynamics.state import State
from physzoo.errors import PhyszooError
from physzoo.exports.routines import Routines
from physzoo.exports.writers import Call
from physzoo.hub.cards import title
from physzoo.numerics.matrices import array

TOLERANCE = 1e-5  # of a value's size plus its spread
LOOSER = 200  # times that, for an MPC, whose solver stops at a tolerance of its own
LENGTHS = (3, 3, 100)  # steps of the free runs
SIMULATED = 10  # steps, for a target whose state cannot be read back
NOISE = 0.01  # spreads, on what the observer is shown
FAR = 30.0  # spreads from the data: a free run that gets there is not followed further
Pair = tuple[np.ndarray, np.ndarray, np.ndarray]  # exported values, the model's, and their spread
Rows = list[tuple[np.ndarray, np.ndarray]]  # a state's channels, and an input


def difference(routines: Routines, call: Call) -> float:
    """The largest relative difference over free runs from random states. Infinite if all fail."""
    random, rows = np.random.default_rng(0), Rows()
    pairs: list[Pair] = []
    for steps in LENGTHS:
        rows.clear()
        pairs += _free_run(routines, call, random, steps, rows)
        pairs += [*_controlled(routines, call, rows), *_closed_loop(routines, call, rows)]
    return _largest(pairs)


def simulated_difference(routines: Routines, call: Call) -> float:
    """The same for a target that only simulates: it takes a start, and all the inputs."""
    model, random, pairs = routines.model, np.random.default_rng(0), list[Pair]()
    for x in typical_states(model, 0.5, len(LENGTHS)).clamp(*model.tensor(model.system.bounds)):
        u = model.tensor(np.array([random.uniform(*input_range(model)) for _ in range(SIMULATED)]))
        state = model.initial(x[None])
        for row, held in zip(call("simulate", array(x), array(u))[0], u):
            state = model.step(state, held[None], routines.dt)
            pairs.append((row, array(state.x)[0], array(model.scales.spread)))
    return _largest(pairs)


def _largest(pairs: list[Pair]) -> float:
    errors = []
    for ours, theirs, spread in pairs:
        known = np.isfinite(theirs)
        errors += (np.abs(ours[known] - theirs[known]) / (spread + abs(theirs))[known]).tolist()
    return float(np.nan_to_num(errors or math.inf, nan=math.inf, posinf=math.inf).max())


def _free_run(
    routines: Routines, call: Call, random: np.random.Generator, steps: int, rows: Rows
) -> Iterator[Pair]:
    """Each side goes on from its own state, as does its observer. `rows` gains what was passed.

    A twin that starts a rounding error apart shows when chaos would part the two anyway.
    """
    model, size = routines.model, routines.model.system.size
    spread, center = array(model.scales.spread), array(model.scales.center)
    wide = np.r_[spread, np.ones(routines.z.shape[1] - size)]

    def near(x: np.ndarray, share: float) -> Tensor:
        moved = np.clip(x + share * spread * random.uniform(-1, 1, size), *model.system.bounds)
        return model.geometry.normalised(model.tensor(moved[None]))

    x = near(center, 1)
    twin = near(array(x)[0], 10 * torch.finfo(x.dtype).eps)
    state = model.initial(torch.cat([x, twin, x]))  # the last sample is the observer's
    free = observed = call("initial", array(x)[0])[0] if routines.has_hidden else array(x)[0]
    yield free, array(state.flat())[0], wide
    for step in range(steps):
        u = array(model.tensor(random.uniform(*input_range(model))))
        rows.append((array(x)[0], u))
        if routines.has_hidden and step < min(LENGTHS):
            afresh = model.step(model.initial(x), model.tensor(u[None]), routines.dt)
            yield call("step", array(x)[0], u)[0], array(afresh.x)[0], spread
        state = model.step(state, model.tensor(u).expand(3, -1), routines.dt)
        free = call("advance" if routines.has_hidden else "step", free, u)[0]
        z = array(state.flat())
        if step and not (np.abs(z[1] - z[0]) < 0.03 * TOLERANCE * (wide + np.abs(z[0]))).all():
            return
        yield free, z[0], wide
        reach = model.scales.error(state.x, state.x.new_tensor(center).expand(3, -1)).abs()
        if not reach[0].max() < FAR:
            return
        if not model.scales.error(state.x[2], state.x[0]).abs().max() < 2 * FAR:
            raise PhyszooError(
                f"The observer of {title(model)} diverges on the model's own run, so the export "
                "was not written. Fit it again."
            )
        x = near(z[0, :size], NOISE)
        if routines.has_hidden:
            seen = model.tensor(_with_gaps(array(x)[0], step)[None])
            taken = model.observe(State(state.x[2:], state.hidden[2:]), seen)
            state = State(*(torch.cat([ours[:2], own]) for ours, own in zip(state, taken)))
            observed = call("observe", call("advance", observed, u)[0], array(seen)[0])[0]
            yield observed, array(taken.flat())[0], wide


def _controlled(routines: Routines, call: Call, rows: Rows) -> Iterator[Pair]:
    reach = np.ptp(input_range(routines.model), axis=0)
    for name, routine in routines.control.items():
        # A copy, so that an episode in progress is not disturbed.
        original: Any = copy.deepcopy(routines.agent or routines.compensator or routines.estimator)
        original.reset()
        memory = np.zeros(len(routine.inputs["memory"]))
        for step, (x, u) in enumerate(rows):
            if name == "estimate":
                row, last = _with_gaps(x, step), rows[max(step - 1, 0)][1]
                found, _, memory = call(name, memory, row, last)
                yield found, original(row, last)[0], array(routines.model.scales.spread)
                continue
            given = (_observation(original.reader, x),) if routines.agent else (x, u)
            action, memory = call(name, memory, *given)
            own = (
                original.spaces.inputs(original.act(*given)) if routines.agent else original(*given)
            )
            yield action, own, reach


def _closed_loop(routines: Routines, call: Call, rows: Rows) -> Iterator[Pair]:
    """The export's MPC drives the model, and Python's follows it, told of each action.

    A last digit can decide which constraints are active, so Python goes on from the export's
    memory.
    """
    if (sqp := routines.sqp) is None:
        return
    model, kept = routines.model, sqp.memory.copy()
    values = np.nan_to_num(sqp.objective.defaults(sqp.stages), nan=1)
    state, u = model.initial(model.tensor(rows[0][0][None])), 0 * sqp.action
    memory = np.zeros_like(kept)
    try:
        for step in range(len(rows)):
            row = _with_gaps(array(state.x)[0], step)
            sqp.memory[:], sqp.parameters[:] = memory, values
            (u, status), own = call("mpc", memory, row, values, u), sqp(row)
            if UNFINISHED not in (own, status[0]):
                yield (
                    np.r_[u, status],
                    np.r_[sqp.action, own],
                    np.r_[LOOSER * sqp.objective.reach, 1],
                )
            state = model.step(state, model.tensor(u[None]), routines.dt)
            if not model.scales.error(state.x, routines.x).abs().max() < FAR:
                return
    finally:
        sqp.memory[:] = kept


def _with_gaps(x: np.ndarray, step: int) -> np.ndarray:
    return np.where(np.arange(len(x)) < step % 3 * (step % 10 < 3), np.nan, x)


def _observation(reader: Any, x: np.ndarray) -> np.ndarray:
    observation = np.resize(x, reader.size)
    for value, source in zip(x, reader.sources or ()):
        observation[list(source)] = (np.cos(value), np.sin(value)) if source[1:] else value
    return observation
