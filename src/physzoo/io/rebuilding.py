"""The one guard under which anything is rebuilt from a saved config and its weights."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from physzoo.errors import PhyszooError
from physzoo.runtime import seeded

_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.full}


@contextmanager
def rebuilding(source: object, what: str, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Every error names `source`. Building draws weights, and the caller's generator stays put."""
    try:
        with seeded(0), _Allowance(weights):
            yield
    except PhyszooError as error:
        raise PhyszooError(f"{source}: {error}") from error
    except ImportError:
        raise
    except Exception as error:  # a file can put any value into any constructor
        raise PhyszooError(f"{source} does not {what}: {error!r:.300}") from error


class _Allowance(TorchFunctionMode):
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
