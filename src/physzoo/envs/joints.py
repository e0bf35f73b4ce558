"""Finds a MuJoCo model's joints in an observation that holds only some of them."""

from dataclasses import replace
from typing import Any

import numpy as np

from physzoo.envs.observations import Reader, Source
from physzoo.models.rigid.declaration import system_from_mujoco
from physzoo.system.channels import Angle, AngularVelocity, Channel, Scalar, Velocity
from physzoo.system.system import System


def read_joints(model: Any, data: Any, observation: np.ndarray) -> Reader | None:
    """Match by value, at a random start. Return None unless half the joints are seen whole.

    A velocity whose coordinate is left out, such as a runner's along its track, is a scalar.
    """
    whole = system_from_mujoco(model)

    def place(value: float) -> Source:
        found = np.flatnonzero(np.isclose(observation, value, 1e-6, 0))
        return found.tolist() if len(found) == 1 and value not in (0, 1) else ()

    sources: dict[str, list[Source]] = {}
    for column, value in zip(whole.columns, np.r_[data.qpos, data.qvel]):
        source = place(value)
        if isinstance(column, Angle) and (not source or abs(value) < 1e-2):
            pair = [*place(np.cos(value)), *place(np.sin(value))]  # a small angle equals its sine
            source = pair if len(pair) == 2 else source
        sources.setdefault(column.name, []).append(source)
    seen = {name for name, own in sources.items() if all(own)}
    rates = [c for c in whole.state if isinstance(c, Velocity | AngularVelocity)]
    paired = {name for c in rates if {c.name, c.of} <= seen for name in (c.name, c.of)}
    if len(paired) < len(rates):
        return None
    channels: list[Channel] = []
    kept: list[Source] = []
    for channel in whole.state:
        own = sources[channel.name]
        if channel.name in paired or (isinstance(channel, Angle) and channel.name in seen):
            channels.append(channel)
        elif channel.name in seen and len(own) == 1:
            channels.append(Scalar(channel.name, unit=channel.unit))
        else:
            continue
        kept += own
    rest = sorted(set(range(len(observation))).difference(*kept))
    channels += [Scalar(f"x{index}") for index in rest]
    system: System = replace(whole, state=channels)
    return Reader(system, kept + [[index] for index in rest])
