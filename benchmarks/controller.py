"""physzoo beside Stable-Baselines3 SAC on dm_control's cart-pole swing-up, turn by turn.

Each run is a new process. SAC stops when it first passes 800. Its settings were the fastest
on seed 100 of action repeats 4 and 8, widths 64 and 256.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import mean

from records import measured

SAC = [sys.executable, str(Path(__file__).with_name("sac.py")), "dmc:cartpole-swingup"]
SAC += ["--target", "800", "--repeat", "8", "--width", "64"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    parser.add_argument("--keep", help="a folder for the agents")
    options = parser.parse_args()
    ours, theirs = [], []
    for seed in options.seeds:
        ours.append(measured("dmc-cartpole-lnn", seed, keep=options.keep))
        theirs.append(json.loads(subprocess.check_output([*SAC, "--seed", str(seed)])))
        print(json.dumps(ours[-1]), json.dumps(theirs[-1]), sep="\n", flush=True)
    for name, runs in (("physzoo", ours), ("SAC", theirs)):
        keys = ("return", "steps", "cpu_seconds", "peak_mb")
        print(name, {key: round(mean(run[key] for run in runs), 1) for key in keys})


if __name__ == "__main__":
    main()
