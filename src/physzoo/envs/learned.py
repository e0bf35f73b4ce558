"""Any model as a Gymnasium environment, alone or many side by side."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from physzoo.control.observer import input_range
from physzoo.data.arrays import by_label, real_numbers
from physzoo.dynamics.step_length import step_length
from physzoo.dynamics.stepper import Stepper
from physzoo.dynamics.threads import threads_for
from physzoo.errors import PhyszooError
from physzoo.models.interface import Dynamics
from physzoo.numerics.matrices import array

LOST = 1e6  # spreads from the centre, where a run counts as diverged


class VectorModelEnv(VectorEnv):
    """An observation is `x`, and an action is `u`, in the system's units.

    `reward(x, u)` and `terminated(x)` take batches, with `x` the state after the step. Without
    them the reward is 0 and episodes last `steps`. `start` holds states to draw from, or is a
    function of a NumPy generator that gives one; by default starts lie within a spread of the
    data's centre. A run that diverges is truncated at its last sound state, with `diverged` set in
    `info`. An ended run is reset by the next step, as is Gymnasium's default.
    """

    def __init__(
        self,
        model: Dynamics,
        num_envs: int,
        *,
        reward: Callable[[np.ndarray, np.ndarray], ArrayLike] | None = None,
        terminated: Callable[[np.ndarray], ArrayLike] | None = None,
        start: ArrayLike | Callable[[np.random.Generator], ArrayLike] | None = None,
        dt: float | None = None,
        steps: int = 200,
    ) -> None:
        if not isinstance(model, Dynamics):
            raise PhyszooError(f"A model is needed here, not {model!r:.100}.")
        dt = step_length(model, dt)
        for name, count in (("num_envs", num_envs), ("steps", steps)):
            if not isinstance(count, Integral) or count < 1:
                raise PhyszooError(f"{name} must be a whole number, 1 or more, not {count!r}.")
        self.model, self.num_envs, self.dt, self.steps = model, int(num_envs), dt, steps
        self.reward, self.terminated = reward, terminated
        self.shape = (*model.system.sites, model.system.size)
        self.start = start if start is None or callable(start) else self._states(start)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self._bounds = input_range(model)
        self._center, self._spread = array(model.scales.center), array(model.scales.spread)
        self.single_action_space = Box(*self._bounds.astype(np.float32))
        self.single_observation_space = Box(-np.inf, np.inf, self.shape, np.float64)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self._parts = int(model.substeps(model.tensor(np.float64(dt))))
        self._stepper: Stepper | None = None
        self._z = np.empty((0, 0))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stepper": None}  # a copy compiles its own

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """`options={"x": ...}` gives the first state, or one for each run."""
        super().reset(seed=seed)
        x = self._states(options["x"]) if "x" in (options := options or {}) else None
        if x is not None and len(x) not in (1, self.num_envs):
            raise PhyszooError(f"Give one first state, or {self.num_envs}; not {len(x)}.")
        x = self._drawn(self.num_envs) if x is None else np.resize(x, (self.num_envs, *self.shape))
        self._z = self._initial(x)
        self._age, self._ended = np.zeros(self.num_envs, int), np.zeros(self.num_envs, bool)
        return self._physical(self._z), {}

    @torch.no_grad()
    def step(self, actions: ArrayLike) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if not self._z.size:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        u = by_label(actions, self.model.system.input_names, "An action")
        shape = self.num_envs, self._bounds.shape[1]
        if u.size != math.prod(shape) or not np.isfinite(u).all():
            raise PhyszooError(f"An action must be {shape[1]} finite numbers, not {actions!r}.")
        u, fresh, tensor = u.reshape(shape).clip(*self._bounds), self._ended, self.model.tensor
        self._stepper = self._stepper or Stepper(self.model)
        with threads_for(self.model, len(u)):
            z = array(self._stepper.step(tensor(self._z), tensor(u), self.dt, self._parts))
        is_near = np.abs(self._physical(z) - self._center) < LOST * self._spread
        diverged = ~is_near.reshape(len(z), -1).all(1) & ~fresh
        z[diverged] = self._z[diverged]
        if fresh.any():
            z[fresh] = self._initial(self._drawn(int(fresh.sum())))
        self._z, self._age, x = z, np.where(fresh, 0, self._age + 1), self._physical(z)
        rewards = np.where(fresh, 0.0, self._each("reward", x, u))
        terminated = (self._each("terminated", x) != 0) & ~fresh
        truncated = diverged | (self._age >= self.steps)
        self._ended = terminated | truncated
        info = {"diverged": diverged, "_diverged": diverged} if diverged.any() else {}
        return x, rewards, terminated, truncated, info

    def _each(self, name: str, *arguments: np.ndarray) -> np.ndarray:
        if (function := getattr(self, name)) is None:
            return np.zeros(self.num_envs)
        values = real_numbers(function(*arguments), name)
        if values.shape not in ((), (self.num_envs,)):
            raise PhyszooError(
                f"{name} takes a batch and must give one value for each sample, not an array "
                f"shaped {values.shape}. Write x[:, 0], not x[0]."
            )
        return np.broadcast_to(values, self.num_envs)

    def _drawn(self, count: int) -> np.ndarray:
        random = self.np_random
        if callable(self.start):
            return self._states([self.start(random) for _ in range(count)])
        if self.start is not None:
            return random.choice(self.start, count)
        offsets = random.uniform(-1, 1, (count, *(1,) * len(self.shape[1:]), self.shape[-1]))
        x = (self._center + self._spread * offsets).clip(*self.model.system.bounds)
        return array(self.model.geometry.normalised(self.model.tensor(x + np.zeros(self.shape))))

    def _states(self, values: Any) -> np.ndarray:
        x = by_label(values, self.model.system.names, "A start")
        x = np.array(x, ndmin=len(self.shape) + 1)
        if x.shape[1:] != self.shape or not len(x) or np.isinf(x).any():
            raise PhyszooError(
                f"A start must be finite and shaped {self.shape}, not {x.shape[1:]}."
            )
        return x

    @torch.no_grad()
    def _initial(self, x: np.ndarray) -> np.ndarray:
        return array(self.model.initial(self.model.tensor(x)).flat())

    def _physical(self, z: np.ndarray) -> np.ndarray:
        return z[:, : math.prod(self.shape)].reshape(-1, *self.shape).copy()


class ModelEnv(gymnasium.Env):
    """One run of `VectorModelEnv`, whose settings it takes."""

    def __init__(self, model: Dynamics, **settings: Any) -> None:
        self._runs = VectorModelEnv(model, 1, **settings)
        self.dt = self._runs.dt
        self.action_space = self._runs.single_action_space
        self.observation_space = self._runs.single_observation_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._runs.np_random = self.np_random
        return self._runs.reset(options=options)[0][0], {}

    def step(self, action: ArrayLike) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        x, rewards, terminated, truncated, info = self._runs.step(action)
        self._runs._ended[:] = False  # only the caller resets a single environment
        notes = {"diverged": True} if info else {}
        return x[0], float(rewards[0]), bool(terminated[0]), bool(truncated[0]), notes
