"""Wall time to fit an ensemble on one core and on two. Run it on an idle machine.

python benchmarks/ensemble_cores.py --family node --members 5
"""

import argparse
import sys
import time
import warnings
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

import physzoo as pz

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import rigs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--family", default="node")
    parser.add_argument("--members", type=int, default=5)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    pz.fit("lnn", rigs.simulate(rigs.PENDULUM, rigs.pendulum, rows=50))  # imports what a fit needs
    data, seconds = rigs.simulate(rigs.CARTPOLE, rigs.cartpole, runs=8, noise=0.01), {}
    for cores in (1, 2):
        threadpool_limits(cores)
        torch.set_num_threads(cores)
        begin, own = time.perf_counter(), time.process_time()
        pz.fit(pz.Ensemble.of(arguments.family, data.system, arguments.members), data)
        seconds[cores], own = time.perf_counter() - begin, time.process_time() - own
        print(f"{cores} cores: {seconds[cores]:.1f} s; the main process computed for {own:.1f} s")
    print(f"speed-up {seconds[1] / seconds[2]:.2f}x")


if __name__ == "__main__":
    main()
