"""The interface of a model whose weights are the parameters of a robot description."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import nn

from physzoo.models.interface import Dynamics, Learner


class WeightKinds(NamedTuple):
    """Each has one flag for each weight."""

    is_detail: np.ndarray  # fitted only once the others have not been enough
    is_absent: np.ndarray  # of a value that the description leaves at zero, which can only rise
    is_switch: np.ndarray  # 0 or 1
    is_contact: np.ndarray  # acts only where shapes touch


class Described(Dynamics):
    """A model whose `weights` stand for the physical parameters of a description.

    They are zero there, with a prior of order one. A `residual` may add what they cannot explain.
    """

    weights: nn.Parameter
    residual: nn.Module

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """One for each weight."""

    @abstractmethod
    def values(self, weights: np.ndarray) -> np.ndarray:
        """The parameters that these weights stand for."""

    @property
    @abstractmethod
    def kinds(self) -> WeightKinds: ...

    @abstractmethod
    def differentiate_by(self, active: np.ndarray, by_state: bool = True) -> None:
        """Take derivatives by these weights only, and perhaps not by the state: each number costs
        a simulation."""

    @abstractmethod
    def divide_for(self, delays: Sequence[float]) -> None:
        """Take each of the simulator's steps apart if these delays end within a row."""

    @abstractmethod
    def write_mjcf(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the description with the present parameters."""

    @abstractmethod
    def use_residual(self, is_used: bool) -> None: ...

    def physical_parameters(self) -> dict[str, float]:
        return dict(zip(self.names, self.values(self.weights.numpy(force=True)).tolist()))

    @property
    def constants(self) -> dict[str, float]:
        return self.physical_parameters()

    @property
    def undetermined(self) -> list[str]:
        """The parameters that the log alone leaves open, and that rest on the description."""
        return list(self.facts.get("undetermined", ()))

    def remarks(self) -> list[tuple[str, str]]:
        names = self.undetermined
        listed = ", ".join(map(repr, names[:6])) + ", ..." * (len(names) > 6)
        message = (
            f"The log does not determine {len(names)} of the {len(self.names)} parameters, which "
            f"rest on the description: {listed}. model.undetermined lists them."
        )
        return [("undetermined", message)] * bool(names)

    def learner(self) -> Learner:
        return "physical"
