"""What a camera tracks, and the frames that a model predicts beside the real ones."""

import base64
import io
import warnings
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from PIL import Image, ImageDraw

from physzoo.data.trajectories import Run
from physzoo.errors import DivergenceError
from physzoo.estimation.forecasts import pace
from physzoo.models.interface import Dynamics
from physzoo.perception.camera import Camera
from physzoo.reports.training import FRAME_SECONDS, LONGEST, gif

COLUMNS, SIDE, PAST = 8, 192, 20  # frames in a strip; pixels of each; rows that a model is shown
PHASE = 0.6  # radians of the fastest typical motion, from one predicted frame to the next
Strip = tuple[str, str]  # a caption, and a PNG in base64


def strips(model: Dynamics, camera: Camera, run: Run, frames: np.ndarray) -> list[Strip]:
    """The camera's channels are the first of `run`, which has a row for each frame."""
    spaced = np.linspace(0, len(frames) - 1, COLUMNS).astype(int)
    caption = "The tracked points, across the run. They are red where a reading was refused."
    found = [(caption, _strip(tracked(camera, frames[spaced])))]
    past = min(PAST, len(frames) // 2)
    rows = past - 1 + max(round(PHASE / pace(model)), 1) * np.arange(COLUMNS)
    t, x, u = run.rows(0, (rows := rows[rows < len(frames)])[-1] + 1)
    with suppress(DivergenceError), warnings.catch_warnings(action="ignore"):
        if np.isfinite(x[:past]).any() and len(rows) > 1:
            drawn = camera.drawn(model.predict(t, x[:past], u)[rows, : camera.size])
            every = f"{t[rows[1]] - t[rows[0]]:.3g} s apart"
            found += [(f"Real frames, {every}.", _strip(list(map(_enlarged, frames[rows]))))]
            caption = (
                "Predicted frames: a free run from the first, drawn by the camera's own blobs."
            )
            found += [(caption, _strip(list(map(_enlarged, drawn))))]
    return found


def animation(camera: Camera, frames: np.ndarray, dt: float) -> bytes:
    """A GIF of the frames with their tracked points."""
    stride = max(1, round(FRAME_SECONDS / dt))
    return gif(tracked(camera, frames[::stride][:LONGEST]), min(stride * dt, 2 * FRAME_SECONDS))


@torch.no_grad()
def tracked(camera: Camera, frames: np.ndarray) -> list[Image.Image]:
    pose, doubts = camera.registered(camera.foreground(torch.tensor(frames)))
    places = camera.foreground.in_pixels(camera.linkage(pose)).nan_to_num().numpy() + 0.5
    images = list(map(_enlarged, frames))
    for image, points, is_clear in zip(images, places, (doubts <= camera.limits).all(1)):
        pen = ImageDraw.Draw(image)
        for point in points * SIDE / max(frames.shape[1:3]):
            pen.circle(tuple(point), 1.5, "lime" if is_clear else "red")
    return images


def _enlarged(frame: np.ndarray) -> Image.Image:
    height, width = (round(side * SIDE / max(frame.shape)) for side in frame.shape[:2])
    return Image.fromarray(frame).resize((width, height), Image.Resampling.BOX)


def _strip(images: Sequence[Image.Image]) -> str:
    stream = io.BytesIO()
    Image.fromarray(np.hstack([np.array(image) for image in images])).save(stream, "PNG")
    return base64.b64encode(stream.getvalue()).decode()
