"""What fitting costs, and how well its bands hold, on simulated rigs.

python benchmarks/fitting.py rigs [--seed N] [--model FAMILY]   time, error, coverage
python benchmarks/fitting.py scale                              100,000 and 1,000,000 rows
python benchmarks/fitting.py cores                              wall time; needs two idle cores
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import physzoo as pz
from physzoo.data.named import manifest
from physzoo.data.simulation import simulated

RIGS = {"pendulum": "lnn", "cartpole": "lnn", "duffing": "node", "reactor": "node"}
UNSEEN_RUNS = 40


def runs_of(name, **settings):
    described = manifest(name)
    system = pz.System.from_dict(described)
    return pz.Trajectories(system, *simulated(system, **described["simulation"] | settings))


def rigs(arguments):
    for name, family in RIGS.items():
        data, began = pz.dataset(name, seed=arguments.seed), time.process_time()
        model = pz.fit(arguments.model or family, data, seed=arguments.seed)
        print(f"{name}, {model.family}: {time.process_time() - began:.1f} CPU s")
        unseen = runs_of(name, runs=UNSEEN_RUNS, seed=1000 + arguments.seed)
        short = pz.Trajectories.from_runs(unseen.system, list(unseen)[:10])
        for label, scores in (
            ("windows", pz.evaluate(model, short, **manifest(name)["scoring"])),
            ("whole runs", pz.evaluate(model, unseen)),
            ("from one row", pz.evaluate(model, unseen, past=1)),
        ):
            inside = ", ".join(f"{share:.0%}" for share in scores.coverage.values())
            errors = ", ".join(f"{channel} {error:.2g}" for channel, error in scores.rmse.items())
            print(f"  {label}: RMSE {errors}; in the 90% band {inside}", flush=True)


def scale(_):
    with tempfile.TemporaryDirectory() as folder:
        for count in (20, 200):
            frames = [
                pd.DataFrame({"run": run, "t": t, "q": x[:, 0], "torque": u[:, 0]})
                for run, (t, x, u) in enumerate(runs_of("pendulum", runs=count, rows=5000))
            ]
            pd.concat(frames).round(6).to_csv(Path(folder, "log.csv"), index=False)
            subprocess.run([sys.executable, __file__, "file", "--path", folder], check=True)


def file(arguments):
    system, read_logs, fit = pz.System.from_dict(manifest("pendulum")), pz.read_logs, pz.fit
    began = time.process_time()
    data = read_logs(arguments.path, system, unmeasured=["w"])
    loaded = time.process_time()
    fit("lnn", data)
    print(
        f"{data.rows} rows: read in {loaded - began:.1f} CPU s, fitted in "
        f"{time.process_time() - loaded:.1f}; peak {resource.getrusage(0).ru_maxrss / 1024:.0f} MB"
    )


def cores(_):
    seconds = []
    for count in (1, 2):
        began, threads = os.times(), {"OMP_NUM_THREADS": str(count)}
        command = [sys.executable, "-m", "physzoo", "compare", "dataset:cartpole"]
        subprocess.run(command, env=os.environ | threads, check=True, stdout=subprocess.DEVNULL)
        *_, user, system, wall = (after - before for after, before in zip(os.times(), began))
        print(f"{count} cores: {wall:.1f} s, and {user + system:.1f} CPU s", flush=True)
        seconds.append(wall)
    print(f"speed-up {seconds[0] / seconds[1]:.2f}x")


if __name__ == "__main__":
    topics = {topic.__name__: topic for topic in (rigs, scale, cores, file)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topic", choices=topics)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--model", help="in place of each rig's usual family")
    parser.add_argument("--path", help="of the logs that `file` times")
    arguments = parser.parse_args()
    topics[arguments.topic](arguments)
