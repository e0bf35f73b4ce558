"""What the suite needs to give `rssm` the same pictures for the same time."""

import time

import gymnasium
import numpy as np

from physzoo.envs.pixels import filmed
from physzoo.envs.plant import make
from physzoo.rl.episodes import RandomPolicy

COMPONENTS = 24  # a little better than 8, on cartpole-swingup with seed 100


class Timed(gymnasium.Wrapper):
    """A task in 64 x 64 pictures, which stops the run once it has had its CPU seconds."""

    def __init__(self, task, allowed):
        super().__init__(filmed(make(task), 64))
        self.allowed = allowed

    def step(self, action):
        if time.process_time() > self.allowed:
            raise TimeoutError
        return self.env.step(action)


class Components(gymnasium.ObservationWrapper):
    """The principal components of the blurred pictures: an encoder that assumes no structure.

    The 3,000 random steps that they are taken from are not counted.
    """

    def __init__(self, env, seed):
        super().__init__(env)
        bounds = np.array([env.action_space.low, env.action_space.high])
        policy, frames = RandomPolicy(bounds, 12, np.random.default_rng(seed)), []
        for episode in range(15):
            env.reset(seed=seed + 1000 * episode)
            policy.reset()
            frames += [env.step(policy.act(None))[0] for _ in range(200)][::3]
        pixels = np.array([self.blurred(frame) for frame in frames])
        self.mean = pixels.mean(0)
        _, sizes, axes = np.linalg.svd(pixels - self.mean, full_matrices=False)
        self.axes = axes[:COMPONENTS] / sizes[0] * len(pixels) ** 0.5
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (COMPONENTS,), float)

    def blurred(self, frame):
        from scipy.ndimage import gaussian_filter

        return gaussian_filter(frame / 255, (3, 3, 0))[1::3, 1::3].ravel()

    def observation(self, frame):
        return self.axes @ (self.blurred(frame) - self.mean)
