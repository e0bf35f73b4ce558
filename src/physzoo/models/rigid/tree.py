"""A tree of rigid bodies on hinges and slides, as JSON values: read from MJCF, or assumed."""

from pathlib import Path
from typing import Any

import numpy as np

from physzoo.models.rigid.collisions import limited_joints, read_constraints, touching_pairs
from physzoo.models.rigid.description import compiled_model, read_description
from physzoo.models.rigid.inertias import inertials_of, rotation
from physzoo.models.rigid.supported import integrator, is_on, refuse_unsupported
from physzoo.system.channels import Angle, Channel

Tree = dict[str, Any]


def from_mjcf(source: str | Path, contacts: bool | None = False) -> Tree:
    """From a file or from XML text. Contacts and joint limits are read only if asked for.

    If `contacts` is None, they are not read, and "ignored" names the joints and shapes concerned.
    """
    import mujoco

    model = compiled_model(read_description(source))
    refuse_unsupported(model)

    def enabled(flag: str) -> bool:
        return is_on(model, flag)

    bodies = [
        {
            "name": model.body(index).name or f"body {index}",
            "parent": int(model.body_parentid[index]) - 1,
            "position": model.body_pos[index].tolist(),
            "rotation": rotation(model.body_quat[index]).tolist(),
            "mass": float(mass),
            "center": center.tolist(),
            "root": root.tolist(),
        }
        for index, (mass, center, root) in enumerate(zip(*inertials_of(model)), 1)
    ]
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
    is_driven = ~(model.opt.disableactuator >> model.actuator_group.clip(0, 31)) & 1
    is_driven = (is_driven | (model.actuator_group < 0)) * enabled("ACTUATION")
    motors = [
        {
            "name": model.actuator(index).name,
            "joint": int(model.actuator_trnid[index, 0]),
            "gear": float(model.actuator_gear[index, 0] * is_driven[index]),
            "gain": float(model.actuator_gainprm[index, 0]),
            "bias": (model.actuator_biasprm[index, :3] * model.actuator_biastype[index]).tolist(),
            "input_range": span(clamped, model.actuator_ctrlrange, index),
            "force_range": span(model.actuator_forcelimited, model.actuator_forcerange, index),
        }
        for index in range(model.nu)
    ]
    is_rk4 = integrator(model) == "RK4"
    is_implicit = integrator(model) == "IMPLICITFAST"
    tree = {
        "bodies": bodies,
        "joints": joints,
        "motors": motors,
        "gravity": (model.opt.gravity * enabled("GRAVITY")).tolist(),
        "timestep": float(model.opt.timestep),
        "integrator": "rk4" if is_rk4 else "semi-implicit",
        "implicit_damping": is_implicit or enabled("EULERDAMP"),
        "implicit_servos": is_implicit,
    }
    if (constraints := read_constraints(model, bool(contacts))) is not None:
        tree["contacts" if contacts else "dry"] = constraints
    if contacts is None:
        shapes = bool(touching_pairs(model) or (model.npair and enabled("CONTACT")))
        tree["ignored"] = {"shapes": shapes, "limits": limited_joints(model)}
    return tree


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
