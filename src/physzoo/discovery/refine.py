"""From the chosen candidate to a model: constants fitted to all the data, and their intervals."""

from typing import Any

import numpy as np
import torch

from physzoo.data.trajectories import Trajectories
from physzoo.data.windows import Windows
from physzoo.discovery.candidates import Candidate, Explicit, Map, with_numbers
from physzoo.discovery.defects import Defects
from physzoo.discovery.result import DIGITS, Discovery
from physzoo.discovery.search import Search
from physzoo.dynamics.stepper import Stepper
from physzoo.estimation.history import default_settings
from physzoo.estimation.prediction import ranges
from physzoo.fitting.shooting import Shooting
from physzoo.models.table import build
from physzoo.numerics.matrices import Z95

WINDOW_PHASE = 6.0  # radians of typical motion in each simulated window
STIFFNESS_PER_STEP = 0.15  # the fastest rate of the linearised equations, times a step


def model_of(form: Explicit, candidate: Candidate, constants: Any) -> Discovery:
    texts = {"derivatives": form.derivatives(candidate), "shown": form.shown(candidate)}
    model = build(
        "discovered", form.system, constants=constants, discrete=isinstance(form, Map), **texts
    )
    assert isinstance(model, Discovery)
    return model.eval()


def finished(
    search: Search,
    found: dict[str, Any],
    data: Trajectories,
    simulated: Trajectories | None,
    frequency: float,
) -> Discovery:
    """`simulated` holds the runs to refine the constants on, if there are any. Where only the
    sensors' noise is left, the fit is that of one simulated run already."""
    likelihood, fit = search.likelihood, search.best
    form, candidate = likelihood.form, fit.candidate
    linear = Defects(form, likelihood.track, candidate, fit.path)
    rates = np.abs(np.linalg.eigvals(linear.a + linear.b)).max(1) / likelihood.track.dt

    def model(constants: Any) -> Discovery:
        result = model_of(form, candidate, constants)
        result.adapt(data)
        if result.facts["integrator"] not in ("semi-implicit", "map"):
            longest = STIFFNESS_PER_STEP / max(np.quantile(rates, 0.99), 1e-300)
            longest = max(longest, result.facts["step"] / 100)
            result.facts["longest_step"] = float(min(result.facts["longest_step"], longest))
        return result

    constants = candidate.constants
    if simulated is not None and len(constants):
        constants = _shot(model(constants), simulated, frequency * np.median(simulated.intervals))
    steps = [1.0] * len(candidate.terms)
    steps += [
        reach or value
        for shape in candidate.shapes
        for value, reach in zip(shape.inner, shape.reach)
    ]
    variances = (
        np.diag(likelihood.covariance(fit)) * np.square(steps)
        + (constants - candidate.constants) ** 2
    )
    for term, value, variance in zip(found["terms"], constants.tolist(), variances):
        width = Z95 * float(np.sqrt(variance + term.pop("scatter")))
        term.update(value=value, interval=[value - width, value + width], inner="inner" in term)
        term["term"] = with_numbers(term["term"], constants, DIGITS)
    result = model(constants)
    result.facts["findings"] = found
    if not fit.noise.process.any():  # so good a model can take the noise out of a prediction's past
        result.facts["estimation"] = default_settings(result) | {"tuned": True}
    if found["verdict"] != "found":
        result.facts["range"] = ranges(result, data)
    return result


def _shot(model: Discovery, data: Trajectories, phase: float) -> np.ndarray:
    """The constants that multiple shooting reaches from the model's."""
    steps, windows = int(np.clip(WINDOW_PHASE / max(phase, 1e-9), 8, 200)), Windows(data)
    anchor = torch.zeros_like(model.changes)
    batch = windows.cut(windows.starts(steps), steps).to(anchor)
    Shooting(Stepper(model, tuned=True), batch, anchor, free_starts=True).solve(20, 1e-3)
    return np.array(model.constants)
