"""Run the recipes in training/agents over fresh seeds, each run in a process of its own.

python benchmarks/records.py                          every recipe, seeds 0 to 2
python benchmarks/records.py cartpole-lnn --set 'model="mlp"' --seeds 0 1 --keep runs

Each line gives the last policy's mean return over 5 episodes, and the CPU seconds and peak memory
of training from the start of the process. Evaluation is left out of the seconds.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
import tomllib
from pathlib import Path

RECIPES = Path(__file__).resolve().parents[1] / "training" / "agents"


def one_run(name, seed, changes, episodes, keep):
    import numpy as np

    import physzoo as pz
    from physzoo.envs.plant import Plant
    from physzoo.rl.episodes import evaluate

    recipe = tomllib.loads((RECIPES / f"{name}.toml").read_text())
    recipe.pop("summary", None)
    agent = pz.train(**recipe | {"seed": seed, "eval_episodes": 0} | changes)
    seconds, usage = time.process_time(), resource.getrusage(resource.RUSAGE_SELF)
    returns = [episode.rewards.sum() for episode in evaluate(Plant(agent.env), agent, episodes)]
    if keep:
        agent.save(Path(keep) / f"{name}-{seed}", overwrite=True)
    result = {"recipe": name, **changes, "seed": seed, "steps": agent.history[-1]["steps"]}
    result |= {"return": round(np.mean(returns), 1), "cpu_seconds": round(seconds, 1)}
    rewards = [round(row["mean_reward"], 2) for row in agent.history]
    return result | {"peak_mb": usage.ru_maxrss // 1024, "training_rewards": rewards}


def measured(name, seed, changes=None, episodes=5, keep=None):
    job = json.dumps([name, seed, changes or {}, episodes, keep])
    command = [sys.executable, __file__, "--job", job]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=sorted(p.stem for p in RECIPES.glob("*.toml")))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], help="NAME=VALUE, as in TOML")
    parser.add_argument("--episodes", type=int, default=5)
    parser.add_argument("--keep", help="a folder for the agents")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        print(json.dumps(one_run(*json.loads(options.job))))
        return
    changes = tomllib.loads("\n".join(options.set))
    for name in options.names:
        for seed in options.seeds:
            print(
                json.dumps(measured(name, seed, changes, options.episodes, options.keep)),
                flush=True,
            )


if __name__ == "__main__":
    main()
