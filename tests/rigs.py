"""Simulated rigs with known equations, for tests."""

import numpy as np

import physzoo as pz

PENDULUM = pz.System([pz.Angle("q"), pz.Velocity("w", of="q")], [pz.Input("u", limits=(-3, 3))])
CARTPOLE = pz.System(
    [pz.Position("s"), pz.Angle("q"), pz.Velocity("v", of="s"), pz.Velocity("w", of="q")],
    [pz.Input("force", limits=(-3, 3))],
)
DOUBLE_PENDULUM = pz.System(
    [pz.Angle("q1"), pz.Angle("q2"), pz.Velocity("w1", of="q1"), pz.Velocity("w2", of="q2")],
    [pz.Input("u", limits=(-3, 3))],
)


def pendulum(x, u, damping=0.2):
    q, w = x.T
    return np.stack([w, -9.81 * np.sin(q) - damping * w + u[:, 0]], 1)


def cartpole(x, u, cart=1.0, bob=0.3, length=0.6):
    _, q, v, w = x.T
    push = u[:, 0] - 0.5 * v + bob * np.sin(q) * (length * w**2 + 9.81 * np.cos(q))
    acceleration = push / (cart + bob * np.sin(q) ** 2)
    return np.stack(
        [v, w, acceleration, -(acceleration * np.cos(q) + 9.81 * np.sin(q)) / length], 1
    )


def double_pendulum(x, u):
    """Unit masses on unit rods, the second angle relative to the first, driven at the shoulder."""
    q1, q2, w1, w2 = x.T
    cos, sin, tip = np.cos(q2), np.sin(q2), 9.81 * np.sin(q1 + q2)
    mass = np.array([[3 + 2 * cos, 1 + cos], [1 + cos, np.ones_like(cos)]]).transpose(2, 0, 1)
    shoulder = u[:, 0] + sin * w2 * (2 * w1 + w2) - 2 * 9.81 * np.sin(q1) - tip - 0.1 * w1
    force = np.stack([shoulder, -sin * w1**2 - tip - 0.1 * w2], 1)
    return np.hstack([x[:, 2:], np.linalg.solve(mass, force[..., None])[..., 0]])


def simulate(system, field, runs=4, rows=200, dt=0.02, noise=0.0, seed=0, reach=1.5):
    """Runs from random starts under random held inputs; `noise` is a share of each spread."""
    random = np.random.default_rng(seed)
    u = random.uniform(-3, 3, (rows // 10 + 1, runs, len(system.inputs))).repeat(10, 0)[:rows]
    x, h = [random.uniform(-reach, reach, (runs, system.size))], dt / 2
    for held in u[:-1]:
        state = x[-1]
        for _ in range(2):
            a = field(state, held)
            b = field(state + h / 2 * a, held)
            c = field(state + h / 2 * b, held)
            state = state + h / 6 * (a + 2 * b + 2 * c + field(state + h * c, held))
        x.append(state)
    x = np.stack(x, 1)
    x += noise * x.std((0, 1)) * random.standard_normal(x.shape)
    return pz.Trajectories(system, [dt * np.arange(rows)] * runs, list(x), list(u.swapaxes(0, 1)))


def free_run_error(model, data):
    """Root mean square error of free runs from each first row, in units of each spread."""
    errors = np.concatenate([model.predict(run.t, run.x[:1], run.u) - run.x for run in data])
    return float(np.sqrt(np.mean((errors / np.concatenate(data.x).std(0)) ** 2)))
