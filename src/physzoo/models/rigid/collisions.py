"""Reads from a MuJoCo model what can touch what, its limits and its dry friction, as JSON."""

from itertools import combinations, product
from typing import Any

import numpy as np

from physzoo.models.rigid.supported import integrator, is_on, refuse, refuse_unsupported_solver

MAX_POINTS = 256
# Newton's iterations: as many as keep a step small enough to compile, counted in entries of J Jᵀ.
ITERATIONS, WORK = (6, 12), 17_000
POSES = 3  # at which two capsules must be parallel to count as always so
MIXED = ("condim", "priority", "friction", "solmix", "solref", "solimp", "margin")
TOUCHING = """<mujoco><worldbody><geom type="plane" size="0 0 1"/>
<body><joint/><geom size="1"/></body></worldbody></mujoco>"""
APART = "Keep them apart with contype and conaffinity or with <exclude>, or change their shapes."


def read_constraints(model: Any, contacts: bool) -> dict[str, Any] | None:
    """What `Contacts` is built from. Without `contacts` that is only dry friction, if any."""
    pairs, limited = (touching_pairs(model), limited_joints(model)) if contacts else ([], [])
    rubbing = np.flatnonzero(model.dof_frictionloss * is_on(model, "FRICTIONLOSS", "CONSTRAINT"))
    if contacts and model.npair and is_on(model, "CONTACT", "CONSTRAINT"):
        refuse(["explicit contact pairs"], "Choose what touches with contype and conaffinity.")
    if pairs or limited or len(rubbing):
        refuse_unsupported_solver(model, sorted({shape for pair in pairs for shape in pair}))
    elif not contacts:
        return None
    found = [row for pair in pairs for row in _contacts(model, *map(model.geom, pair))]
    if len(found) > MAX_POINTS:
        refuse([f"{len(found)} points of contact, of which at most {MAX_POINTS} are taken"], APART)

    def softness(kind: str, joint: int) -> list[float]:
        solref, solimp = (getattr(model, f"{kind}_{name}")[joint] for name in ("solref", "solimp"))
        return _softness(model, solref, solimp, model.dof_invweight0[joint])

    limits = [
        {
            "joint": joint,
            "side": side,
            "bound": side * float(bound) + float(model.jnt_margin[joint]),
            "softness": softness("jnt", joint),
        }
        for joint in limited
        for side, bound in zip((1.0, -1.0), model.jnt_range[joint])
    ]
    work = len(found) * model.nv**2 * (4 if integrator(model) == "RK4" else 1)
    return {
        "points": [row for row in found if "plane" in row],
        "pairs": [row for row in found if "plane" not in row],
        "limits": limits,
        "dry": [{"joint": joint, "softness": softness("dof", joint)} for joint in rubbing.tolist()],
        "iterations": int(np.clip(WORK // max(work, 1), *ITERATIONS)),
    }


def limited_joints(model: Any) -> list[int]:
    return np.flatnonzero(model.jnt_limited * is_on(model, "LIMIT", "CONSTRAINT")).tolist()


def touching_pairs(model: Any) -> list[tuple[int, int]]:
    """The shapes that MuJoCo tests against each other, the simpler of each pair first."""
    if not is_on(model, "CONTACT", "CONSTRAINT"):
        return []
    pairs, welds = [], model.body_weldid
    for a, b in combinations(np.flatnonzero(model.geom_contype | model.geom_conaffinity), 2):
        types, affinities = model.geom_contype[[a, b]], model.geom_conaffinity[[b, a]]
        first, second = sorted(model.geom_bodyid[[a, b]].tolist())
        own = welds[[first, second]]
        is_hinged = own.all() and (welds[model.body_parentid[own]] == own[::-1]).any()
        if (
            (types & affinities).any()
            and own[0] != own[1]
            and not (is_hinged and is_on(model, "FILTERPARENT"))
            and (first << 16) + second not in model.exclude_signature
        ):
            is_ordered = model.geom_type[a] <= model.geom_type[b]
            pairs.append((int(a), int(b)) if is_ordered else (int(b), int(a)))
    return pairs


def _contacts(model: Any, first: Any, second: Any) -> list[dict[str, Any]]:
    import mujoco

    kinds = [
        mujoco.mjtGeom(g.type[0]).name.removeprefix("mjGEOM_").lower() for g in (first, second)
    ]
    names = " against ".join(f"{k} {g.name or g.id!r}" for k, g in zip(kinds, (first, second)))
    rounded = {"sphere", "capsule"}
    on_plane = kinds[0] == "plane" and not model.body_weldid[first.bodyid[0]]
    if not (kinds[1] in rounded | {"box"} if on_plane else rounded >= {*kinds}):
        refuse(
            [names],
            "contacts takes spheres, capsules and boxes on fixed planes, and spheres and capsules "
            f"on each other. {APART}",
        )
    law = _law(model, first, second, names)
    if on_plane:
        return [law | point for point in _on_plane(model, first, second, kinds[1])]
    if kinds == ["capsule"] * 2 and _stay_parallel(model, first.id, second.id):
        refuse([f"{names}, which always stay parallel"], APART)
    ends = [
        {
            "body": int(geom.bodyid[0]) - 1,
            "offset": geom.pos.tolist(),
            "axis": _turned(geom, [0, 0, geom.size[1] * (kind == "capsule")]).tolist(),
            "radius": float(geom.size[0]),
        }
        for geom, kind in zip((first, second), kinds)
    ]
    return [law | {"body": max(end["body"] for end in ends), "ends": ends}]


def _on_plane(model: Any, plane: Any, geom: Any, kind: str) -> list[dict[str, Any]]:
    """The spheres, of no radius for a box, by which a shape touches a plane."""
    data = _posed(model, model.qpos0)
    normal = data.geom_xmat[plane.id].reshape(3, 3)[:, 2]
    along = np.eye(3)[1 if abs(normal[1]) < 0.5 else 2]
    along = along - normal * (normal @ along)
    along /= np.linalg.norm(along)
    offsets = {
        "sphere": np.zeros((1, 3)),
        "capsule": np.outer([-1, 1], [0, 0, geom.size[1]]),
        "box": np.array(list(product((-1, 1), repeat=3))) * geom.size,
    }[kind]
    shared = {
        "body": int(geom.bodyid[0]) - 1,
        "plane": np.stack([normal, along, np.cross(normal, along)]).tolist(),
        "level": float(normal @ data.geom_xpos[plane.id]),
        "radius": float(geom.size[0]) * (kind != "box"),
        "axis": _turned(geom, [0, 0, kind == "capsule"]).tolist(),
    }
    return [
        shared
        | {
            "offset": (geom.pos + _turned(geom, offset)).tolist(),
            "corner": _turned(geom, offset * (kind == "box")).tolist(),
        }
        for offset in offsets
    ]


def _law(model: Any, first: Any, second: Any, names: str) -> dict[str, Any]:
    """Friction and softness, as MuJoCo itself mixes them when two such shapes are made to touch."""
    import mujoco

    probe = mujoco.MjModel.from_xml_string(TOUCHING)
    for name in (f"geom_{name}" for name in MIXED):
        if hasattr(model, name):  # solmix belongs to the shapes or to the options, by the version
            getattr(probe, name)[:] = getattr(model, name)[[first.id, second.id]]
    for name in ("solmix", "fricmix"):
        if hasattr(model.opt, name):
            setattr(probe.opt, name, getattr(model.opt, name))
    data = _posed(probe, probe.qpos0)
    mujoco.mj_collision(probe, data)
    contact = data.contact[0]
    found = {
        f"condim {contact.dim} for {names}": contact.dim > 3,
        f"a gap for {names}": first.gap[0] or second.gap[0],
    }
    refuse([name for name, present in found.items() if present])
    give = model.body_invweight0[[first.bodyid[0], second.bodyid[0]], 0].sum()
    slips = contact.dim == 1
    give /= 1 if slips else model.opt.impratio
    return {
        "friction": 0.0 if slips else float(contact.friction[0]),
        "margin": float(contact.includemargin),
        "softness": _softness(model, contact.solref, contact.solimp, give),
    }


def _softness(model: Any, solref: np.ndarray, solimp: np.ndarray, give: float) -> list[float]:
    """The spring's damping and stiffness; 1 / mass; the hardness at no depth and at `width`."""
    least, most = solimp[:2].clip(1e-4, 1 - 1e-4)
    found = {
        "a solimp with a midpoint or power of its own": least != most
        and tuple(solimp[3:]) != (0.5, 2),
        "a solimp of no width": least != most and solimp[2] <= 1e-15,
        "a solref of mixed signs": (solref[0] > 0) != (solref[1] > 0),
    }
    refuse([name for name, present in found.items() if present])
    if solref[0] > 0:
        time = max(solref[0], 2 * model.opt.timestep * is_on(model, "REFSAFE"))
        spring = 2 / (most * time), 1 / (most * time * solref[1]) ** 2
    else:
        spring = -solref[1] / most, -solref[0] / most**2
    return [float(n) for n in (*spring, max(give, 1e-15), least, most, max(solimp[2], 1e-15))]


def _stay_parallel(model: Any, a: int, b: int) -> bool:
    poses = np.random.default_rng(0).normal(size=(POSES, model.nq))
    axes = np.array([_posed(model, q).geom_xmat[[a, b], 2::3] for q in poses])
    return bool(np.abs(np.cross(axes[:, 0], axes[:, 1])).max() < 1e-6)


def _posed(model: Any, q: np.ndarray) -> Any:
    import mujoco

    data = mujoco.MjData(model)
    data.qpos[:] = q
    mujoco.mj_kinematics(model, data)
    return data


def _turned(geom: Any, vector: Any) -> np.ndarray:
    """From the shape's own axes to its body's."""
    import mujoco

    mujoco.mju_rotVecQuat(turned := np.zeros(3), np.asarray(vector, float), geom.quat)
    return turned
