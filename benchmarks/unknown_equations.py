"""`auto` beside a plain network, on four systems whose equations lie outside the library.

python benchmarks/unknown_equations.py [shock excitable power_network discs] [--noise 0 0.02]

Both learn from 24 runs, with noise of that share of each channel's spread. The error is the
relative L2 error of free runs over 8 other runs, from rows without noise. The plain network gets
as much CPU time as `auto` took, unless --seconds is given.
"""

import argparse
import sys
import time
import warnings
from pathlib import Path

from plain_networks import Plain

import physzoo as pz

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import unknown_fields

PASTS = {"shock": 1, "excitable": 4, "power_network": 1, "discs": 1}  # rows that a run starts from

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(PASTS))
    parser.add_argument("--noise", nargs="+", type=float, default=[0, 0.02])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--methods", nargs="+", default=["auto", "plain"])
    parser.add_argument("--seconds", type=float)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in options.names or PASTS:
        simulate, seed, past = getattr(unknown_fields, name), options.seed, PASTS[name]
        clean, test = simulate(24, 2 * seed), simulate(8, 2 * seed + 1)
        for noise in options.noise:
            data, seconds = unknown_fields.noisy(clean, noise, seed), options.seconds
            for method in options.methods:
                began = time.process_time()
                if method == "plain":
                    model = Plain(data, past, options.seconds or seconds, noise > 0, seed)
                else:
                    model = pz.fit(method, data, seed=seed)
                    ranking = model.facts.get("ranking", ())
                    print("  ", {row["model"]: round(row["error"] or 0, 4) for row in ranking})
                seconds, error = (
                    time.process_time() - began,
                    unknown_fields.error(model, test, past),
                )
                print(
                    f"{name}, noise {noise}, {method}: {error:.4f} in {seconds:.0f} s", flush=True
                )
