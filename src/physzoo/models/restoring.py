"""From a saved config and its weights back to a model."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from physzoo.errors import PhyszooError
from physzoo.io import storage
from physzoo.models.interface import Dynamics
from physzoo.models.table import build, resolve
from physzoo.runtime import seeded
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
_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.full}


def restore(
    config: dict[str, Any], tensors: Mapping[str, Tensor], source: str, functions: Mapping[str, Any]
) -> Dynamics:
    """The model that `config` describes, with its weights. `source` is named in errors."""
    weights = {name: value for name, value in tensors.items() if not name.startswith("agent/")}
    try:
        # The outermost: a latent model holds another, with channels of its own.
        center = weights[min((name for name in weights if name.endswith("scales.center")), key=len)]
        # Building draws weights, which must not move the caller's generator.
        with seeded(0), Allowance(weights):
            model = _rebuild(config, functions, len(center))
        if center.dtype != model.scales.center.dtype:
            model.to(center.dtype)
        model.load_state_dict(weights)
    except PhyszooError as error:
        raise PhyszooError(f"{source}: {error}") from error
    except ImportError:
        raise
    except Exception as error:  # a file can put any value into any family's constructor
        raise PhyszooError(f"{source} does not describe a model: {error!r:.300}") from error
    return model.eval()


class Allowance(TorchFunctionMode):
    """Stops the building of a model that is far larger than the weights that were saved for it.

    Otherwise a few bytes of config could ask for all the memory there is.
    """

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.numbers = 2**25 + 32 * sum(value.numel() for value in weights.values())
        self.calls = 50_000 + 1000 * len(weights)

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls -= 1
        if op in _FACTORIES and args:
            self.numbers -= math.prod(args[0] if isinstance(args[0], tuple | list) else args)
        if self.numbers < 0 or self.calls < 0:
            raise PhyszooError("its options describe a model far larger than its weights.")
        return op(*args, **kwargs or {})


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
