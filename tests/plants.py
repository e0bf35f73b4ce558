"""A small environment that no built-in task resembles, and agents trained on it."""

from functools import cache

import gymnasium
import numpy as np

import physzoo as pz
from physzoo.envs.plant import Plant
from physzoo.rl.episodes import evaluate

SLED = pz.System([pz.Position("s"), pz.Velocity("v", of="s")], [pz.Input("push", limits=(-4, 4))])
QUICK = {"steps": 200, "updates": 25, "batch": 32, "horizon": 8, "width": 16, "eval_episodes": 0}
QUICK["discount"] = 0.9
REWARD = "1 / (1 + 4 * s**2)"
GOOD = 22


class Sled(gymnasium.Env):
    """A mass with drag, to bring to rest at 0. Left alone it earns 8, and at best about 35."""

    dt = 0.1

    def __init__(self, gain=1.0, broken_at=None, cliff=np.inf):
        self.gain, self.broken_at, self.cliff, self.steps = gain, broken_at, cliff, 0
        self.action_space = gymnasium.spaces.Box(-4.0, 4.0, (1,))
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = np.array([(-1.0) ** (self.steps // 40), 0.0]), 0
        return self.x, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps, self.time = self.steps + 1, self.time + 1
        push = np.nan if self.steps == self.broken_at else self.gain * float(action[0]) - self.x[1]
        self.x = self.x + self.dt * np.array([self.x[1] + self.dt * push / 2, push])
        return (
            self.x,
            np.nan_to_num(1 / (1 + 4 * self.x[0] ** 2)),
            abs(self.x[0]) > self.cliff,
            self.time == 40,
            {},
        )


def train(env=None, **settings):
    return pz.train(env or Sled(), SLED, **QUICK | settings)


@cache
def trained():
    return train()


def score(agent, env=None):
    return np.mean([episode.rewards.sum() for episode in evaluate(Plant(env or Sled()), agent, 2)])
