"""Masses and inertias as offsets from a description, such that every choice is physical.

A mass is an exponential. An inertia is tr(S) - S for a second moment S = A Aᵀ, so it is positive
semidefinite and obeys the triangle inequalities. Wensing, Kim and Slotine, "Linear Matrix
Inequalities for Physically Consistent Inertial Parameter Identification" (2018).
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Inertials(NamedTuple):
    """Of each body, in its own frame; or offsets from those, of order one."""

    mass: Tensor  # (bodies,)
    center: Tensor  # (bodies, 3)
    root: Tensor  # (bodies, 3, 3): A


def inertials_of(model: Any) -> Inertials:
    """Return those of a `mujoco.MjModel`, less the world's."""
    moments = model.body_inertia[1:]
    lengths = np.sqrt((moments.sum(1, keepdims=True) / 2 - moments).clip(0))
    roots = np.array(list(map(rotation, model.body_iquat[1:]))).reshape(-1, 3, 3) * lengths[:, None]
    return Inertials(*map(torch.tensor, (model.body_mass[1:], model.body_ipos[1:], roots)))


def rotation(quaternion: np.ndarray) -> np.ndarray:
    import mujoco

    entries = np.zeros(9)
    mujoco.mju_quat2Mat(entries, quaternion)
    return entries.reshape(3, 3)


def sizes(bodies: Inertials) -> Tensor:
    """Return how far each body's mass lies from its origin, as a root mean square."""
    radii = bodies.root.square().sum((1, 2)) / bodies.mass.clamp(min=1e-30)
    return (radii + bodies.center.square().sum(1)).sqrt()


def moved(bodies: Inertials, offsets: Inertials, length: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each mass, centre of mass, and inertia (3, 3) about that. `length` (bodies,) or (1,)
    is how far an offset of one moves a centre."""
    growth = offsets.mass.exp()
    root = bodies.root + (0.3 * length * bodies.mass.sqrt())[:, None, None] * offsets.root
    moment = growth[:, None, None] * (root @ root.mT)
    trace = moment.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    inertia = trace * torch.eye(3).to(moment) - moment
    return growth * bodies.mass, bodies.center + length[:, None] * offsets.center, inertia
