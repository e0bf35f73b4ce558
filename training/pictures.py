"""The picture on a card: one free run beside the test run that it started from."""

import io

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import physzoo as pz

MEASURED, MODEL = "#999999", "#1f6fb2"
MOST_CURVES = 8


def picture(system: pz.System, t: np.ndarray, test: np.ndarray, predicted: np.ndarray) -> bytes:
    figure = Figure((7.5, 3.2), dpi=90, layout="constrained")
    if system.domain is None and system.size <= MOST_CURVES:
        curves(figure, system, t, test, predicted)
    else:
        values = [x[..., 0] if system.sites else x for x in (test, predicted)]
        images(figure, system, t, *values)
    drawn, small = io.BytesIO(), io.BytesIO()
    figure.savefig(drawn, format="png")
    Image.open(drawn).convert("RGB").quantize(255).save(small, "png", optimize=True)
    return small.getvalue()


def curves(
    figure: Figure, system: pz.System, t: np.ndarray, test: np.ndarray, predicted: np.ndarray
) -> None:
    test, angles = test.copy(), system.indices(pz.Angle)
    test[:, angles] += 2 * np.pi * np.round((predicted - test)[:, angles] / (2 * np.pi))
    grid = figure.subplots(2, -(-system.size // 2), sharex=True, squeeze=False)
    for column, (axes, name) in enumerate(zip(grid.flat, system.names)):
        axes.plot(t, test[:, column], color=MEASURED, lw=3, label="test run")
        axes.plot(t, predicted[:, column], color=MODEL, lw=1.2, label="free run of the model")
        axes.set_ylabel(name, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in grid[-1]:
        axes.set_xlabel("time (s)")
    labels = grid[0, 0].get_legend_handles_labels()
    figure.legend(*labels, loc="outside upper center", ncols=2, frameon=False)


def images(
    figure: Figure, system: pz.System, t: np.ndarray, test: np.ndarray, predicted: np.ndarray
) -> None:
    """Against time where there is one axis of space, and otherwise at the last time."""
    panels = {"test run": test, "model": predicted, "error": predicted - test}
    places = getattr(system.domain, "positions", np.empty((0, 0)))
    is_flat = test.ndim == 2 and (places.shape[1] != 2 or not np.ptp(places, axis=0).all())
    for axes, (name, values) in zip(figure.subplots(1, 3), panels.items()):
        values = values if is_flat else values[-1]
        reach = np.abs(values if name == "error" else test if is_flat else test[-1]).max()
        colours = {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach}
        if is_flat:
            extent = (0, values.shape[1], t[0], t[-1])
            shown = axes.imshow(values, origin="lower", aspect="auto", extent=extent, **colours)
            axes.set(xlabel="site", ylabel="time (s)" if name == "test run" else "")
        elif values.ndim == 1:
            shown = axes.tripcolor(*places.T, values, shading="gouraud", **colours)
        else:
            shown = axes.imshow(values.T, origin="lower", aspect="auto", **colours)
        axes.set_title(name if is_flat else f"{name}, {t[-1]:.3g} s", fontsize=10)
        figure.colorbar(shown, ax=axes)
