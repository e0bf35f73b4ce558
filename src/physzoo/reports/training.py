"""Pictures of a training run. None needs a display or OpenGL."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from physzoo.envs.sketch import Sketch

SIZE = (480, 360)
FRAME_SECONDS, LONGEST = 0.04, 250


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
    from PIL import ImageDraw

    stride, frames = max(1, round(FRAME_SECONDS / dt)), []
    poses = qpos[::stride][:LONGEST]
    sketch = Sketch(model, poses)
    for index, pose in enumerate(poses):
        frames.append(sketch.drawn(pose, SIZE, "P"))
        pen = ImageDraw.Draw(frames[-1])
        pen.fontmode = "1"
        pen.text((8, 6), f"{index * stride * dt:.1f} s", "black")
    return gif(frames, stride * dt)


def gif(images: Sequence[Any], seconds: float) -> bytes:
    """Each Pillow image is shown for so many `seconds`."""
    stream = io.BytesIO()
    images[0].save(
        stream, "GIF", save_all=True, append_images=images[1:], duration=1000 * seconds, loop=0
    )
    return stream.getvalue()
