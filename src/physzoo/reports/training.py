"""Pictures of a training run. None needs a display or OpenGL."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

SIZE = (480, 360)
FRAME_SECONDS, LONGEST = 0.04, 250
PALETTE = ("#d9822b", "#2b7bba", "#3a9a5b", "#a2559c")


def learning_curve(history: Sequence[dict[str, float]]) -> bytes:
    """A PNG of the evaluation return against steps; of the mean reward if nothing was evaluated."""
    name = "return" if all("return" in row for row in history) else "mean_reward"
    return _curves({"": {"": [[row for row in history if name in row]]}}, name)


def sweep_curves(rows: Sequence[dict[str, Any]]) -> bytes:
    """A PNG with a panel for each task of a sweep, a colour for each family and a line a seed."""
    panels: dict[str, dict[str, Any]] = {}
    for row in rows:
        panels.setdefault(row["env"], {})[row["model"]] = row["histories"]
    return _curves(panels, "return")


def _curves(panels: dict[str, dict[str, Any]], name: str) -> bytes:
    from matplotlib.figure import Figure

    across = min(len(panels), 3)
    down = -(-len(panels) // across)
    figure = Figure(figsize=(4.8 * across, 3.6 * down), layout="constrained")
    for place, (title, families) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, across, place)
        for colour, (family, histories) in enumerate(families.items()):
            for index, history in enumerate(histories):
                points = [row["steps"] for row in history], [row[name] for row in history]
                axes.plot(*points, ".-", color=f"C{colour}", label=None if index else family)
        axes.set(xlabel="environment steps", ylabel=name.replace("_", " "), xlim=(0, None))
        axes.set_title(title, parse_math=False)
        axes.grid(alpha=0.3)
        if title and axes.lines:
            axes.legend()
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=100)
    return stream.getvalue()


def animation(model: Any, qpos: Sequence[np.ndarray], dt: float) -> bytes:
    """A GIF of a MuJoCo model at the coordinates `qpos` (T, nq), across its plane of motion."""
    import mujoco
    from PIL import Image, ImageDraw

    shape = mujoco.mjtGeom
    shown = np.flatnonzero(model.geom_type != shape.mjGEOM_PLANE)
    sizes = model.geom_size[shown]
    # Every shape is drawn as a thick line along its longest axis.
    is_rod = np.isin(model.geom_type[shown], [shape.mjGEOM_CAPSULE, shape.mjGEOM_CYLINDER])
    axis = np.where(is_rod, 2, sizes.argmax(1))
    radii = np.where(is_rod | (sizes[:, 1] == 0), sizes[:, 0], np.median(sizes, 1))
    halves = np.where(is_rod, sizes[:, 1], sizes.max(1) - radii)

    stride, data, ends = max(1, round(FRAME_SECONDS / dt)), mujoco.MjData(model), []
    for coordinates in qpos[::stride][:LONGEST]:
        data.qpos[:] = coordinates
        mujoco.mj_kinematics(model, data)
        reach = data.geom_xmat.reshape(-1, 3, 3)[shown, :, axis] * halves[:, None]
        ends.append([data.geom_xpos[shown] - reach, data.geom_xpos[shown] + reach])
    points = np.array(ends)  # (frames, 2, shapes, 3)
    points = np.delete(points, points.std(0).sum((0, 1)).argmin(), 3) * [1, -1]
    low, high = points.min((0, 1, 2)) - 2 * radii.max(), points.max((0, 1, 2)) + 2 * radii.max()
    zoom = (np.array(SIZE) / (high - low)).min()
    pixels = (points - (low + high) / 2) * zoom + np.array(SIZE) / 2

    frames = []
    for index, (starts, stops) in enumerate(pixels):
        frames.append(Image.new("P", SIZE, "white"))
        pen = ImageDraw.Draw(frames[-1])
        for body, start, stop, radius in zip(model.geom_bodyid[shown], starts, stops, radii * zoom):
            colour = PALETTE[(body - 1) % len(PALETTE)] if body else "#b0b0b0"
            pen.line([*start, *stop], colour, max(1, round(2 * radius)))
            for centre in (start, stop):
                pen.circle(tuple(centre), radius, colour)
        pen.fontmode = "1"
        pen.text((8, 6), f"{index * stride * dt:.1f} s", "black")
    stream = io.BytesIO()
    frames[0].save(
        stream, "GIF", save_all=True, append_images=frames[1:], duration=1000 * stride * dt, loop=0
    )
    return stream.getvalue()
