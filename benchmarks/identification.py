"""Simulated plants whose truth is known: a Wiener-Hammerstein circuit, 20 states, and intervals.

python benchmarks/identification.py [circuit] [large] [intervals] [--seeds N ...]
"""

import argparse
import resource
import time
import warnings

import numpy as np
from scipy import signal

import physzoo as pz

SISO = pz.System([pz.Scalar("y")], [pz.Input("u")])
CIRCUIT_NOISE = 0.002


def timed(family, data, seed):
    began = time.process_time()
    model = pz.fit(family, data, seed=seed)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return model, f"{model.family}, {time.process_time() - began:.0f} CPU s, {megabytes:.0f} MB"


def circuit(seed):
    """Two filters of order 3 around a soft diode, under filtered noise."""
    random = np.random.default_rng(seed)

    def log(rows):
        u = signal.lfilter(*signal.butter(6, 0.4), random.standard_normal(rows))
        middle = signal.lfilter(*signal.cheby1(3, 0.5, 0.17), u)
        middle -= 0.7 * np.logaddexp(0, 8 * (middle - 0.3)) / 8
        y = signal.lfilter(*signal.cheby2(3, 40, 0.2), middle)
        y += CIRCUIT_NOISE * random.standard_normal(rows)
        return pz.Trajectories(SISO, [np.arange(rows) / 51_200], [y], [u])

    model, cost = timed("auto", log(80_000), seed)
    error = pz.evaluate(model, log(20_000), past=50).rmse["y"]
    print(f"circuit, seed {seed}: {error / CIRCUIT_NOISE:.2f} times the noise; {cost}", flush=True)


def large(seed):
    """A random stable plant with 20 measured states and 4 inputs, and 2% of noise."""
    random, size = np.random.default_rng(seed), 20
    a, b = random.standard_normal((size, size)), random.standard_normal((size, 4))
    plant = signal.StateSpace((a - a.T) / 4 - 0.4 * np.eye(size), b, np.eye(size), 0 * b)
    states, inputs = [f"x{i}" for i in range(size)], [f"u{i}" for i in range(4)]
    system = pz.System(list(map(pz.Scalar, states)), list(map(pz.Input, inputs)))

    def log(rows):
        u = np.repeat(random.uniform(-1, 1, (rows // 5, 4)), 5, 0)
        t, x, _ = signal.dlsim(plant.to_discrete(0.05), u)
        noise = 0.02 * x.std(0)
        return pz.Trajectories(
            system, [t], [x + noise * random.standard_normal(x.shape)], [u]
        ), noise

    (data, _), (test, noise) = log(20_000), log(3000)
    for family in ("linear", "auto"):
        model, cost = timed(family, data, seed)
        error = np.mean([*pz.evaluate(model, test, past=50).rmse.values()] / noise)
        print(f"large, {family}, seed {seed}: {error:.2f} times the noise; {cost}", flush=True)


def intervals(seed, logs=25):
    """y' = a y + 2 u under four kinds of noise. Each line counts both constants of each log."""
    cases = {
        "white noise": (-1.0, 0.0, 0.0, 0.0),
        "coloured noise": (-1.0, 0.0, 0.0, 0.9),
        "process noise and feedback": (-1.0, 2.0, 0.05, 0.0),
        "unstable, under feedback": (1.5, 2.0, 0.03, 0.0),
    }
    for name, (a, gain, process, colour) in cases.items():
        inside, misses, pole = [], [], np.exp(0.1 * a)
        for random in np.random.default_rng(seed).spawn(logs):
            noise = signal.lfilter([0.03], [1, -colour], random.standard_normal(800))
            targets, (y, u), x = np.repeat(random.uniform(-0.5, 0.5, 160), 5), np.zeros((2, 800)), 0
            for row in range(800):
                y[row] = x + noise[row]
                u[row] = targets[row] - gain * y[row]
                x = pole * x + 2 * (pole - 1) / a * u[row] + process * random.standard_normal()
            data = pz.Trajectories(SISO, [0.1 * np.arange(800)], [y], [u])
            model = pz.fit(
                "ude", data, known={"y": "a*y + b*u"}, constants={"a": -0.5, "b": 1}, learned=[]
            )
            inside += [
                low < true < high for true, (low, high) in zip((a, 2), model.intervals.values())
            ]
            misses.append(model.constants["a"] - a)
        print(
            f"intervals, {name}, seed {seed}: {np.mean(inside):.0%} hold the truth; a is off by "
            f"{np.mean(misses):+.3f} on average, and scatters by {np.std(misses):.3f}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["circuit", "large", "intervals"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for case in arguments.cases:
        for seed in arguments.seeds:
            {"circuit": circuit, "large": large, "intervals": intervals}[case](seed)
