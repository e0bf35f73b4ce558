"""`train`: from an environment to an agent."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gymnasium
from tqdm import tqdm

from physzoo.dynamics.interface import Dynamics
from physzoo.dynamics.storage import FUNCTION, as_json
from physzoo.envs.plant import Plant
from physzoo.errors import PhyszooError
from physzoo.models.table import family_class
from physzoo.rl.agent import Agent
from physzoo.rl.run_folder import RunFolder
from physzoo.rl.settings import Settings
from physzoo.rl.trainer import Trainer
from physzoo.runtime import one_thread, usable_device
from physzoo.system.system import System

MAY_CHANGE = ("steps", "eval_episodes")


def train(
    env: str | gymnasium.Env | None = None,
    system: System | None = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    device: str = "cpu",
    progress: bool = False,
    **settings: Any,
) -> Agent:
    """Learn a controller. `settings` are the fields of `Settings`: `model`, `steps`, `seed`, ...

    With `out`, every episode and the latest agent are kept in that folder. `resume` goes on from
    there with the saved settings; only what is not saved (objects, functions) is given again.
    """
    folder = None if out is None else RunFolder(out)
    if resume:
        if folder is None:
            raise PhyszooError("To resume, name the run's folder with --out.")
        env, system, settings = _as_saved(folder, env, system, settings)
    if env is None:
        raise PhyszooError("Name the environment to train in, or pass it again if it is an object.")
    chosen = Settings.of(**settings)
    if chosen.model != "auto" and not isinstance(chosen.model, Dynamics):
        family_class(chosen.model)
    usable_device(device)
    plant = Plant(env, system or getattr(chosen.model, "system", None))
    with ExitStack() as stack:
        if folder is not None:
            description = {"env": plant.name, "system": system, "settings": chosen.described()}
            stack.enter_context(folder.claimed(description, resume))
        if plant.system is None or plant.system.domain is None:
            stack.enter_context(one_thread())
        bar = stack.enter_context(tqdm(total=chosen.steps, unit="step", disable=not progress))
        return Trainer(plant, chosen, folder, device, bar).run()


def _as_saved(
    folder: RunFolder, env: Any, system: System | None, given: dict[str, Any]
) -> tuple[Any, System | None, dict[str, Any]]:
    saved = folder.saved_settings()
    settings = saved["settings"] | given
    now = json.loads(as_json(Settings.of(**settings).described()))
    changes = [(name, saved["settings"].get(name), now[name]) for name in given]
    changes += [("env", saved["env"], env)] if isinstance(env, str) else []
    for name, before, after in changes:
        if before != after and name not in MAY_CHANGE:
            raise PhyszooError(
                f"{folder.path} was started with {name}={before!r}, not {after!r}. A resumed run "
                f"may change only {' and '.join(MAY_CHANGE)}."
            )
    for name, value in (settings | settings["options"]).items():
        if isinstance(value, dict) and value == FUNCTION:
            raise PhyszooError(f"{name} was a Python object, which is not saved. Pass it again.")
    if saved["system"] is not None:
        system = System.from_dict(saved["system"])
    return saved["env"] if env is None else env, system, settings
