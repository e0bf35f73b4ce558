"""physzoo, SAC and DreamerV3 in turn; each peer gets the CPU seconds that physzoo took.

The peers' settings did best on seed 100, of those in TRIED: run with --tune to see them all.
DreamerV3 needs `pip install sheeprl`.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from records import measured

TASKS = {"dmc-cartpole-lnn": "dmc:cartpole-swingup", "dmc-acrobot-lnn": "dmc:acrobot-swingup"}
TRIED = {  # the best first
    "sac": ["--repeat 8 --width 64", "--repeat 4 --width 64", "--repeat 4 --width 256"],
    "dreamer": ["--repeat 8 --ratio 0.5", "--repeat 4 --ratio 0.1", "--repeat 8 --ratio 0.1"],
}
UNLIMITED = {"sac": "--steps 1000000 --every 1000000", "dreamer": ""}


def peer(method, flags, task, seed, seconds, episodes):
    flags += f" {UNLIMITED[method]} --seed {seed} --seconds {seconds} --episodes {episodes}"
    command = [sys.executable, Path(__file__).with_name(f"{method}.py"), task, *flags.split()]
    return subprocess.check_output(command, text=True).splitlines()[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--keep", help="a folder for the agents")
    parser.add_argument("--tune", action="store_true", help="on the cart-pole, for 60 s each")
    options = parser.parse_args()
    if options.tune:
        for method, tried in TRIED.items():
            for flags in tried:
                print(peer(method, flags, "dmc:cartpole-swingup", 100, 60, 3), flush=True)
        return
    for recipe, task in TASKS.items():
        for seed in options.seeds:
            ours = measured(recipe, seed, episodes=options.episodes, keep=options.keep)
            print(json.dumps(ours), flush=True)
            for method, (flags, *_) in TRIED.items():
                seconds = ours["cpu_seconds"]
                print(peer(method, flags, task, seed, seconds, options.episodes), flush=True)


if __name__ == "__main__":
    main()
