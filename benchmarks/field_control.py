"""The share of the best possible improvement over no control that `train` reaches.

    python benchmarks/field_control.py burgers chain --seeds 1 2

The best is the optimal open-loop plan on the true simulator, which is deterministic. The agent
gets observations and rewards alone.
"""

import argparse
import json
import time

import numpy as np
from scipy.optimize import least_squares

import physzoo as pz
from physzoo.envs.field_tasks import BurgersControl, ChainControl

TASKS = {"burgers": (BurgersControl, "pde"), "chain": (ChainControl, "pde")}
STARTS = range(500, 505)


def bounds(env, seed):
    """The returns of no control and of the best plan."""
    start, count = env.reset(seed=seed)[0], env.length * len(env.system.inputs)

    def errors(plans):
        x, found = np.repeat(start[None], len(plans), 0), []
        for u in plans.reshape(len(plans), env.length, -1).swapaxes(0, 1):
            x = env.moved(x, u)
            found.append(env.errors(x, u))
        return np.hstack(found)

    def jacobian(plan):
        values = errors(plan + 1e-6 * np.eye(count + 1, count, -1))
        return 1e6 * (values[1:] - values[0]).T

    limits = np.tile(env.system.input_bounds, env.length)
    best = least_squares(lambda p: errors(p[None])[0], np.zeros(count), jacobian, limits, ftol=1e-3)
    return -np.square(errors(np.zeros((1, count)))).sum(), -2 * best.cost


def episode(env, agent, seed):
    observation, total = env.reset(seed=seed)[0], 0.0
    agent.reset()
    for step in range(env.length):
        if step % agent.action_repeat == 0:
            action = agent.act(observation)
        observation, reward, *_ = env.step(action)
        total += reward
    return total


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--settings", type=json.loads, default={}, help="of train, as JSON")
    options = parser.parse_args()
    for name in options.tasks:
        env, family = TASKS[name][0](), TASKS[name][1]
        idle, best = np.mean([bounds(env, seed) for seed in STARTS], 0)
        settings = {"steps": 1000, "eval_episodes": 0} | options.settings
        for seed in options.seeds:
            start = time.process_time()
            agent = pz.train(env, system=env.system, model=family, seed=seed, **settings)
            seconds = time.process_time() - start
            reached = np.mean([episode(env, agent, each) for each in STARTS])
            print(
                f"{name}, seed {seed}: {seconds:.0f} s, return {reached:.3f} from {idle:.3f} to "
                f"{best:.3f}: {(reached - idle) / (best - idle):.1%}",
                flush=True,
            )
