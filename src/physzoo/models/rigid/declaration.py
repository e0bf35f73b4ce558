"""The `System` of a MuJoCo model: its joints, their limits and its actuators, and no masses."""

from dataclasses import replace
from typing import Any

from physzoo.models.rigid.description import Source, compiled_model, read_description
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


def read_system(mjcf: Source) -> System:
    """Return the system of a robot description, MJCF or URDF, as a path or as text.

    Its columns are MuJoCo's `qpos`, `qvel`, then the actuators' states. A description with no
    actuators gets an input `<joint>_effort` for each hinge and slide.
    """
    model = compiled_model(read_description(mjcf))
    system = system_from_mujoco(model, has_act=True)
    joints = [c.name for c in system.state if c.name in joint_names(model)]
    inputs = system.inputs or [Input(f"{name}_effort") for name in joints]
    # MuJoCo's limits are soft, so a log may lie beyond them.
    return System([replace(c, limits=None) for c in system.state], inputs)


def joint_names(model: Any) -> list[str]:
    return [model.joint(index).name or f"joint{index}" for index in range(model.njnt)]


def control_names(model: Any) -> list[str]:
    """One for each entry of `ctrl`."""
    return _numbered(model, model.actuator_ctrlnum, "")


def actuator_states(model: Any) -> list[str]:
    """One for each entry of `act`."""
    return _numbered(model, model.actuator_actnum, "_state")


def _numbered(model: Any, counts: Any, ending: str) -> list[str]:
    return [
        f"{model.actuator(index).name or f'input{index}'}{ending}{f'_{part}' * (count > 1)}"
        for index, count in enumerate(counts.tolist())
        for part in range(count)
    ]


def system_from_mujoco(model: Any, task_values: int = 0, has_act: bool = False) -> System:
    """Channels in the order `qpos`, `qvel`, `act` if it `has_act`, then `task_values` scalars."""
    from mujoco import mjtJoint

    coordinates: list[Channel] = []
    rates: list[Channel] = []
    for index, name in enumerate(joint_names(model)):
        joint, kind = model.joint(index), model.jnt_type[index]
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
    scalars = actuator_states(model) * has_act + [f"task{i}" for i in range(task_values)]
    state = [*coordinates, *rates, *map(Scalar, scalars)]

    inputs, taken = [], {channel.name for channel in state}
    for index, name in enumerate(control_names(model)):
        is_limited = model.actuator_ctrllimited[index]
        limits = tuple(model.actuator_ctrlrange[index].tolist()) if is_limited else None
        inputs.append(Input(f"{name}_drive" if name in taken else name, limits=limits))
    return System(state, inputs)
