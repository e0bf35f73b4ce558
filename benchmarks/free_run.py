"""One long free run of a fitted `node`: `predict` beside torchdiffeq on the same network.

    python benchmarks/free_run.py

Each time is that of a first call, so ours includes tracing. Imports are not timed.
"""

import copy
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from torchdiffeq import odeint

import physzoo as pz
from physzoo.models.table import build

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import rigs

STEPS = 5000


def timed(function, *arguments):
    begin = time.process_time()
    return function(*arguments), time.process_time() - begin


@torch.no_grad()
def with_torchdiffeq(model, run):
    """RK4 on the same grid, with time in steps. `perturb` keeps the next input out of each."""
    u, dt, grid = model.tensor(run.u), run.t[1], model.tensor(np.arange(len(run.t)))

    def slope(t, x):
        return dt * model.derivative(x, u[None, int(t)])

    path = odeint(slope, model.tensor(run.x[:1]), grid, method="rk4", options={"perturb": True})
    return path[:, 0].numpy()


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    data = rigs.simulate(rigs.PENDULUM, rigs.pendulum, noise=0.01)
    run = rigs.simulate(rigs.PENDULUM, rigs.pendulum, runs=1, rows=STEPS + 1, seed=1, reach=1)[0]
    models = {"2 x 16, fitted": copy.deepcopy(pz.fit("node", data))}
    for width in (64, 256, 1024):
        torch.manual_seed(0)
        models[f"2 x {width}, random"] = model = build("node", rigs.PENDULUM, width=width)
        model.adapt(data)
    for label, model in models.items():
        ours, our_time = timed(model.predict, run.t, run.x[:1], run.u)
        theirs, their_time = timed(with_torchdiffeq, model, run)
        print(
            f"{label}: predict {our_time:.2f} s, torchdiffeq {their_time:.2f} s, "
            f"{their_time / our_time:.1f}x; they differ by {np.abs(ours - theirs).max():.0e}"
        )


if __name__ == "__main__":
    main()
