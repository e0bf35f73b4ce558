"""CPU seconds to a return of 800 on dm_control's cart-pole swing-up: physzoo and SAC, in turn.

Each run is a new process. Both are scored on the same two starts as they learn, and the time for
that is left out. SAC stops when it passes the target; physzoo runs its default 5,000 steps. SAC's
setting passed in the fewest steps on seed 100, of those in TRIED: --tune runs them all.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

TASK, TARGET, EPISODES = "dmc:cartpole-swingup", 800, 2
TRIED = [  # the best first
    "--repeat 8 --width 64 --rate 3e-3 --discount 0.95",
    "--repeat 8 --width 64 --rate 1e-3 --discount 0.99",
    "--repeat 8 --width 64 --rate 3e-3 --discount 0.99",
    "--repeat 8 --width 256 --rate 1e-3 --discount 0.95",
]


def ours(seed):
    """The steps, the return and the CPU seconds so far, after each round."""
    import physzoo as pz
    from physzoo.rl.episodes import evaluate

    seconds, scoring = [], 0.0

    def timed(plant, agent, _):
        nonlocal scoring
        start = time.process_time()
        seconds.append(round(start - scoring, 1))
        episodes = evaluate(plant, agent, EPISODES)
        scoring += time.process_time() - start
        return episodes

    with mock.patch("physzoo.rl.trainer.evaluate", timed):
        history = pz.train(TASK, seed=seed).history
    return [(row["steps"], round(row["return"], 1), at) for row, at in zip(history, seconds)]


def measured(label, script, flags):
    output = subprocess.check_output([sys.executable, script, *flags.split()], text=True)
    curve = json.loads(output.splitlines()[-1])["curve"]
    passed = next((point for point in curve if point[1] > TARGET), None)
    print(json.dumps({"run": label, "passed": passed, "curve": curve}), flush=True)


def sac(flags, seed, seconds):
    limits = f"--target {TARGET} --episodes {EPISODES} --steps 200000 --seconds {seconds}"
    script = Path(__file__).with_name("sac.py")
    measured(f"SAC {flags}, seed {seed}", script, f"{TASK} {flags} {limits} --seed {seed}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[11, 12, 13, 14, 15])
    parser.add_argument("--tune", action="store_true", help="each of SAC's settings, for 50 s")
    parser.add_argument("--job", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job is not None:
        print(json.dumps({"curve": ours(options.job)}))
    elif options.tune:
        for flags in TRIED:
            sac(flags, 100, 50)
    else:
        for seed in options.seeds:
            measured(f"physzoo, seed {seed}", __file__, f"--job {seed}")
            sac(TRIED[0], seed, 120)


if __name__ == "__main__":
    main()
