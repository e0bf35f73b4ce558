"""What physical structure buys: energy over a long run, and accuracy from little data.

    python benchmarks/structure.py energy
    python benchmarks/structure.py data

Every model is fitted with its default settings to runs with 1% noise, and knows no equation.
"""

import argparse
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch

import physzoo as pz

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import rigs

NOISE = 0.01
BLACK_BOXES = {"mlp": {}, "mlp, width 28": {"width": 28}}


def energy(seed):
    """The true energy of a free swing of 1,000 s, after 16 s of data."""
    data = rigs.simulate(rigs.PENDULUM, partial(rigs.pendulum, damping=0), noise=NOISE, seed=seed)
    t = 0.02 * np.arange(50_001)
    for name in ("hnn", "lnn", "phnn", "node", "mlp"):
        model = pz.fit(name, data, seed=seed)
        x = model.predict(t, [[1.2, 0.0]], np.zeros(len(t)))
        true = x[:, 1] ** 2 / 2 + 9.81 * (1 - np.cos(x[:, 0]))
        line = f"seed {seed} {name}: true energy off by {np.abs(true / true[0] - 1).max():.2%}"
        if (own := model.energy(model.tensor(x))) is not None:
            rise = own.diff().max() / (own[0] - model.energy(model.tensor([[0.0, 0.0]]))[0])
            line += f", largest rise of its own in a step {rise:.1e}"
        print(line, flush=True)


def data(seed):
    """Free runs of 2 s of a driven double pendulum; the black box gets ten times the rows."""
    simulate = partial(rigs.simulate, rigs.DOUBLE_PENDULUM, rigs.double_pendulum, rows=100)
    unseen = simulate(runs=16, seed=seed + 100, reach=1.0)
    entries = [(name, name, {}, 5) for name in ("lnn", "phnn", "diffsim", "mlp")]
    entries += [(label, "mlp", options, 50) for label, options in BLACK_BOXES.items()]
    for label, name, options, runs in entries:
        given, begin = simulate(runs=runs, noise=NOISE, seed=seed), time.process_time()
        model = pz.fit(name, given, seed=seed, **options)
        seconds, error = time.process_time() - begin, rigs.free_run_error(model, unseen)
        print(
            f"seed {seed} {label}: {given.rows} rows, error {error:.3g}, {seconds:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("topic", choices=["energy", "data"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for seed in arguments.seeds:
        {"energy": energy, "data": data}[arguments.topic](seed)
