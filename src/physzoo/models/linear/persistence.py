"""The model that holds the last value,  x' = 0.  `auto` returns it where nothing does better."""

import torch
from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.state import State
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics, Learner
from physzoo.system.system import System


class Persistence(Dynamics):
    family = "persistence"
    steps_outputs = True

    def __init__(self, system: System) -> None:
        super().__init__(system)

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        return state

    def learner(self) -> Learner:
        return _learn_nothing


def _learn_nothing(data: Trajectories, fitting: FitOptions) -> None:
    pass
