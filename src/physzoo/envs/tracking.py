"""`Tracking`: an environment under an `MPC`, whose actions are that controller's goals."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from physzoo.control.mpc.controller import MPC
from physzoo.envs.plant import make
from physzoo.errors import PhyszooError, unknown
from physzoo.models.layers import whole_number


class Tracking(gymnasium.Env):
    """A policy that learns here sets goals, and the MPC tracks them: a hierarchical policy.

    `goals` gives the least and the greatest value of each parameter that an action sets. A step
    lasts `calls` of the MPC, and earns all their rewards. `row` turns an observation into what the
    MPC takes, if it is not that already.
    """

    def __init__(
        self,
        env: str | gymnasium.Env,
        mpc: MPC,
        goals: Mapping[str, tuple[float, float]],
        *,
        calls: int = 4,
        row: Callable[[Any], ArrayLike] = lambda observation: observation,
    ) -> None:
        self.env, self.mpc, self.row = make(env) if isinstance(env, str) else env, mpc, row
        self.calls, self.goals = whole_number(calls, "calls", 1, 10**4), list(goals)
        for name in set(goals) - set(mpc.objective.names):
            raise unknown("parameter in goals:", name, mpc.objective.names)
        ends = np.array([*goals.values()], np.float32)
        if ends.shape[1:] != (2,) or not (np.isfinite(ends).all() and (np.diff(ends) > 0).all()):
            raise PhyszooError(f"Each goal needs a least and a greater value, not {goals!r}.")
        self.action_space = gymnasium.spaces.Box(*ends.T)
        self.observation_space, self.dt = self.env.observation_space, self.calls * mpc.dt
        step = getattr(self.env.unwrapped, "dt", mpc.dt)
        self._repeat = round(mpc.dt / step)
        if abs(self._repeat * step / mpc.dt - 1) > 0.01:
            raise PhyszooError(
                f"The MPC's dt of {mpc.dt:g} must be a multiple of the environment's step, "
                f"{step:g}."
            )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.mpc.reset()
        self._observation, info = self.env.reset(seed=seed, options=options)
        return self._observation, info

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        goals, earned, space = dict(zip(self.goals, action)), 0.0, self.env.action_space
        for step in range(self.calls * self._repeat):
            if step % self._repeat == 0:
                u = self.mpc(self.row(self._observation), **goals)
            self._observation, reward, ended, cut, info = self.env.step(u.astype(space.dtype))
            earned += float(reward)
            if ended or cut:
                break
        return self._observation, earned, ended, cut, info | {"status": self.mpc.status}

    def close(self) -> None:
        self.env.close()
