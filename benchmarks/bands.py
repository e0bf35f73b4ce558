"""How much of new runs the 90% band holds, after a fit to a tiny or a sparse log.

python benchmarks/bands.py [--seeds 2 3 4]

The widening for few rows was developed on three other rigs, with seeds 0 and 1.
"""

import argparse
import warnings
from unittest.mock import patch

import numpy as np

import physzoo as pz
from physzoo.data.simulation import simulated
from physzoo.uncertainty import laplace as doubt

U = [pz.Input("u")]
RIGS = {
    "lnn": (
        pz.System([pz.Angle("q"), pz.Velocity("w", of="q")], U),
        {"w": "-12*sin(q) - 0.2*w*abs(w) + u*cos(q)"},
        {"ranges": {"q": (-1, 1), "u": (-5, 5)}, "step": 0.04, "noise": {"q": 0.02, "w": 0.05}},
    ),
    "node": (
        pz.System([pz.Position("s"), pz.Velocity("v", of="s")], U),
        {"v": "(1 - s**2)*v - s + u"},
        {"ranges": {"s": (-2, 2), "u": (-1, 1)}, "step": 0.1, "noise": {"s": 0.03, "v": 0.05}},
    ),
    "sindy": (
        pz.System([pz.Scalar("a"), pz.Scalar("b")], U),
        {"a": "u - a*b - 0.5*a", "b": "a - b"},
        {"ranges": {"a": (0, 2), "b": (0, 2), "u": (0, 3)}, "step": 0.1, "noise": {"a": 0.02}},
    ),
}
# name: runs, rows in each, and the share of rows that are measured
LOGS = {
    "60 rows": (1, 60, 1),
    "3 runs of 40 rows": (3, 40, 1),
    "150 rows": (1, 150, 1),
    "400 rows": (1, 400, 1),
    "800 rows, one in eight measured": (2, 400, 1 / 8),
}


def logged(family, runs, rows, share, seed):
    system, equations, settings = RIGS[family]
    t, x, u = simulated(system, equations=equations, runs=runs, rows=rows, seed=seed, **settings)
    random = np.random.default_rng(seed)
    for states in x:
        states[1:][random.random(rows - 1) > share] = np.nan
    return pz.Trajectories(system, t, x, u)


def coverages(family, runs, rows, share, seed):
    """Without the widening and with it, over free runs of 120 steps."""
    data, test = logged(family, runs, rows, share, seed), logged(family, 16, 150, share, 99 + seed)
    with patch.object(doubt, "ENOUGH_ROWS", 0):
        model = pz.fit(family, data, seed=seed)
    plain = pz.evaluate(model, test, past=30).coverage
    doubt.widen_bands(model, data)
    return [
        np.mean([*each.values()]) for each in (plain, pz.evaluate(model, test, past=30).coverage)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[2, 3, 4])
    seeds = parser.parse_args().seeds
    warnings.simplefilter("ignore", pz.FitWarning)
    print("| log | from errors alone: mean (lowest) | widened: mean (lowest) |\n|---|---|---|")
    for name, log in LOGS.items():
        found = np.array([coverages(family, *log, seed) for family in RIGS for seed in seeds])
        cells = (f"{column.mean():.0%} ({column.min():.0%})" for column in found.T)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
