"""50-step rollouts of `pde`, `fno` and neuraloperator's FNO, at the data's resolution and twice it.

    python benchmarks/fno.py burgers --updates 2000

Ours stops by its own rule, or after `--updates`. The peer trains for as much CPU time as the last
of ours took.
"""

import argparse
import resource
import time
import warnings

import numpy as np
import torch

import physzoo as pz
from physzoo.data.simulated_fields import burgers, navier_stokes

TASKS = {"burgers": (burgers, 32, 64), "navier-stokes": (navier_stokes, 16, 32)}  # runs, points


def ours(data, seed, _, family="fno", **options):
    model = pz.fit(family, data, seed=seed, **options)
    return lambda run: model.predict(run.t, run.x[:1])


def recipe(inputs, outputs, seed, seconds, periodic=True):
    """The library's own: its FNO and H1 loss on normalised pairs, AdamW, a cosine decay."""
    from neuralop import H1Loss
    from neuralop.models import FNO

    def tensor(fields):
        return torch.tensor(fields).float().movedim(-1, 1)

    torch.manual_seed(seed)
    before, wanted, sites = tensor(inputs), tensor(outputs), inputs.shape[1:-1]
    (center, spread), (shift, size) = ((v.mean(), v.std()) for v in (before, wanted))
    model = FNO((32,) if len(sites) == 1 else (16, 16), 1, 1, hidden_channels=40 - 8 * len(sites))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=1e-4)
    loss = H1Loss(d=len(sites), periodic_in_x=periodic, periodic_in_y=periodic)
    start = time.process_time()
    while (share := (time.process_time() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 4e-3 * (1 + np.cos(np.pi * share))
        rows = torch.randint(len(before), (16 if len(sites) == 1 else 4,))
        optimizer.zero_grad()
        loss(model((before[rows] - center) / spread), (wanted[rows] - shift) / size).backward()
        optimizer.step()
    return torch.no_grad()(
        lambda given: (
            (model((tensor(given) - center) / spread) * size + shift).movedim(1, -1).numpy()
        )
    )


def peer(data, seed, seconds, increments=False):
    """With `increments` it predicts the change of the field, which its recipe does not."""
    before, after = (np.concatenate([x[rows] for x in data.x]) for rows in (np.s_[:-1], np.s_[1:]))
    step = recipe(before, after - before * increments, seed, seconds)

    def rollout(run):
        states = [run.x[:1]]
        for _ in run.t[1:]:
            states.append(step(states[-1]) + states[-1] * increments)
        return np.concatenate(states)

    return rollout


METHODS = {
    "pde": lambda *given: ours(*given, "pde"),
    "fno": ours,
    "fno-network-alone": lambda *given: ours(*given, path=False, updates=options.updates),
    "neuraloperator": peer,
    "neuraloperator-increments": lambda *given: peer(*given, increments=True),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=list(TASKS))
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=list(METHODS))
    parser.add_argument("--updates", type=int, help="of our network alone")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    simulate, runs, points = TASKS[options.task]
    data = simulate(runs, points=points, seed=100 + options.seed)
    tests = [simulate(4, points=n, seed=200 + options.seed) for n in (points, 2 * points)]
    pz.fit  # noqa: B018 (imports are off the clock)
    allowed = 30.0
    for name in options.methods:
        start = time.process_time()
        rollout = METHODS[name](data, options.seed, allowed)
        seconds = time.process_time() - start
        allowed = allowed if name.startswith("neuraloperator") else seconds
        errors = [
            np.mean(
                [np.linalg.norm((rollout(r) - r.x)[1:]) / np.linalg.norm(r.x[1:]) for r in test]
            )
            for test in tests
        ]
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"{options.task}, {name}: {seconds:.0f} s, error {errors[0]:.2e}, at twice the "
            f"resolution {errors[1]:.2e}, peak so far {memory:.1f} GB",
            flush=True,
        )
