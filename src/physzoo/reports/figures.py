"""The pictures of a fitted model, as SVG. Channel names are drawn as plain text."""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from physzoo.reports.fields import field_figure
from physzoo.uncertainty.bands import Band

MEASURED, MODEL, BASELINE = "#444444", "#1f6fb2", "#c8781e"
POINTS = 1200  # drawn along one curve
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "physzoo",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "lines.linewidth": 1.2,
    "legend.frameon": False,
}


class FreeRun(NamedTuple):
    label: str
    t: np.ndarray
    measured: np.ndarray  # angles within half a turn of the prediction
    band: Band
    past: int


def _svg(draw: Callable[..., Figure]) -> Callable[..., str]:
    @wraps(draw)
    def drawn(*arguments: Any) -> str:
        stream = io.StringIO()
        # The browser draws the text, so glyphs that matplotlib lacks do not matter.
        with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
            metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
            draw(*arguments).savefig(stream, format="svg", metadata=metadata)
        return "<svg" + stream.getvalue().partition("<svg")[2]

    return drawn


@_svg
def free_run(run: FreeRun, names: dict[int, str], level: float) -> Figure:
    figure, grid = _grid(len(names), 1, 1.5)
    rows = slice(None, None, len(run.t) // POINTS + 1)
    t, (x, low, high) = run.t[rows], (part[rows] for part in run.band)
    for axes, (column, name) in zip(grid[:, 0], names.items()):
        axes.axvspan(t[0], run.t[run.past - 1], color="#eeeeee", label="given")
        axes.plot(t, run.measured[rows, column], ".", ms=2, color=MEASURED, label="measured")
        axes.plot(t, x[:, column], color=MODEL, label="free run")
        bounds = low[:, column], high[:, column]
        axes.fill_between(t, *bounds, color=MODEL, alpha=0.2, lw=0, label=f"{level:.0%} band")
        axes.set(ylabel=name, xlim=(t[0], t[-1]))
    grid[-1, 0].set_xlabel("time")
    return _with_legend(figure, grid)


@_svg
def by_steps(history: Sequence[dict[str, float]], names: Sequence[str]) -> Figure:
    figure, grid = _grid(1, 1, 2.4)
    for name in names:
        points = [(row["steps"], row[name]) for row in history if name in row]
        grid[0, 0].plot(*zip(*points), ".-", label=name.replace("_", " "))
    grid[0, 0].set(xlabel="environment steps", xlim=(0, None))
    return _with_legend(figure, grid)


field = _svg(field_figure)


@_svg
def by_horizon(errors: dict[str, Any], names: dict[int, str]) -> Figure:
    figure, grid = _grid(-(-len(names) // 2), min(len(names), 2), 2.1)
    for axes, (column, name) in zip(grid.flat, names.items()):
        for which, colour in (("model", MODEL), ("persistence", BASELINE)):
            rmse = np.array(errors[which]["rmse"], float)[:, column]
            axes.loglog(errors["times"], rmse.clip(min=1e-16), color=colour, label=which)
        axes.set(ylabel=name, xlabel="horizon")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    for axes in grid.flat[len(names) :]:
        axes.remove()
    return _with_legend(figure, grid)


@_svg
def residuals(predicted: np.ndarray, errors: np.ndarray, names: dict[int, str]) -> Figure:
    figure, grid = _grid(len(names), 2, 1.7)
    for (scatter, histogram), (column, name) in zip(grid, names.items()):
        error = errors[:, column]
        scatter.plot(predicted[:, column], error, ".", ms=3, color=MODEL)
        scatter.set(xlabel=f"predicted {name}", ylabel="error")
        histogram.hist(error[np.isfinite(error)], 25, color=MODEL)
        histogram.set(xlabel=f"error in {name}", ylabel="count")
        histogram.locator_params(nbins=5)
    return figure


@_svg
def correlations(
    curves: dict[str, tuple[list[np.ndarray], list[float]]], inputs: Sequence[str]
) -> Figure:
    """Each channel has its autocorrelation, then one with each input, and their bounds."""
    figure, grid = _grid(len(curves), 1 + len(inputs), 1.5)
    for row, (name, (found, bounds)) in zip(grid, curves.items()):
        for axes, curve, bound in zip(row, found, bounds):
            axes.axhspan(-bound, bound, color=MODEL, alpha=0.15, lw=0)
            axes.vlines(np.arange(len(curve)), 0, curve, color=MODEL)
        row[0].set_ylabel(name)
    for top, bottom, title in zip(grid[0], grid[-1], ["itself", *inputs]):
        top.set_title(f"with {title}")
        bottom.set_xlabel("rows earlier")
    return figure


@_svg
def poles(values: np.ndarray) -> Figure:
    figure, grid = _grid(1, 1, 2.8)
    circle = np.exp(2j * np.pi * np.linspace(0, 1, 200))
    grid[0, 0].plot(circle.real, circle.imag, color=MEASURED, lw=0.7)
    grid[0, 0].plot(values.real, values.imag, "x", color=MODEL)
    grid[0, 0].set(aspect="equal", xlabel="real", ylabel="imaginary")
    return figure


@_svg
def bode(
    hertz: np.ndarray, gains: np.ndarray, names: Sequence[str], inputs: Sequence[str]
) -> Figure:
    """`gains` is (frequencies, channels, inputs)."""
    figure, grid = _grid(len(names), 2, 1.6)
    for (size, phase), name, own in zip(grid, names, gains.swapaxes(0, 1)):
        size.semilogx(hertz, 20 * np.log10(np.abs(own).clip(min=1e-12)))
        phase.semilogx(hertz, np.degrees(np.unwrap(np.angle(own), axis=0)))
        size.set_ylabel(f"{name}, dB")
        phase.set_ylabel("degrees")
        for axes in (size, phase):
            axes.xaxis.set_major_formatter("{x:g}")
    for axes in grid[-1]:
        axes.set_xlabel("Hz")
    figure.legend(grid[0, 0].lines, inputs, loc="outside upper right", ncols=4)
    return figure


@_svg
def energy(curves: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> Figure:
    """Each curve holds times, and the energy of the measured and of the predicted states."""
    figure, grid = _grid(1, len(curves), 2.4)
    for axes, (t, measured, predicted) in zip(grid[0], curves):
        rows = slice(None, None, len(t) // POINTS + 1)
        axes.plot(t[rows], measured[rows], color=MEASURED, lw=0.7, label="along the log")
        axes.plot(t[rows], predicted[rows], color=MODEL, label="along the free run")
        axes.set_xlabel("time")
    grid[0, 0].set_ylabel("energy")
    return _with_legend(figure, grid)


@_svg
def closed_loop_figure(titles: Sequence[str], table: np.ndarray) -> Figure:
    """Each column of the table against the first."""
    figure, grid = _grid(len(titles) - 1, 1, 1.2)
    rows = table[:: len(table) // (10 * POINTS) + 1]
    for axes, title, column in zip(grid[:, 0], titles[1:], rows.T[1:]):
        axes.plot(rows[:, 0], column, color=MODEL)
        axes.set_ylabel(title)
    grid[-1, 0].set_xlabel("time")
    return figure


def _grid(rows: int, columns: int, height: float) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(9, 0.6 + height * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def _with_legend(figure: Figure, grid: np.ndarray) -> Figure:
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=4)
    return figure
