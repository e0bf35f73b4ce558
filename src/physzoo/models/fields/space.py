"""`Space`: what a sparse PDE and a network need of a domain."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.sparse.field_terms import FieldTerm
from physzoo.system.domains import Attributes


class Space(nn.Module, ABC):
    """The terms on one domain. It holds no weights. Fields are (batch, *sites, n)."""

    attributes: Tensor  # (*sites, n): those of the domain, in the user's units
    is_even = False  # whether its sites are evenly spaced
    variants: Sequence[dict[str, Any]] = ({},)  # facts that change the terms; a fit tries each

    def __init__(self, terms: list[FieldTerm]) -> None:
        super().__init__()
        self.terms = terms  # the first is the constant

    @abstractmethod
    def columns(self, z: Tensor) -> Tensor:
        """Every term at `z`, (batch, *sites, terms)."""

    @abstractmethod
    def integrate(self, z: Tensor, weights: Tensor, force: Tensor, h: Tensor, parts: int) -> Tensor:
        """`z` after `h` (batch,), taken in `parts` parts, with the field `force` held."""

    @abstractmethod
    def smooth(self, field: Tensor, level: int) -> Tensor:
        """A local average, wider at each level, under which noise matters less."""

    def prices(self) -> np.ndarray:
        """How many times as much as another each term must explain, to be chosen."""
        return np.ones(len(self.terms))

    def stiffness(self, weights: Tensor) -> float:
        """The fastest rate that `integrate` must resolve to stay stable."""
        return 0.0

    def held(self, still: Tensor) -> Tensor:
        """Return which of the sites and channels that never moved are to stay where they are."""
        return still

    def keep(self, **buffers: Any) -> None:
        for name, values in buffers.items():
            values = torch.as_tensor(values).clone().contiguous()
            self.register_buffer(name, values, persistent=False)


def stacked(attributes: Attributes, sites: tuple[int, ...]) -> np.ndarray:
    return np.concatenate([np.zeros((*sites, 0)), *(v[..., None] for v in attributes.values())], -1)
