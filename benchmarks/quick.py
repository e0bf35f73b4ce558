"""Many small fits with the defaults, by which a change to a learner is judged.

python benchmarks/quick.py --out before.json             # on the commit before
python benchmarks/quick.py --against before.json [PATTERN ...] [--seeds 0 1]

An error is the RMSE of free runs over each channel's standard deviation. Simulated rigs are scored
on new runs, and public logs on the last quarter of their training runs: no test file is read.
A heuristic stays only if this suite is worse without it.
"""

import argparse
import json
import time
import warnings
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

import numpy as np
from plant_logs import PLANTS, last_quarter
from scipy.signal import lfilter

import physzoo as pz
from physzoo.data.simulation import simulated
from physzoo.errors import DivergenceError

PAST = 30  # rows before each free run
DIVERGED = 10.0  # the largest error that a fit counts with
WINDOWS = {"dfki-double-pendulum": 20, "ballbeam": 20}  # rows in one, where the plant is unstable
U = [pz.Input("u")]
JOINT = [pz.Angle("q"), pz.Velocity("w", of="q")]
SLIDE = [pz.Position("s"), pz.Velocity("v", of="s")]
PUSH = "(u + 0.2*sin(q)*(0.5*w**2 + 9.81*cos(q)) - 0.3*v)/(1 + 0.2*sin(q)**2)"
RIGS = {  # state, equations, ranges, step
    "pendulum": (JOINT, {"w": "-12*sin(q) - 0.2*w*abs(w) + u*cos(q)"}, {"q": 2, "u": 5}, 0.04),
    "van-der-pol": (SLIDE, {"v": "(1 - s**2)*v - s + u"}, {"s": 2, "u": 1}, 0.1),
    "duffing": (SLIDE, {"v": "-s - 2*s**3 - 0.3*tanh(5*v) + u"}, {"s": 1, "u": 2}, 0.08),
    "cart-pole": (
        [SLIDE[0], JOINT[0], SLIDE[1], JOINT[1]],
        {"v": PUSH, "w": f"-(9.81*sin(q) + cos(q)*{PUSH})/0.5 - 0.1*w"},
        {"q": 1.5, "u": 3},
        0.03,
    ),
    "reactions": (
        [pz.Scalar("a"), pz.Scalar("b")],
        {"a": "1.5 + u - a*b - 0.5*a", "b": "a - b/(1 + 0.2*b**2) - 0.5*b"},
        {"a": 0.3, "b": 0.3, "u": 1.5},
        0.1,
    ),
}
USUAL = {"runs": 4, "rows": 250, "noise": 0.02, "finer": 1}
LOGS = {
    "clean": {"noise": 0.0},
    "noisy": {},
    "loud": {"noise": 0.15},
    "tiny": {"runs": 1, "rows": 120},
    "oversampled": {"finer": 20},
    "coloured": {"noise": 0.05, "colour": 0.9},
    "spikes": {"spikes": 0.01},
    "sparse": {"lost": 0.8},  # the share of rows that are not measured
    "hidden": {"hidden": True},  # the last channel is not measured
}
FORMS = {"flow": ("nss", {"hidden": 1, "readout": False})}  # one that `auto` tries on short logs
SIMULATED = """
    mlp:pendulum:clean mlp:van-der-pol:noisy mlp:reactions:tiny mlp:duffing:oversampled
    node:pendulum:noisy node:duffing:clean node:van-der-pol:loud node:cart-pole:noisy
    node:reactions:spikes node:pendulum:oversampled node:van-der-pol:tiny node:duffing:hidden
    lnn:pendulum:hidden lnn:cart-pole:noisy lnn:cart-pole:clean lnn:duffing:loud lnn:pendulum:tiny
    lnn:pendulum:oversampled lnn:duffing:spikes phnn:duffing:noisy diffsim:cart-pole:noisy
    sindy:reactions:noisy sindy:van-der-pol:oversampled sindy:pendulum:spikes
    lnn:pendulum:sparse node:reactions:sparse nss:van-der-pol:hidden nss:duffing:tiny
    lnn:pendulum:coloured node:van-der-pol:coloured nss:pendulum:noisy rssm:duffing:hidden
    auto:pendulum:noisy auto:duffing:tiny auto:reactions:loud auto:van-der-pol:spikes
"""
REAL = """
    lnn:dfki-double-pendulum lnn:emps lnn:multiarm-single node:exchanger node:cascaded-tanks
    mlp:steamgen nss:cascaded-tanks flow:cascaded-tanks nss:robot_arm linear:dryer linear:ballbeam
    linear:robot_arm linear:thermic_res_wall linear:exchanger linear:tclab
"""


def simulate(rig, seed, runs, rows, noise, finer, spikes=0, lost=0, hidden=False, colour=0):
    state, equations, reach, step = RIGS[rig]
    system, random = pz.System(state, U), np.random.default_rng([seed, 1])
    t, x, u = simulated(
        system,
        equations=equations,
        ranges={name: (-size, size) for name, size in reach.items()},
        runs=runs,
        rows=rows * finer,
        step=step / finer,
        hold=10 * finer,
        seed=seed,
    )
    x = np.array(x)
    sizes = np.where(random.random(x.shape) < spikes, 2.0, noise) * x.std((0, 1))
    white = sizes * random.standard_normal(x.shape)
    x += lfilter([(1 - colour**2) ** 0.5], [1, -colour], white, 1)
    x[:, 1:][random.random(x[:, 1:, 0].shape) < lost] = np.nan
    x[..., -1] *= np.nan if hidden else 1
    return pz.Trajectories(system, t, list(x), u)


@cache
def problem(source, seed):
    """Return the runs to fit, those to score, their true rows, and the rows of a free run."""
    if ":" in source:
        rig, log = source.split(":")
        given = USUAL | LOGS[log]
        new = given | {"runs": 8, "rows": 130, "spikes": 0}
        truth = simulate(rig, seed + 1000, **new | {"noise": 0, "lost": 0})
        test = simulate(rig, seed + 1000, **new)
        return simulate(rig, seed, **given), test, truth, 50 * given["finer"]
    plant = PLANTS.get(source)
    train, test = last_quarter(plant.read("train") if plant else pz.dataset(source))
    return train, test, test, WINDOWS.get(source, 100)


def measure(case, seed):
    family, source = case.split(":", 1)
    family, options = FORMS.get(family, (family, {}))
    train, test, truth, rows = problem(source, seed)
    began = time.process_time()
    model = pz.fit(family, train, seed=seed, **options)
    seconds, misses = time.process_time() - began, []
    starts = [(i, a) for i, t in enumerate(test.t) for a in range(PAST, len(t) - rows + 1, rows)]
    for i, a in starts[:: -(-len(starts) // 24)]:
        (t, x, u), seen = test[i], slice(a - PAST, a + rows)
        try:
            found = model.predict(t[seen], x[a - PAST : a], u[seen])
        except DivergenceError:
            return DIVERGED, seconds
        misses.append(found[PAST:] - truth.x[i][a : a + rows])
    misses, angles = np.concatenate(misses), train.system.indices(pz.Angle)
    misses[:, angles] = (misses[:, angles] + np.pi) % (2 * np.pi) - np.pi
    errors = np.sqrt(np.mean(misses**2, 0)) / np.concatenate(truth.x).std(0)
    return float(min(errors[train.measured].mean(), DIVERGED)), seconds


def compare(found, before):
    names = [name for name in found if name in before]
    ratios = np.array([found[name] for name in names]) / [before[name] for name in names]
    error, seconds = np.exp(np.log(ratios).mean(0))
    worst = ratios[:, 0].argmax()
    print(f"{len(names)} fits, geometric means: error {error:.3f} times, CPU time {seconds:.3f}")
    print(f"worst: {names[worst]}, {ratios[worst, 0]:.2f} times the error")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'lnn:*'")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--out", type=Path)
    parser.add_argument("--against", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    found = {}
    for case in (SIMULATED + REAL).split():
        for seed in arguments.seeds if any(fnmatch(case, p) for p in arguments.patterns) else ():
            error, seconds = found[f"{case}, seed {seed}"] = measure(case, seed)
            print(f"{case}, seed {seed}: {error:.3g}, {seconds:.1f} CPU s", flush=True)
    if arguments.out:
        arguments.out.write_text(json.dumps(found, indent=1))
    if arguments.against:
        compare(found, json.loads(arguments.against.read_text()))


if __name__ == "__main__":
    main()
