"""The picture of accuracy against size."""

import io
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from physzoo.errors import unknown
from physzoo.io.files import write_atomically

FORMATS = ("png", "svg", "pdf")


def picture_format(path: str | Path) -> str:
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in FORMATS:
        raise unknown("picture format", suffix, FORMATS)
    return suffix


def plot_front(front: list[dict[str, Any]], path: str | Path | None, overwrite: bool) -> Figure:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    points = [(point["size"], max(point["error"], 1e-12)) for point in front]
    axes.semilogy(*zip(*points), "o-", label="best of each size")
    chosen = next(pair for pair, point in zip(points, front) if point["chosen"])
    axes.plot(*chosen, "o", markersize=14, markerfacecolor="none", color="C3", label="chosen")
    axes.set(xlabel="constants", ylabel="error, as a share of the spread")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    if path is not None:
        content = io.BytesIO()
        figure.savefig(content, format=picture_format(path), dpi=150)
        write_atomically(path, content.getvalue(), overwrite=overwrite)
    return figure
