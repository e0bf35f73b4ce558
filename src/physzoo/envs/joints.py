"""The `System` of a MuJoCo model: its joints, their limits and its actuators, and no masses."""

from typing import Any

from physzoo.system.channels import (
    Angle,
    AngularVelocity,
    Channel,
    Input,
    Position,
    Quaternion,
    Scalar,
    Velocity,
)
from physzoo.system.system import System


def system_from_mujoco(model: Any, task_values: int = 0) -> System:
    """Channels in the order `qpos`, `qvel`, then `task_values` scalars."""
    from mujoco import mjtJoint

    coordinates: list[Channel] = []
    rates: list[Channel] = []
    for index in range(model.njnt):
        joint = model.joint(index)
        name, kind = joint.name or f"joint{index}", joint.type[0]
        limits = tuple(joint.range.tolist()) if joint.limited[0] else None
        if kind == mjtJoint.mjJNT_HINGE:
            coordinates.append(Angle(name, limits=limits, unit="rad"))
            rates.append(Velocity(f"{name}_rate", of=name, unit="rad/s"))
        elif kind == mjtJoint.mjJNT_SLIDE:
            coordinates.append(Position(name, limits=limits, unit="m"))
            rates.append(Velocity(f"{name}_rate", of=name, unit="m/s"))
        else:
            for axis in "xyz" if kind == mjtJoint.mjJNT_FREE else "":
                coordinates.append(Position(f"{name}_{axis}", unit="m"))
                rates.append(Velocity(f"{name}_{axis}_rate", of=f"{name}_{axis}", unit="m/s"))
            coordinates.append(Quaternion(f"{name}_turn"))
            rates.append(AngularVelocity(f"{name}_spin", of=f"{name}_turn", unit="rad/s"))
    state = [*coordinates, *rates, *(Scalar(f"task{i}") for i in range(task_values))]

    inputs, taken = [], {channel.name for channel in state}
    for index in range(model.nu):
        actuator = model.actuator(index)
        name = actuator.name or f"input{index}"
        limits = tuple(actuator.ctrlrange.tolist()) if actuator.ctrllimited[0] else None
        inputs.append(Input(f"{name}_drive" if name in taken else name, limits=limits))
    return System(state, inputs)
