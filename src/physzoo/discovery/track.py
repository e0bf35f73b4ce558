"""Runs laid end to end as steps, and a first look at their noise."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import maximum_filter1d, median_filter

from physzoo.data.trajectories import Run, Trajectories
from physzoo.estimation.whitening import regress
from physzoo.sparse.library import standard_terms
from physzoo.sparse.terms import Points
from physzoo.system.channels import Velocity
from physzoo.system.system import System

ORDER = 5  # of the differences that remove the signal and leave the noise
# The variance of the noise may be one of these shares of the signal's mean square, plus its square.
STEADY_SHARES = (1.0, 0.1, 0.01, 0.001)
LONGEST_PHASE = 0.35  # radians of typical motion in one step; a longer one is divided
THINNED_PHASE = 0.1  # radians of the motion between rows, up to which rows are skipped
SEGMENTS = 6  # of a long log, which stand for the whole
SPIKE = 10.0  # times the median difference nearby


@dataclass(frozen=True)
class Track:
    measured: np.ndarray  # (rows, channels); angles run on; NaN where not measured
    guess: np.ndarray  # (rows, channels), without gaps
    left: np.ndarray  # (steps,) the row where each step starts; it ends at the next
    dt: np.ndarray  # (steps,)
    u: np.ndarray  # (steps, inputs)
    rule: np.ndarray  # (channels, 3): the weights of a step's start, middle and end
    variance: np.ndarray  # (rows, channels) of the measurements' noise, at most
    integrator: str = "rk4"  # of a model whose steps follow the rule

    @classmethod
    def of(cls, data: Trajectories, method: str = "rk4") -> "Track":
        """Steps follow Simpson's rule, or else the "euler" or "semi-implicit" step."""
        guess = np.concatenate(data.filled().x)
        measured = np.where(np.isnan(np.concatenate(data.x)), np.nan, guess)
        ends = np.cumsum([len(t) for t in data.t])
        left = np.setdiff1d(np.arange(len(guess)), ends - 1)
        t = np.concatenate([t - t[0] for t in data.t])
        run = np.searchsorted(ends, np.arange(len(t)), "right")
        variance = np.stack([_variance(t, run, *pair) for pair in zip(measured.T, guess.T)], 1)
        rule = np.tile(
            [1 / 6, 4 / 6, 1 / 6] if method == "rk4" else [1.0, 0, 0], (guess.shape[1], 1)
        )
        if method == "semi-implicit":
            rule[data.system.pairs(Velocity)[0]] = 0, 0, 1
        return cls(
            measured,
            guess,
            left,
            data.intervals,
            np.concatenate(data.u)[left],
            rule,
            variance,
            "map" if method == "euler" else method,
        )


def as_map(track: Track, system: System) -> Track:
    """A map's rows are as rough as noise. What a polynomial of the row before leaves bounds it."""
    points, after = Points(system, track.guess[track.left], track.u), track.guess[track.left + 1]
    terms = list(standard_terms(system))[: len(after) // 3]
    design = np.stack([np.broadcast_to(points(text), len(after)) for text in terms], 1)
    rest = np.mean((after - design @ regress(design, after)) ** 2, 0)
    return replace(track, variance=np.minimum(track.variance, 1.5 * rest))


def frequency(data: Trajectories) -> float:
    """The fastest channel's typical rate over its spread, at a lag that noise does not rule."""
    runs, step = data.filled(), float(np.median(data.intervals))
    x = np.concatenate(runs.x)
    seen = ~np.isnan(np.concatenate(data.x)).all(0) & (x.std(0) > 1e-12 * np.abs(x).max(0))
    spread = x[:, seen].std(0)
    if not seen.any():
        return 0.0

    def change(lag: int) -> np.ndarray:
        moves = np.concatenate([(part[lag:] - part[:-lag])[:, seen] for part in runs.x])
        return np.mean(moves**2, 0) / spread**2

    # The mean square change is 2 noise² + (frequency · lag)² for short lags.
    lag, first, longest = 2, change(1), max(map(len, runs.t))
    while 4 * lag < longest and (change(lag) - first).max() < 0.1:
        lag *= 2
    growth = (change(lag) - first).max() if lag < longest else 0.0
    return float(np.sqrt(max(growth, 0) / (lag**2 - 1))) / step


def prepared(
    data: Trajectories,
    frequency: float,
    most: int,
    divide: bool = True,
    blur: float = 1.0,
    most_parts: int = 4,
) -> Trajectories:
    """At most about `most` rows, without spikes or long gaps, in steps that follow the motion.

    A step that stands for several takes their mean input, if that loses no more than the share
    `blur` of the input's variance.
    """
    step = float(np.median(data.intervals))
    phase = max(frequency * step, 1e-12)
    stride = int(np.clip(THINNED_PHASE / phase, 1, -(-data.rows // most))) if divide else 1
    u = np.concatenate(data.u)
    if (np.mean(np.diff(u, axis=0) ** 2, 0) * stride / 12 > blur * u.var(0)).any():
        stride = 1
    parts = int(np.clip(np.ceil(phase / LONGEST_PHASE), 1, most_parts)) if divide else 1
    runs = []
    for run, filled in zip(data, data.filled()):
        x = np.where(np.isnan(run.x), np.nan, filled.x)
        for values in [*x.T, *x.T]:
            values[_spikes(run.t, values)] = np.nan
        for piece in _unbroken(Run(run.t, x, run.u), max(5 * step, step / phase)):
            runs.append(_divided(_thinned(piece, min(stride, len(piece.t) // 10 + 1)), parts))
    if sum(len(run.t) for run in runs) > 1.2 * most:
        length = most // SEGMENTS
        runs = [run.rows(i, i + length) for run in runs for i in range(0, len(run.t) - 1, length)]
        count = round(len(runs) * most / sum(len(run.t) for run in runs))
        runs = [runs[i] for i in np.linspace(0, len(runs) - 1, max(count, 1)).astype(int)]
    return Trajectories.from_runs(data.system, runs) if runs else data


def _unbroken(run: Run, longest: float) -> list[Run]:
    rows = np.flatnonzero(~np.isnan(run.x).all(1))
    pieces = np.split(rows, np.flatnonzero(np.diff(run.t[rows]) > longest) + 1)
    return [run.rows(piece[0], piece[-1] + 1) for piece in pieces if len(piece) > 1]


def _thinned(run: Run, stride: int) -> Run:
    if stride == 1:
        return run
    impulse = np.cumsum(run.u[:-1] * np.diff(run.t)[:, None], 0)
    impulse, t = np.vstack([0 * run.u[:1], impulse])[::stride], run.t[::stride]
    u = np.diff(impulse, axis=0) / np.diff(t)[:, None]
    return Run(t, run.x[::stride], np.vstack([u, u[-1:]]))


def _divided(run: Run, parts: int) -> Run:
    rows = (len(run.t) - 1) * parts + 1
    x = np.full((rows, run.x.shape[1]), np.nan)
    x[::parts] = run.x
    t = np.interp(np.arange(rows) / parts, np.arange(len(run.t)), run.t - run.t[0])
    return Run(t, x, run.u.repeat(parts, 0)[:rows])


def _differences(t: np.ndarray, values: np.ndarray, stencils: np.ndarray) -> tuple[Any, Any]:
    """Divided differences over the rows in each stencil, and their weights, of unit length."""
    times = t[stencils] - t[stencils[:, :1]]
    times /= times[:, -1:]
    weights = 1 / (times[:, :, None] - times[:, None] + np.eye(times.shape[1])).prod(2)
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    return (weights * (values[stencils] - values[stencils[:, :1]])).sum(1), weights


def _spikes(t: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The rows whose value alone accounts for differences far larger than those around."""
    rows = np.flatnonzero(~np.isnan(values))
    if len(rows) < 30:
        return rows[:0]
    differences, weights = _differences(t, values, sliding_window_view(rows, 5))
    along, length, energy = np.zeros((3, len(rows)))
    for place, weight in enumerate(weights.T):
        part = slice(place, place + len(differences))
        along[part] += weight * differences
        length[part] += weight**2
        energy[part] += differences**2
    explained = along**2 / length
    usual = median_filter(np.pad(differences**2, 2, "edge"), 61, mode="mirror")
    usual = np.maximum(usual, np.quantile(differences**2, 0.6))
    stands_out = (explained > SPIKE**2 * usual) & (explained > 0.8 * energy)
    return rows[2:-2][(stands_out & (explained == maximum_filter1d(explained, 5)))[2:-2]]


def _variance(t: np.ndarray, run: np.ndarray, values: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """The noise of one channel in each row: steady, or growing with the signal's size."""
    rows = np.flatnonzero(~np.isnan(values))
    if len(rows) <= ORDER or not guess.any():
        return np.zeros(len(t))
    stencils = sliding_window_view(rows, ORDER + 1)
    stencils = stencils[run[stencils[:, 0]] == run[stencils[:, -1]]]
    if len(stencils) < 10:
        return np.full(len(t), 0.01 * guess.var())
    differences, weights = _differences(t, values, stencils)
    squares = differences**2
    size, best, lowest = guess**2 / np.mean(guess**2), np.zeros(len(t)), np.inf
    # Noise is the same in differences of any order. What falls with the order is signal.
    is_noise = np.median(squares) > 0.7 * np.median(
        _differences(t, values, stencils[:, 1:])[0] ** 2
    )
    growing = [(30, size + share) for share in STEADY_SHARES if is_noise]
    for handicap, profile in [(0, np.ones(len(t))), *growing]:
        expected = (weights**2 * profile[stencils]).sum(1)
        ratios = squares / expected
        level = ratios[ratios <= np.quantile(ratios, 0.95)].mean() / 0.759  # as if not trimmed
        if level > 0:
            heavy_tailed = np.log(level * expected) + 9 * np.log1p(ratios / level / 8)
            if handicap + heavy_tailed.sum() < lowest:
                best, lowest = level * profile, handicap + heavy_tailed.sum()
    return best
