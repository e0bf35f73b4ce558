"""`sindy`: a sparse sum of library terms.  x' = Θ(x, u) Ξ

The rates that the declaration fixes, such as q' = v, hold exactly. A search over subsets chooses
the terms, in weak form and on scaled columns, so units do not matter. It guarantees nothing else.
It is quick enough to refit after every episode; `discover` searches harder and says how sure it
is. Brunton, Proctor and Kutz, "Discovering governing equations from data by sparse identification
of nonlinear dynamical systems" (2016).
"""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.data.trajectories import Trajectories
from physzoo.errors import PhyszooError, require
from physzoo.estimation.forecasts import pace
from physzoo.models.fit_options import FitOptions
from physzoo.models.flow import Flow
from physzoo.models.interface import Learner
from physzoo.models.known import parsed, values_by_name
from physzoo.models.layers import refuse_domain
from physzoo.sparse.library import standard_terms
from physzoo.sparse.subsets import Subsets
from physzoo.sparse.terms import Points, written
from physzoo.sparse.weak_form import WeakForm, bump_length, steps_of
from physzoo.system.channels import Angle
from physzoo.system.kinematics import Kinematics
from physzoo.system.system import System

RESOLUTION = 0.003  # of the derivative: about what the trapezoid rule misses
MAX_ROWS = 4000  # of the weak form, which bounds the time of a fit
# Rows overlap and errors of the model repeat, so the evidence is that of at most this many rows.
INDEPENDENT_ROWS = 100
MOST_TERMS, BEAM = 24, 16  # in one equation; subsets that the search carries along
# A larger model forgets the terms that it did not choose: polishing it, and its prediction
# intervals, cost the square of its weights.
MOST_WEIGHTS = 300


class Sindy(Flow):
    """`degree` is the polynomials'. A `threshold`, as a share of the derivative, puts PySINDy's
    thresholded least squares in the place of the search."""

    family = "sindy"
    gains: Tensor

    def __init__(
        self,
        system: System,
        *,
        degree: int = 3,
        threshold: float | None = None,
        integrator: str = "auto",
        adjoint: bool = False,
    ) -> None:
        super().__init__(
            system, degree=degree, threshold=threshold, integrator=integrator, adjoint=adjoint
        )
        refuse_domain(system, self.family)
        if degree not in range(1, 8) or not (threshold is None or 0 <= threshold < 1):
            raise PhyszooError("sindy takes a degree of 1 to 7 and a threshold of 0 to 1.")
        self.kinematics = Kinematics(system)
        self.learned = self.kinematics.learned
        bare = [c.name for c in system.state if isinstance(c, Angle) and c.limits is not None]
        self.costs = standard_terms(system, int(degree), bare)
        self.terms = [parsed(text, system) for text in self.costs]
        self.weight = nn.Parameter(torch.zeros(len(self.terms), len(self.learned)))
        self.register_buffer("gains", torch.ones_like(self.weight))
        self.kept = list(range(len(self.terms)))  # those with a gain, and a row of `weight`

    def derivative(self, x: Tensor, u: Tensor) -> Tensor:
        values = values_by_name(self.system, x, u)
        library = torch.stack([self.terms[i](values).expand(len(x)) for i in self.kept], 1)
        return self.kinematics(x, library @ (self.weight * self.gains[self.kept]))

    @property
    def text(self) -> dict[str, str]:
        """Each channel's derivative as equation text."""
        names, terms = self.system.names, [self.terms[i].text for i in self.kept]
        constants = (self.weight * self.gains[self.kept]).T.tolist()
        sides = [written(pair for pair in zip(row, terms) if pair[0]) for row in constants]
        texts = self.kinematics.texts | dict(zip(self.learned, sides))
        return {name: texts[column] for column, name in enumerate(names)}

    def learner(self) -> Learner:
        return self._regress

    @torch.no_grad()
    def _regress(self, data: Trajectories, fitting: FitOptions) -> None:
        # `auto` goes on to polish the constants by simulation, and that heeds penalties.
        if fitting.penalties and not self.facts.get("refined"):
            raise PhyszooError(
                "sindy's regression cannot heed penalties. Leave them out, or choose a family "
                "such as ude or node."
            )
        library, rates = self._weak_form(data.filled())
        sizes, speeds = (np.sqrt(np.mean(part**2, 0)) for part in (library, rates))
        sizes, speeds = np.where(sizes > 0, sizes, 1), np.where(speeds > 0, speeds, 1)
        library, rates = library / sizes, rates / speeds
        weight, gains = self._select(library, rates), speeds / sizes[:, None]
        if weight.size > MOST_WEIGHTS:
            gains[1:] *= weight[1:].any(1, keepdims=True)  # the constant always stays
        self._keep(self.tensor(gains))
        self.weight.copy_(self.tensor(weight[self.kept]))
        error = np.zeros(self.system.size)
        error[self.learned] = np.sqrt(np.mean((library @ weight - rates) ** 2, 0)) * speeds
        error[self.kinematics.coordinates] = (
            error[self.kinematics.velocities] * self.facts["step"] / 2
        )
        self.facts["error"] = (error * self.facts["step"]).tolist()

    def _keep(self, gains: Tensor) -> None:
        self.gains.copy_(gains)
        self.kept = gains.any(1).nonzero()[:, 0].tolist()
        if len(self.kept) != len(self.weight):
            self.facts["kept"] = self.kept  # models with other terms cannot be stepped as one
            self.weight = nn.Parameter(torch.zeros_like(self.gains[self.kept]))

    def _load_from_state_dict(self, weights: Mapping[str, Tensor], prefix: str, *rest: Any) -> None:
        self._keep(weights[prefix + "gains"])
        super()._load_from_state_dict(weights, prefix, *rest)

    def _weak_form(self, data: Trajectories) -> tuple[np.ndarray, np.ndarray]:
        """Return the averages of the terms (rows, terms) and of the rates (rows, learned)."""
        x, u, dt = np.concatenate(data.x), np.concatenate(data.u), steps_of(data.t)
        weak = WeakForm(dt, bump_length(dt, pace(self)), most=MAX_ROWS)
        later = self.lateness
        ends = Points(self.system, np.stack([x, np.roll(x, -1, 0)]), u)
        terms = [[1 - later, later] @ np.broadcast_to(ends(t), (2, len(x))) for t in self.costs]
        return weak.mean(np.stack(terms, 1)), weak.rate(x[:, self.learned])

    def _select(self, library: np.ndarray, rates: np.ndarray) -> np.ndarray:
        """On six rigs, the best of 20 PySINDy fits took 4 times as long as this search, and its
        free runs erred 1.7 times as much."""
        if (threshold := self.options["threshold"]) is not None:
            optimizer = require("pysindy", "sindy").STLSQ(threshold, 1e-6 * len(rates))
            with warnings.catch_warnings(action="ignore"):  # an empty equation is an answer
                return optimizer.fit(library, rates).coef_.T
        evidence = min(len(rates), INDEPENDENT_ROWS)
        costs = np.array(list(self.costs.values())) + np.log(evidence)
        weight, most = np.zeros((len(costs), rates.shape[1])), min(MOST_TERMS, len(rates) // 2 + 1)
        for column, rate in zip(weight.T, rates.T):
            problem = Subsets(library, rate, costs, evidence, RESOLUTION**2 * len(rate))
            chosen = list(problem.best(most, BEAM))
            column[chosen] = np.linalg.lstsq(library[:, chosen], rate)[0]
        return weight
