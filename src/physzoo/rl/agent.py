"""A trained controller, with its world model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from physzoo.constraints.safety import SafetyFilter
from physzoo.dynamics import storage
from physzoo.dynamics.interface import Dynamics
from physzoo.dynamics.state import State
from physzoo.envs.observations import Reader
from physzoo.errors import PhyszooError
from physzoo.filtering.compensation import Compensator
from physzoo.models.restoring import restore
from physzoo.rl.brain import Brain
from physzoo.rl.senses import Senses
from physzoo.rl.settings import Settings
from physzoo.runtime import seeded, usable_device


class Agent:
    """Call `reset` when an episode starts, and hold each action for `action_repeat` steps.

    `history` has one row of metrics for each round of training.
    """

    def __init__(
        self, model: Dynamics, reader: Reader, settings: Settings, env: str | None = None
    ) -> None:
        assert settings.dt and settings.action_repeat
        self.model, self.reader, self.settings, self.env = model, reader, settings, env
        self.dt, self.action_repeat = settings.dt, settings.action_repeat
        self.senses = Senses(model, settings)
        self.brain = Brain(self.senses, settings).to(model.scales.center.device)
        self.history: list[dict[str, float]] = []
        self.reset()

    def reset(self) -> None:
        self._last: tuple[State, Tensor] | None = None
        self._corrections: list[Callable[[np.ndarray, np.ndarray], np.ndarray]] = []
        interval = self.dt * self.action_repeat
        if self.settings.safety:
            self._corrections.append(SafetyFilter(self.model, interval))
        if self.settings.phyfilter:
            self._corrections.append(Compensator(self.model, interval))

    @torch.no_grad()
    def act(self, observation: ArrayLike, noise: ArrayLike = 0.0) -> np.ndarray:
        """The action (inputs,), within the environment's bounds. `noise` is added before squashing."""
        values = np.asarray(observation, dtype=float).reshape(1, -1)
        if values.shape[1] != self.reader.size or not np.isfinite(values).all():
            raise PhyszooError(
                f"An observation must be {self.reader.size} finite numbers, not {observation!r}."
            )
        x = self.reader(values)
        state = self._take_in(self.model.tensor(x))
        mean = self.brain.actor(self.senses(state).float())
        u = self.senses.command((self.model.tensor(mean) + self.model.tensor(noise)).tanh())
        action = u[0].cpu().numpy().clip(*self.model.system.input_bounds)
        for correct in self._corrections:
            action = correct(x[0], action)
        self._last = state, self.model.tensor(action[None])
        return action

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        storage.save(Path(folder), self.config(), self.tensors(), overwrite=overwrite)

    def config(self) -> dict[str, Any]:
        settings = self.settings.described()
        if isinstance(self.settings.model, Dynamics):
            settings["model"] = self.settings.model.family
        agent = {"env": self.env, "sources": self.reader.sources, "settings": settings}
        return self.model.config() | {"agent": agent | {"history": self.history}}

    def tensors(self) -> dict[str, Tensor]:
        return self.model.state_dict() | self.brain.state_dict(prefix="agent/brain/")

    def _take_in(self, x: Tensor) -> State:
        if self._last is None or not self._last[0].hidden.shape[1]:
            return self.model.initial(x)
        state = self.model.observe(self.model.step(*self._last, self.dt * self.action_repeat), x)
        return state if state.flat().isfinite().all() else self.model.initial(x)


def restore_agent(
    config: dict[str, Any],
    tensors: dict[str, Tensor],
    source: str,
    device: str,
    functions: dict[str, Any],
) -> Agent:
    if "agent" not in config:
        raise PhyszooError(f"{source} holds a model and no agent. Open it with physzoo.load.")
    model = restore(config, tensors, source, functions).to(usable_device(device))
    try:
        saved = config["agent"]
        settings = Settings.of(**saved["settings"])
        with seeded(0):
            agent = Agent(model, Reader(model.system, saved["sources"]), settings, saved["env"])
        agent.brain.load_state_dict(under("agent/brain/", tensors))
        agent.history = list(saved["history"])
    except (LookupError, TypeError, AttributeError, RuntimeError, AssertionError) as error:
        raise PhyszooError(f"{source} does not describe an agent: {error!r}") from error
    return agent


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
