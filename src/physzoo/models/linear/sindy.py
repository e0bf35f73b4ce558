"""`sindy`: a sparse sum of library terms.  x' = Θ(x, u) Ξ

Where the system declares a velocity, q' = v holds exactly. PySINDy's thresholded least squares
chooses the terms, in weak form and on scaled columns, so units do not matter. It guarantees nothing
else. It is quick enough to refit after every episode; `discover` searches harder and says how sure
it is. Brunton, Proctor and Kutz, "Discovering governing equations from data by sparse
identification of nonlinear dynamical systems" (2016).
"""

import warnings

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.data.trajectories import Trajectories
from physzoo.errors import PhyszooError, require
from physzoo.models.fit_options import FitOptions
from physzoo.models.flow import Flow
from physzoo.models.interface import Learner
from physzoo.models.layers import refuse_domain
from physzoo.sparse.terms import standard_terms, written
from physzoo.system.channels import Angle
from physzoo.system.equations import Expression
from physzoo.system.kinematics import Kinematics
from physzoo.system.system import System

THRESHOLDS = (0.3, 0.1, 0.03, 0.01, 0.003)  # of the derivative's size
WINDOW_PHASE = 1.0  # radians of the fastest typical motion under one test function
MAX_ROWS = 4000
# Rows overlap and errors of the model repeat, so the evidence is that of at most this many rows.
INDEPENDENT_ROWS = 100


class Sindy(Flow):
    """`degree` is the polynomials'. `threshold` is a share of the derivative, or None to choose."""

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
        self.names = system.names + system.input_names
        bare = [c.name for c in system.state if isinstance(c, Angle) and c.limits is not None]
        self.prices = standard_terms(system, int(degree), bare)
        self.terms = [Expression(text, self.names) for text in self.prices]
        self.weight = nn.Parameter(torch.zeros(len(self.terms), len(self.learned)))
        self.register_buffer("gains", torch.ones_like(self.weight))

    def derivative(self, x: Tensor, u: Tensor) -> Tensor:
        values = dict(zip(self.names, torch.cat([x, u], 1).unbind(1)))
        library = torch.stack([term(values).expand(len(x)) for term in self.terms], 1)
        rates = library @ (self.weight * self.gains)
        return self.kinematics(x, rates)

    @property
    def text(self) -> dict[str, str]:
        """Each channel's derivative as equation text."""
        names, constants = self.system.names, (self.weight * self.gains).T.tolist()
        sides = [written(pair for pair in zip(row, self.prices) if pair[0]) for row in constants]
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
        rows = np.random.default_rng(fitting.seed).permutation(len(rates))[:MAX_ROWS]
        sizes, speeds = (np.sqrt(np.mean(part**2, 0)) for part in (library, rates))
        sizes, speeds = np.where(sizes > 0, sizes, 1), np.where(speeds > 0, speeds, 1)
        library, rates = library[rows] / sizes, rates[rows] / speeds
        weight = self._select(library, rates)
        self.weight.copy_(self.tensor(weight))
        self.gains.copy_(self.tensor(speeds / sizes[:, None]))
        error = np.zeros(self.system.size)
        error[self.learned] = np.sqrt(np.mean((library @ weight - rates) ** 2, 0)) * speeds
        error[self.kinematics.coordinates] = (
            error[self.kinematics.velocities] * self.facts["step"] / 2
        )
        self.facts["error"] = (error * self.facts["step"]).tolist()

    def _weak_form(self, data: Trajectories) -> tuple[np.ndarray, np.ndarray]:
        """The terms and the derivatives, averaged under a bump that slides along each run."""
        from scipy.signal import oaconvolve

        frequency = float((self.scales.rate / self.scales.spread).max())
        width = np.clip(WINDOW_PHASE / max(frequency * self.facts["step"], 1e-9), 5, 200)
        later = 0.0 if self.facts["integrator"] == "semi-implicit" else 0.5
        blocks = []
        for run in data:
            dt = np.diff(run.t)[:, None]
            before, after = (self._library(x, run.u[:-1]) for x in (run.x[:-1], run.x[1:]))
            change = np.diff(run.x[:, self.learned], axis=0)
            steps = np.hstack([dt, dt * (before + later * (after - before)), change])
            bump = np.hanning(min(int(width), len(dt) // 4 + 1) + 2)[1:-1, None]
            sums = oaconvolve(steps, bump, "valid", axes=0)
            blocks.append(sums[:, 1:] / sums[:, :1])
        block = np.concatenate(blocks)
        return block[:, : len(self.terms)], block[:, len(self.terms) :]

    def _library(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        values = dict(zip(self.names, np.hstack([x, u]).T))
        return np.stack([np.broadcast_to(term.numpy(values), len(x)) for term in self.terms], 1)

    def _select(self, library: np.ndarray, rates: np.ndarray) -> np.ndarray:
        """The best of several thresholds and libraries of growing size, for each channel."""
        optimizer = require("pysindy", "sindy").STLSQ
        prices, given = np.array(list(self.prices.values())), self.options["threshold"]
        evidence = min(len(rates), INDEPENDENT_ROWS)
        best, lowest = np.zeros((len(prices), rates.shape[1])), np.full(rates.shape[1], np.inf)
        for limit in np.unique(np.quantile(prices, [0.15, 0.3, 0.6, 1], method="higher")):
            used = prices <= limit
            if used.sum() > len(rates) / 2 and np.isfinite(lowest).all():
                break
            for threshold in THRESHOLDS if given is None else (given,):
                weight = np.zeros_like(best)
                with warnings.catch_warnings(action="ignore"):  # an empty equation is an answer
                    fitted = optimizer(threshold, 1e-6 * len(rates)).fit(library[:, used], rates)
                weight[used] = fitted.coef_.T
                misfit = np.mean((library @ weight - rates) ** 2, 0) + THRESHOLDS[-1] ** 2
                score = evidence * np.log(misfit) + (prices + np.log(evidence)) @ (weight != 0)
                better = score < lowest
                best[:, better], lowest[better] = weight[:, better], score[better]
        return best
