"""Which channel is which joint of a description, and which input drives which actuator.

Names decide where they agree, and the order where none does. The description is edited to be the
rig that was logged: a joint with no channel is locked, and an input with no actuator gets one.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from physzoo.errors import PhyszooError, unknown
from physzoo.models.rigid.declaration import actuator_states, control_names, joint_names
from physzoo.models.rigid.description import Spec, compiled_model
from physzoo.system.channels import Angle, Momentum, Position, Scalar, Velocity
from physzoo.system.system import System

FREE, BALL, SLIDE, HINGE = range(4)  # MuJoCo's kinds of joint
TARGETS = {"target", "setpoint", "desired", "des", "reference", "ref", "goal"}
SPEEDS = {"velocity", "vel", "speed", "rate"}
EFFORTS = {"effort", "torque", "tau", "force", "current"}
FILLERS = TARGETS | SPEEDS | EFFORTS | {"joint", "position", "pos", "angle", "q", "u", "motor"}
FILLERS |= {"actuator", "drive", "ctrl", "cmd", "command"}
BANDWIDTH = 30.0  # rad/s, of a servo whose gains are not given; the prior around it is wide


class Columns(NamedTuple):
    """The system's column for each entry of MuJoCo's vectors."""

    qpos: list[int]
    qvel: list[int]
    act: list[int]  # none, if the system does not declare them
    ctrl: list[int]  # the input's place, or -1 for an actuator that none drives


def fitted_to(spec: Spec, system: System, gains: Sequence[float] | None) -> dict[str, str]:
    """Edit an `explicit` description for `system`. Return a sentence on what was assumed of its
    "joints" and "servos", if anything was."""
    notes, model = {}, compiled_model(spec)
    columns = _joint_columns(model, system)
    if locked := [name for name in joint_names(model) if name not in columns]:
        for name in locked:
            spec.delete(spec.joint(name))
        _keep_apart(spec, model, compiled_model(spec))
        listed = ", ".join(map(repr, locked))
        notes["joints"] = f"The system has no channel for the joints {listed}, so they are locked."
    for key in list(spec.keys):  # poses of joints and actuators that may have changed
        if locked or len(system.inputs) > model.nu:
            spec.delete(key)
    for name, joint in _undriven(compiled_model(spec), system).items():
        added = spec.add_actuator(name=name, target=joint)
        added.trntype = type(added.trntype)(0)
        added.set_to_motor()
    if servos := _made_servos(spec, system, gains):
        listed = ", ".join(map(repr, servos[:3])) + ", ..." * (len(servos) > 3)
        notes["servos"] = (
            f"By their names, the inputs {listed} are the targets of servos. If you know their "
            "gains, give gains=."
        )
    return notes


def layout_of(model: Any, system: System) -> Columns:
    """For a description that was `fitted_to` the system."""
    columns = _joint_columns(model, system)
    qpos, qvel = ([c for name in joint_names(model) for c in columns[name][k]] for k in (0, 1))
    rest = [c for c in system.indices(Scalar) if c not in qpos + qvel]
    names = actuator_states(model)
    if set(names) <= set(system.names):
        act = [system.index(name) for name in names]
    else:
        act = rest if len(rest) == len(names) else []
    return Columns(qpos, qvel, act, _controls(model, system))


def _keep_apart(spec: Spec, before: Any, after: Any) -> None:
    """MuJoCo lets a body touch its parent only if that is fixed. One that we lock must not be."""
    parents = before.body_weldid[before.body_parentid[before.body_weldid]]
    for body in np.flatnonzero((after.body_weldid > 0) & (parents > 0)):
        for parent in np.flatnonzero(
            (before.body_weldid == parents[body]) & (after.body_weldid == 0)
        ):
            spec.add_exclude(bodyname1=after.body(parent).name, bodyname2=after.body(body).name)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", name.lower())


def _by_name(names: Sequence[str], known: Sequence[str]) -> dict[str, int]:
    """Return the place in `known` of each name that is there, but for case and filler words."""

    def key(name: str) -> list[str]:
        return [word for word in _words(name) if word not in FILLERS]

    found = {name: known.index(name) for name in names if name in known}
    for name in (name for name in names if name not in found):
        for spelled in (_words, key):
            places = [i for i, other in enumerate(known) if spelled(other) == spelled(name)]
            # A bare number is no name: q1 need not be joint1.
            is_named = spelled is _words or any(word.isalpha() for word in key(name))
            if is_named and len(places) == 1 and places[0] not in found.values():
                found.setdefault(name, places[0])
    return found


def _joint_columns(model: Any, system: System) -> dict[str, tuple[list[int], list[int]]]:
    """Return the columns of the coordinates and velocities of each joint that has channels."""
    if system.indices(Momentum):
        raise PhyszooError("A description moves by velocities. Declare those, not momenta.")
    names, kinds = joint_names(model), model.jnt_type.tolist()
    single = [name for name, kind in zip(names, kinds) if kind in (SLIDE, HINGE)]
    pairs, bodies = dict(zip(*system.pairs(Velocity))), list(system.bodies)
    channels = [system.names[column] for column in pairs]
    named = {single[i]: system.index(name) for name, i in _by_name(channels, single).items()}
    if not named and len(pairs) + 3 * len(bodies) != model.nv <= system.size - model.nq:
        qpos = np.split(np.arange(model.nq), model.jnt_qposadr[1:])
        qvel = np.split(model.nq + np.arange(model.nv), model.jnt_dofadr[1:])
        return {name: (q.tolist(), v.tolist()) for name, q, v in zip(names, qpos, qvel)}
    left, found = [column for column in pairs if column not in named.values()], {}
    for name, kind in zip(names, kinds):
        if name in named:
            found[name] = [named[name]], [pairs[named[name]]]
        elif kind in (SLIDE, HINGE) and left and not named:
            found[name] = left[:1], [pairs[left.pop(0)]]
        elif kind in (FREE, BALL) and bodies:
            places = [c for c in left if isinstance(system.columns[c], Position)]
            places = places[: 3 * (kind == FREE)]
            if len(places) < 3 * (kind == FREE):
                raise PhyszooError(
                    f"The free joint {name!r} needs three positions with velocities."
                )
            left, (turn, spin) = [c for c in left if c not in places], bodies.pop(0)
            rates = [*map(pairs.__getitem__, places), *range(spin, spin + 3)]
            found[name] = [*places, *range(turn, turn + 4)], rates
        if kind == SLIDE and name in found and isinstance(system.columns[found[name][0][0]], Angle):
            raise PhyszooError(
                f"{system.names[found[name][0][0]]!r} is an Angle, and its joint {name!r} is a "
                "slide. Name the channels after the joints, or list them in the same order."
            )
    lone = [i for i in system.indices(Position, Angle) if i not in pairs]
    if lone:
        raise PhyszooError(
            f"{system.names[lone[0]]!r} needs a Velocity. Declare it, even if it is not measured."
        )
    if named and left:
        raise unknown("joint", system.names[left[0]], names)
    if left or bodies or not found or not (named or set(single) <= set(found)):
        raise PhyszooError(
            f"The description's joints are {', '.join(names) or 'none'}, and the system's "
            f"channels are {', '.join(system.names)}. Name the channels after the joints, or give "
            "each joint its own, in that order."
        )
    return found


def _controls(model: Any, system: System) -> list[int]:
    """An input may bear the name of an actuator, of its joint, or of that joint's channel."""
    names, inputs = control_names(model), system.input_names
    found = _by_name(inputs, names)
    for aliases in _driven_joints(model, system):
        more = _by_name([name for name in inputs if name not in found], aliases)
        found |= {name: place for name, place in more.items() if place not in found.values()}
    if not found and len(inputs) == len(names):
        return list(range(len(names)))
    places = {place: inputs.index(name) for name, place in found.items()}
    return [places.get(place, -1) for place in range(len(names))]


def _driven_joints(model: Any, system: System) -> tuple[list[str], list[str]]:
    """Return the joint that each entry of `ctrl` drives, if it drives one; and its channel."""
    names, columns = joint_names(model), _joint_columns(model, system)
    owners = np.repeat(np.arange(model.nactuator), model.actuator_ctrlnum)
    joints = [
        names[model.actuator_trnid[i, 0]] if model.actuator_trntype[i] < 2 else "" for i in owners
    ]
    return joints, [joint and system.names[columns[joint][0][0]] for joint in joints]


def _undriven(model: Any, system: System) -> dict[str, str]:
    """Return the joint of each input that has no actuator."""
    driving = _controls(model, system)
    inputs = [name for place, name in enumerate(system.input_names) if place not in driving]
    columns = _joint_columns(model, system)
    single = [name for name in joint_names(model) if len(columns[name][1]) == 1]
    channels = [system.names[columns[name][0][0]] for name in single]
    found = _by_name(inputs, channels) | _by_name(inputs, single)
    if not (found or model.nu) and len(inputs) == len(single):
        return dict(zip(inputs, single))
    for name in (name for name in inputs if name not in found):
        raise unknown("actuator or joint for the input", name, [*control_names(model), *single])
    return {name: single[place] for name, place in found.items()}


def _made_servos(spec: Spec, system: System, gains: Sequence[float] | None) -> list[str]:
    """Turn a plain motor into a servo if its input is named as a target, or `gains` are given.

    Return the inputs that were taken so by their names alone.
    """
    import mujoco

    model, found = compiled_model(spec), []
    places = _controls(model, system)
    for actuator in spec.actuators:
        place = places[model.actuator_ctrladr[actuator.id]]
        kinds = actuator.trntype, actuator.gaintype, actuator.biastype, actuator.dyntype
        if place < 0 or any(map(int, kinds)):
            continue
        words = set(_words(system.input_names[place]))
        if gains is None and (not words & TARGETS or words & EFFORTS):
            continue
        inertia = model.dof_M0[model.jnt_dofadr[model.actuator_trnid[actuator.id, 0]]]
        stiffness, damping = gains or (inertia * BANDWIDTH**2, inertia * BANDWIDTH * 1.4)
        if model.actuator_ctrllimited[model.actuator_ctrladr[actuator.id]]:
            actuator.forcerange = np.sort(
                actuator.ctrlrange * actuator.gear[0] * actuator.gainprm[0]
            )
            actuator.forcelimited = mujoco.mjtLimited.mjLIMITED_TRUE
        actuator.ctrlrange, actuator.ctrllimited = [0, 0], mujoco.mjtLimited.mjLIMITED_FALSE
        actuator.gear[0] = 1
        if words & SPEEDS:
            actuator.set_to_velocity(kv=damping)
        else:
            actuator.set_to_position(kp=stiffness, kv=damping)
        if spec.option.integrator == mujoco.mjtIntegrator.mjINT_EULER:  # which a damper unsettles
            spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        found += [system.input_names[place]] * (gains is None)
    return found
