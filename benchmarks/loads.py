"""A cart-pole swing-up under loads that the plant never had in training.

python benchmarks/loads.py [--seeds 1 2 3]

"plain" has the defaults. "cancelled" puts a `Compensator` after that agent. "phyfilter" is trained
with `phyfilter=True`, so its policy also reads the estimates. "retrained" learns under the load
itself.
"""

import argparse
import copy
from dataclasses import replace

import numpy as np
from guarded_training import RAIL, Rig, score, system

import physzoo as pz

# load: (the factor on every mass, a constant force on the cart in N; the motor has 10)
LOADS = {"3 N": (1, 3), "-5 N": (1, -5), "1.5x mass": (1.5, 0), "2x mass": (2, 0)}


def returns(seed, episodes, retrains):
    """(1 + loads, agents), with no load first."""

    def trained(*load, **settings):
        return pz.train(Rig(*load), system(RAIL), seed=seed, eval_episodes=0, **settings)

    plain = trained()
    cancelled = copy.copy(plain)
    cancelled.settings = replace(plain.settings, phyfilter=True)
    agents, rows = [plain, cancelled, trained(phyfilter=True)], []
    for load in [(1, 0), *LOADS.values()]:
        own = [trained(*load)] if retrains else []
        rows.append([score(agent, Rig(*load), episodes) for agent in agents + own])
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--episodes", type=int, default=3)
    parser.add_argument("--retrain", action="store_true")
    options = parser.parse_args()
    by_seed = [returns(seed, options.episodes, options.retrain) for seed in options.seeds]
    idle, *rows = np.mean(by_seed, 0)
    print(
        "Return and share won back: plain, cancelled, phyfilter" + ", retrained" * options.retrain
    )
    print(f"  {'none':10}", *(f"{value:4.0f}      " for value in idle))
    for load, row in zip([*LOADS, "mean"], [*rows, np.mean(rows, 0)]):
        shares = (row - row[0]) / (idle[0] - row[0])
        print(f"  {load:10}", *(f"{a:4.0f} {b:5.0%}" for a, b in zip(row, shares)))
    print("  by seed", np.round(by_seed).astype(int).tolist())


if __name__ == "__main__":
    main()
