"""Soft constraints for `diffsim`: shapes that touch, joints at their limits, and dry friction.

    v' minimises  (v' - free)ᵀ M (v' - free) + Σ firmness · min(0, J v' - wanted)²

There is a row J for each limit and for each edge of a friction pyramid, and `wanted` is the pull of
a damped spring out of the overlap. A joint's dry friction is a row that pulls both ways, up to a
greatest force. This is MuJoCo's law.
Todorov, "Convex and analytically-invertible dynamics with contacts and constraints" (2014).
"""

from typing import Any

import torch
from torch import Tensor, nn

from physzoo.models.rigid.mechanism import Frame
from physzoo.models.rigid.touches import Between, OnPlanes
from physzoo.numerics.matrices import solve_positive

ITERATIONS = 4  # of Newton's method, each of which guesses anew which rows push
FULL_STEPS = 7  # later guesses go half the way: by then, full ones are likely to go in circles
EDGES = ((1.0, 0.0), (-1.0, 0.0), (0.0, 1.0), (0.0, -1.0))  # of a pyramid, along the plane


class Contacts(nn.Module):
    """`found` is from `read_constraints`. Friction and each part's give are learned."""

    friction: Tensor  # (points,)
    margin: Tensor  # (points,): the distance from which a contact acts
    stops: Tensor  # (limits, joints): 1 for a lower limit and -1 for an upper one
    bound: Tensor
    softness: Tensor  # (points + limits, 6): damping, stiffness, give, two hardnesses and a width
    sticking: Tensor  # (2, joints): the damping and the firmness of dry friction, or zeros

    def __init__(self, found: dict[str, Any], bodies: int, joints: int, learned: bool) -> None:
        super().__init__()
        kinds = (OnPlanes, found["points"]), (Between, found.get("pairs", []))
        self.touches = nn.ModuleList(kind(rows) for kind, rows in kinds if rows)
        points, limits = [row for _, rows in kinds for row in rows], found["limits"]
        self.owners = [point["body"] for point in points]
        self.owners += [bodies + limit["joint"] for limit in limits]
        self.iterations = min(found.get("iterations", ITERATIONS), 100)
        self.has_dry = bool(found.get("dry"))
        values = {
            key: torch.tensor([point.get(key, 0.0) for point in points])
            for key in ("friction", "margin")
        }
        sides = torch.tensor([limit["side"] for limit in limits])[:, None]
        values["stops"] = sides * torch.eye(joints)[[limit["joint"] for limit in limits]]
        values["bound"] = torch.tensor([limit["bound"] for limit in limits])
        values["softness"] = torch.tensor([row["softness"] for row in points + limits]).view(-1, 6)
        values["sticking"] = torch.zeros(2, joints)
        for row in found.get("dry", []):
            by_speed, _, give, hardness, *_ = row["softness"]
            firmness = hardness / (1 - hardness) / give
            values["sticking"][:, row["joint"]] = torch.tensor([by_speed, firmness])
        for name, value in values.items():
            self.register_buffer(name, value, persistent=False)
        self.log_grip = nn.Parameter(torch.zeros(1), learned)
        self.log_give = nn.Parameter(torch.zeros(bodies + joints), learned)

    @property
    def fastest(self) -> float:
        """The greatest rate at which a constraint damps motion."""
        return float(torch.cat([self.softness[:, 0], self.sticking[0]]).max())

    def forward(
        self, frames: list[Frame], q: Tensor, v: Tensor, mass: Tensor, force: Tensor, dry: Tensor
    ) -> Tensor:
        """The forces (batch, joints) that constraints add to the smooth `force`.

        `dry` (joints,) is the most that dry friction can hold.
        """
        points, grip = len(self.friction), self.friction * self.log_grip.exp()
        none = q[:, :0], q.new_zeros(len(q), 0, 3, q.shape[1])
        found = zip(none, *(touches(frames) for touches in self.touches))
        depths, motions = (torch.cat(parts, 1) for parts in found)
        depths = torch.cat([depths + self.margin, self.bound - q @ self.stops.T], 1)
        by_speed, by_depth, give, least, most, width = self.softness.T
        reach = (depths / width).clamp(0, 1)
        rise = torch.where(reach < 0.5, 2 * reach * reach, 1 - 2 * (1 - reach).square())
        hardness = least + (most - least) * rise
        # With no friction, the edges of a pyramid are one row between them.
        spread = torch.where(self.friction > 0, 2 * grip**2 * (1 + grip**2), len(EDGES))
        spread = torch.cat([spread, torch.ones_like(self.bound)])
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
        resting, slipping = -self.sticking[0] * v, torch.zeros_like(v)
        guess = resting
        for index in range(self.iterations):
            blocks = edges.mT @ (pushes[..., None] * edges) @ motions
            stiff = motions.flatten(1, 2).mT @ blocks.flatten(1, 2)
            stuck = torch.where(slipping == 0, self.sticking[1], 0)
            stiff = stiff + torch.diag_embed(holds @ self.stops.square() + stuck)
            aims = ((pushes * wanted)[:, :, None] @ edges).flatten(1)
            pull = (aims[:, None] @ motions.flatten(1, 2))[:, 0] + (holds * stopping) @ self.stops
            pull = pull + stuck * resting + slipping * dry
            acceleration = solve_positive(mass + stiff, force + pull)
            guess = acceleration if index < FULL_STEPS else (guess + acceleration) / 2
            sliding, closing = rows(guess)
            pushes = torch.where(sliding < wanted, firmness[:, :points, None], 0)
            holds = torch.where(closing < stopping, firmness[:, points:], 0)
            if self.has_dry:
                # A joint that turns round sticks first, or the guesses would leap to and fro.
                needed = self.sticking[1] * (resting - guess)
                slips = (needed.abs() > dry) & (needed * slipping >= 0)
                slipping = torch.where(slips, needed.detach().sign(), 0)
        return (mass @ acceleration[..., None])[..., 0] - force
