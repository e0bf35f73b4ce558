"""A Lagrangian network's motion by plain nested autograd, for tests and benchmarks."""

import torch
from torch.func import jacrev, vmap

from physzoo.models.energy.forces import scaled_inputs


def reference_derivative(model, x, u):
    """x' of a frictionless `lnn` with positions first, from its mass matrix and potential alone."""
    joints, scales = len(model.q), model.scales
    speed = scales.spread[joints:]

    def mass(q):
        return model.mass(model.basis(q[None], scales)[0])[0][0] / speed / speed[:, None]

    def potential(q):
        return model.energy(torch.cat([q, torch.zeros_like(q)])[None])[0]

    q, v = x[:, :joints], x[:, joints:]
    slopes = vmap(jacrev(mass))(q)
    coriolis = torch.einsum("bijk,bj,bk->bi", slopes, v, v)
    coriolis = coriolis - torch.einsum("bjki,bj,bk->bi", slopes, v, v) / 2
    drive = model.input_map(model.basis(q, scales)[0], scaled_inputs(u, scales))
    force = drive * scales.rate[joints:] / speed**2 - coriolis - vmap(jacrev(potential))(q)
    return torch.cat([v, torch.linalg.solve(vmap(mass)(q), force)], 1)
