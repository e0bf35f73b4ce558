"""`discover` on simulated and real pendulums, and how often its intervals hold the truth.

    python benchmarks/discovery_rigs.py angles intervals mechanisms multiarm

`multiarm` needs $PHYSZOO_DATA/multiarm_pendulum.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import numpy as np
from scipy.integrate import odeint

import physzoo as pz

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import rigs


def timed(data):
    began = time.process_time()
    return pz.discover(data), time.process_time() - began


def angles(first):
    """Wrapped angles only, 0.01 rad of noise, steps of 10 to 30 ms, torque in mN m; 20 s."""
    system = pz.System([pz.Angle("q"), pz.Velocity("w", of="q")], [pz.Input("tau", unit="mN m")])
    true, passed = {"sin(q)": -9.81, "w": -0.2, "tau": 0.001}, 0
    for seed in range(first, first + 10):
        random = np.random.default_rng(seed)
        t = np.cumsum(random.uniform(0.01, 0.03, 1000))
        u = random.uniform(-5000, 5000, (50, 1)).repeat(20, 0)
        x = [random.uniform(-3, 3, 2)]
        for dt, held in zip(np.diff(t), u / 1000):
            x.append(odeint(_pendulum, x[-1], [0, dt], (held,))[-1])
        q = np.angle(np.exp(1j * (np.array(x)[:, 0] + 0.01 * random.standard_normal(len(t)))))
        found, seconds = timed(pz.Trajectories(system, [t], [np.c_[q, np.nan * q]], [u]))
        values = {term["term"]: term["value"] for term in found.terms}
        worst = max(abs(values.get(term, 0) / value - 1) for term, value in true.items())
        passed += values.keys() == true.keys() and worst < 0.03
        print(f"{seconds:.1f} s, {found.verdict}, {len(values)} terms, worst constant {worst:.2%}")
    print(f"angles only: {passed} of 10")


def _pendulum(x, _, u):
    return rigs.pendulum(x[None], u[None])[0]


def intervals(first):
    """A term that was not found counts as a miss."""
    pair = pz.System([pz.Scalar("a"), pz.Scalar("b")])

    def predation(x, _):
        a, b = x.T + 2
        return np.stack([1.5 * a - 0.7 * a * b, 0.5 * a * b - 1.1 * b], 1)

    def decay(x, u):
        return u - 0.8 * x - 0.3 * x**3

    cases = [
        (rigs.PENDULUM, rigs.pendulum, 0, {"w' sin(q)": -9.81, "w' w": -0.2, "w' u": 1}),
        (pair, predation, 2, {"a' a": 1.5, "a' a*b": -0.7, "b' a*b": 0.5, "b' b": -1.1}),
        (
            pz.System([pz.Scalar("a")], [pz.Input("u")]),
            decay,
            0,
            {"a' u": 1, "a' a": -0.8, "a' a**3": -0.3},
        ),
    ]
    held = []
    for seed in range(first, first + 45):
        system, field, offset, true = cases[seed % 3]
        noise = (0.01, 0.03, 0.1)[seed // 3 % 3]
        data = rigs.simulate(system, field, runs=2, dt=0.03, noise=noise, seed=seed)
        found = pz.discover(pz.Trajectories(system, data.t, [x + offset for x in data.x], data.u))
        spans = {f"{term['equation']} {term['term']}": term["interval"] for term in found.terms}
        held += [k in spans and spans[k][0] <= value <= spans[k][1] for k, value in true.items()]
    print(f"95% intervals hold {sum(held)} of {len(held)} true constants")


def mechanisms(first):
    cases = {
        "cart-pole": (rigs.CARTPOLE, rigs.cartpole),
        "double pendulum": (rigs.DOUBLE_PENDULUM, rigs.double_pendulum),
    }
    for name, (system, field) in cases.items():
        found, seconds = timed(rigs.simulate(system, field, noise=0.01, seed=first))
        error = rigs.free_run_error(found, rigs.simulate(system, field, rows=50, seed=first + 1))
        print(f"{name}, 1% noise: {seconds:.1f} s, error of 1 s runs {error:.2g}\n{found}\n")


def multiarm(_):
    folder = Path(os.environ.get("PHYSZOO_DATA", "data")) / "multiarm_pendulum"
    if not folder.exists():
        return print(f"Skipped: {folder} is absent. Set PHYSZOO_DATA.")
    for name, joints in (("single", "1"), ("double", "12")):
        state = [pz.Angle(f"theta{i}") for i in joints]
        system = pz.System(state + [pz.Velocity(f"omega{i}", of=f"theta{i}") for i in joints])
        train, test = (pz.read_logs(folder / name / f"{p}.csv", system) for p in ("train", "test"))
        found, seconds = timed(train)
        rmse = pz.evaluate(found, test, horizon=1.0, start=0.5).rmse
        error = np.sqrt(np.mean([rmse[channel.name] ** 2 for channel in state]))
        print(f"{name}: {seconds:.1f} s, angle RMSE over 1 s windows {error:.5f} rad\n{found}\n")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (angles, intervals, mechanisms, multiarm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seed", type=int, default=100, help="the first; tuning used 0 to 99")
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options.seed)
