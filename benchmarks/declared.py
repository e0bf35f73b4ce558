"""Plants that are more than their measured state, each fitted with the defaults.

python benchmarks/declared.py [NAME ...] [--seeds 1 2 3]

The runs come from SciPy's integrator. Errors are the largest over new runs, each predicted from its
first 20 rows.
"""

import argparse
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

import physzoo as pz

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from declared_plants import (
    BODY,
    DT,
    GREY_BOX,
    JOINT,
    TIP,
    TRUE,
    TUMBLING,
    errors,
    pendulum,
    runs,
    spin,
    swing,
    tip_alone,
    tumbling_body,
)


def timed(*given, **options):
    began = time.process_time()
    model = pz.fit(*given, **options)
    return model, f"{model.family}, {time.process_time() - began:.1f} CPU s"


def worst(model, true):
    return max(abs(model.constants[name] / value - 1) for name, value in true.items())


def tip(random):
    model, cost = timed(
        "ude", runs(TIP, pendulum, swing, random, 5, 300, tip_alone, 0.005), **GREY_BOX
    )
    return f"{cost}, constants within {worst(model, TRUE):.2%}"


def two_links(random):
    """A geared arm, whose joints hardly feel each other. Its elbow stays bent to one side."""
    state = [pz.Angle("a"), pz.Angle("b", limits=(0, 3.1))]
    state += [pz.Velocity("da", of="a"), pz.Velocity("db", of="b")]
    system = pz.System(state, [pz.Input("ua"), pz.Input("ub")], outputs=TIP.outputs)
    true = {"g": 9.0, "k": 14.0, "ca": 0.8, "cb": 1.1, "la": 0.5, "lb": 0.35}

    def field(_, x, u):
        return [
            x[2],
            x[3],
            2 * u[0] - 9 * np.sin(x[0]) - 0.8 * x[2],
            2 * u[1] - 14 * (x[1] - 1.5) - 1.1 * x[3],
        ]

    def seen(x):
        point = 0.5 * np.exp(1j * x[0]) + 0.35 * np.exp(1j * (x[0] + x[1]))
        return [np.nan] * 4 + [point.imag, -point.real]

    def start(random):
        return np.array([0, 1.5, 0, 0]) + random.uniform(-0.8, 0.8, 4)

    model, cost = timed(
        "ude",
        runs(system, field, start, random, 5, 300, seen, 0.001),
        known={"da": "2*ua - g*sin(a) - ca*da", "db": "2*ub - k*(b - 1.5) - cb*db"},
        outputs={"across": "la*sin(a) + lb*sin(a + b)", "up": "-la*cos(a) - lb*cos(a + b)"},
        constants={"g": 5, "k": 10, "ca": 1, "cb": 1, "la": 0.6, "lb": 0.3},
        learned=[],
    )
    return f"{cost}, constants within {worst(model, true):.2%}"


def delay(random, steps=3.0):
    system = pz.System(JOINT, [pz.Input("tau", delay=steps * DT)])
    model, cost = timed("lnn", runs(system, pendulum, swing, random, 5, 300))
    return (
        f"{cost}, {errors(model, runs(system, pendulum, swing, random, 5, 270))[0]:.2g} rad in 5 s"
    )


def tumbling(random, noise=0.0):
    model, cost = timed("auto", runs(TUMBLING, tumbling_body, spin, random, 8, 250, noise=noise))
    test = runs(TUMBLING, tumbling_body, spin, random, 5, 120)
    return f"{cost}, {errors(model, test).max():.2g} in 2 s"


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
                f"  fitted at noise {fitted}; noise {noise}, load {load}: "
                f"RMSE {np.sqrt(np.mean(error**2)):.2g}, "
                f"{np.mean(np.abs(error) < 1.96 * deviations):.0%} in 95%, {1e6 * each:.0f} µs"
            )
    return "\n".join(["", *lines])


CASES = {
    "tip": tip,
    "two-links": two_links,
    "delay": delay,
    "fraction": lambda random: delay(random, 2.4),
    "tumbling": tumbling,
    "noisy-tumbling": lambda random: tumbling(random, 0.002),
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
