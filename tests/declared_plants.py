"""Plants with outputs, delays or a free body, and their runs from SciPy's integrator."""

from itertools import pairwise

import numpy as np
from scipy.integrate import solve_ivp
from scipy.spatial.transform import Rotation

import physzoo as pz

DT, PAST = 0.02, 20
JOINT = [pz.Angle("q"), pz.Velocity("w", of="q")]
BODY = [pz.Quaternion("o"), pz.AngularVelocity("w", of="o")]
INERTIA = np.array([1.0, 2.0, 3.0])


def runs(system, field, start, random, count, rows, row=lambda x: x, noise=0.0):
    """Inputs are zero before a run, and act `delay` late."""
    t, (late, share) = DT * np.arange(rows), divmod(max(system.delays) / DT + 1e-9, 1)
    xs, us = [], []
    for _ in range(count):
        u = random.uniform(-2, 2, (rows // 8 + 1, len(system.inputs))).repeat(8, 0)[:rows]
        logged, x = np.vstack([np.zeros((int(late) + 1, u.shape[1])), u]), [start(random)]
        for before, now in pairwise(logged[:rows]):
            z = x[-1]
            for held, length in ((before, share * DT), (now, (1 - share) * DT)):
                z = solve_ivp(field, (0, length), z, args=(held,), rtol=1e-9, atol=1e-9).y[:, -1]
            x.append(z)
        measured = np.array([row(z) for z in x])
        xs.append(measured + noise * random.standard_normal(measured.shape))
        us.append(u)
    return pz.Trajectories(system, [t] * count, xs, us)


def pendulum(_, x, u):
    return [x[1], -9.81 * np.sin(x[0]) - 0.2 * x[1] + 1.5 * u[0]]


def swing(random):
    return random.uniform(-2, 2, 2)


def tumbling_body(_, x, u):
    (s, *v), w = x[:4], x[4:7]
    turning = np.r_[-np.dot(v, w), s * w + np.cross(v, w)] / 2
    return np.r_[turning, (u[:3] - np.cross(w, INERTIA * w)) / INERTIA]


def spin(random):
    return np.r_[Rotation.random(None, random).as_quat(scalar_first=True), random.uniform(-2, 2, 3)]


def tip_alone(x):
    return np.nan, np.nan, 0.7 * np.sin(x[0]), -0.7 * np.cos(x[0])


def errors(model, test):
    """Each channel's largest error over free runs, each from its first `PAST` rows."""
    found = [model.predict(t, x[:PAST], u) - x for t, x, u in test]
    return np.fmax.reduce(np.abs(found), (0, 1))


TORQUE = [pz.Input("tau")]
TIP = pz.System(JOINT, TORQUE, outputs=[pz.Output("across"), pz.Output("up")])
GREY_BOX = {
    "known": {"w": "-g*sin(q) - c*w + b*tau"},
    "outputs": {"across": "l*sin(q)", "up": "-l*cos(q)"},
    "constants": {"g": 5, "c": 1, "b": 1, "l": 1},
    "learned": [],
}
TRUE = {"g": 9.81, "c": 0.2, "b": 1.5, "l": 0.7}
TUMBLING = pz.System(BODY, [pz.Input(f"torque_{axis}") for axis in "xyz"])
