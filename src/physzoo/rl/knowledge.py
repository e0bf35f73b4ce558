"""What a run knows of its plant, from episodes and from the user, and its first model of that."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from physzoo.data.trajectories import Trajectories
from physzoo.envs.observations import Reader, bounded
from physzoo.envs.plant import Plant
from physzoo.errors import PhyszooError
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics
from physzoo.rl.agent import Agent
from physzoo.rl.episodes import (
    Episode,
)
from physzoo.rl.experience import Experience
from physzoo.rl.model_choice import ModelChoice
from physzoo.rl.settings import Settings
from physzoo.rl.structure import find_structure
from physzoo.rl.vision import Vision
from physzoo.system.system import System

DECISION_SECONDS = 0.04  # the default time for which an action is held


class Prior(NamedTuple):
    """What there is before the first episode."""

    logs: Trajectories | None
    agent: Agent | None


@dataclass
class Knowledge:
    """`episodes` is the trainer's own list, which grows."""

    plant: Plant | None
    settings: Settings
    prior: Prior
    episodes: list[Episode]
    vision: Vision | None
    device: str

    def experience(self, reader: Reader, dt: float, episodes: int | None = None) -> Experience:
        logs = self.prior.logs
        if logs is not None:
            logs = logs.led(self._given_facts().get("lead", 0)).split_at_gaps()
        return Experience(self.episodes[:episodes], logs, reader, dt, self.settings)

    @property
    def _given(self) -> Dynamics | None:
        """The model to start from, if there is one."""
        model = self.settings.model if self.prior.agent is None else self.prior.agent.model
        return model if isinstance(model, Dynamics) else None

    def _given_facts(self) -> dict[str, Any]:
        return {} if self._given is None else self._given.facts

    def fitting(self, seed: int) -> FitOptions:
        return FitOptions(seed, quick=True, filmed=self.vision is not None)

    def choice(self, settings: Settings) -> ModelChoice:
        settings = replace(settings, gradient=self.settings.gradient)
        return ModelChoice(settings, self._given, self.device, self.repeat(settings.dt))

    def first_model(self, seed: int) -> tuple[Dynamics, Reader, float]:
        """The first data show what the system is, and how large its quantities are."""
        logs = self.prior.logs
        # An environment that has no clock is taken to run on that of the logs or of the model.
        dt = self._given_facts().get("step", 1.0) if logs is None else np.median(logs.intervals)
        if self.plant is None:
            assert logs is not None
            reader = Reader(_bounded_as_logged(logs, self.settings))
        elif self.vision:
            reader, dt = self.vision.describe(self.episodes, dt)
            reader = self.prior.agent.reader if self.prior.agent else reader
        else:
            runs = [episode.observations for episode in self.episodes]
            reader, dt = self.plant.describe(runs or [self.plant.reset(seed)[0][None]], dt)
        dt = self.settings.dt or float(dt)
        choice = self.choice(replace(self.settings, dt=dt))
        fitting = replace(self.fitting(seed), quick=logs is None)
        model = choice.first(data := self.experience(reader, dt).data, fitting)
        is_open = logs is None and self._given is None and self.settings.is_plain
        if is_open and self.plant is not None and not choice.is_exact(model, data):
            found = find_structure(
                reader,
                dt,
                self.plant.system is not None,
                lambda other: choice.smooth_error(self.experience(other, dt).data, fitting),
            )
            if found is not reader:
                reader, model = found, choice.first(self.experience(found, dt).data, fitting)
        return model, reader, dt

    def repeat(self, dt: float | None = None) -> int:
        dt = dt or self.settings.dt or (self.plant.dt if self.plant else None)
        usual = int(np.clip(round(DECISION_SECONDS / dt), 1, 20)) if dt else 1
        return self.settings.action_repeat or usual


def _bounded_as_logged(logs: Trajectories, settings: Settings) -> System:
    """An input keeps to the range of the logs under pessimism, and wherever it has no limit."""
    declared, u = logs.system.input_bounds, np.concatenate([u[:-1] for u in logs.u])
    flips = [
        settings.mirror == "all" or name in settings.mirror for name in logs.system.input_names
    ]
    u = np.concatenate([u, np.where(flips, -u, u)])
    logged = np.clip([u.min(0), u.max(0)], *declared)
    is_narrowed = bool(settings.pessimism) & (logged[0] < logged[1])
    bounds = np.where(np.isfinite(declared) & ~is_narrowed, declared, logged)
    if not (bounds.size and (bounds[0] < bounds[1]).all()):
        raise PhyszooError("To learn a controller, the logs need inputs, and each must vary.")
    return bounded(logs.system, bounds)
