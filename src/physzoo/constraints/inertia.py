"""What smooth motion tells of a learned mass matrix M, on which a stop's impulse depends.

A symmetric E may be added to M without changing the motion if the force E a, for the model's
acceleration a, has no curl at rest and no part that is even in the velocities: a potential and
friction then take it up. Masses on linear springs have such an E for each mode, and links that
swing widely have none. A joint whose momentum p is conserved, such as a cart with no friction,
allows another change: any multiple of p² may be added to the energy. An input that pushes one
joint j decides among them all, since it accelerates the joints along M⁻¹ e_j.
"""

from itertools import combinations_with_replacement, islice, permutations
from typing import NamedTuple

import numpy as np
import torch

from physzoo.models.interface import Dynamics
from physzoo.numerics.jacobian import jacobian
from physzoo.numerics.matrices import array
from physzoo.system.channels import Velocity

SAMPLES, REACH, NUDGE = 64, 1.5, 0.25  # states; how far they lie and are nudged, in spreads
FINEST, COARSEST = 1e-3, 0.1  # of a typical force: the least that counts as a change of motion
ALIKE = 0.05  # the sine of the angle within which two directions are the same
WEAKEST = 0.01  # of a typical acceleration: an input with less effect shows no direction
SINGULAR = 1e-9  # a conserved momentum lets an input seem to push any joint, with a mass of zero
MOST_PAIRINGS = 720  # of inputs with joints


class Identified(NamedTuple):
    """The mass matrix is M + M `correction` M, for the model's own M."""

    correction: np.ndarray | None  # (joints, joints); None if no impulse should be passed on
    doubt: str = ""  # what was done about whatever the data leave open


@torch.no_grad()
def identified(model: Dynamics, stopped: list[int]) -> Identified:
    """The mass matrix that gives the impulses at the `stopped` joints, as far as it is known."""
    system = model.system
    root = np.linalg.cholesky(_mass(model, array(model.scales.center)[None])[0])
    # From here on, velocities are in the basis in which the learned matrix is the identity.
    whitened, identity = np.linalg.inv(root).T, np.eye(len(root))
    constant, conserved = _unseen_changes(model, root)
    changes = np.concatenate([identity[None], conserved, constant])
    sizes, axes = np.linalg.svd(changes.reshape(len(changes), -1), full_matrices=False)[1:]
    family, normals = axes[sizes > ALIKE].reshape(-1, *identity.shape), whitened[stopped]
    if _agreed([(identity, family)], normals):
        return Identified(0 * identity)

    effects = _input_effects(model) @ root
    sizes = np.linalg.norm(effects, axis=1)
    inputs = np.flatnonzero(sizes > WEAKEST * _typical_acceleration(model, root))
    effects, found = effects[inputs] / sizes[inputs, None], {}
    for joints in islice(permutations(range(len(root)), len(inputs)), MOST_PAIRINGS):
        misses = _across(family, effects, whitened[list(joints)])
        left = np.tensordot(_null_space(misses, ALIKE / len(root) ** 0.5), family, 1)
        nearest = np.tensordot(np.trace(left, axis1=1, axis2=2), left, 1)
        if len(inputs) and np.linalg.eigvalsh(nearest)[0] > SINGULAR:
            found[joints] = nearest, left
    if not (found and _agreed(list(found.values()), normals)):
        if len(constant):
            return Identified(None, "None is passed on.")
        return Identified(0 * identity, "That of the fitted matrix is passed on.")

    joints, (nearest, _) = next(iter(found.items()))
    factor = np.linalg.eigvalsh(nearest)[0]
    if not len(constant):  # then the model's own matrix, which varies, must keep its share
        factor = np.linalg.lstsq(changes.reshape(len(changes), -1).T, nearest.ravel())[0][0]
    correction = whitened @ (nearest / factor - identity) @ whitened.T
    if np.linalg.cond(nearest) < 1 + 2 * ALIKE:  # the fit and the inputs bear each other out
        return Identified(correction)
    names = [system.names[i] for i in system.pairs(Velocity)[0]]
    pushes = (f"{system.input_names[i]!r} pushes only {names[j]!r}" for i, j in zip(inputs, joints))
    return Identified(correction, f"It was found by assuming that {' and '.join(pushes)}.")


def _unseen_changes(model: Dynamics, root: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The constant E that change no motion, and the squares of conserved momenta at the center.

    Both are (count, joints, joints).
    """
    (q, v), spread = model.system.pairs(Velocity), array(model.scales.spread)
    x = _states(model)
    rest, back = x.copy(), x.copy()
    rest[:, v], back[:, v] = 0, -x[:, v]
    forth = _accelerations(model, x)
    even = (forth + _accelerations(model, back)) / 2 - _accelerations(model, rest)

    def shifted(shifts: np.ndarray) -> np.ndarray:
        return np.stack(
            [_accelerations(model, rest + d) for d in shifts @ np.eye(len(spread))[q]], 1
        )

    stiffness = jacobian(shifted, np.zeros(len(q)), NUDGE * spread[q], central=True)[1]
    forces = np.linalg.norm(root, axis=1) * _typical_acceleration(model, root)
    gradients = forces[:, None] / spread[q]

    changes = _traceless(len(q))
    added = root @ changes @ root.T
    curls = added[:, None] @ stiffness
    curls = (curls - curls.swapaxes(2, 3)) / (gradients + gradients.T)
    shown = np.hstack([part.reshape(len(added), -1) for part in (curls, even @ added / forces)])
    unseen = _null_space(np.nan_to_num(shown) / SAMPLES**0.5, _resolution(model))
    pushed = np.sqrt(np.square(_momentum_rates(model, x, forth) / forces).mean(0))
    momenta = (root / np.linalg.norm(root, axis=1, keepdims=True))[pushed < _resolution(model)]
    return np.tensordot(unseen, changes, 1), _products(momenta)


def _momentum_rates(model: Dynamics, x: np.ndarray, accelerations: np.ndarray) -> np.ndarray:
    """How fast the joints' momenta (batch, joints) change at the states `x`."""
    (q, v), dt = model.system.pairs(Velocity), 1e-3 * model.facts["step"]
    change = np.zeros_like(x)
    change[:, q], change[:, v] = dt * x[:, v], dt * accelerations
    ahead, behind = (_mass(model, at) @ at[:, v, None] for at in (x + change, x - change))
    return (ahead - behind)[..., 0] / (2 * dt)


def _mass(model: Dynamics, x: np.ndarray) -> np.ndarray:
    mass = model.inertia(model.tensor(x))
    assert mass is not None
    return array(mass)


def _resolution(model: Dynamics) -> float:
    """The least share of a typical force that the fit would have noticed.

    An error that is mostly noise averages out, so it counts against the spread alone.
    """
    v, scales = model.system.pairs(Velocity)[1], model.scales
    errors = (np.zeros(model.system.size) + model.facts.get("error", 0.0))[v]
    misfit = (errors / (array(scales.rate)[v] * model.facts["step"] + 1e-300)).max()
    noise = (errors / array(scales.spread)[v]).max()
    return float(np.clip(10 * misfit, FINEST, max(COARSEST, 3 * noise)))


def _agreed(candidates: list[tuple[np.ndarray, np.ndarray]], normals: np.ndarray) -> bool:
    """Whether all pairs of a matrix and its possible changes answer `normals` in the same way."""
    responses = np.linalg.solve(candidates[0][0], normals.T).T
    responses /= np.linalg.norm(responses, axis=1, keepdims=True)
    return all(np.abs(_across(left, responses, normals)).max() < ALIKE for _, left in candidates)


def _across(matrices: np.ndarray, motions: np.ndarray, forces: np.ndarray) -> np.ndarray:
    """For each of `matrices`, the parts of the momenta of `motions` that lie across `forces`."""
    along = forces / np.linalg.norm(forces, axis=1, keepdims=True)
    momenta = motions @ matrices
    return (momenta - along * (momenta * along).sum(2, keepdims=True)).reshape(len(matrices), -1)


def _null_space(rows: np.ndarray, tolerance: float) -> np.ndarray:
    """The orthonormal combinations (count, rows) of `rows` that are shorter than `tolerance`."""
    squares, vectors = np.linalg.eigh(rows @ rows.T)
    return vectors.T[squares < tolerance**2]


def _traceless(size: int) -> np.ndarray:
    """An orthonormal basis (count, size, size) of the symmetric matrices with no trace."""
    pairs = _products(np.eye(size))
    return np.tensordot(_null_space(np.trace(pairs, axis1=1, axis2=2)[:, None], 0.5), pairs, 1)


def _products(vectors: np.ndarray) -> np.ndarray:
    """The symmetric product of each pair of `vectors` (count, size), at unit size."""
    size = vectors.shape[1]
    pairs = [np.outer(a, b) + np.outer(b, a) for a, b in combinations_with_replacement(vectors, 2)]
    return np.reshape([pair / np.linalg.norm(pair) for pair in pairs], (-1, size, size))


def _typical_acceleration(model: Dynamics, root: np.ndarray) -> float:
    free = np.sqrt(np.square(_accelerations(model, _states(model)) @ root).sum(1).mean())
    return float(max(free, np.linalg.norm(_input_effects(model) @ root), 1e-300))


def _input_effects(model: Dynamics) -> np.ndarray:
    """The acceleration (inputs, joints) that a spread of each input gives, at the data's center."""
    pushes = np.diag(array(model.scales.input_spread))
    x = np.tile(array(model.scales.center), (1 + len(pushes), 1))
    found = _accelerations(model, x, np.vstack([np.zeros(len(pushes)), pushes]))
    return found[1:] - found[0]


def _states(model: Dynamics) -> np.ndarray:
    draws = np.random.default_rng(0).uniform(-REACH, REACH, (SAMPLES, model.system.size))
    return array(model.scales.center) + array(model.scales.spread) * draws


def _accelerations(model: Dynamics, x: np.ndarray, u: np.ndarray | None = None) -> np.ndarray:
    u = np.zeros((len(x), len(model.system.inputs))) if u is None else u
    start, dt = model.initial(model.tensor(x)), 1e-3 * model.facts["step"]
    end = model.advance(start, model.tensor(u), model.tensor(np.full(len(x), dt)))
    return array(end.x - start.x)[:, model.system.pairs(Velocity)[1]] / dt
