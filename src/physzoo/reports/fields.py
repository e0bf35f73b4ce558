"""Pictures of a field: what was measured, what the model predicts, and the error."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from physzoo.data.trajectories import Run
from physzoo.models.interface import Dynamics
from physzoo.system.domains import Domain, Grid, Particles

MAX_CHANNELS = 4


def field_figure(model: Dynamics, run: Run) -> Figure:
    """A free run from the first rows. A line is drawn against time, and a plane at the end."""
    predicted, system = model.predict(run.t, run.x[: 1 + model.memory], run.u), model.system
    assert system.domain is not None
    return compared(system.domain, system.names, run.t, run.x, predicted)


def compared(
    domain: Domain, names: Any, t: np.ndarray, measured: np.ndarray, predicted: np.ndarray
) -> Figure:
    """`measured` and `predicted` are (T, *sites, channels)."""
    names = names[:MAX_CHANNELS]
    figure = Figure(figsize=(10, 2.8 * len(names)), layout="constrained")
    for column, (name, row) in enumerate(zip(names, figure.subplots(len(names), 3, squeeze=False))):
        true, guess = measured[..., column], predicted[..., column]
        values = np.concatenate([true[np.isfinite(true)], guess[np.isfinite(guess)]])
        shared = {"vmin": values.min(), "vmax": values.max(), "cmap": "viridis"}
        size = np.nan_to_num(np.abs(guess - true)).max() or 1.0
        signed = {"vmin": -size, "vmax": size, "cmap": "RdBu_r"}
        panels = (
            ("measured", true, shared),
            ("predicted", guess, shared),
            ("error", guess - true, signed),
        )
        for axes, (title, field, colours) in zip(row, panels):
            picture, when = _draw(axes, domain, t, field, colours)
            axes.set_title(f"{name}, {title}{when}", parse_math=False, fontsize=10)
            figure.colorbar(picture, ax=axes)
    return figure


def _draw(
    axes: Any, domain: Domain, t: np.ndarray, field: np.ndarray, colours: dict[str, Any]
) -> tuple[Any, str]:
    when, colours = f" at t = {t[-1]:g}", colours | {"rasterized": True}
    if isinstance(domain, Grid):
        places = domain.places
        if len(places) > 1:  # of three axes, the middle slice
            last = field[-1] if len(places) == 2 else field[-1, ..., domain.shape[2] // 2]
            axes.set(xlabel="x", ylabel="y", aspect="equal")
            return axes.pcolormesh(*places[:2], last.T, **colours), when
        axes.set(xlabel="t", ylabel="x")
        return axes.pcolormesh(t, places[0], field.T, **colours), ""
    if isinstance(domain, Particles):
        axes.set(xlabel="t", ylabel="particle")
        return axes.pcolormesh(t, np.arange(domain.count), field.T, **colours), ""
    wide = domain.positions[:, np.ptp(domain.positions, axis=0) > 0]
    if wide.shape[1] < 2:
        order = np.argsort(wide.sum(1), kind="stable")
        axes.set(xlabel="t", ylabel="node, in order of position")
        return axes.pcolormesh(t, np.arange(len(order)), field[:, order].T, **colours), ""
    axes.set_aspect("equal")
    return axes.scatter(*wide.T[:2], s=min(80, 16_000 / len(wide)), c=field[-1], **colours), when
