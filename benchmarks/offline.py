"""Training from logs alone, on two plants that turn bad where their logs never go.

python benchmarks/offline.py [SEED ...]

A score is the mean reward over 100 steps on the true plant. The logs have 640 rows.
"""

import sys
import warnings
from pathlib import Path

import numpy as np

import physzoo as pz

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import traps

NOISE = 0.001

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for trap in (traps.REACTOR, traps.WHEEL):
        clean, random = trap.logs(), np.random.default_rng(0)
        x = [run + NOISE * random.standard_normal(run.shape) for run in clean.x]
        logs = pz.Trajectories(clean.system, clean.t, x, clean.u)
        print(f"{trap.field.__name__}: the logs earn {trap.earned(np.concatenate(x)):.2f}")
        for pessimism in (False, True):
            scores = []
            for seed in map(int, sys.argv[1:] or range(1, 4)):
                settings = {"steps": 0, "seed": seed, "pessimism": pessimism}
                agent = pz.train(logs=logs, reward=trap.reward, **settings)
                scores.append(f"{trap.earned(trap.under(agent, 100)):.3g}")
            print(f"  pessimism={pessimism}: {', '.join(scores)}", flush=True)
