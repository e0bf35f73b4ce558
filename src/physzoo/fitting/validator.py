"""Scores a model by free runs while it is being fitted, and keeps its best states."""

from typing import Any, NamedTuple

from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.process import Process
from physzoo.dynamics.stepper import Stepper
from physzoo.estimation.forecasts import Forecasts, spread_origins
from physzoo.estimation.noise import tuned_levels
from physzoo.fitting.scores import standard_forecasts

HELD_SHARE = 0.632  # of the score, as in the bootstrap of that name


class Validator:
    """A few held-out rows may miss most of what a model gets wrong, so fitted ones count too."""

    def __init__(self, stepper: Stepper, fitted: Trajectories, held: Trajectories | None) -> None:
        self.settings: dict[str, Any] | None = None
        shares = [(held, HELD_SHARE), (fitted, 1 - HELD_SHARE)] if held else [(fitted, 1.0)]
        self.parts = [(*standard_forecasts(stepper, data), share) for data, share in shares]
        steps = 4 * self.parts[0][1]
        origins = spread_origins(fitted, 32, 40, steps)
        self.short = Forecasts(stepper.model, fitted, origins, 40, steps)

    def __call__(self, stepper: Stepper, retune: bool) -> float:
        """With `retune`, the model has changed so much that its states are estimated anew."""
        if retune or self.settings is None:
            self.settings = tuned_levels(stepper, self.short, thorough=False)
        score = 1.0
        for forecasts, shortest, share in self.parts:
            z = forecasts.histories.ends(forecasts.histories.estimated(stepper, self.settings))
            score *= forecasts.score(stepper, z, shortest) ** share
        return score


class Snapshot(NamedTuple):
    score: float
    weights: dict[str, Tensor]
    facts: dict[str, Any]

    @classmethod
    def of(cls, model: Process, score: float) -> "Snapshot":
        weights = {name: value.clone() for name, value in model.state_dict().items()}
        return cls(score, weights, dict(model.facts))

    def restore(self, model: Process) -> None:
        model.load_state_dict(self.weights)
        model.facts.update(self.facts)
