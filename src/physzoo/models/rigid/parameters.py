"""The physical parameters of a description, as weights that are zero there and of order one.

A positive value v becomes v exp(spread · weight). One that the description leaves at zero becomes
unit · max(weight, 0), where the unit comes from the data. So nothing is ever negative.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from physzoo.models.described import WeightKinds
from physzoo.models.rigid.description import Spec, can_touch, compiled_model, set_inertial
from physzoo.models.rigid.inertias import Inertials, inertials_of, moved, sizes
from physzoo.models.rigid.matching import FREE

# Deviations of the prior, in the logarithm of a value.
ROUGH = 0.5  # masses, springs and gears: a drawing is seldom off by more than twice
GUESSED = 1.0  # friction and softness, which are seldom measured at all
SET = 0.15  # the gains of a servo, which its user has set; only the motor's constant is in doubt
MEASURED = 0.02  # the sizes of shapes
SHIFT = 0.15  # of a body's size: the deviation of its centre of mass
UPPER = np.triu_indices(3)
INERTIAL = ["mass", "center_x", "center_y", "center_z"]
INERTIAL += list(f"inertia_{'xyz'[a]}{'xyz'[b]}" for a, b in zip(*UPPER))
LOSSES = ("damping", "frictionloss", "armature")


class Parameter(NamedTuple):
    name: str
    value: float  # in the description
    spread: float  # of its logarithm; for a value of zero, its own
    assign: Callable[[float], None]
    is_detail: bool = False  # whether it is fitted only once the others have not been enough
    dof: int = -1  # whose typical force gives its unit, if the description leaves it at zero
    is_switch: bool = False  # whether it is 0 or 1


class Parameters:
    """Those of an `explicit` description, which `assign` edits in place.

    The first weights are ten for each body that moves and has mass.
    """

    def __init__(self, spec: Spec, has_guessed_gains: bool = False) -> None:
        model = compiled_model(spec)
        is_heavy = (model.body_weldid[1:] > 0) & (model.body_mass[1:] > 0)
        self.bodies = [body for body, chosen in zip(spec.bodies[1:], is_heavy) if chosen]
        mass, center, root = (part[is_heavy] for part in inertials_of(model))
        axes, lengths, _ = torch.linalg.svd(root)
        # A symmetric root, so that symmetric offsets reach every inertia.
        self.inertials = Inertials(mass, center, axes * lengths[:, None] @ axes.mT)
        self.lengths = SHIFT * sizes(self.inertials)
        self.others = [
            *_of_joints(spec, model),
            *_of_actuators(spec, has_guessed_gains),
            *_of_surroundings(spec.option),
        ]
        smooth = len(self.others)
        self.others += _of_contacts(spec, model)
        self.first = len(INERTIAL) * len(self.bodies)
        self.names = [f"{body.name}.{part}" for body in self.bodies for part in INERTIAL]
        self.names += [parameter.name for parameter in self.others]
        places, inertial = np.arange(len(self.names)), np.zeros(self.first, bool)
        self.kinds = WeightKinds(
            np.r_[places[: self.first] % len(INERTIAL), [p.is_detail for p in self.others]] > 0,
            np.r_[inertial, [not each.value for each in self.others]] > 0,
            np.r_[inertial, [each.is_switch for each in self.others]] > 0,
            places >= self.first + smooth,
        )
        self._assigned = np.full(len(self.names), np.nan)
        self._given, self._spreads = np.array([each[1:3] for each in self.others]).reshape(-1, 2).T

    def units(self, force: np.ndarray, speed: np.ndarray, acceleration: np.ndarray) -> np.ndarray:
        """Return the unit of each weight, from the typical values of each degree of freedom."""
        sizes = dict(zip(LOSSES, (force / speed, force, force / acceleration)))
        own = [
            0.3 * sizes[each.name.rpartition(".")[2]][each.dof] if each.dof >= 0 else each.spread
            for each in self.others
        ]
        return np.r_[np.ones(self.first), own]

    def values(self, weights: np.ndarray, units: np.ndarray) -> np.ndarray:
        """Return them in the order of `names`."""
        own = torch.tensor(weights[: self.first]).view(-1, len(INERTIAL))
        root = own.new_zeros(len(own), 3, 3)
        root[:, UPPER[0], UPPER[1]] = root[:, UPPER[1], UPPER[0]] = own[:, 4:]
        offsets = Inertials(ROUGH * own[:, 0], own[:, 1:4], 3 * root)
        mass, center, inertia = moved(self.inertials, offsets, self.lengths)
        inertial = torch.cat([mass[:, None], center, inertia[:, UPPER[0], UPPER[1]]], 1)
        rest, units = weights[self.first :], units[self.first :]
        rest = np.where(
            self._given, self._given * np.exp(self._spreads * rest), units * rest.clip(min=0)
        )
        return np.r_[inertial.numpy().ravel(), rest]

    def assign(self, values: np.ndarray) -> None:
        import mujoco

        is_new, self._assigned = values != self._assigned, values
        own = values[: self.first].reshape(-1, len(INERTIAL))
        for place in np.flatnonzero(is_new[: self.first].reshape(own.shape).any(1)):
            inertia, turn = np.zeros((3, 3)), np.zeros(4)
            inertia[UPPER] = own[place, 4:]
            moments, axes = np.linalg.eigh(inertia, "U")
            moments += 1e-10 * moments[-1] + 1e-15  # rounding must not break a triangle inequality
            mujoco.mju_mat2Quat(turn, (axes * [np.linalg.det(axes), 1, 1]).ravel())
            set_inertial(self.bodies[place], own[place, 0], own[place, 1:4], turn, moments)
        for place in np.flatnonzero(is_new[self.first :]):
            self.others[place].assign(float(values[self.first + place]))


def _attribute(element: Any, name: str, spread: float, dof: int = -1) -> Iterator[Parameter]:
    """MuJoCo keeps some as polynomials, of which this is the first term."""
    given = np.array(getattr(element, name))

    def assign(value: float) -> None:
        setattr(element, name, [value, *given[1:]] if given.ndim else value)

    if given.flat[0] > 0 or dof >= 0:
        yield Parameter(f"{element.name}.{name}", given.flat[0], spread, assign, dof=dof)


def _scaled(name: str, spread: float, views: list[np.ndarray], detail: bool = False) -> Parameter:
    """One factor on these parts of the description. The value is the size of their first number."""
    given = [view.copy() for view in views]
    value = next(abs(float(number)) for view in given for number in view if number)

    def assign(new: float) -> None:
        for view, before in zip(views, given):
            view[:] = before * (new / value)

    return Parameter(name, value, spread, assign, detail)


def _of_joints(spec: Spec, model: Any) -> Iterator[Parameter]:
    for joint in spec.joints:
        dof = -1 if joint.type == FREE else int(model.jnt_dofadr[joint.id])
        yield from _attribute(joint, "stiffness", ROUGH)
        for name in LOSSES:
            yield from _attribute(joint, name, GUESSED, dof)
    for tendon in spec.tendons:
        for name in ("stiffness", *LOSSES):
            yield from _attribute(tendon, name, GUESSED)
    joints = [joint for joint in spec.joints if joint.type != FREE]
    yield from _softness("friction", [], [joint.solimp_friction for joint in joints])
    limited = [joint for joint in joints if model.jnt_limited[joint.id]]
    yield from _softness("limit", [joint.solref_limit for joint in limited], [])


def _of_actuators(spec: Spec, has_guessed_gains: bool) -> Iterator[Parameter]:
    import mujoco

    lags = mujoco.mjtDyn.mjDYN_FILTER, mujoco.mjtDyn.mjDYN_FILTEREXACT
    for actuator in spec.actuators:
        name, gain, bias = actuator.name, actuator.gainprm, actuator.biasprm
        is_servo = actuator.biastype == mujoco.mjtBias.mjBIAS_AFFINE
        spread = GUESSED if has_guessed_gains else SET
        if actuator.gear.any():
            yield _scaled(f"{name}.gear", ROUGH, [actuator.gear])
        if is_servo and bias[1] < 0 < gain[0]:
            yield _scaled(f"{name}.kp", spread, [gain[:1], bias[1:2]])
        if is_servo and bias[2] < 0:
            parts = [gain[:1], bias[2:3]] if bias[1] == 0 < gain[0] else [bias[2:3]]
            yield _scaled(f"{name}.kv", spread, parts)
        if actuator.dyntype in lags and actuator.dynprm[0] > 0:
            yield _scaled(f"{name}.lag", GUESSED, [actuator.dynprm[:1]], True)


def _above(ground: Any, peers: list[Any], assign: Callable[[float], None], value: float) -> None:
    assign(value)
    ground.friction = np.min([geom.friction for geom in peers], 0)


def _of_contacts(spec: Spec, model: Any) -> Iterator[Parameter]:
    """A contact has the larger friction of its two shapes, and the smaller could never be found.
    So each moving shape takes that of its contact with the ground, and the ground their least."""
    import mujoco

    geoms = [geom for geom in spec.geoms if can_touch(spec, geom)]
    if len(geoms) < 2:
        return
    moving = [geom for geom in geoms if model.body_weldid[model.geom_bodyid[geom.id]]]
    fixed = [geom for geom in geoms if geom not in moving]
    ground: Any = min(fixed, key=lambda geom: geom.friction[0], default=None)
    peers = [geom for geom in moving if ground and geom.priority == ground.priority]
    for geom in peers:
        geom.friction = np.maximum(geom.friction, ground.friction)
    rough = [e for e in (*geoms, *spec.pairs) if e.friction[0] > 0 and not (peers and e is ground)]
    for each in rough:
        own = _scaled(f"{each.name}.friction", ROUGH, [each.friction])
        yield own._replace(assign=partial(_above, ground, peers, own.assign)) if peers else own
    solids = range(int(mujoco.mjtGeom.mjGEOM_SPHERE), int(mujoco.mjtGeom.mjGEOM_BOX) + 1)
    for geom in (geom for geom in moving if int(geom.type) in solids and geom.size[0] > 0):
        yield from _of_shape(geom, geom.type == mujoco.mjtGeom.mjGEOM_BOX)
    if spec.option.cone == mujoco.mjtCone.mjCONE_PYRAMIDAL:  # whose friction depends on the heading

        def assign(value: float) -> None:
            spec.option.cone = mujoco.mjtCone(int(value > 0.5))

        yield Parameter("contact.elliptic", 0.0, 1.0, assign, True, is_switch=True)
    touching = [*geoms, *spec.pairs]
    yield from _softness("contact", [e.solref for e in touching], [e.solimp for e in touching])


def _of_shape(geom: Any, has_edges: bool) -> Iterator[Parameter]:
    """A real box has rounded edges. That is a smaller box, which touches from a margin."""
    size, margin, now = geom.size.copy(), geom.margin, {"size": geom.size[0], "rounding": 0.0}

    def assign(name: str, value: float) -> None:
        now[name] = value
        radius = min(now["rounding"], 0.9 * size.min()) if has_edges else 0.0
        geom.size, geom.margin = size * (now["size"] / size[0]) - radius, margin + radius

    yield Parameter(f"{geom.name}.size", size[0], MEASURED, partial(assign, "size"), True)
    if has_edges:
        yield Parameter(
            f"{geom.name}.rounding", 0.0, size.min() / 5, partial(assign, "rounding"), True
        )


def _softness(
    kind: str, references: list[np.ndarray], impedances: list[np.ndarray]
) -> Iterator[Parameter]:
    """One factor on each number of `solref` and `solimp`, for all constraints of a kind."""
    usual = [each for each in references if each[0] > 0]
    direct = [each for each in references if each[0] < 0]  # a stiffness and a damping, negated
    for group, names in ((usual, ("time", "damping_ratio")), (direct, ("stiffness", "damping"))):
        for place, name in enumerate(names):
            if views := [each[place : place + 1] for each in group if each[place]]:
                yield _scaled(f"{kind}.{name}", GUESSED, views, True)
    given = [1 - each[:2] for each in impedances]

    def assign(value: float) -> None:
        for each, before in zip(impedances, given):
            each[:2] = 1 - before * value / (1 + before * (value - 1))

    if impedances:
        yield Parameter(f"{kind}.softness", 1.0, 2 * GUESSED, assign, True)
    if references and impedances:
        yield _scaled(f"{kind}.width", GUESSED, [each[2:3] for each in impedances], True)


def _of_surroundings(option: Any) -> Iterator[Parameter]:
    if option.gravity.any():  # which also takes up a clock or a ruler that is slightly off
        yield _scaled("gravity", MEASURED / 2, [option.gravity], True)
    for name in (name for name in ("density", "viscosity") if getattr(option, name) > 0):
        yield Parameter(
            f"fluid.{name}", getattr(option, name), ROUGH, partial(setattr, option, name)
        )
