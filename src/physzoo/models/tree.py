"""A tree of rigid bodies on hinges and slides, as JSON values: read from MJCF, or assumed."""

from pathlib import Path
from typing import Any

import numpy as np

from physzoo.errors import PhyszooError
from physzoo.models.contacts import read_contacts
from physzoo.system.channels import Angle, Channel

MAX_BODIES = 64
Tree = dict[str, Any]


def from_mjcf(source: str | Path, contacts: bool = False) -> Tree:
    """From a file or from XML text. Contacts and joint limits are read only if asked for."""
    import mujoco

    is_text = isinstance(source, str) and source.lstrip().startswith("<")
    try:
        load = mujoco.MjModel.from_xml_string if is_text else mujoco.MjModel.from_xml_path
        model = load(str(source))
    except ValueError as error:
        raise PhyszooError(
            f"MuJoCo cannot read {'the MJCF' if is_text else source}: {error}"
        ) from error
    _refuse_unsupported(model, mujoco)

    def matrix(quaternion: np.ndarray) -> np.ndarray:
        entries = np.zeros(9)
        mujoco.mju_quat2Mat(entries, quaternion)
        return entries.reshape(3, 3)

    def enabled(flag: str) -> bool:
        return not model.opt.disableflags & int(getattr(mujoco.mjtDisableBit, f"mjDSBL_{flag}"))

    bodies = []
    for index in range(1, model.nbody):
        axes, moments = matrix(model.body_iquat[index]), model.body_inertia[index]
        bodies.append(
            {
                "name": model.body(index).name or f"body {index}",
                "parent": int(model.body_parentid[index]) - 1,
                "position": model.body_pos[index].tolist(),
                "rotation": matrix(model.body_quat[index]).tolist(),
                "mass": float(model.body_mass[index]),
                "center": model.body_ipos[index].tolist(),
                "root": (axes * np.sqrt((moments.sum() / 2 - moments).clip(0))).tolist(),
            }
        )
    joints = [
        {
            "name": model.joint(index).name,
            "body": int(model.jnt_bodyid[index]) - 1,
            "hinge": bool(model.jnt_type[index] == mujoco.mjtJoint.mjJNT_HINGE),
            "axis": model.jnt_axis[index].tolist(),
            "anchor": model.jnt_pos[index].tolist(),
            "zero": float(model.qpos0[index]),
            "stiffness": float(model.jnt_stiffness[index]) * enabled("SPRING"),
            "slack": float(model.qpos_spring[index]),
            "friction": [
                float(model.dof_damping[index]) * enabled("DAMPER"),
                float(model.dof_frictionloss[index])
                * enabled("FRICTIONLOSS")
                * enabled("CONSTRAINT"),
                float(model.dof_armature[index]),
            ],
        }
        for index in range(model.njnt)
    ]

    def span(limited: np.ndarray, ranges: np.ndarray, index: int) -> list[float]:
        return ranges[index].tolist() if limited[index] else [-1e30, 1e30]

    clamped = model.actuator_ctrllimited & enabled("CLAMPCTRL")
    motors = [
        {
            "joint": int(model.actuator_trnid[index, 0]),
            "gear": float(model.actuator_gear[index, 0]) * enabled("ACTUATION"),
            "gain": float(model.actuator_gainprm[index, 0]),
            "bias": (model.actuator_biasprm[index, :3] * model.actuator_biastype[index]).tolist(),
            "input_range": span(clamped, model.actuator_ctrlrange, index),
            "force_range": span(model.actuator_forcelimited, model.actuator_forcerange, index),
        }
        for index in range(model.nu)
    ]
    is_rk4 = model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4
    return {
        "bodies": bodies,
        "joints": joints,
        "motors": motors,
        "gravity": (model.opt.gravity * enabled("GRAVITY")).tolist(),
        "timestep": float(model.opt.timestep),
        "integrator": "rk4" if is_rk4 else "semi-implicit",
        "implicit_damping": enabled("EULERDAMP"),
    } | ({"contacts": read_contacts(model)} if contacts else {})


def planar_chain(coordinates: list[Channel]) -> Tree:
    """One link on the next, in a vertical plane: angles are hinges, positions horizontal slides."""
    bodies: list[dict[str, Any]] = []
    joints: list[dict[str, Any]] = []
    for index, channel in enumerate(coordinates):
        hinge = isinstance(channel, Angle)
        shape = {"mass": 1.0, "center": [0.0] * 3, "root": (0.3 * np.eye(3)).tolist()}
        place = {"parent": index - 1, "position": [0.0] * 3, "rotation": np.eye(3).tolist()}
        if index and joints[-1]["hinge"]:
            place["position"] = [0.0, 0.0, -0.1]
        bodies.append({"name": channel.name} | place | shape)
        axis = {"hinge": hinge, "axis": [float(not hinge), float(hinge), 0.0], "anchor": [0.0] * 3}
        passive = {
            "zero": 0.0,
            "stiffness": 0.0,
            "slack": 0.0,
            "friction": [0.0, 0.0, float(not hinge)],
        }
        joints.append({"name": channel.name, "body": index} | axis | passive)
    return {"bodies": bodies, "joints": joints, "motors": [], "gravity": [0.0, 0.0, -9.81]}


def _refuse_unsupported(model: Any, mujoco: Any) -> None:
    simple = int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE)
    polynomials = (getattr(model, name, 0) for name in ("jnt_stiffnesspoly", "dof_dampingpoly"))
    rotors = (getattr(model, f"actuator_{name}", 0) for name in ("damping", "armature", "delay"))
    found = {
        "free or ball joints": not np.isin(model.jnt_type, simple).all(),
        "tendons": model.ntendon,
        "equality constraints": model.neq,
        "flexes or plugins": model.nflex or model.nplugin,
        "fluid forces": model.opt.density or model.opt.viscosity,
        "gravity compensation": model.body_gravcomp.any(),
        "limits on a joint's total actuator force": model.jnt_actfrclimited.any(),
        "polynomial springs or dampers": any(map(np.any, polynomials)),
        "actuators other than motors and servos on joints": model.actuator_dyntype.any()
        or model.actuator_gaintype.any()
        or (model.actuator_biastype > 1).any()
        or (model.actuator_trntype > 1).any()
        or model.opt.disableactuator
        or any(map(np.any, rotors)),
        f"more than {MAX_BODIES} bodies": model.nbody > MAX_BODIES + 1,
    }
    if unsupported := [name for name, present in found.items() if present]:
        raise PhyszooError(
            f"diffsim simulates trees of hinges and slides, and this MJCF has "
            f"{' and '.join(unsupported)}. Remove them, or use lnn."
        )
