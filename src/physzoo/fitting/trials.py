"""A contender's fits on the folds of a cross-validation, with their held-out scores."""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from physzoo.budget import clock
from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.stepper import Stepper
from physzoo.dynamics.threads import threads_for
from physzoo.errors import PhyszooError
from physzoo.fitting.cross_validation import EXACT
from physzoo.fitting.identification import Validated
from physzoo.fitting.learning import learn
from physzoo.fitting.scores import CLEARLY, free_runs
from physzoo.fitting.validation import long_runs
from physzoo.models.contenders import Contender
from physzoo.models.ensemble import facts_within, restore_facts
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics
from physzoo.runtime import seeded
from physzoo.system.system import System
from physzoo.uncertainty.calibration import tune_estimation


class Hopeless(Exception):
    """Ends a contender's fit."""


@dataclass(frozen=True)
class Fold:
    """Plain values, which a worker can hand back. A fit that failed has only a `note`."""

    seconds: float
    note: str = ""
    scores: dict[str, Any] = field(default_factory=dict)
    diverges: bool = False
    is_physical: bool = False
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    facts: list[dict[str, Any]] = field(default_factory=list)  # its own, then its parts'

    @classmethod
    def of(cls, stepper: Stepper, data: Trajectories, held: Trajectories, began: float) -> "Fold":
        model: Any = stepper.model
        scores = free_runs(stepper, held)
        diverges = bool(long_runs(stepper, data).divergence)
        weights = {name: v.numpy(force=True).copy() for name, v in model.state_dict().items()}
        facts = copy.deepcopy(facts_within(model))
        return cls(clock() - began, "", scores, diverges, model.is_physical, weights, facts)

    def model(self, entry: Contender, system: System, place: torch.device) -> Dynamics:
        model = entry.build(system).to(place)
        restore_facts(model, self.facts)
        model.load_state_dict({name: torch.tensor(v) for name, v in self.weights.items()})
        return model


@dataclass(eq=False)
class Trial:
    entry: Contender
    folds: list[Fold] = field(default_factory=list)
    identified: Validated | None = None

    @property
    def failure(self) -> str:
        return next((fold.note for fold in self.folds if fold.note), "")

    @property
    def diverges(self) -> bool:
        """Whether most folds' fits do, or the one that would be handed back."""
        is_usual = 2 * sum(fold.diverges for fold in self.folds) > len(self.folds)
        return is_usual or (self.identified is None and self.folds[0].diverges)

    @property
    def errors(self) -> np.ndarray:
        return np.array([fold.scores["model"]["error"] for fold in self.folds])

    @property
    def is_complete(self) -> bool:
        """Whether it leaves so little but noise that no model could do clearly better."""
        scores = [fold.scores for fold in self.folds]
        is_noise = all(s["model"]["error"] < max(EXACT, s["noise"] / CLEARLY) for s in scores)
        # Chaos looks like noise, but fills the whole spread or leaves errors that are not white.
        if self.identified:
            is_noise &= self.identified.is_white
        else:
            is_noise &= all(s["model"]["error"] < CLEARLY for s in scores)
        return is_noise

    @property
    def is_unbiased(self) -> bool:
        """Whether its own learner found nothing left to learn."""
        return all(fold.facts[0].get("complete") for fold in self.folds)

    def excess(self, other: "Trial") -> np.ndarray:
        """Return the logarithm of its error over the other's, on each fold that both have."""
        return np.array([math.log(a / b) for a, b in zip(self.errors, other.errors)])


def fitted_fold(
    entry: Contender,
    data: Trajectories,
    fitted: Trajectories,
    fitting: FitOptions,
    place: torch.device,
) -> Fold:
    began = clock()
    with seeded(fitting.seed):
        model = entry.build(fitted.system).to(place)
        try:
            learn(model, fitted, fitting)
            with threads_for(model):
                stepper = Stepper(model.eval())
                tune_estimation(stepper, fitted, thorough=False)
                return Fold.of(stepper, data, fitting.held_out or fitted, began)
        except (PhyszooError, Hopeless) as error:
            return Fold(clock() - began, str(error))


@torch.no_grad()
def identified_trial(found: Validated, data: Trajectories, began: float) -> Trial:
    validation, trial = found.validation, Trial(found.entry, [], found)
    for weights, (fitted, held) in zip(found.folds.weights, validation.splits):
        validation.take(weights)
        validation.conclude(found.folds.stage, fitted)
        trial.folds.append(Fold.of(validation.stepper, data, held or fitted, began))
        began = clock()
    return trial
