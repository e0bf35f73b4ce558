"""Notes that name why a model may not be trusted."""

import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from physzoo.data.sentinels import without_sentinels
from physzoo.data.splitting import FEWEST_ROWS
from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.state import State
from physzoo.dynamics.stepper import Stepper
from physzoo.errors import NoteWarning
from physzoo.estimation.forecasts import LOST, Forecasts, affordable, pace, spread_origins
from physzoo.system.channels import Angle, Velocity

SAMPLE = 100_000  # rows of each run that the checks of the data read
# Of an input's deviation: what is left of it beside the state, and beside the row before as well.
# A smooth input nearly follows from two rows of its effect, so there it must follow exactly.
FEEDBACK, EXACT_FEEDBACK = 0.03, 1e-4


class Note(NamedTuple):
    kind: str
    message: str


def warned(notes: Iterable[Note]) -> list[Note]:
    """Real data nearly always leave some structure, so that note alone is no warning."""
    notes = list(notes)
    for note in notes:
        if note.kind != "residuals":
            warnings.warn(note.message, NoteWarning, stacklevel=4)
    return notes


def cleaned(data: Trajectories) -> tuple[Trajectories, list[Note]]:
    """Return the runs without sentinel values, and a note on each channel that had any."""
    data, found = without_sentinels(data)
    return data, [Note("sentinel", each.message) for each in found]


def check_data(data: Trajectories) -> list[Note]:
    """Faults that show before any fit."""
    if data.system.domain is not None:
        return list(_unexcited(data))
    return [
        *_short(data),
        *_unexcited(data),
        *_feedback(data),
        *_jumps(data),
        *_mismatched_velocities(data),
    ]


@torch.no_grad()
def check_model(stepper: Stepper, data: Trajectories) -> list[Note]:
    """Faults that show in the errors of free runs."""
    if data.system.domain is not None:
        return []
    return [*_damping(stepper, data), *_structure(stepper, data)]


def _short(data: Trajectories) -> Iterator[Note]:
    if (rows := sum(int((~np.isnan(x)).any(1).sum()) for x in data.x)) < FEWEST_ROWS:
        yield Note(
            "short",
            f"There is too little data to check a model on: {rows} measured rows. Log "
            "hundreds, with an input that varies.",
        )


def _unexcited(data: Trajectories) -> Iterator[Note]:
    names, u = data.system.input_names, np.concatenate([u[:-1] for u in data.u])
    varies = np.ptp(u, axis=0) > 1e-9 * np.abs(u).max(0)
    for place in np.flatnonzero(~varies):
        yield Note(
            "unexcited",
            f"The input {names[place]!r} is unexcited: it stays at {u[0, place]:g}, so its effect "
            "is unknown. Log a run that varies it.",
        )
    places = np.flatnonzero(varies)
    together = np.corrcoef(u[:, places].T) if len(places) > 1 else np.zeros((0, 0))
    for group in dict.fromkeys(tuple(places[row]) for row in np.abs(together) > 0.999):
        *others, last = (repr(names[place]) for place in group)
        if others:
            yield Note(
                "unexcited",
                f"The inputs {', '.join(others)} and {last} always move together, so their "
                "effects cannot be told apart. Log a run that varies one alone.",
            )
    for place in np.flatnonzero(data.measured):
        values = np.concatenate([x[..., place].ravel() for x in data.x])
        if np.nanmin(values) == np.nanmax(values):
            yield Note(
                "unexcited",
                f"The channel {data.system.names[place]!r} is unexcited: it stays at "
                f"{np.nanmin(values):g}, so the model knows it at that value only.",
            )


def _feedback(data: Trajectories) -> Iterator[Note]:
    """Under u = g(x) alone, f(x, u) and f(x, u) + k (u - g(x)) give the same logs for any k."""
    system, most = data.system, max(SAMPLE // 10 // len(data), 200)
    runs = [run.rows(0, most) for run in data if len(run.t) > 2][:50]
    if not (system.inputs and runs):
        return
    angles, now, before, inputs = system.indices(Angle), [], [], []
    for t, x, u in Trajectories.from_runs(system, runs).filled():
        turned = x[:, angles]
        seen = np.c_[np.ones(len(t)), x, np.sin(turned), np.cos(turned)]
        now.append(seen[1:-1])
        before.append(np.c_[x[:-2], u[:-2]])
        inputs.append(u[1:-1])
    state, earlier = np.concatenate(now), np.concatenate(before)
    for name, u in zip(system.input_names, np.concatenate(inputs).T):
        rows = (u > u.min()) & (u < u.max())  # a controller's law ends where it saturates
        for causes, limit in ((state, FEEDBACK), (np.c_[state, earlier], EXACT_FEEDBACK)):
            if (
                rows.sum() < max(10 * causes.shape[1], len(u) / 4)
                or len(np.unique(u)) < len(u) / 10
            ):
                continue
            sizes = np.abs(causes[rows]).max(0) + 1e-300
            rest = (
                u[rows] - causes[rows] / sizes @ np.linalg.lstsq(causes[rows] / sizes, u[rows])[0]
            )
            if rest.std() < limit * min(
                u[rows].std(), np.inf if causes is state else np.diff(u).std()
            ):
                yield Note(
                    "feedback",
                    f"The input {name!r} follows from the state, as under pure feedback, so its "
                    "effect cannot be told from the plant's own motion. Log a run with a changing "
                    "set point, or with a signal of its own added to the input.",
                )
                break


def _jumps(data: Trajectories) -> Iterator[Note]:
    for place, (name, channel) in enumerate(zip(data.system.names, data.system.columns)):
        for label, run in () if isinstance(channel, Velocity) else zip(data.titles, data):
            rows = np.flatnonzero(~np.isnan(run.x[:, place]))
            values = run.x[rows, place]
            steps = np.abs(np.diff(values))
            for turn in (360,) if isinstance(channel, Angle) else (2 * np.pi, 360):
                jumps = steps > turn / 2
                if not jumps.any() or np.ptp(values) > 1.1 * turn:
                    continue
                if steps[jumps].min() > 0.75 * turn and np.quantile(steps, 0.7) < turn / 8:
                    size, remedy = "2 pi", "If it is a wrapped angle, declare it as an Angle."
                    if turn == 360:
                        size, remedy = "360", "If it is in degrees, give it as an Angle in radians."
                    when = f"t = {run.t[rows[jumps.argmax() + 1]]:g} in {label}"
                    yield Note("wrapped", f"{name!r} jumps by {size} at {when}. {remedy}")
                    break
            else:
                continue
            break


def _mismatched_velocities(data: Trajectories) -> Iterator[Note]:
    """A velocity in other units than its coordinate and the clock cannot be fitted."""
    names, lag = data.system.names, 4
    pairs = [pair for pair in zip(*data.system.pairs(Velocity)) if data.measured[list(pair)].all()]
    runs = [run.rows(0, SAMPLE) for run in data if len(run.t) > lag][:50]
    for coordinate, velocity in pairs if runs else ():
        moved, summed = [], []
        for t, x, _ in Trajectories.from_runs(data.system, runs).filled():
            path = np.r_[0, np.cumsum(np.diff(t) * (x[1:, velocity] + x[:-1, velocity]) / 2)]
            summed.append(path[lag:] - path[:-lag])
            moved.append(x[lag:, coordinate] - x[:-lag, coordinate])
        a, b = np.concatenate(moved), np.concatenate(summed)
        if (a @ b) ** 2 > 0.8 * (a @ a) * (b @ b) > 0 and not 0.7 < (a @ b) / (b @ b) < 1.3:
            yield Note(
                "units",
                f"{names[coordinate]!r} changes at {(a @ b) / (b @ b):.3g} times its velocity "
                f"{names[velocity]!r}. Check their units and signs, and the unit of time.",
            )


def _damping(stepper: Stepper, data: Trajectories) -> Iterator[Note]:
    model = stepper.model
    if model.energy(model.scales.center[None]) is None:
        return
    count, steps = affordable(stepper, 48, int(np.clip(20 / pace(model), 10, 2000)))
    origins = spread_origins(data, count, 20, steps)
    forecasts = Forecasts(model, data, origins, 20, steps)
    z = forecasts.histories.ends(forecasts.histories.estimated(stepper))
    ends = [(run, min(row + steps, len(data.t[run]) - 1)) for run, row in origins]
    later = Forecasts(model, data, ends, 20, 0).histories

    def energy(z: torch.Tensor) -> np.ndarray:
        return model.energy(State.from_flat(z, model.system).x).cpu().numpy()  # type: ignore[union-attr]

    def final(u: torch.Tensor) -> np.ndarray:
        return energy(stepper.rollout(z, u, forecasts.dt)[:, -1])

    lost = final(forecasts.u) - energy(later.ends(later.estimated(stepper)))
    dissipated = energy(z) - final(0 * forecasts.u)
    typical = np.median(lost)
    noticeable = typical > max(0.01 * np.std(energy(z)), 10 * np.abs(np.median(dissipated)))
    if noticeable and np.mean(lost > 0) > 0.75:
        yield Note(
            "damped",
            f"The data are damped: they lose energy that this conservative {model.family} model "
            "keeps. Fit a family with friction, such as lnn or phnn.",
        )


def _structure(stepper: Stepper, data: Trajectories) -> Iterator[Note]:
    """Noise is unrelated to the state, and to the noise of a moment ago. A missing term is not."""
    model, system = stepper.model, data.system
    count, steps = affordable(stepper, 150, int(np.clip(1 / pace(model), 2, 200)))
    origins = spread_origins(data, min(count, data.rows // (2 * steps) + 1), 20, 2 * steps)
    origins = [(run, row) for run, row in origins if row + 2 * steps < len(data.t[run])]
    if len(origins) < 30:
        return
    forecasts = Forecasts(model, data, origins, 20, steps)
    errors = forecasts.errors(stepper)[:, -1].clip(-LOST, LOST)
    following = Forecasts(model, data, [(run, row + steps) for run, row in origins], 20, steps)
    next_errors = following.errors(stepper)[:, -1].clip(-LOST, LOST)
    z = forecasts.histories.ends(forecasts.histories.estimated(stepper))
    middle = stepper.rollout(z, forecasts.u, forecasts.dt)[:, steps // 2, : system.size]
    causes = torch.cat([middle, forecasts.u.mean(1)], 1).cpu().numpy()
    names = system.names + system.input_names
    findings = []
    for place in np.flatnonzero(data.measured):
        usable = np.isfinite(errors[:, place] + next_errors[:, place] + causes.sum(1))
        error, after = errors[usable, place], next_errors[usable, place]
        if len(error) < 30 or error.std() < 2e-3 or not after.std():
            continue
        chance = 0.15 + 12 / len(error)
        for name, cause in zip(names, causes[usable].T):
            if (share := _explained(error, cause)) > chance:
                remedy = "The model lacks a term in it: try a more flexible family, or auto."
                findings.append((share, place, f"depends on {name!r}. {remedy}"))
        if (memory := np.corrcoef(error, after)[0, 1]) > 0 and memory**2 > chance:
            remedy = "A disturbance, a delay or an unlogged state is at work: log it, or try nss."
            findings.append((memory**2 - 0.2, place, f"persists from moment to moment. {remedy}"))
    if findings:
        _, place, finding = max(findings)
        yield Note(
            "residuals",
            f"Structure is left in the residuals: the error in {names[place]!r} {finding}",
        )


def _explained(error: np.ndarray, cause: np.ndarray) -> float:
    """The share of the error's variance that a curve in `cause` explains. Ranks tame outliers."""
    if not np.ptp(cause):
        return 0.0
    target, ranks = (np.argsort(np.argsort(v)) / len(v) * 2 - 1 for v in (error, cause))
    terms = np.c_[np.vander(ranks, 5), np.sign(cause)]
    rest = target - terms @ np.linalg.lstsq(terms, target)[0]
    return float(1 - rest.var() / target.var())
