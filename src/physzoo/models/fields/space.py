"""`Space`: what a sparse PDE needs of a grid or a graph."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from physzoo.sparse.field_terms import FieldTerm


class Space(nn.Module, ABC):
    """The terms on one domain. It holds no weights. Fields are (batch, *sites, n)."""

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
