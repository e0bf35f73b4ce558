"""A task of the DeepMind Control Suite as a Gymnasium environment."""

import os
import warnings
from typing import Any

import gymnasium
import numpy as np

from physzoo.errors import require, unknown


class Suite(gymnasium.Env):
    """Observations are `qpos`, `qvel`, `act`, then what the task shows of its target."""

    def __init__(self, name: str) -> None:
        os.environ.setdefault("MUJOCO_GL", "disable")  # dm_control itself renders nothing
        suite = require("dm_control.suite", "dmc")
        names = [f"{domain}-{task}" for domain, task in suite.ALL_TASKS]
        if name not in names:
            raise unknown("dm_control task", name, names)
        with warnings.catch_warnings(action="ignore"):
            self.env = suite.load(*name.split("-"))
        self.dt = self.env.control_timestep()
        actions = self.env.action_spec()
        low, high = (side.astype(np.float32) for side in (actions.minimum, actions.maximum))
        self.action_space = gymnasium.spaces.Box(low, high)
        shape = self.reset()[0].shape
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, shape, np.float64)

    @property
    def model(self) -> Any:
        return self.env.physics.model.ptr

    @property
    def data(self) -> Any:
        return self.env.physics.data.ptr

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self.env.task.random.seed(seed)
        return self._observation(self.env.reset()), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        step = self.env.step(action)
        terminated = bool(step.last() and step.discount == 0)
        truncated = step.last() and not terminated
        return self._observation(step), float(step.reward), terminated, truncated, {}

    def _observation(self, step: Any) -> np.ndarray:
        targets = [np.ravel(value) for key, value in step.observation.items() if "target" in key]
        return np.concatenate([self.data.qpos, self.data.qvel, self.data.act, *targets])
