"""A trained controller, with its world model."""

from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from physzoo.control.compensator import Compensator
from physzoo.control.mpc.controller import MPC
from physzoo.control.mppi import MPPI
from physzoo.control.safety import SafetyFilter
from physzoo.control.tracker import TrajectoryTracker
from physzoo.data.arrays import by_label, labelled
from physzoo.dynamics.state import State
from physzoo.dynamics.stepper import fingerprint
from physzoo.dynamics.threads import threads_for
from physzoo.envs.observations import Reader, bounded
from physzoo.envs.plant import Plant
from physzoo.envs.spaces import Spaces
from physzoo.errors import PhyszooError
from physzoo.estimation.estimator import Estimator
from physzoo.io import storage
from physzoo.io.rebuilding import rebuilding
from physzoo.models.interface import Dynamics
from physzoo.models.restoring import restore
from physzoo.numerics.matrices import array
from physzoo.perception.camera import Camera
from physzoo.rl.actor_critic import ActorCritic
from physzoo.rl.features import FeatureEncoder
from physzoo.rl.imagination import Imagination, most_parts
from physzoo.rl.planning import predictive_controller, sampling_planner, trajectory_tracker
from physzoo.rl.settings import Settings
from physzoo.runtime import usable_device


class Agent:
    """Call `reset` when an episode starts, and hold each action for `action_repeat` steps.

    `history` has a row of metrics for each round of training, and `notes` says what went wrong.
    A `camera` reads the first channels from a picture.
    """

    def __init__(
        self,
        model: Dynamics,
        reader: Reader,
        settings: Settings,
        env: str | None = None,
        spaces: Spaces | None = None,
        camera: Camera | None = None,
    ) -> None:
        assert settings.dt and settings.action_repeat
        self.model, self.reader, self.settings, self.env = model, reader, settings, env
        self.dt, self.action_repeat = settings.dt, settings.action_repeat
        self.bounds = reader.system.input_bounds
        self.spaces, self.camera = spaces or Spaces(), camera
        self.encoder = FeatureEncoder(model, self.bounds, settings, self.spaces.counts)
        self.actor_critic = ActorCritic(self.encoder, settings).to(model.scales.center.device)
        self.history: list[dict[str, float]] = []
        self.notes: list[str] = []
        self.chosen: list[str] = []  # the settings that were left to it
        self._version: object = None
        self._dreamt: Imagination | None = None
        self.reset()

    def __copy__(self) -> "Agent":
        """The same networks and model, for an episode of its own."""
        twin = object.__new__(type(self))
        vars(twin).update(
            {k: v for k, v in vars(self).items() if k not in ("_search", "tracker", "mpc")}
        )
        twin._version = None
        twin.reset()
        return twin

    def reset(self) -> None:
        """Forget the episode so far. Call it at the start of each."""
        self._action = self.model.tensor(np.full((1, len(self.bounds[0])), np.nan))
        settings, interval = self.settings, self.dt * self.action_repeat
        # Each is a compiled snapshot of the model, so it is kept until the model changes.
        version = settings.safety, settings.phyfilter, interval, fingerprint(self.model)
        if version != self._version:
            self.guard = SafetyFilter(self.model, interval) if settings.safety else None
            self.compensator = Compensator(self.model, interval) if settings.phyfilter else None
            vars(self).pop("estimator", None)
            vars(self).pop("mpc", None)
            self._version = version
        for part in (self.guard, self.compensator, *map(vars(self).get, ("estimator", "mpc"))):
            if part is not None:
                part.reset()
        if "_search" in vars(self):
            self._search.reset()
        if "tracker" in vars(self):
            self.tracker.reset()

    @torch.no_grad()
    def act(self, observation: Any, noise: ArrayLike = 0.0) -> Any:
        """The action: (inputs,) within their bounds, or discrete. `noise` precedes squashing."""
        observation, readings = self.spaces.flat(observation), np.zeros((1, 0))
        if self.camera:
            readings, observation = self.camera.read(observation.frame[None]), observation.sensors
        # Labels name the channels, and not the cosine and sine that an environment may give.
        reader, names = self.reader, self.reader.system.names
        given = [column for column in range(len(names)) if column not in reader.unmeasured]
        if labelled(observation):
            places = [(given.index(c),) if c in given else () for c in range(len(names))]
            reader = Reader(reader.system, places if reader.unmeasured else None)
        values = by_label(observation, [names[c] for c in given], "An observation").reshape(1, -1)
        if values.size != (size := reader.size - readings.size) or not np.isfinite(values).all():
            raise PhyszooError(
                f"An observation must be {size} finite numbers, not {observation!r}."
            )
        x = reader(np.hstack([readings, values]))
        if self.settings.mpc:
            return self.spaces.action(self._predictive(x[0], noise))
        with threads_for(self.model):
            state = self._take_in(self.model.tensor(x))
            if self.compensator:
                estimates = self.compensator.gain, self.compensator.load
                state = self.encoder.world.loaded(
                    state, *(self.model.tensor(e[None]) for e in estimates)
                )
            action = self._decide(state, noise)[0].cpu().numpy().clip(*self.bounds)
        if reader.unmeasured:
            x = state.x.numpy(force=True)
        if self.compensator:
            action = self.compensator(x[0], action).clip(*self.bounds)
        if self.guard:
            action = self.guard(x[0], action).clip(*self.bounds)
        if self.compensator:
            self.compensator.applied(action)
        self._action = self.model.tensor(action[None])
        return self.spaces.action(action)

    def policy(self, state: State, *estimates: Tensor) -> Tensor:
        """The inputs (batch, inputs) for the model's states, with no safety filter or PhyFilter.

        `estimates` may be the gain and the load that a `Compensator` has found.
        """
        settings, world = self.settings, self.encoder.world
        if settings.plan or settings.mpc or settings.route or settings.primitive is not None:
            raise PhyszooError(
                "An agent that plans or keeps a clock is no function of the state. "
                "If training chose a route, train with route=0."
            )
        state = world.around(state)
        features = self.encoder(world.loaded(state, *estimates) if estimates else state).float()
        return self._command(features, self.actor_critic.residual(features))

    def imagination(self) -> Imagination:
        """The model as it is now, compiled. From here on, a planning agent searches with it."""
        for name in ("_search", "tracker", "mpc"):
            vars(self).pop(name, None)
        self._dreamt = self._compiled()
        return self._dreamt

    def plant(self, env: Any) -> Plant:
        """Return `env` as this agent sees it."""
        return Plant(env, None if self.camera else self.model.system, self.settings.rendered)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the folder that `load_agent` opens."""
        storage.save(folder, self.config(), self.tensors(), overwrite=overwrite)

    def config(self) -> dict[str, Any]:
        settings = self.settings.described()
        if isinstance(self.settings.model, Dynamics):
            settings["model"] = self.settings.model.family
        agent = {"env": self.env, "sources": self.reader.sources, "bounds": self.bounds.tolist()}
        return self.model.config() | {
            "agent": agent
            | {
                "spaces": asdict(self.spaces),
                "camera": self.camera and self.camera.config(),
                "notes": self.notes,
                "chosen": self.chosen,
                "settings": settings,
                "history": self.history,
            }
        }

    def tensors(self) -> dict[str, Tensor]:
        camera = self.camera.state_dict(prefix="agent/camera/") if self.camera else {}
        return self.model.state_dict() | self.actor_critic.saved("agent/brain/") | camera

    @cached_property
    def estimator(self) -> Estimator:
        return Estimator(self.encoder.world, self.dt * self.action_repeat, exact=True)

    @cached_property
    def mpc(self) -> MPC:
        """What acts under the setting `mpc`. It takes the model's channels."""
        return predictive_controller(self.actor_critic, self.dt * self.action_repeat)

    @cached_property
    def _search(self) -> MPPI:
        return sampling_planner(self.actor_critic, self._compiled(), guided=bool(self.history))

    @cached_property
    def tracker(self) -> TrajectoryTracker:
        parts = most_parts(self.encoder, self.dt, self.action_repeat)
        return trajectory_tracker(self.actor_critic, self._compiled(), parts)

    def dream(self) -> Imagination:
        """The last `imagination`, or a first one."""
        return self._dreamt or self.imagination()

    def _compiled(self) -> Imagination:
        parts = int(self.actor_critic.parts) or most_parts(
            self.encoder, self.dt, self.action_repeat
        )
        return Imagination(self.encoder, self.dt * self.action_repeat, parts)

    def _predictive(self, x: np.ndarray, noise: ArrayLike) -> np.ndarray:
        action = (self.mpc(x) + array(self.encoder.reach) * np.asarray(noise)).clip(*self.bounds)
        if self.guard:
            action = self.guard(x, action).clip(*self.bounds)
        self.mpc.applied(action)
        return action

    def _decide(self, state: State, noise: ArrayLike) -> Tensor:
        """A route is followed without noise."""
        has_route = self.settings.route and self.encoder.goal.found
        if (
            has_route
            and (action := self.tracker(array(state.x[0] / self.model.scales.spread))) is not None
        ):
            return self.encoder.command(self.model.tensor(action[None]))
        features = self.encoder(state).float()
        residual = self.actor_critic.residual(features)
        if self.settings.plan:  # a planner with no training has no policy to begin from
            residual = self._search(state.flat().float()) + residual * bool(self.history)
        return self._command(features, residual + torch.as_tensor(noise).to(residual))

    def _command(self, features: Tensor, residual: Tensor) -> Tensor:
        return self.encoder.command(self.model.tensor(self.actor_critic.action(features, residual)))

    def _take_in(self, x: Tensor) -> State:
        world = self.encoder.world
        uses_hidden = world.memory or self.encoder.is_latent or self.settings.plan
        if self.reader.unmeasured or (uses_hidden and self.encoder.rest.hidden.shape[1]):
            return self.estimator.update(x, self._action)
        return world.initial(x)


def restore_agent(
    config: dict[str, Any],
    tensors: dict[str, Tensor],
    source: str,
    device: str,
    functions: dict[str, Any],
) -> Agent:
    """Settings that were functions are among `functions`; only a planner needs its reward."""
    if "agent" not in config:
        raise PhyszooError(f"{source} holds a model and no agent. Open it with physzoo.load.")
    model = restore(config, tensors, source, functions).to(usable_device(device))
    with rebuilding(source, "describe an agent", tensors):
        saved = config["agent"]
        values = dict(saved["settings"])
        for name in [name for name, value in values.items() if value == storage.FUNCTION]:
            if name not in functions and (name != "reward" or values["plan"] or values.get("mpc")):
                raise PhyszooError(f"its {name} was a function. Pass {name}=... to load_agent.")
            values[name] = functions.get(name)
        reader = Reader(bounded(model.system, np.array(saved["bounds"])), saved["sources"])
        spaces, camera = Spaces.from_dict(saved.get("spaces", {})), saved.get("camera")
        camera = camera and Camera.restored(camera, under("agent/camera/", tensors))
        agent = Agent(model, reader, Settings.of(**values), saved["env"], spaces, camera)
        agent.actor_critic.load_saved(under("agent/brain/", tensors))
        agent.history, agent.notes = list(saved["history"]), list(saved.get("notes", ()))
        agent.chosen = list(saved.get("chosen", ()))
    return agent


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
