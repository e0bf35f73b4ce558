"""The Gymnasium environment of the pole tasks: swing every pole upright and hold it there."""

from typing import Any

import gymnasium
import mujoco
import numpy as np

from physzoo.envs.pole_tasks import TASKS


class Poles(gymnasium.Env):
    """Observations are `qpos` then `qvel`, and actions lie in [-1, 1].

    `mass` scales every body. `randomize` scales each by a further factor within 1 ± that share,
    drawn at each reset.
    """

    def __init__(self, task: str, mass: float = 1.0, randomize: float = 0.0) -> None:
        self.task, self.randomize = TASKS[task], randomize
        self.model = mujoco.MjModel.from_xml_string(self.task.mjcf())
        self.data = mujoco.MjData(self.model)
        self.dt = self.task.dt
        self._masses, self._inertias = mass * self.model.body_mass, mass * self.model.body_inertia
        self.action_space = gymnasium.spaces.Box(-1.0, 1.0, (self.model.nu,), np.float32)
        size = self.model.nq + self.model.nv
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float64)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        noise = 0.01 * self.np_random.standard_normal(self.model.nq)
        factors = 1 + self.randomize * self.np_random.uniform(-1, 1, self.model.nbody)
        self.model.body_mass[:] = factors * self._masses
        self.model.body_inertia[:] = factors[:, None] * self._inertias
        mujoco.mj_setConst(self.model, self.data)
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[:] = noise
        self.data.qpos[int(self.task.cart)] += np.pi
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.data.ctrl[:] = action
        mujoco.mj_step(self.model, self.data)
        # MuJoCo silently resets a state that blew up. Ending there keeps the jump out of sight.
        blew_up = bool(self.data.warning.number.any())
        return self._observation(), 0.0 if blew_up else self._reward(), False, blew_up, {}

    def _observation(self) -> np.ndarray:
        return np.concatenate([self.data.qpos, self.data.qvel])

    def _reward(self) -> float:
        first = int(self.task.cart)
        angles, rates = self.data.qpos[first:].cumsum(), self.data.qvel[first:].cumsum()
        upright = (1 + np.cos(angles).sum() / len(angles)) / 2
        slow = (1 + 0.1 ** ((np.abs(rates).max() / 20) ** 2)) / 2
        offset = abs(self.data.qpos[0]) / 2 if self.task.cart else 0.0
        return float(upright * slow * ((1 + 0.1 ** (offset**2)) / 2 if offset <= 1 else 0.1))
