"""From a saved folder back to a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from physzoo.dynamics import storage
from physzoo.dynamics.interface import Dynamics
from physzoo.errors import PhyszooError
from physzoo.fitting.ensemble import Ensemble
from physzoo.models.table import build, resolve
from physzoo.runtime import seeded, usable_device
from physzoo.system.system import System

WRAPPERS = {
    "filtered": "physzoo.filtering.filtered:Filtered",
    "projected": "physzoo.constraints.projected:Projected",
}


def load(source: str | Path, *, device: str = "cpu", **functions: Any) -> Dynamics:
    """Open a saved model, or a saved agent's world model.

    An option that was a Python function is not saved: give it again here, by its name.
    """
    config, tensors = storage.read(Path(source))
    return restore(config, tensors, str(source), functions).to(usable_device(device))


def restore(
    config: dict[str, Any], tensors: Mapping[str, Tensor], source: str, functions: Mapping[str, Any]
) -> Dynamics:
    """The model that `config` describes, with its weights. `source` is named in errors."""
    weights = {name: value for name, value in tensors.items() if not name.startswith("agent/")}
    try:
        with seeded(0):  # building draws weights, which must not move the caller's generator
            model = _rebuild(config, functions)
        centers = [value for name, value in weights.items() if name.endswith("scales.center")]
        if centers[0].dtype != model.scales.center.dtype:
            model.to(centers[0].dtype)
        model.load_state_dict(weights)
    except PhyszooError as error:
        raise PhyszooError(f"{source}: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise PhyszooError(f"{source} does not describe a model: {error!r}") from error
    return model.eval()


def _rebuild(config: dict[str, Any], functions: Mapping[str, Any]) -> Dynamics:
    options = {name: functions.get(name, value) for name, value in config["options"].items()}
    for name, value in options.items():
        if isinstance(value, dict) and value == storage.FUNCTION:
            raise PhyszooError(f"its option {name!r} was a function. Pass {name}=... to load.")
    if config["family"] in WRAPPERS:
        return resolve(WRAPPERS[config["family"]])(_rebuild(config["model"], functions), **options)
    model: Dynamics
    if "members" in config:
        model = Ensemble([_rebuild(member, functions) for member in config["members"]], **options)
    else:
        model = build(config["family"], System.from_dict(config["system"]), **options)
    model.facts.update(config["facts"])
    return model
