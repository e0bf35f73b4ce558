"""Fit public logs of real rigs with default settings, and score them on their test splits.

python benchmarks/real_data.py [NAME ...] [--seed N]

The files come from $PHYSZOO_DATA, or are downloaded. Peak memory is the process's so far.
"""

import argparse
import resource
import time
import warnings

import numpy as np

import physzoo as pz
from physzoo.data.named import manifest

# Two tanks that drain by Torricelli's law, with linear corrections. The upper level h is not
# measured, so its unit is free: the tank is full at 10. Some of what spills from it lands in the
# lower one, which is full at 10 V.
TANKS = {
    "known": {
        "h": "pump*u - upper*sqrt(max(h, 0.01)) + a*(h - 5)/100 - spill*max(h - 10, 0)",
        "y": "inflow*sqrt(max(h, 0.01)) - lower*sqrt(max(y, 0.01)) + caught*max(h - 10, 0)"
        " + (b*(h - 5) + c*(y - 5) + d)/100 - 0.5*max(y - 10, 0)",
    },
    "constants": dict.fromkeys(["pump", "upper", "inflow", "lower"], 0.05)
    | dict.fromkeys("abcd", 0.0)
    | {"spill": 0.2, "caught": 0.1},
    "bounds": dict.fromkeys(["pump", "upper", "inflow", "lower", "spill", "caught"], (0, None)),
    "typical": {"h": 5.0},
    "learned": [],
}
# name: (data set, family, options, {split: target})
CASES = {
    "dfki": ("dfki-double-pendulum", "auto", {}, {"test": 0.045}),
    "dfki-lnn": ("dfki-double-pendulum", "lnn", {}, {"test": 0.045}),
    "multiarm": ("multiarm-double", "auto", {}, {"test": 0.0021}),
    "tanks": ("cascaded-tanks", "auto", {}, {"test": 0.28}),
    "tanks-ude": ("cascaded-tanks", "ude", TANKS, {"test": 0.18}),
    "silverbox": ("silverbox", "auto", {}, {"test": 0.0003, "arrow": 0.0003}),
    "emps": ("emps", "auto", {}, {"test": 0.0026}),
}


def with_upper_tank(data):
    system = pz.System([*data.system.state, pz.Scalar("h")], data.system.inputs)
    return pz.Trajectories(system, data.t, [np.c_[x, x * np.nan] for x in data.x], data.u)


def measure(case, seed):
    name, family, options, targets = CASES[case]

    def split(which):
        data = pz.dataset(name, which)
        return with_upper_tank(data) if options is TANKS else data

    train, began = split("train"), time.process_time()
    with warnings.catch_warnings(action="ignore", category=pz.FitWarning):
        model = pz.fit(family, train, seed=seed, **options)
    seconds, peak = time.process_time() - began, resource.getrusage(0).ru_maxrss / 1024
    ranking = model.facts.get("ranking", [])
    print(f"{case}, seed {seed}: {model.family}, {seconds:.0f} CPU s, {peak:.0f} MB")
    for row in ranking:
        print(f"    {row['model']}: {row['error']} {row['note']}")
    system = train.system
    scored = [n for n, c in zip(system.names, system.columns) if not isinstance(c, pz.Velocity)]
    for which, target in targets.items():
        scores = pz.evaluate(model, split(which), **manifest(name)["scoring"])
        present = [channel for channel in scored if channel in scores.rmse]
        rmse = np.sqrt(np.mean([scores.rmse[channel] ** 2 for channel in present]))
        inside = np.mean([scores.coverage[channel] for channel in present])
        print(f"  {which}: RMSE {rmse:.3g} (target {target}), {inside:.0%} in the 90% band")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for case in arguments.cases or CASES:
        measure(case, arguments.seed)
