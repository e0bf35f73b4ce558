"""From a saved config and its weights back to a model."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from physzoo.errors import PhyszooError
from physzoo.io import storage
from physzoo.io.rebuilding import rebuilding
from physzoo.models.interface import Dynamics
from physzoo.models.table import build, resolve
from physzoo.system.system import System

WRAPPERS = {
    "ensemble": "physzoo.models.ensemble:Ensemble",
    "filtered": "physzoo.filtering.filtered:Filtered",
    "projected": "physzoo.constraints.projected:Projected",
}
# Options that a config may lack, with the value under which it was saved.
IMPLIED = {"projected": {"coupled": False, "revision": 1}, "lnn": {"structure": "basis"}}
MAX_CHANNELS = 4096
MAX_STATE = 2**22  # numbers in one state


def restore(
    config: dict[str, Any], tensors: Mapping[str, Tensor], source: str, functions: Mapping[str, Any]
) -> Dynamics:
    """The model that `config` describes, with its weights. `source` is named in errors."""
    weights = {name: value for name, value in tensors.items() if not name.startswith("agent/")}
    with rebuilding(source, "describe a model", weights):
        # The outermost: a latent model holds another, with channels of its own.
        center = weights[min((name for name in weights if name.endswith("scales.center")), key=len)]
        model = _rebuild(config, functions, len(center))
        if center.dtype != model.scales.center.dtype:
            model.to(center.dtype)
        model.load_state_dict(weights)
    return model.eval()


def _rebuild(config: dict[str, Any], functions: Mapping[str, Any], size: int) -> Dynamics:
    family = config["family"]
    saved = IMPLIED.get(family, {}) | config["options"]
    options = {name: functions.get(name, value) for name, value in saved.items()}
    for name, value in options.items():
        if isinstance(value, dict) and value == storage.FUNCTION:
            raise PhyszooError(f"its option {name!r} was a function. Pass {name}=... to load.")
    if "model" in config and family in WRAPPERS:
        return resolve(WRAPPERS[family])(_rebuild(config["model"], functions, size), **options)
    model: Dynamics
    if "members" in config:
        members = [_rebuild(member, functions, size) for member in config["members"]]
        model = resolve(WRAPPERS[family])(members, **options)
    else:
        model = build(family, _system(config["system"], size), **options)
    model.facts.update(config["facts"])
    for name in model.facts.keys() & {"step", "longest_step"}:
        if not model.facts[name] > 0:
            raise PhyszooError(f"its {name} must be above 0, not {model.facts[name]!r}.")
    return model


def _system(description: dict[str, Any], size: int) -> System:
    if (
        sum(len(description.get(part, ())) for part in ("state", "inputs", "outputs"))
        > MAX_CHANNELS
    ):
        raise PhyszooError(f"it has more than {MAX_CHANNELS} channels.")
    system = System.from_dict(description)
    if system.size != size:
        raise PhyszooError(f"it has {system.size} channels, and its weights are for {size}.")
    if math.prod(system.sites) * system.size > MAX_STATE:
        raise PhyszooError(f"one state of it holds more than {MAX_STATE} numbers.")
    return system
