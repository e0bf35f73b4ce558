"""What a contact does to velocities: the normal impulse, and Coulomb friction."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from physzoo.constraints.constraint import Contact, Metric, Pointwise
from physzoo.constraints.shapes import length
from physzoo.numerics.matrices import placed, solve_positive
from physzoo.numerics.quadratic import RIDGE, multipliers


def impact(x: Tensor, touching: Tensor, joints: Sequence[Pointwise], space: Metric) -> Tensor:
    """`x` with the least change of velocity that moves into none of the `joints` it is `touching`.

    `touching` is (batch, joints). Friction then acts at each contact in turn.
    """
    reach = x.new_tensor(space.weights**-0.5)
    rows = torch.stack([joint.rate_gradient(x, space) for joint in joints], 1)
    sizes = length((rows * reach).flatten(0, 1)).view(len(x), -1)
    normals = rows * reach / sizes[..., None]
    rates = (rows * x[:, None]).sum(2) / sizes
    bounce = [j.restitution if isinstance(j, Contact) and not j.equal else 0.0 for j in joints]
    rates = rates + x.new_tensor(bounce) * rates.clamp(max=0)
    if len(joints) > 1:
        impulses = _shared_impulses(normals, rates, touching, [joint.equal for joint in joints])
    else:
        impulses = -rates if joints[0].equal else torch.where(touching, (-rates).relu(), 0.0)
    x = x + (impulses[..., None] * normals).sum(1) * reach
    for joint, normal, impulse in zip(joints, normals.unbind(1), impulses.unbind(1)):
        if isinstance(joint, Contact) and joint.friction:
            sliding = space.placed(x[:, joint.partners(space)], joint.partners(space))
            x = x - reach * _rubbed_off(sliding / reach, normal, joint.friction * impulse.abs())
    return x


def jolted(x: Tensor, limited: Tensor, mass: Tensor, q: list[int], v: list[int]) -> Tensor:
    """`x` with its free joints moved as by the impulses that stop the others, as in `limited`."""
    is_blocked = (limited[:, v] == 0) & (x[:, v] != 0)
    stopped = ((limited[:, q] != x[:, q]) | is_blocked).to(x)[..., None]
    free, change = 1 - stopped, torch.stack([(limited - x)[:, q], (limited - x)[:, v]], 2)
    matrix = mass * free * free.mT + torch.diag_embed(stopped[..., 0])
    moves = [solve_positive(matrix, f) for f in (free * (mass @ (stopped * change))).unbind(2)]
    return x - placed(torch.zeros_like(x), q + v, torch.cat(moves, 1))


def struck(x: Tensor, contact: Contact, mass: Tensor, space: Metric) -> Tensor:
    """`x` after its impact on `contact`, if it touches, under `mass` (batch, joints, joints)."""
    q, v = list(space.partner), list(space.partner.values())
    columns, exact = contact.columns(space), x.double()
    gradient = space.placed(contact.gradient(exact, space), columns)[:, q].to(x)
    size = length(gradient.double()).to(x).clamp(min=torch.finfo(x.dtype).tiny)
    normal, depth = gradient / size, -contact.value(exact, exact, space).to(x)[:, None] / size

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(1, keepdim=True)

    def over(a: Tensor, b: Tensor) -> Tensor:
        return torch.where(b > 0, a / torch.where(b > 0, b, 1.0), 0.0)

    response = solve_positive(mass, normal)
    give = dot(normal, response)
    closing = torch.where(depth >= 0, (-dot(normal, x[:, v])).relu(), 0.0)
    impulse = over((1 + contact.restitution) * closing, give)
    velocity = x[:, v] + impulse * response
    if not contact.friction:
        return placed(
            x, q + v, torch.cat([x[:, q] + over(depth.relu(), give) * response, velocity], 1)
        )
    # The depth is left for `held_back`, which takes the friction on the way travelled from it.
    own = velocity * x.new_tensor([float(column in columns) for column in q])
    sliding = own - normal * dot(normal, own)
    drag = solve_positive(mass, sliding)
    drag = drag - response * over(dot(normal, drag), give)
    speed = length(sliding.double()).to(x)
    share = over(speed.square(), dot(sliding, drag)).minimum(
        over(contact.friction * impulse, speed)
    )
    return placed(x, v, velocity - share * drag)


def held_back(x: Tensor, before: Tensor, contact: Contact, space: Metric) -> Tensor:
    """Friction's effect on the way travelled. Without it, a body at rest creeps down a slope."""
    columns = contact.columns(space)
    reach = x.new_tensor(space.weights[columns] ** -0.5)
    gradient, value = contact.gradient(x, space) * reach, contact.value(x, before, space)
    size = length(gradient)
    depth = (value.abs() if contact.equal else (-value).relu()) / size[:, 0]
    lost = _rubbed_off((x - before)[:, columns] / reach, gradient / size, contact.friction * depth)
    return x - space.placed(lost * reach, columns)


def _rubbed_off(motion: Tensor, normal: Tensor, most: Tensor) -> Tensor:
    """The part of `motion` across `normal`, cut to the length `most`: the greatest dissipation."""
    across = motion - normal * (motion * normal).sum(1, keepdim=True)
    size = length(across)
    return across * (most[:, None] / torch.maximum(size, most[:, None]))


def _shared_impulses(normals: Tensor, rates: Tensor, touching: Tensor, equal: list[bool]) -> Tensor:
    normals, rates = normals * touching[..., None], rates * touching
    gram = normals @ normals.mT
    arrays = (part.detach().cpu().numpy() for part in (gram, rates))
    active = torch.from_numpy(multipliers(*arrays, np.array(equal))[1]).to(gram.device)  # type: ignore[call-arg]
    identity = torch.eye(len(equal)).to(gram)
    matrix = torch.where(active[..., None] & active[:, None], gram + RIDGE * identity, identity)
    return torch.linalg.solve_ex(matrix, -(rates * active)[..., None])[0][..., 0]
