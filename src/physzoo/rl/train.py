"""`train`: from an environment, or from logs, to an agent."""

import json
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from tqdm import tqdm

from physzoo.control.barriers import has_guards
from physzoo.control.formulas import Formula
from physzoo.data.sentinels import without_sentinels
from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.threads import MANY_SITES
from physzoo.envs.plant import Plant
from physzoo.errors import FitWarning, PhyszooError
from physzoo.io.storage import FUNCTION, as_json
from physzoo.models.interface import Dynamics
from physzoo.models.table import family_class
from physzoo.rl.agent import Agent
from physzoo.rl.knowledge import Prior
from physzoo.rl.run_folder import RunFolder
from physzoo.rl.settings import STRUCTURE, Settings
from physzoo.rl.trainer import Trainer
from physzoo.runtime import one_thread, usable_device
from physzoo.system.system import System

MAY_CHANGE = ("steps", "eval_episodes")
BAR = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


def train(
    env: str | gymnasium.Env | None = None,
    system: System | None = None,
    *,
    logs: Trajectories | None = None,
    start: Agent | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    device: str = "cpu",
    progress: bool = False,
    **settings: Any,
) -> Agent:
    """Learn a controller. `settings` are the fields of `Settings`: `model`, `steps`, `seed`, ...

    The model learns from `logs` as well; with them and a `reward`, `env` may be left out. A `start`
    agent is adapted to `env`, and is itself left as it is.

    With `out`, every episode and the latest agent are kept in that folder. `resume` goes on from
    there with the saved settings; only what is not saved (objects, functions) is given again.
    """
    if not isinstance(logs, Trajectories | None) or not isinstance(start, Agent | None):
        raise PhyszooError("logs must be Trajectories, as from read_logs, and start an agent.")
    if logs is not None:
        logs, sentinels = without_sentinels(logs)
        for found in sentinels:
            warnings.warn(found.message, FitWarning, stacklevel=2)
    folder, prior = None if out is None else RunFolder(out), Prior(logs, start)
    if resume:
        if folder is None:
            raise PhyszooError("To resume, name the run's folder with --out.")
        env, system, settings = _as_saved(folder, env, system, prior, settings)
    chosen = _chosen(env, prior, settings)
    usable_device(device)
    model = chosen.model if isinstance(chosen.model, Dynamics) else None
    systems = [system, start.reader.system if start and not start.camera else None]
    systems += [source.system for source in (model, logs) if source is not None]
    declared = _one_system([found for found in systems if found is not None])
    plant = None if env is None else _plant(env, declared, chosen, start)
    _check_pictures(plant, chosen, prior)
    with ExitStack() as stack:
        if folder is not None:
            description: dict[str, Any] = {"env": plant and plant.name, "system": system}
            description["prior"] = [name for name, part in prior._asdict().items() if part]
            description["settings"] = chosen.described()
            stack.enter_context(folder.claimed(description, resume))
        known = plant.system if plant else declared
        if known is None or 8 * np.prod(known.sites) < MANY_SITES:
            stack.enter_context(one_thread())
        bar = stack.enter_context(tqdm(total=1.0, bar_format=BAR, disable=not progress))
        return Trainer(plant, chosen, prior, folder, device, bar).run()


def _chosen(env: Any, prior: Prior, given: dict[str, Any]) -> Settings:
    if prior.agent is not None:
        kept = {name: getattr(prior.agent.settings, name) for name in STRUCTURE}
        for name in kept.keys() & given.keys():
            if as_json(given[name]) != as_json(kept[name]):
                raise PhyszooError(f"{name} is part of the agent to start from, and cannot change.")
        given = given | kept
    settings = Settings.of(**({"steps": 0} if env is None else {}) | given)
    if env is None and (prior.logs is None or settings.steps):
        raise PhyszooError("Name the environment to train in, or pass it again if it is an object.")
    if not settings.steps and (prior.logs is None or settings.reward is None):
        raise PhyszooError("steps must be 1 or more, unless logs and a reward are given.")
    if settings.model != "auto" and not isinstance(settings.model, Dynamics):
        family_class(settings.model)
    return settings


def _one_system(systems: list[System]) -> System | None:
    for other in systems[1:]:
        if (other.names, other.sites) != (systems[0].names, systems[0].sites):
            raise PhyszooError(
                f"The system, model, agent and logs must share their channels, but one has "
                f"{', '.join(systems[0].names)} and another {', '.join(other.names)}."
            )
    return next(iter(systems), None)


def _plant(
    env: str | gymnasium.Env, system: System | None, settings: Settings, start: Agent | None
) -> Plant:
    """What can be refused is refused here, before anything moves."""
    plant = Plant(env, system, settings.rendered)
    plant.reset(settings.seed)
    model = settings.model if start is None else start.model
    has_limits = plant.system and np.isfinite(plant.system.bounds).any()
    if settings.safety and not (has_limits or (isinstance(model, Dynamics) and has_guards(model))):
        raise PhyszooError("safety has nothing to guard: give a channel of the system limits.")
    filters = settings.safety or settings.phyfilter or settings.base is not None or settings.mirror
    if plant.spaces.choices and (filters or settings.mpc):
        raise PhyszooError("safety, phyfilter, mpc, base and mirror need continuous actions.")
    if settings.safety and plant.copies > 1:
        raise PhyszooError("safety guards one plant at a time. Give one copy of the environment.")
    if plant.system is not None and settings.reward is not None:
        Formula(settings.reward, plant.bounded(plant.system), "reward", reads_inputs=True)
    return plant


def _check_pictures(plant: Plant | None, settings: Settings, prior: Prior) -> None:
    """A camera's channels are found as it learns, so nothing can be said of them beforehand."""
    pictures = plant.spaces.pictures if plant else None
    if prior.agent is not None and prior.agent.spaces.pictures != pictures:
        raise PhyszooError("The agent to start from must see the same pictures, or none.")
    has_channels = prior.logs is not None or isinstance(settings.model, Dynamics)
    if pictures and (has_channels or "mjcf" in settings.options or not settings.is_plain):
        raise PhyszooError(
            "The channels of a picture are found in it. So logs, a fitted model, a description, "
            "formulas, mirror and safety cannot be given with pictures."
        )


def _as_saved(
    folder: RunFolder, env: Any, system: System | None, prior: Prior, given: dict[str, Any]
) -> tuple[Any, System | None, dict[str, Any]]:
    saved = folder.saved_settings()
    settings = saved["settings"] | given
    missing = [name for name in saved["prior"] if getattr(prior, name, None) is None]
    missing += [
        k for k, v in (settings | dict(settings.get("options") or {})).items() if _is_placeholder(v)
    ]
    if missing:
        name = missing[0].replace("agent", "start")
        raise PhyszooError(
            f"The run in {folder.path} was given {name}, which is not saved. Pass it again."
        )
    now = json.loads(as_json(Settings.of(**settings).described()))
    changes = [(name, saved["settings"].get(name), now[name]) for name in given]
    changes += [("env", saved["env"], env)] if isinstance(env, str) else []
    for name, before, after in changes:
        if before != after and name not in MAY_CHANGE:
            raise PhyszooError(
                f"{folder.path} was started with {name}={before!r}, not {after!r}. A resumed run "
                f"may change only {' and '.join(MAY_CHANGE)}."
            )
    if saved["system"] is not None:
        system = System.from_dict(saved["system"])
    return saved["env"] if env is None else env, system, settings


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, dict) and value == FUNCTION
