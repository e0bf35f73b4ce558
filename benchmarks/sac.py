"""Stable-Baselines3 SAC, the peer of `equal_time.py` and `suite.py`. Prints one JSON line.

On dm_control it sees the suite's own observation and stops when it first passes `--target`.
Time spent on evaluation is left out of its CPU seconds. A point of `curve` holds the steps, the
return and the CPU seconds so far.
"""

import argparse
import json
import os
import resource
import time

os.environ.setdefault("MUJOCO_GL", "disable")

import gymnasium as gym
import numpy as np
import torch

EVALUATION_SEED = 10_000
SETTINGS = ("task", "seed", "repeat", "width", "rate", "discount")


class Suite(gym.Env):
    def __init__(self, name, repeat, seed):
        from dm_control import suite

        self.env = suite.load(*name.removeprefix("dmc:").split("-"), task_kwargs={"random": seed})
        self.repeat = repeat
        self.action_space = gym.spaces.Box(-1, 1, self.env.action_spec().shape)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.reset()[0].shape)

    @staticmethod
    def flatten(step):
        return np.concatenate([np.ravel(v) for v in step.observation.values()], dtype=np.float32)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.env.task.random.seed(seed)
        return self.flatten(self.env.reset()), {}

    def step(self, action):
        reward = 0.0
        for _ in range(self.repeat):
            step = self.env.step(action)
            reward += step.reward
            if step.last():
                break
        return self.flatten(step), reward, False, step.last(), {}


def score(agent, env, episodes):
    total = 0.0
    for episode in range(episodes):
        observation, done = env.reset(seed=EVALUATION_SEED + episode)[0], False
        while not done:
            action = agent.predict(observation, deterministic=True)[0]
            observation, reward, terminated, truncated, _ = env.step(action)
            total, done = total + float(reward), terminated or truncated
    return total / episodes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--every", type=int, default=4000, help="steps between evaluations")
    parser.add_argument("--episodes", type=int, default=2)
    parser.add_argument("--target", type=float, default=float("inf"))
    parser.add_argument("--seconds", type=float, default=float("inf"), help="of CPU, at most")
    parser.add_argument("--least", type=int, default=0, help="steps, whatever the seconds")
    parser.add_argument("--repeat", type=int, default=1, help="action repeat (dm_control only)")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--rate", type=float, default=1e-3)
    parser.add_argument("--discount", type=float, default=0.99, help="for each action")
    options = parser.parse_args()
    torch.set_num_threads(1)
    from stable_baselines3 import SAC

    def make():
        if options.task.startswith("dmc:"):
            return Suite(options.task, options.repeat, options.seed)
        return gym.make(options.task)

    agent = SAC(
        "MlpPolicy",
        make(),
        learning_rate=options.rate,
        gamma=options.discount,
        policy_kwargs={"net_arch": [options.width] * 2},
        seed=options.seed,
    )
    test, scoring, curve = make(), 0.0, []

    def has_time(*_):
        is_early = agent.num_timesteps * options.repeat < options.least
        return is_early or time.process_time() - scoring < options.seconds

    for _ in range(options.steps // options.every):
        agent.learn(options.every // options.repeat, has_time, reset_num_timesteps=False)
        start, steps = time.process_time(), agent.num_timesteps * options.repeat
        earned = score(agent, test, options.episodes)
        curve.append((steps, round(earned, 1), round(start - scoring, 1)))
        scoring += time.process_time() - start
        if curve[-1][1] > options.target or not has_time():
            break
    result = {
        "method": "sac",
        **{key: vars(options)[key] for key in SETTINGS},
        "steps": curve[-1][0],
        "return": curve[-1][1],
        "cpu_seconds": round(time.process_time() - scoring, 1),
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "curve": curve,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
