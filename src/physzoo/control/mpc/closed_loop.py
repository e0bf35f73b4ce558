"""An `MPC` in a loop with a model that stands for the plant."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from physzoo.control.mpc.controller import MPC
from physzoo.dynamics.stepper import stepper_for
from physzoo.errors import DivergenceError, PhyszooError, unknown
from physzoo.models.interface import Dynamics
from physzoo.numerics.matrices import array

MOST_CALLS = 10**6


class ClosedLoop(NamedTuple):
    """Each has a row for each call."""

    t: np.ndarray
    x: np.ndarray
    u: np.ndarray
    parameters: np.ndarray
    statuses: list[str]
    seconds: np.ndarray  # of CPU time


@torch.no_grad()
def closed_loop(
    mpc: MPC,
    plant: Dynamics,
    duration: float,
    turns: Mapping[str, Sequence[float]],
    start: Mapping[str, float],
    loads: Mapping[str, float],
) -> ClosedLoop:
    """Each parameter takes its values in `turns` for equal times. `loads` add to the inputs.

    The controller is shown the channels that its model's data held, without noise.
    """
    system, calls = mpc.model.system, np.round(duration / mpc.dt)
    if (plant.system.names, plant.system.input_names) != (system.names, system.input_names):
        raise PhyszooError(
            "The plant needs the model's channels and inputs: "
            f"{', '.join(system.names + system.input_names)}."
        )
    if not 1 <= calls <= MOST_CALLS:
        raise PhyszooError(f"The duration must be from 1 to {MOST_CALLS} calls of {mpc.dt:g} s.")
    for name in loads.keys() - set(system.input_names):
        raise unknown("input", name, system.input_names)
    x, load = plant.scales.center.clone(), [loads.get(name, 0) for name in system.input_names]
    for name, value in start.items():
        x[system.index(name)] = value
    z = plant.with_outputs(plant.initial(plant.geometry.normalised(x)[None])).flat()
    stepper, hidden, rows = stepper_for(plant, int(calls)), ~mpc.model.logged_channels, []
    mpc.reset()
    for call in tqdm(range(int(calls)), "simulating", leave=False, delay=1):
        now = {name: values[int(call * len(values) / calls)] for name, values in turns.items()}
        row, began = array(z[0, : system.size]), time.thread_time()
        if not np.isfinite(row).all():
            raise DivergenceError(f"The plant is no longer finite after {call * mpc.dt:g} s.")
        u = mpc(np.where(hidden, np.nan, row), **now)
        rows.append(
            (call * mpc.dt, row, u, [*now.values()], mpc.status, time.thread_time() - began)
        )
        z = stepper.step(z, plant.tensor((u + load)[None]), mpc.dt)
    t, states, inputs, values, statuses, seconds = map(np.array, zip(*rows))
    return ClosedLoop(t, states, inputs, values, statuses.tolist(), seconds)
