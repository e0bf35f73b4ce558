"""`fit_operator` on a forced pendulum, on Darcy flow, and on steady heat over unseen meshes.

python benchmarks/operators.py pendulum darcy steady

On a grid, neuraloperator's recipe then trains for as long as ours did.
"""

import argparse
import time

import numpy as np
from fno import recipe

import physzoo as pz
from physzoo.data.simulated_fields import darcy, forced_pendulum
from physzoo.data.simulated_graphs import steady_heat


def meshes(samples, nodes, seed):
    inputs, outputs, graphs = zip(*(steady_heat(nodes, 1000 * seed + i) for i in range(samples)))
    return inputs, outputs, graphs


# simulator, training samples, points on an axis or nodes, and the same for the finer test
TASKS = {
    "pendulum": (forced_pendulum, 512, 64, 127),
    "darcy": (darcy, 256, 16, 31),
    "steady": (meshes, 120, 200, 800),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=list(TASKS))
    parser.add_argument("--updates", type=int)
    parser.add_argument("--seed", type=int, default=1)
    options, fit = parser.parse_args(), pz.fit_operator
    for name in options.tasks:
        simulate, samples, *sizes = TASKS[name]
        pairs, start = simulate(samples, sizes[0], 2 * options.seed), time.process_time()
        operator = fit(*pairs, updates=options.updates, seed=options.seed)
        seconds, methods = time.process_time() - start, {"physzoo": operator.predict}
        if isinstance(pairs[2], pz.Grid):
            peer = recipe(pairs[0], pairs[1], options.seed, seconds, periodic=False)
            methods["neuraloperator"] = lambda inputs, _, peer=peer: peer(inputs)
        for method, predict in methods.items():
            found = [f"{name}, {method}: {seconds:.0f} s"]
            for size in sizes:
                inputs, outputs, domain = simulate(16, size, 2 * options.seed + 1)
                pairs = zip(predict(inputs, domain), outputs)
                errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]
                found.append(f"{np.mean(errors):.2%} at size {size}")
            print(", ".join(found), flush=True)
