"""Soft contacts for `diffsim`: bodies on fixed planes, and joints at their limits.

    v' minimises  (v' - free)ᵀ M (v' - free) + Σ firmness · min(0, J v' - wanted)²

There is a row J for each limit and for each edge of a friction pyramid, and `wanted` is the pull of
a damped spring out of the overlap. This is MuJoCo's law. Bodies do not collide with each other.
Todorov, "Convex and analytically-invertible dynamics with contacts and constraints" (2014).
"""

from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.linalg import cross

from physzoo.errors import PhyszooError
from physzoo.models.basis import solve_positive
from physzoo.models.mechanism import Frame

ITERATIONS = 4  # of Newton's method, each of which guesses anew which rows push
MAX_POINTS = 256
EDGES = ((1.0, 0.0), (-1.0, 0.0), (0.0, 1.0), (0.0, -1.0))  # of a pyramid, along the plane


class Contacts(nn.Module):
    """`found` is from `read_contacts`. Friction, and each body's and limit's give, are learned."""

    offset: Tensor  # (points, 3) in its body
    radius: Tensor
    plane: Tensor  # (points, 3, 3): the normal, and two directions along it
    level: Tensor  # the plane's, along its normal
    friction: Tensor
    stops: Tensor  # (limits, joints): 1 for a lower limit and -1 for an upper one
    bound: Tensor
    softness: Tensor  # (points + limits, 6): see `_softness`

    def __init__(self, found: dict[str, Any], bodies: int, joints: int, learned: bool) -> None:
        super().__init__()
        points, limits = found["points"], found["limits"]
        self.bodies = [point["body"] for point in points]
        self.owners = self.bodies + [bodies + limit["joint"] for limit in limits]
        shapes = {"offset": (3,), "radius": (), "plane": (3, 3), "level": (), "friction": ()}
        values = {
            key: torch.tensor([point[key] for point in points]).reshape(len(points), *shape)
            for key, shape in shapes.items()
        }
        sides = torch.tensor([limit["side"] for limit in limits])[:, None]
        values["stops"] = sides * torch.eye(joints)[[limit["joint"] for limit in limits]]
        values["bound"] = torch.tensor([limit["bound"] for limit in limits])
        values["softness"] = torch.tensor([row["softness"] for row in points + limits]).view(-1, 6)
        for name, value in values.items():
            self.register_buffer(name, value, persistent=False)
        self.log_grip = nn.Parameter(torch.zeros(1), learned)
        self.log_give = nn.Parameter(torch.zeros(bodies + joints), learned)

    def forward(
        self, frames: list[Frame], q: Tensor, v: Tensor, mass: Tensor, force: Tensor
    ) -> Tensor:
        """The forces (batch, joints) that contacts add to the smooth `force`."""
        points, grip = len(self.bodies), self.friction * self.log_grip.exp()
        depths, motions = self._touches(frames, q)
        depths = torch.cat([depths, self.bound - q @ self.stops.T], 1)
        by_speed, by_depth, give, least, most, width = self.softness.T
        reach = (depths / width).clamp(0, 1)
        rise = torch.where(reach < 0.5, 2 * reach * reach, 1 - 2 * (1 - reach).square())
        hardness = least + (most - least) * rise
        spread = torch.cat([2 * grip**2 * (1 + grip**2), torch.ones_like(self.bound)])
        give = give * spread * self.log_give[self.owners].exp()
        firmness = torch.where(depths > 0, hardness / (1 - hardness) / give, 0)
        lift = by_depth * hardness * depths

        along = grip[:, None, None] * q.new_tensor(EDGES)
        edges = torch.cat([torch.ones_like(along[..., :1]), along], 2)  # (points, 4, 3)

        def rows(rates: Tensor) -> tuple[Tensor, Tensor]:
            return (edges @ (motions @ rates[:, None, :, None]))[..., 0], rates @ self.stops.T

        sliding, closing = rows(v)
        wanted = lift[:, :points, None] - by_speed[:points, None] * sliding
        stopping = lift[:, points:] - by_speed[points:] * closing
        pushes, holds = firmness[:, :points, None].expand_as(wanted), firmness[:, points:]
        for _ in range(ITERATIONS):
            blocks = edges.mT @ (pushes[..., None] * edges) @ motions
            stiff = motions.flatten(1, 2).mT @ blocks.flatten(1, 2)
            stiff = stiff + torch.diag_embed(holds @ self.stops.square())
            aims = ((pushes * wanted)[:, :, None] @ edges).flatten(1)
            pull = (aims[:, None] @ motions.flatten(1, 2))[:, 0] + (holds * stopping) @ self.stops
            acceleration = solve_positive(mass + stiff, force + pull)
            sliding, closing = rows(acceleration)
            pushes = torch.where(sliding < wanted, firmness[:, :points, None], 0)
            holds = torch.where(closing < stopping, firmness[:, points:], 0)
        return (mass @ acceleration[..., None])[..., 0] - force

    def _touches(self, frames: list[Frame], q: Tensor) -> tuple[Tensor, Tensor]:
        """Each point's depth (batch, points), and its motion by the joints in its plane's axes."""
        rotation, position, axes = (
            torch.stack([frame[part] for frame in frames], 1)[:, self.bodies] for part in range(3)
        )
        center, normal = position + (rotation @ self.offset[..., None])[..., 0], self.plane[:, 0]
        depths = self.level + self.radius - (center * normal).sum(2)
        place = center - (self.radius - depths / 2)[..., None] * normal
        turning, moving = axes.unbind(3)
        moving = moving + cross(turning, place[:, :, None].expand_as(turning))
        return depths, self.plane @ moving.mT


def read_contacts(model: Any) -> dict[str, Any]:
    """The points of a `mujoco.MjModel` that can touch a fixed plane, and its limits, as JSON."""
    import mujoco

    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    geoms = [model.geom(index) for index in range(model.ngeom)]
    planes = [geom for geom in geoms if geom.type[0] == mujoco.mjtGeom.mjGEOM_PLANE]
    points = []
    for plane, geom in product(planes, geoms):
        body = int(geom.bodyid[0])
        can_touch = (plane.contype & geom.conaffinity | geom.contype & plane.conaffinity).any()
        if not (can_touch and model.body_weldid[body]):
            continue
        axes = np.roll(data.geom_xmat[plane.id].reshape(3, 3).T, 1, 0)
        slips = max(plane.condim[0], geom.condim[0]) == 1
        softness = (plane.solref + geom.solref) / 2, (plane.solimp + geom.solimp) / 2
        shared = {
            "body": body - 1,
            "plane": axes.tolist(),
            "level": float(axes[0] @ data.geom_xpos[plane.id]),
            "friction": float(max(not slips and max(plane.friction[0], geom.friction[0]), 1e-3)),
            "softness": _softness(model, *softness, model.body_invweight0[body, 0]),
        }
        offsets, radius = _corners(geom, mujoco)
        for offset in offsets:
            mujoco.mju_rotVecQuat(turned := np.zeros(3), offset, geom.quat)
            points.append(shared | {"offset": (geom.pos + turned).tolist(), "radius": radius})
    if len(points) > MAX_POINTS:
        raise PhyszooError(f"contacts takes at most {MAX_POINTS} points, not {len(points)}.")
    limits = [
        {
            "joint": int(joint),
            "side": side,
            "bound": side * float(bound),
            "softness": _softness(
                model, model.jnt_solref[joint], model.jnt_solimp[joint], model.dof_invweight0[joint]
            ),
        }
        for joint in np.flatnonzero(model.jnt_limited)
        for side, bound in zip((1.0, -1.0), model.jnt_range[joint])
    ]
    return {"points": points, "limits": limits}


def _corners(geom: Any, mujoco: Any) -> tuple[np.ndarray, float]:
    """The centres (count, 3) and the radius of the spheres by which a shape touches a plane."""
    kind, kinds = geom.type[0], mujoco.mjtGeom
    if kind == kinds.mjGEOM_SPHERE:
        return np.zeros((1, 3)), float(geom.size[0])
    if kind == kinds.mjGEOM_CAPSULE:
        return np.outer([-1, 1], [0, 0, geom.size[1]]), float(geom.size[0])
    if kind == kinds.mjGEOM_BOX:
        return np.array(list(product((-1, 1), repeat=3))) * geom.size, 0.0
    raise PhyszooError(
        f"contacts takes spheres, capsules and boxes, and geom {geom.name or geom.id!r} is none of "
        'them. Replace it, or give it contype="0" conaffinity="0".'
    )


def _softness(model: Any, solref: np.ndarray, solimp: np.ndarray, give: float) -> list[float]:
    """The spring's damping and stiffness; 1 / mass; the hardness at no depth and at `width`."""
    least, most = solimp[:2].clip(1e-4, 1 - 1e-4)
    if solref[0] > 0:
        time = max(solref[0], 2 * model.opt.timestep)
        spring = 2 / (most * time), 1 / (most * time * solref[1]) ** 2
    else:
        spring = -solref[1] / most, -solref[0] / most**2
    return [float(n) for n in (*spring, max(give, 1e-15), least, most, max(solimp[2], 1e-15))]
