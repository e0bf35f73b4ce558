"""Control of a field and of a chain. An observation is the whole state, as `system` declares it."""

from abc import ABC, abstractmethod
from typing import Any

import gymnasium
import numpy as np

from physzoo.data.simulated_fields import random_fields
from physzoo.data.simulated_graphs import chain_step, chain_system, runge_kutta
from physzoo.system.channels import Input, Scalar
from physzoo.system.domains import Grid
from physzoo.system.system import System


class FieldTask(gymnasium.Env, ABC):
    """The reward is minus the sum of the squared `errors`. `moved` and `errors` take batches."""

    dt: float
    length: int  # steps in an episode

    def __init__(self, system: System) -> None:
        self.system, shape = system, (*system.sites, system.size)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, shape, np.float64)
        low, high = system.input_bounds
        self.action_space = gymnasium.spaces.Box(low, high, dtype=np.float64)

    @abstractmethod
    def start(self) -> np.ndarray: ...

    @abstractmethod
    def moved(self, x: np.ndarray, u: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def errors(self, x: np.ndarray, u: np.ndarray) -> np.ndarray: ...

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.x, self.steps = self.start(), 0
        return self.x.copy(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        u = np.clip(action, *self.system.input_bounds)
        self.x, self.steps = self.moved(self.x, u), self.steps + 1
        reward = -float(np.square(self.errors(self.x, u)).sum())
        return self.x.copy(), reward, False, self.steps >= self.length, {}


class BurgersControl(FieldTask):
    """Four sources steer u_t + u u_x = 0.02 u_xx, on a ring, from a random start to 0.4 sin 2πx."""

    dt, length = 0.05, 50

    def __init__(self, points: int = 32) -> None:
        inputs = [Input(f"source{i}", limits=(-1, 1)) for i in range(4)]
        super().__init__(System([Scalar("u")], inputs, Grid((points,), (1.0,))))
        angles = 2 * np.pi * np.arange(points) / points
        self.target = 0.4 * np.sin(angles)
        self.sources = 2 * np.exp(3 * (np.cos(angles - np.pi / 2 * np.arange(0.5, 4)[:, None]) - 1))

    def start(self) -> np.ndarray:
        seed = int(self.np_random.integers(2**31))
        return 0.4 * random_fields(1, self.system.sites, seed, reach=3).T

    def moved(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        points, heating = len(self.target), u @ self.sources

        def rate(field: np.ndarray) -> np.ndarray:
            left, right = np.roll(field, 1, -1), np.roll(field, -1, -1)
            transport = points * (right - left) * (left + field + right) / 6
            return heating - transport + 0.02 * points**2 * (left - 2 * field + right)

        return runge_kutta(rate, x[..., 0], self.dt, 1 + points**2 // 300)[..., None]

    def errors(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        return np.concatenate([(x[..., 0] - self.target) / len(self.target) ** 0.5, 0.03 * u], -1)


class ChainControl(FieldTask):
    """A force on the mass by the wall must bring the tip of a swinging chain to rest at 0.15."""

    dt, length = 0.1, 100

    def __init__(self, masses: int = 4) -> None:
        super().__init__(chain_system(masses))

    def start(self) -> np.ndarray:
        x = self.np_random.normal(0, [0.1, 0.3], (*self.system.sites, 2))
        x[0] = 0
        return x

    def moved(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        return chain_step(x, u[..., 0], self.dt)

    def errors(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        return np.concatenate([x[..., -1, :1] - 0.15, 0.01 * u], -1)
