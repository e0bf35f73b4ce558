"""Simulated rigid bodies, for tests."""

import numpy as np
from scipy.spatial.transform import Rotation

import physzoo as pz
from physzoo.data.simulated_graphs import runge_kutta

BODY = [pz.Quaternion("o"), pz.AngularVelocity("w", of="o")]
TORQUES = [pz.Input(name) for name in ("a", "b", "c")]
TUMBLER = pz.System(BODY, TORQUES)
DRONE = pz.System(
    [*BODY, *map(pz.Position, "xyz"), *(pz.Velocity(f"v{axis}", of=axis) for axis in "xyz")],
    [*TORQUES, pz.Input("thrust")],
)
INERTIA = np.array([1.0, 1.6, 2.3])


def tumbler(x, u):
    scalar, axis, w = np.split(x[:, :7], [1, 4], 1)
    turning = np.c_[-(axis * w).sum(1), scalar * w + np.cross(axis, w)] / 2
    return np.c_[turning, (u[:, :3] - np.cross(w, INERTIA * w)) / INERTIA]


def drone(x, u):
    up = Rotation.from_quat(x[:, :4], scalar_first=True).apply([0, 0, 1])
    return np.c_[tumbler(x, u), x[:, 10:], up * (u[:, 3:] + 5) / 0.8 - [0, 0, 9.81]]


def flown(system, field, runs=5, rows=200, noise=0.0, seed=0):
    """Runs of 50 rows a second under random held inputs. The drone's thrust is logged whole."""
    random = np.random.default_rng(seed)
    u = random.uniform(-2, 2, (rows // 10 + 1, runs, len(system.inputs))).repeat(10, 0)[:rows]
    x = [random.uniform(-2, 2, (runs, system.size))]
    x[0][:, :4] /= np.linalg.norm(x[0][:, :4], axis=1, keepdims=True)
    for held in u[:-1]:
        x.append(runge_kutta(lambda state, held=held: field(state, held), x[-1], 0.02, 2))
    x = np.stack(x, 1) + noise * random.standard_normal((runs, rows, system.size))
    x[..., :4] /= np.linalg.norm(x[..., :4], axis=2, keepdims=True)
    u[..., 3:] += 5
    return pz.Trajectories(system, [0.02 * np.arange(rows)] * runs, list(x), list(u.swapaxes(0, 1)))


def with_flipped_signs(data):
    """The same attitudes, each logged as q or as -q."""
    random, runs = np.random.default_rng(0), [x.copy() for x in data.x]
    for x in runs:
        x[:, :4] *= random.choice([-1, 1], (len(x), 1))
    return pz.Trajectories(data.system, data.t, runs, data.u)
