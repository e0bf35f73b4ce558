"""Reads a robot description, MJCF or URDF, into MuJoCo's editable form."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from physzoo.errors import PhyszooError
from physzoo.io.files import expanded
from physzoo.io.storage import check_size
from physzoo.models.rigid.inertias import rotation

Spec = Any  # a mujoco.MjSpec
Source = str | Path | dict[str, str]  # a path, XML text, or what `standalone` returns

MAX_BYTES = 2**25
MAX_DOFS = 256
MESH_SUFFIXES = (".stl", ".obj", ".msh")  # that MuJoCo reads
NAMED = {
    "bodies": "body",
    "joints": "joint",
    "geoms": "geom",
    "tendons": "tendon",
    "pairs": "pair",
    "actuators": "input",
}


def is_text(source: object) -> bool:
    return isinstance(source, str) and source.lstrip("\ufeff \t\r\n").startswith("<")


def read_description(source: Source) -> Spec:
    """Return it with its meshes found. Those that are only drawn may be missing."""
    import mujoco

    if isinstance(source, dict):
        source = source["xml"]
        if not is_text(source) or re.search(r"<include|\sfile\w*\s*=", source):
            raise PhyszooError("A saved description must be XML that names no file.")
    if not isinstance(source, str | Path):
        raise PhyszooError(f"mjcf must be a path or XML text, not {type(source).__name__}.")
    if is_text(source):
        name, folder, text = "the description", Path(), str(source).lstrip("\ufeff \t\r\n")
        check_size(name, len(text), MAX_BYTES)
    else:
        path = expanded(source)
        if not path.is_file():
            raise PhyszooError(f"MuJoCo cannot read {path}: there is no such file.")
        check_size(path, path.stat().st_size, MAX_BYTES)
        name, folder, text = str(path), path.parent, path.read_text("utf-8-sig", "replace")
    if "<xacro:" in text:
        raise PhyszooError(f"{name} holds xacro macros. Expand them first, with the xacro command.")
    with _explained(name):
        # Includes lie beside the file, which MuJoCo opens only under this ending.
        is_file = name.endswith(".xml") and "<robot" not in text
        spec = mujoco.MjSpec.from_file(name) if is_file else mujoco.MjSpec.from_string(text)
    spec.comment = name  # for messages
    _find_files(spec, folder.resolve())
    if "<robot" in text:  # a fixed base becomes part of the world, which its next link would hit
        spec.compiler.balanceinertia = True  # a rough inertia is only where a fit starts
        compiled_model(spec)
        for link in spec.worldbody.bodies if spec.worldbody.geoms else ():
            if link.joints and link.joints[0].type != mujoco.mjtJoint.mjJNT_FREE:
                spec.add_exclude(bodyname1="world", bodyname2=link.name)
    return spec


def compiled_model(spec: Spec) -> Any:
    """Return the `mujoco.MjModel`."""
    with _explained(spec.comment or "the description"):
        model = spec.compile()
    if model.nv > MAX_DOFS:
        raise PhyszooError(f"The description has {model.nv} degrees of freedom, over {MAX_DOFS}.")
    return model


def explicit(spec: Spec) -> Spec:
    """Return it with a name for each element, and with a number wherever MuJoCo would derive one
    from the masses. One value can then be changed alone."""
    import mujoco

    model = compiled_model(spec)
    if spec.compiler.alignfree or any(joint.align == 1 for joint in spec.joints):
        spec = mujoco.MjSpec.from_string(spec.to_xml())  # in the frames that it was given
        model = compiled_model(spec)
    for kind, word in NAMED.items():
        for element in (each for each in getattr(spec, kind) if not each.name):
            element.name = f"{word}{element.id}"
    spec.compiler.settotalmass, spec.compiler.fusestatic = -1, False
    spec.compiler.inertiafromgeom = mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_AUTO
    for body in spec.bodies[1:]:
        own = model.body(body.id)
        set_inertial(body, own.mass[0], own.ipos, own.iquat, own.inertia)
    for joint in (joint for joint in spec.joints if joint.springdamper.any()):
        own, joint.springdamper = model.joint(joint.id), [0, 0]
        joint.stiffness[0], joint.damping[0] = own.stiffness[0], own.damping[0]
    for actuator in spec.actuators:
        actuator.biasprm = model.actuator_biasprm[actuator.id]
        actuator.lengthrange = model.actuator_lengthrange[model.actuator_outadr[actuator.id]]
    return spec


def set_inertial(body: Any, mass: float, center: Any, axes: Any, moments: Any) -> None:
    body.explicitinertial, body.fullinertia = True, [np.nan, 0, 0, 0, 0, 0]
    body.mass, body.ipos, body.iquat, body.inertia = mass, center, axes, moments
    body.ialt.type = type(body.ialt.type)(0)  # the axes are a quaternion


def standalone(spec: Spec) -> dict[str, str]:
    """Return an `explicit` description as text that needs no file, less what is only drawn."""
    import mujoco
    from scipy.spatial import ConvexHull

    spec = spec.copy()
    for element in (*spec.sensors, *spec.skins):
        spec.delete(element)
    spec.discard_visual()
    model = compiled_model(spec)
    exact = {geom.meshname for geom in spec.geoms if geom.type == mujoco.mjtGeom.mjGEOM_SDF}
    for mesh in (mesh for mesh in spec.meshes if mesh.file):
        own = model.mesh(mesh.name)
        points = model.mesh_vert[own.vertadr[0] :][: own.vertnum[0]]
        points = points @ rotation(model.mesh_quat[own.id]).T + model.mesh_pos[own.id]
        if mesh.name in exact:
            mesh.userface = model.mesh_face[own.faceadr[0] :][: own.facenum[0]].ravel()
        else:  # only its hull touches anything
            points = points[ConvexHull(points, qhull_options="QJ").vertices]
        mesh.file, mesh.content_type, mesh.uservert = "", "", points.ravel()
        mesh.scale, mesh.refpos, mesh.refquat = [1, 1, 1], [0, 0, 0], [1, 0, 0, 0]
    for field in (field for field in spec.hfields if field.file):
        heights = model.hfield(field.name).data
        field.file, field.content_type, field.userdata = "", "", heights.ravel()
        field.nrow, field.ncol = heights.shape
    spec.meshdir = spec.texturedir = ""
    return {"xml": as_text(spec)}


def as_text(spec: Spec) -> str:
    """Return MJCF with every digit of every number."""
    spec.comment, spec.compiler.savecompiled = "", False
    with _explained("the description"):
        return str(spec.to_xml())


def can_touch(spec: Spec, geom: Any) -> bool:
    is_paired = any(geom.name in (pair.geomname1, pair.geomname2) for pair in spec.pairs)
    return bool(geom.contype or geom.conaffinity or is_paired)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    import mujoco

    try:
        with warnings.catch_warnings(action="ignore"):  # of attributes that MuJoCo will drop
            yield
    except (ValueError, mujoco.FatalError) as error:
        raise PhyszooError(f"MuJoCo cannot read {name}: {str(error).strip()}") from error


def _find_files(spec: Spec, folder: Path) -> None:
    """Give each asset its full path. One that is missing goes, if nothing depends on it."""
    for mesh in [mesh for mesh in spec.meshes if mesh.file]:
        found = _found(mesh.file, folder / spec.meshdir)
        if found and found.suffix.lower() in MESH_SUFFIXES:
            mesh.file = str(found)
            continue
        for geom in [geom for geom in spec.geoms if geom.meshname == mesh.name]:
            has_mass = geom.density and geom.mass != 0 and geom.parent.name != "world"
            if can_touch(spec, geom) or (has_mass and not geom.parent.explicitinertial):
                problem = "is no STL, OBJ or MSH file" if found else f"is not found from {folder}"
                raise PhyszooError(
                    f"{spec.comment}: the mesh {mesh.file!r} {problem}, and the body "
                    f"{geom.parent.name!r} needs it for its contacts or its mass. Put it there, "
                    "or give that body a box or a capsule in its place."
                )
            spec.delete(geom)
        spec.delete(mesh)
    for field in (field for field in spec.hfields if field.file):
        field.file = str(_found(field.file, folder / spec.meshdir) or field.file)
    for texture in [texture for texture in spec.textures if texture.file]:
        if found := _found(texture.file, folder / spec.texturedir):
            texture.file = str(found)
            continue
        for material in spec.materials:
            material.textures = [name * (name != texture.name) for name in material.textures]
        spec.delete(texture)
    spec.strippath = False


def _found(file: str, folder: Path) -> Path | None:
    """A ROS package's folder is one of those around the description."""
    scheme, _, path = file.rpartition("://")
    places = [folder / path]
    if scheme == "package":
        within = path.partition("/")[2]
        places = [base / part for base in (folder, *folder.parents) for part in (path, within)]
    return next((p.resolve() for p in (*places, folder / Path(path).name) if p.is_file()), None)
