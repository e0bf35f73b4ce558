"""Any environment, checked, and described as a `System`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

from physzoo.data.arrays import real_numbers
from physzoo.envs import BUILT_IN, observations
from physzoo.envs.joints import read_joints
from physzoo.envs.observations import Reader
from physzoo.envs.pixels import filmed
from physzoo.envs.spaces import Sight, Spaces
from physzoo.envs.suite import Suite
from physzoo.errors import PhyszooError
from physzoo.models.rigid.declaration import system_from_mujoco
from physzoo.system.system import System


def make(name: str, renders: bool = False) -> gymnasium.Env:
    """A built-in task, `dmc:<domain>-<task>`, or a Gymnasium id, which `renders` to arrays."""
    if name.startswith("dmc:"):
        return Suite(name.removeprefix("dmc:"))
    try:
        if name in BUILT_IN:
            return gymnasium.make(f"physzoo/{name}-v0")
        env = gymnasium.make(name)
        can_render = renders and "rgb_array" in env.metadata.get("render_modes", ())
        return gymnasium.make(name, render_mode="rgb_array") if can_render else env
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise PhyszooError(
            f"Cannot open the environment {name!r}: {error} Give a Gymnasium id, "
            f"dmc:<domain>-<task>, or one of: {', '.join(BUILT_IN)}."
        ) from error


class Outcome(NamedTuple):
    observation: np.ndarray | Sight
    reward: float
    terminated: bool
    truncated: bool
    start: np.ndarray | Sight | None  # of the next episode, if the copy was reset within this step


class Plant:
    """What is learned on. Observations come back flat and finite, and actions keep their units.

    With a `picture` size, it is seen in pictures alone. `size` and `system` are of what an
    observation holds beside a picture.
    """

    def __init__(self, env: Any, system: System | None = None, picture: int = 0) -> None:
        self.name = env if isinstance(env, str) else None
        self.env = make(env, bool(picture)) if isinstance(env, str) else env
        self.env = filmed(self.env, picture) if picture else self.env
        self.copies: int = getattr(self.env, "num_envs", 0)  # of a vector environment
        observed, acted = (
            _space(self.env, kind, self.copies) for kind in ("observation", "action")
        )
        self._core: Any = getattr(self.env, "unwrapped", self.env)
        self._core = getattr(getattr(self._core, "envs", [self._core])[0], "unwrapped", self._core)
        own = own if isinstance(own := getattr(self._core, "system", None), System) else None
        self.spaces = Spaces.of(observed, acted, system or own)
        self.system = system = system or (None if self.spaces.pictures else own)
        self.size = self.spaces.size_of(observed)
        if system and not self.size:
            raise PhyszooError("The channels of a picture are found in it. Give no system.")
        is_box = isinstance(acted, gymnasium.spaces.Box)
        self.actions = acted if is_box else gymnasium.spaces.Box(0, 1, (sum(self.spaces.counts),))
        self.bounds = np.array([self.actions.low.ravel(), self.actions.high.ravel()], dtype=float)
        self._reader: Reader | None = None
        step = getattr(self._core, "dt", None)
        self.dt = float(step) if isinstance(step, int | float | np.floating) else None
        self._poses: list[np.ndarray] | None = None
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

    def reset(self, seed: int) -> list[Any]:
        """An observation for each copy of the environment."""
        self._steps = 0
        seen: list[Any] = [
            self._checked(each) for each in self._apart(self.env.reset(seed=seed)[0])
        ]
        is_unknown = self.system is None and self._reader is None and not self.spaces.pictures
        if is_unknown and self.mujoco_model is not None:
            model, data = self.mujoco_model, self._core.data
            for has_act in (True, False):
                joints = np.concatenate([data.qpos, data.qvel, *[data.act] * has_act])
                if self.system is None and np.array_equal(seen[0][: len(joints)], joints):
                    self.system = system_from_mujoco(model, self.size - len(joints), has_act)
            self._reader = None if self.system else read_joints(model, data, seen[0])
        return seen

    def applied(self, action: Any) -> np.ndarray:
        """Inputs, rounded as the environment will get them: a model must learn from what acted."""
        return self.spaces.inputs(action).astype(self.actions.dtype)

    def step(self, inputs: Sequence[np.ndarray]) -> list[Outcome]:
        """Take `applied` inputs for each copy. A copy that has ended begins anew by itself."""
        self._steps += 1
        actions = [self.spaces.action(u.reshape(self.actions.shape)) for u in inputs]
        seen, rewards, ended, cut, info = self.env.step(
            np.array(actions) if self.copies else actions[0]
        )
        if self._poses is not None:
            self._poses.append(self._core.data.qpos.copy())
        rewards = real_numbers(rewards, "A reward").reshape(len(inputs))
        if not np.isfinite(rewards).all():
            raise PhyszooError(
                f"The environment gave a reward of {rewards.sum()} at step {self._steps}."
            )
        lasts = info.get("final_obs", [None] * len(inputs)) if self.copies else [None]
        outcomes = []
        for now, last, reward, *flags in zip(
            self._apart(seen), lasts, rewards, np.ravel(ended), np.ravel(cut)
        ):
            now, (is_end, is_cut) = self._checked(now), map(bool, flags)
            own, start = (now, None) if last is None else (self._checked(last), now)
            outcomes.append(Outcome(own, float(reward), is_end, is_cut, start))
        return outcomes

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
        if self._reader is not None:
            reader, dt = self._reader, self.dt
        elif self.system is None:
            reader, dt = observations.infer(runs, self.dt)
        else:
            reader, dt = observations.match(self.system, runs)
            # A wrapper that repeats actions lengthens the step, and leaves `dt` as it was.
            if self.dt and dt and abs(dt / self.dt - 1) < 0.4:
                dt = self.dt
        return replace(reader, system=self.bounded(reader.system)), dt or self.dt or otherwise

    def bounded(self, system: System) -> System:
        return observations.bounded(system, self.bounds)

    def _apart(self, seen: Any) -> Iterable[Any]:
        return iterate(self.env.observation_space, seen) if self.copies else [seen]

    def _checked(self, observation: Any) -> np.ndarray | Sight:
        seen = self.spaces.flat(observation)
        values = (
            seen.sensors
            if isinstance(seen, Sight)
            else real_numbers(seen, "An observation").ravel()
        )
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
        return seen if isinstance(seen, Sight) else values


def _space(env: Any, kind: str, copies: int) -> Any:
    space = getattr(env, "single_" * bool(copies) + f"{kind}_space", None)
    if space is None:
        raise PhyszooError(f"{env!r} is not a Gymnasium environment: it has no {kind}_space.")
    if copies and env.metadata.get("autoreset_mode") == AutoresetMode.DISABLED:
        raise PhyszooError(
            "A vector environment must reset its copies: choose another autoreset_mode."
        )
    return space
