"""`evaluate`: how far a model's free runs stray from logs."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from physzoo.data.sentinels import without_sentinels
from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.stepper import Stepper, stepper_for
from physzoo.dynamics.threads import threads_for
from physzoo.errors import PhyszooError
from physzoo.estimation.forecasts import (
    LOST,
    Forecasts,
    Origin,
    affordable,
    aligned,
    overall,
    pace,
    spread_origins,
)
from physzoo.estimation.prediction import beyond_range
from physzoo.fitting.tables import columns
from physzoo.models.interface import Dynamics
from physzoo.uncertainty.bands import half_widths

PAST = 50  # rows that a model sees before its first free run
LONGEST_HISTORY = 1000  # rows
CLEARLY = 0.9  # an error must fall to this share for one held-out block to show it
VALUES = 2_000_000  # of the state, in memory at a time


@dataclass(frozen=True)
class Scores:
    """By channel and in the user's units. A channel that was never measured is left out."""

    rmse: dict[str, float]  # infinite if a free run diverged
    persistence: dict[str, float]  # the error of holding the last measurement
    coverage: dict[str, float]  # the share of measurements inside the bands, if there are bands
    level: float
    windows: int
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        rows = [["channel", "RMSE", "persistence", f"in {self.level:.0%} band"]]
        for name, error in self.rmse.items():
            inside = f"{self.coverage[name]:.0%}" if name in self.coverage else "-"
            rows.append([name, f"{error:.3g}", f"{self.persistence[name]:.3g}", inside])
        return "\n".join([columns(rows), *self.notes])


@torch.no_grad()
def evaluate(
    model: Dynamics,
    data: Trajectories,
    *,
    horizon: float | None = None,
    past: int | None = None,
    start: float | None = None,
    level: float = 0.9,
) -> Scores:
    """Run freely through each run after its first `past` rows, or after `start` seconds.

    With a `horizon` in seconds, a new free run starts that often, from all the rows before it.
    A pause in logging ends a run.
    """
    whole, system = aligned(model, data), model.system
    whole, sentinels = without_sentinels(whole)
    data = whole.split_at_gaps()
    stepper, spread = stepper_for(model, data.rows), model.scales.spread.cpu().numpy()
    windows = list(_windows(data, horizon, past, start, may_skip=data is not whole))
    sums, notes = np.zeros((4, system.size)), list[str]()
    count = max(
        VALUES // ((max((n for _, n in windows), default=0) + LONGEST_HISTORY) * stepper.size), 1
    )
    for first in range(0, len(windows), min(count, 128)):
        origins, steps = zip(*windows[first : first + min(count, 128)])
        forecasts = Forecasts(model, data, origins, LONGEST_HISTORY, steps)
        with threads_for(model):
            errors, held = forecasts.errors(stepper), forecasts.persistence(model)
        for (run, row), length, error, still in zip(origins, steps, errors, held):
            error, still = (e[:length].reshape(length, -1, system.size) for e in (error, still))
            t = data.t[run][row : row + length + 1]
            with np.errstate(over="ignore"):
                sums[:2] += np.nansum(error**2, (0, 1)), np.nansum(still**2, (0, 1))
            sums[2] += (~np.isnan(error)).sum((0, 1))
            if "bands" in model.facts:
                widths = half_widths(model, t[1:] - t[0], row + 1, level) / spread
                sums[3] += (np.abs(error) <= widths[:, None]).sum((0, 1))
            if np.isinf(error).any() and not notes:
                when = t[1 + np.isinf(error).any((1, 2)).argmax()]
                notes.append(f"The free run diverged at t = {when:g} in {data.labels[run]}.")
    notes += [message for run in data if (message := beyond_range(model, run.x, run.u))][:1]
    notes += [found.message for found in sentinels]
    places = np.flatnonzero(sums[2])
    if not len(places):
        raise PhyszooError("No measurement follows the first rows, so there is nothing to score.")
    means = sums[:, places] / sums[2, places]
    rmse, still, inside = (
        dict(zip((system.names[place] for place in places), values.tolist()))
        for values in (*(np.sqrt(means[:2]) * spread[places]), means[3])
    )
    return Scores(rmse, still, inside if "bands" in model.facts else {}, level, len(windows), notes)


def usual_past(rows: int) -> int:
    return min(PAST, (rows + 3) // 4)


def _windows(
    data: Trajectories, horizon: float | None, past: int | None, start: float | None, may_skip: bool
) -> Iterator[tuple[Origin, int]]:
    if (horizon is not None and not horizon > 0) or (past is not None and past < 1):
        raise PhyszooError("horizon must be above 0 seconds, and past at least 1 row.")
    if start is not None and (past is not None or not start >= 0):
        raise PhyszooError("Give either past, in rows, or start, in seconds from 0 up.")
    for run, (label, t) in enumerate(zip(data.labels, data.t)):
        slack = 1e-3 * np.diff(t).min()
        first = int(np.isnan(data.x[run]).reshape(len(t), -1).all(1).argmin())  # measured row
        row = first + (past or usual_past(len(t) - first)) - 1
        if start is not None:
            row = max(int(np.searchsorted(t, t[0] + start - slack)), first)
        if row >= len(t) - 1:
            if may_skip:
                continue
            raise PhyszooError(f"{label} ends before a free run would start; give a shorter past.")
        rows = np.array([row, len(t) - 1])
        if horizon is not None and t[-1] - t[row] > horizon:
            count = min(int((t[-1] - t[row] + slack) / horizon), len(t))
            times = np.linspace(
                t[row], t[row] + (t[-1] - t[row] + slack) // horizon * horizon, count + 1
            )
            rows = np.unique(np.searchsorted(t, times - slack).clip(max=len(t) - 1))
        yield from (((run, int(a)), int(b - a)) for a, b in pairwise(rows))


def standard_forecasts(stepper: Stepper, data: Trajectories) -> tuple[Forecasts, int]:
    """The free runs by which models are checked, and the shortest horizon that counts, in steps."""
    shortest = max(int(1 / pace(stepper.model)), 4)
    count, steps = affordable(stepper, 32, min(64 * shortest, 4000))
    origins = spread_origins(data, count, PAST, steps)
    return Forecasts(stepper.model, data, origins, PAST, steps), shortest


def free_runs(stepper: Stepper, data: Trajectories) -> dict[str, Any]:
    """`facts["held_out"]`: the overall error, and each channel's by horizon in the user's units.

    "noise" is the part of the overall error that no model could predict.
    """
    forecasts, shortest = standard_forecasts(stepper, data)
    model = stepper.model
    errors = {"model": forecasts.errors(stepper), "persistence": forecasts.persistence(model)}
    alive = (forecasts.dt > 0).double().mean(0).cpu().numpy()
    steps = np.unique(np.geomspace(1, (alive >= 0.25).sum(), 24).astype(int))
    times = forecasts.dt.cumsum(1).masked_fill(forecasts.dt == 0, torch.nan).nanmedian(0)[0]
    result: dict[str, Any] = {
        "runs": data.titles[:20],
        "times": times.cpu().numpy()[steps - 1].tolist(),
    }
    for name, error in errors.items():
        flat = np.moveaxis(error, 1, 0).reshape(error.shape[1], -1, model.system.size)
        totals, counts = np.nansum(flat.clip(-LOST, LOST) ** 2, 1), (~np.isnan(flat)).sum(1)
        totals, counts = totals.cumsum(0)[steps - 1], counts.cumsum(0)[steps - 1]
        rmse = np.sqrt(totals / counts.clip(min=1)) * model.scales.spread.cpu().numpy()
        result[name] = {
            "error": overall(error[..., forecasts.telling], shortest),
            "rmse": np.where(counts > 0, rmse, np.array(None)).tolist(),
        }
    # An unstable model's errors are rough too, but noise is no rougher than the data.
    noise = min(_roughness(error[..., forecasts.telling], shortest) for error in errors.values())
    return result | {"noise": noise}


def _roughness(errors: np.ndarray, shortest: int) -> float:
    """Third differences leave white noise as it is, and take out what moves smoothly."""
    rough = np.diff(errors.clip(-LOST, LOST), 3, 1) / 20**0.5
    is_seen = (~np.isnan(rough)).reshape(-1, rough.shape[-1]).any(0).all()
    return overall(rough, shortest) if is_seen else 0.0
