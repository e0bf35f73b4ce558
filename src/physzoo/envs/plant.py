"""Any environment with continuous actions, checked, and described as a `System`."""

from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np

from physzoo.data.arrays import real_numbers
from physzoo.envs import BUILT_IN, observations
from physzoo.envs.observations import Reader
from physzoo.envs.suite import Suite
from physzoo.errors import PhyszooError
from physzoo.models.rigid.declaration import system_from_mujoco
from physzoo.system.system import System


def make(name: str) -> gymnasium.Env:
    """A built-in task, `dmc:<domain>-<task>`, or a Gymnasium id."""
    if name.startswith("dmc:"):
        return Suite(name.removeprefix("dmc:"))
    try:
        return gymnasium.make(f"physzoo/{name}-v0" if name in BUILT_IN else name)
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise PhyszooError(
            f"Cannot open the environment {name!r}: {error} Give a Gymnasium id, "
            f"dmc:<domain>-<task>, or one of: {', '.join(BUILT_IN)}."
        ) from error


class Plant:
    """What is learned on. Observations come back flat and finite, and actions keep their units."""

    def __init__(self, env: str | gymnasium.Env, system: System | None = None) -> None:
        self.name = env if isinstance(env, str) else None
        self.env = make(env) if isinstance(env, str) else env
        self.actions = _box(self.env, "action")
        self.size = int(np.prod(_box(self.env, "observation").shape))
        self.bounds = np.array([self.actions.low.ravel(), self.actions.high.ravel()], dtype=float)
        self._core: Any = getattr(self.env, "unwrapped", self.env)
        step = getattr(self._core, "dt", None)
        self.dt = float(step) if isinstance(step, int | float | np.floating) else None
        self._poses: list[np.ndarray] | None = None
        own = getattr(self._core, "system", None)
        self.system = system = system or (own if isinstance(own, System) else None)
        if system is not None:
            observations.observed(system, self.size)
            if len(system.inputs) not in (0, self.bounds.shape[1]):
                raise PhyszooError(
                    f"The system has {len(system.inputs)} inputs, but the environment takes "
                    f"{self.bounds.shape[1]} actions."
                )
            if system.inputs:
                self.bounds = self.bounds.clip(*system.input_bounds)
        if not (np.isfinite(self.bounds).all() and (self.bounds[0] < self.bounds[1]).all()):
            raise PhyszooError(
                f"Each action needs finite bounds, not {self.bounds.T.tolist()}. Give them in the "
                "action space, or as the limits of the system's inputs."
            )

    def reset(self, seed: int) -> np.ndarray:
        self._steps = 0
        observation = self._checked(self.env.reset(seed=seed)[0])
        if self.system is None and self.mujoco_model is not None:
            joints = np.concatenate([self._core.data.qpos, self._core.data.qvel])
            if np.array_equal(observation[: len(joints)], joints):
                self.system = system_from_mujoco(self.mujoco_model, self.size - len(joints))
        return observation

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        """The observation, the reward, and whether the episode terminated or was cut off."""
        self._steps += 1
        shaped = action.astype(self.actions.dtype).reshape(self.actions.shape)
        observation, reward, terminated, truncated, _ = self.env.step(shaped)
        if self._poses is not None:
            self._poses.append(self._core.data.qpos.copy())
        reward = real_numbers(reward, "A reward").item()
        if not np.isfinite(reward):
            raise PhyszooError(f"The environment gave a reward of {reward} at step {self._steps}.")
        return self._checked(observation), reward, bool(terminated), bool(truncated)

    @property
    def mujoco_model(self) -> Any:
        model = getattr(self._core, "model", None)
        return model if type(model).__name__ == "MjModel" and hasattr(self._core, "data") else None

    def record_poses(self) -> list[np.ndarray]:
        """A list that from now on receives a MuJoCo environment's `qpos` after each step."""
        self._poses = []
        return self._poses

    def describe(self, runs: list[np.ndarray], otherwise: float = 1.0) -> tuple[Reader, float]:
        """The reader of observations and the length of a step, given some runs of observations."""
        if self.system is None:
            reader, dt = observations.infer(runs, self.dt)
        else:
            reader, dt = observations.match(self.system, runs)
            # A wrapper that repeats actions lengthens the step, and leaves `dt` as it was.
            if self.dt and dt and abs(dt / self.dt - 1) < 0.4:
                dt = self.dt
        return replace(reader, system=self.bounded(reader.system)), dt or self.dt or otherwise

    def bounded(self, system: System) -> System:
        return observations.bounded(system, self.bounds)

    def _checked(self, observation: Any) -> np.ndarray:
        values = real_numbers(observation, "An observation").ravel()
        if len(values) != self.size:
            raise PhyszooError(
                f"An observation holds {len(values)} numbers, but its space says {self.size}."
            )
        if not np.isfinite(values).all():
            place = int(np.isfinite(values).argmin())
            raise PhyszooError(
                f"The environment gave NaN or infinity ({values[place]}) as number {place} of its "
                f"observation, at step {self._steps} of an episode."
            )
        return values


def _box(env: Any, kind: str) -> gymnasium.spaces.Box:
    space = getattr(env, f"{kind}_space", None)
    if space is None:
        raise PhyszooError(f"{env!r} is not a Gymnasium environment: it has no {kind}_space.")
    if not isinstance(space, gymnasium.spaces.Box):
        is_discrete = "Discrete" in type(space).__name__
        hint = "discrete ones are not supported" if is_discrete else "flatten them into one"
        raise PhyszooError(f"physzoo needs continuous {kind}s (a Box), not {space}: {hint}.")
    return space
