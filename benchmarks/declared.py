"""Plants that are more than their measured state, each fitted with the defaults.

python benchmarks/declared.py [tip delay fraction tumbling drone estimator] [--seeds 1 2 3]

The runs come from SciPy's integrator. Errors are the largest over new runs, each predicted from its
first 20 rows.
"""

import argparse
import time
import warnings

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
        for before, now in zip(logged[: rows - 1], logged[1:]):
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


def timed(*given, **options):
    began = time.process_time()
    model = pz.fit(*given, **options)
    return model, f"{model.family}, {time.process_time() - began:.1f} CPU s"


def errors(model, test):
    found = [model.predict(t, x[:PAST], u) - x for t, x, u in test]
    return np.nanmax(np.abs(found), (0, 1))


def tip(random):
    system = pz.System(JOINT, [pz.Input("tau")], outputs=[pz.Output("across"), pz.Output("up")])

    def seen(x):
        return np.nan, np.nan, 0.7 * np.sin(x[0]), -0.7 * np.cos(x[0])

    model, cost = timed(
        "ude",
        runs(system, pendulum, swing, random, 5, 300, seen, 0.005),
        known={"w": "-g*sin(q) - c*w + b*tau"},
        outputs={"across": "l*sin(q)", "up": "-l*cos(q)"},
        constants={"g": 5, "c": 1, "b": 1, "l": 1},
        learned=[],
    )
    true = {"g": 9.81, "c": 0.2, "b": 1.5, "l": 0.7}
    worst = max(abs(model.constants[name] / value - 1) for name, value in true.items())
    return f"{cost}, constants within {worst:.2%}"


def delay(random, steps=3.0):
    system = pz.System(JOINT, [pz.Input("tau", delay=steps * DT)])
    model, cost = timed("lnn", runs(system, pendulum, swing, random, 5, 300))
    return (
        f"{cost}, {errors(model, runs(system, pendulum, swing, random, 5, 270))[0]:.2g} rad in 5 s"
    )


def tumbling(random):
    system = pz.System(BODY, [pz.Input(f"torque_{axis}") for axis in "xyz"])
    model, cost = timed("auto", runs(system, tumbling_body, spin, random, 8, 250))
    return f"{cost}, {errors(model, runs(system, tumbling_body, spin, random, 5, 120)).max():.2g} in 2 s"


def drone(random):
    places = [pz.Position(axis) for axis in "xyz"]
    state = [*BODY, *places, *(pz.Velocity(f"v{axis}", of=axis) for axis in "xyz")]
    system = pz.System(state, [pz.Input(name) for name in ("roll", "pitch", "yaw", "thrust")])

    def field(t, x, u):
        lift = Rotation.from_quat(x[:4], scalar_first=True).apply([0, 0, 9.81 + u[3]])
        return np.r_[tumbling_body(t, x, u), x[10:], lift - [0, 0, 9.81] - 0.3 * x[10:]]

    def start(random):
        return np.r_[spin(random), random.uniform(-1, 1, 6)]

    model, cost = timed("auto", runs(system, field, start, random, 8, 250))
    return f"{cost}, {errors(model, runs(system, field, start, random, 5, 120)).max():.2g} in 2 s"


def estimator(random):
    """The velocity from angles alone, under noise and loads that the model was not fitted on."""
    system, lines = pz.System(JOINT, [pz.Input("tau")]), []
    for fitted in (0.0, 0.02):
        model = pz.fit("lnn", runs(system, pendulum, swing, random, 5, 300, noise=fitted))
        for noise, load in ((0.0, 0.0), (0.02, 0.0), (0.1, 0.0), (0.0, 1.0), (0.02, 1.0)):

            def loaded(t, x, u, load=load):
                return np.add(pendulum(t, x, u), [0, load])

            _, x, u = runs(system, loaded, swing, random, 1, 1000)[0]
            rows = np.c_[x[:, 0] + noise * random.standard_normal(len(x)), np.nan * x[:, 1]]
            estimate, began = pz.Estimator(model, DT), time.process_time()
            found = [estimate(row, u[k - 1] if k else None) for k, row in enumerate(rows)]
            each = (time.process_time() - began) / len(x)
            error = np.array([row[1] for row, _ in found])[100:] - x[100:, 1]
            deviations = np.sqrt([covariance[1, 1] for _, covariance in found])[100:]
            lines.append(
                f"  fitted at noise {fitted}; noise {noise}, load {load}: RMSE {np.sqrt(np.mean(error**2)):.2g}, "
                f"{np.mean(np.abs(error) < 1.96 * deviations):.0%} in 95%, {1e6 * each:.0f} µs"
            )
    return "\n".join(["", *lines])


CASES = {
    "tip": tip,
    "delay": delay,
    "fraction": lambda random: delay(random, 2.4),
    "tumbling": tumbling,
    "drone": drone,
    "estimator": estimator,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "The prediction is outside")
    for case in arguments.cases or CASES:
        for seed in arguments.seeds:
            print(f"{case}, seed {seed}: {CASES[case](np.random.default_rng(seed))}", flush=True)
