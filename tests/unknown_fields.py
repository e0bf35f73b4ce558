"""Fields, networks and particles whose equations lie outside the library of `pde`."""

import numpy as np

import physzoo as pz
from physzoo.data.simulated_fields import random_fields
from physzoo.data.simulated_graphs import runge_kutta

PLANE = [pz.Position("x"), pz.Position("y"), pz.Velocity("vx", of="x"), pz.Velocity("vy", of="y")]


def integrated(rate, x, rows, dt, parts):
    """(runs, rows, ...) from the starts `x`."""
    states = [x]
    for _ in range(rows - 1):
        states.append(runge_kutta(rate, states[-1], dt, parts))
    return np.stack(states, 1)


def runs_of(system, dt, x, u=None):
    return pz.Trajectories(system, [dt * np.arange(x.shape[1])] * len(x), list(x), u)


def shock(runs=24, seed=0, rows=51, points=64):
    """Buckley-Leverett: water flows into oil from the left, at a saturation that is the input."""
    random, dt, cells = np.random.default_rng(seed), 0.012, 4 * points
    inflow = random.uniform(0.3, 1, (runs, rows // 17 + 1)).repeat(17, 1)[:, :rows]
    s = (0.25 + 0.15 * random_fields(runs, (2 * cells,), seed)[:, :cells]).clip(0, 1)
    states, parts = [s], int(3 * dt * cells) + 1
    for held in inflow.T[:-1]:
        for _ in range(parts):
            both = np.c_[held, s]
            s = s - dt / parts * cells * np.diff(both**2 / (both**2 + 0.5 * (1 - both) ** 2))
        states.append(s)
    x = np.stack(states, 1).reshape(runs, rows, points, 4).mean(3)
    system = pz.System([pz.Scalar("s")], [pz.Input("inflow")], pz.Grid(points, 1, False))
    return runs_of(system, dt, x, list(inflow))


def excitable(runs=24, seed=0, rows=61, points=64):
    """FitzHugh-Nagumo on a ring. The recovery field is not measured."""

    def rate(x):
        u, v = np.moveaxis(x, -1, 0)
        spread = (np.roll(u, 1, 1) + np.roll(u, -1, 1) - 2 * u) * (points / 40) ** 2
        return np.stack([spread + u - u**3 / 3 - v + 0.4, 0.12 * (u + 0.7 - 0.8 * v)], -1)

    x = np.moveaxis(random_fields(2 * runs, (points,), seed).reshape(2, runs, -1), 0, -1)
    x = integrated(rate, x * [1, 0.4] + [0, 0.3], rows, 0.4, 8)[..., :1]
    return runs_of(pz.System([pz.Scalar("u")], domain=pz.Grid(points, 40)), 0.4, x)


def power_network(runs=24, seed=0, rows=61, nodes=14, declared=False, network=0):
    """Swing equations, with unequal lines, inertias, dampings and powers."""
    own, ring = np.random.default_rng(network), np.arange(nodes)
    edges = np.r_[np.c_[ring, np.roll(ring, 1)], np.c_[ring, np.roll(ring, 4)][::3]]
    lines, (inertia, damping) = own.uniform(1, 5, len(edges)), own.uniform(0.5, 1.5, (2, nodes))
    power = own.normal(0, 0.5, nodes)
    power -= power.mean()
    incidence = np.eye(nodes)[edges[:, 0]] - np.eye(nodes)[edges[:, 1]]

    def rate(x):
        angle, speed = np.moveaxis(x, -1, 0)
        flows = lines * np.sin(angle @ incidence.T) @ incidence
        return np.stack([speed, (power - 0.3 * damping * speed - flows) / inertia], -1)

    known = {"inertia": inertia, "damping": damping, "power": power}
    known = {"attributes": known, "edge_attributes": {"line": lines}} if declared else {}
    graph = pz.Graph(edges, own.uniform(0, 1, (nodes, 2)), **known)
    system = pz.System([pz.Angle("theta"), pz.Velocity("omega", of="theta")], domain=graph)
    x = np.random.default_rng(seed).normal(0, [0.5, 0.7], (runs, nodes, 2))
    return runs_of(system, 0.05, integrated(rate, x, rows, 0.05, 2))


def discs(runs=24, seed=0, rows=51, count=8, trap=0.0, box=None):
    """Soft discs that repel each other at short range, under a little drag."""

    def rate(x):
        offsets = x[:, :, None, :2] - x[:, None, :, :2]
        offsets = offsets - box * np.round(offsets / box) if box else offsets
        push = 30 * (offsets * np.exp(-(offsets**2).sum(3, keepdims=True) / 0.18)).sum(2)
        return np.concatenate([x[..., 2:], push - 0.2 * x[..., 2:] - trap * x[..., :2]], 2)

    random, side = np.random.default_rng(seed), int(np.ceil(count**0.5))
    places = 0.8 * (np.c_[np.arange(count) // side, np.arange(count) % side] - (side - 1) / 2)
    x = random.normal(0, [0.12, 0.12, 0.4, 0.4], (runs, count, 4)) + np.c_[places, -places]
    x = integrated(rate, x, rows, 0.04, 4)
    x[..., :2] = x[..., :2] % box if box else x[..., :2]
    return runs_of(pz.System(PLANE, domain=pz.Particles(count, box=box and (box, box))), 0.04, x)


def noisy(data, share, seed=0):
    x = np.stack(data.x)
    x = x + share * x.std((0, 1, 2)) * np.random.default_rng(seed).standard_normal(x.shape)
    return pz.Trajectories(data.system, data.t, list(x), data.u)


def error(model, data, past=1):
    """The relative L2 error of free runs, after `past` rows."""
    gaps = [(model.predict(run.t, run.x[:past], run.u) - run.x)[past:] for run in data]
    return np.sqrt(np.nansum(np.square(gaps)) / np.nansum(np.square(data.x)[:, past:]))
