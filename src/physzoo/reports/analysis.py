"""The classical checks of an identified model: its innovations, its poles and its constants."""

from contextlib import suppress
from typing import Any

import numpy as np

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.linearisation import linearise
from physzoo.dynamics.stepper import Stepper
from physzoo.errors import PhyszooError
from physzoo.estimation.history import can_smooth
from physzoo.estimation.whitening import Breakdown
from physzoo.fitting.residuals import correlations, innovations
from physzoo.models.interface import Dynamics
from physzoo.numerics.matrices import array
from physzoo.reports import figures

ROWS, LAGS, INPUTS, POLES = 3000, 30, 4, 12
MOST_STATES = 300


def whiteness(stepper: Stepper, data: Trajectories, names: dict[int, str]) -> dict[str, Any] | None:
    """Return each channel's autocorrelation and its correlation with the inputs, with a verdict."""
    run = max(data, key=lambda run: len(run.t)).rows(0, ROWS)
    if not can_smooth(stepper.model) or len(run.t) < 20:
        return None
    try:
        errors = innovations(stepper, run)
    except (Breakdown, PhyszooError):
        return None
    lags, inputs = min(LAGS, len(run.t) // 4), data.system.input_names[:INPUTS]
    curves, rows = {}, []
    for column, name in names.items():
        error = errors[:, column]
        if (count := int((~np.isnan(error)).sum())) < 10:
            continue
        own = correlations(error, error, lags)
        bounds, found = [2.58 / count**0.5], [np.r_[np.nan, own[1:]]]
        for signal in run.u[:-1, :INPUTS].T:  # Bartlett's variance, for signals that are not white
            shared = 2 * own @ correlations(signal, signal, lags) - 1
            bounds.append(2.58 * (max(shared, 0.2) / count) ** 0.5)
            found.append(correlations(error, signal, lags))
        curves[name] = found, bounds
        # By chance, a lag or two stand just outside.
        ratios = [np.nan_to_num(np.abs(curve)) / bound for curve, bound in zip(found, bounds)]
        is_out = [(ratio > 1).sum() > 2 or ratio.max() > 1.5 for ratio in ratios]
        related = [each for each, out in zip(inputs, is_out[1:]) if out]
        rows.append({"name": name, "is_white": not is_out[0], "related": related})
    return {"rows": rows, "picture": figures.correlations(curves, inputs)} if rows else None


def response(model: Dynamics, names: dict[int, str]) -> dict[str, Any] | None:
    """Return the poles and the frequency response, linearised at the mean of the data."""
    part: Any = next(iter(model.parts_apart), model)
    rest = part.initial(part.scales.center.expand(1, *part.system.sites, -1))
    if part.system.domain is not None or rest.flat().shape[1] > MOST_STATES:
        return None
    with suppress(PhyszooError, np.linalg.LinAlgError):
        found = linearise(part, array(part.scales.center), array(part.scales.input_center))
        poles = found.poles[np.abs(found.poles) > 1e-3 ** (1 / max(part.lag / 4, 1))]
        rates = np.log(poles[poles.imag >= 0][:POLES]) / found.dt
        rows = [
            {"hertz": abs(s) / (2 * np.pi), "damping": -s.real / max(abs(s), 1e-300), "rate": s}
            for s in rates
        ]
        hertz = np.geomspace(1e-4, 0.5, 200) / found.dt
        ahead = np.exp(2j * np.pi * hertz * found.dt * model.facts.get("lead", 0))[:, None, None]
        gains = (found.frequency_response(hertz) * ahead)[:, list(names), :INPUTS]
        inputs = model.system.input_names[:INPUTS]
        bode = figures.bode(hertz, gains, list(names.values()), inputs) if inputs else None
        return {"rows": rows, "poles": figures.poles(poles), "bode": bode}
    return None


def constants(model: Dynamics) -> list[dict[str, Any]]:
    """Return each constant with its interval, and whether that settles its sign and size."""
    rows, intervals = [], model.facts.get("intervals", {})
    named = {name: float(tensor) for name, tensor in model.named_constants().items()}
    for name, value in (model.physical_parameters() | named).items():
        low, high = intervals.get(name, (np.nan, np.nan))
        is_open = (
            high - low >= abs(value)
            if name in named
            else name in model.facts.get("undetermined", ())
        )
        verdict = "not known" if name not in intervals else "no" if is_open else "yes"
        rows.append({"name": name, "value": value, "low": low, "high": high, "verdict": verdict})
    return rows
