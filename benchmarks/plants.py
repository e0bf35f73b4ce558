"""Fit public logs of plants with the defaults, beside ARX, SIPPY and deepSI, and print a table.

python benchmarks/plants.py [NAME ...] [--methods arx auto ...] [--seeds 0 ...] [--validate]

With --validate, the test files are not read: the last quarter of the training runs is scored.
"""

import argparse
import time
import warnings

import numpy as np
import plant_peers
from plant_logs import PLANTS, last_quarter

import physzoo as pz

PEERS = ("arx", "sippy", "deepsi")


def coverage(plant, model, test):
    inside = []
    for t, past, u, x in plant.windows(test):
        _, low, high = (part[len(past) :] for part in pz.band(model, t, past, u))
        inside.append(((low <= x) & (x <= high))[:, plant.scored])
    return np.concatenate(inside).mean()


def measure(name, method, seed, arguments):
    plant = PLANTS[name]
    train = plant.read("train")
    train, test = last_quarter(train) if arguments.validate else (train, plant.read("test"))
    began = time.process_time()
    if method in PEERS:
        model, predict = None, getattr(plant_peers, method)(plant, train, seed)
    else:
        model = pz.fit(method, train, seed=seed)
        predict = model.predict
    seconds, error = time.process_time() - began, plant.score(predict, test)
    line = f"{name}, {method}, seed {seed}: {error:.3g}, {seconds:.1f} CPU s"
    if model:
        line += f", {model.family}, {coverage(plant, model, test):.0%} in the 90% band"
    print(line, flush=True)
    for row in model.facts.get("ranking", ()) if model and arguments.ranking else ():
        error_shown = row["error"] and round(row["error"], 4)
        print(f"    {row['model']}: {error_shown} {row['note']}")
    return error, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plants", nargs="*", metavar="NAME", help=", ".join(PLANTS))
    parser.add_argument("--methods", nargs="+", default=[*PEERS, "linear", "auto"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--ranking", action="store_true", help="show what auto compared")
    arguments = parser.parse_args()
    names, methods = arguments.plants or list(PLANTS), [*dict.fromkeys(["arx", *arguments.methods])]
    warnings.simplefilter("ignore")

    def over_seeds(name, method):
        seeds = arguments.seeds[: 1 if method in ("arx", "sippy") else None]  # they draw nothing
        return np.exp(np.log([measure(name, method, seed, arguments) for seed in seeds]).mean(0))

    table = np.array([[over_seeds(name, method) for method in methods] for name in names])
    ratios = table[..., 0] / table[:, :1, 0]
    lines = [["log", *methods], ["---"] * (1 + len(methods))]
    lines += [[n, *(f"{e:.3g} ({s:.0f} s)" for e, s in row)] for n, row in zip(names, table)]
    lines += [["over ARX, geometric mean", *(f"{r:.2f}" for r in np.exp(np.log(ratios).mean(0)))]]
    lines += [["over ARX, worst", *(f"{r:.2f}" for r in ratios.max(0))]]
    print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")


if __name__ == "__main__":
    main()
