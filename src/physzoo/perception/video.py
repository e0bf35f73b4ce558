"""`read_video`: from clips of a machine to runs of its angles and positions."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from physzoo.data.logs import read_logs
from physzoo.data.trajectories import Run, Trajectories
from physzoo.errors import FitWarning, PhyszooError
from physzoo.io.files import expanded
from physzoo.perception.camera import Camera
from physzoo.perception.clips import FEWEST_FRAMES, read_clip
from physzoo.perception.fitting import fit_camera
from physzoo.perception.stabilisation import stabilise
from physzoo.runtime import one_thread, seeded
from physzoo.system.channels import Input, Scalar
from physzoo.system.system import System


class Footage(Trajectories):
    """Runs that a `camera` has read from `frames`, which hold an array for each."""

    distortion = 0.005  # a pivot that is half a pixel off bends the angle by about so much
    camera: Camera
    frames: list[np.ndarray]


def read_video(
    clips: Any,
    logs: Any = None,
    inputs: Sequence[str | Input] | str = (),
    *,
    span: tuple[float | None, float | None] = (None, None),
    fps: float | None = None,
    offset: float = 0.0,
    seed: int = 0,
    progress: bool = False,
    **settings: Any,
) -> Footage:
    """Find the joints of what moves in a clip, or in several from one place, and track them.

    `logs` hold the `inputs`, one run for each clip, and are read by `read_logs` with `settings`. A
    log's first row lies `offset` seconds after its clip's first frame. `fps` replaces the clip's
    own clock, which is wrong for slow motion. Only the seconds within `span` are read.
    """
    listed = clips if isinstance(clips, list | tuple) else [clips]
    if not (listed and all(isinstance(clip, str | os.PathLike) for clip in listed)):
        raise PhyszooError(f"A clip is the path of a video file, not {clips!r:.100}.")
    try:
        start, stop = span
        kept = float(start or 0), np.inf if stop is None else float(stop)
        is_valid = kept[0] < kept[1] and (fps is None or 0 < fps < np.inf) and np.isfinite(offset)
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise PhyszooError(
            "span must be (start, stop) in seconds, fps positive, and offset seconds."
        )
    given = [inputs] if isinstance(inputs, str | Input) else inputs
    channels = [each if isinstance(each, Input) else Input(each) for each in given]
    if (logs is not None) != bool(channels) or (settings and logs is None):
        raise PhyszooError("Give both a log and the names of the inputs in it, or neither.")
    logged: Any = [None] * len(listed)
    if logs is not None:
        logged = read_logs(logs, System([Scalar(channel.name) for channel in channels]), **settings)
    if len(logged) != len(listed):
        raise PhyszooError(f"There are {len(listed)} clips, but the logs hold {len(logged)} runs.")

    paths, times, frames, u = list(map(expanded, listed)), [], list[np.ndarray](), []
    with seeded(seed), one_thread():
        for path, log in zip(paths, logged):
            t, own = read_clip(path, kept, fps, progress)
            rows, held = _acting(log, t - offset, path)
            if frames and own.shape[1:] != frames[0].shape[1:]:
                raise PhyszooError(f"{path} has another shape than {paths[0]}. Read them apart.")
            times.append(t[rows])
            frames.append(own[rows])
            u.append(held)
            stabilise(frames[-1], frames[0][0])
        try:
            camera = fit_camera(frames, progress=progress)[0]
        except PhyszooError as error:
            raise PhyszooError(f"{paths[0]}: {error}") from error
        readings = [camera.read(own) for own in frames]
        if not channels:
            _level(camera, readings)
    for note in camera.notes:
        warnings.warn(f"{paths[0]}: {note}", FitWarning, stacklevel=2)
    rates = len(camera.velocities)
    x = [np.pad(own, ((0, 0), (0, rates)), constant_values=np.nan) for own in readings]
    system = System(camera.coordinates + camera.velocities, channels)
    footage = Footage(system, times, x, u, list(map(str, paths)))
    footage.camera, footage.frames = camera, frames
    return footage


def _acting(log: Run | None, t: np.ndarray, path: object) -> tuple[slice, np.ndarray]:
    """The frames that the log covers, and the mean of its held inputs from each to the next."""
    if log is None:
        return slice(None), np.zeros((len(t), 0))
    times = log.t - log.t[0]
    rows = slice(
        int(np.searchsorted(t, -1e-6)),
        int(np.searchsorted(t, times[-1] + 1.001 * np.diff(times)[-1])),
    )
    if len(t := t[rows]) < FEWEST_FRAMES:
        raise PhyszooError(
            f"The log covers only {len(t)} frames of {path}. Check offset and the unit of its time."
        )
    means = []
    for values in log.x.T:
        if not (known := np.isfinite(values)).any():
            raise PhyszooError(f"The log for {path} has an input with no value.")
        edges = np.r_[0, times[known][1:], max(t[-1], times[-1]) + 1]
        impulse = np.r_[0, np.cumsum(values[known] * np.diff(edges))]
        means.append(np.diff(np.interp(t, edges, impulse)) / np.diff(t))
    return rows, np.stack(means, 1)


def _level(camera: Camera, readings: list[np.ndarray]) -> None:
    """A free swing rests at zero, however the camera was held. The readings change in place."""
    angles = np.concatenate(readings)[:, : camera.angles]
    weights = np.concatenate([np.hanning(len(own)) for own in readings])  # whole swings or not
    turns = np.nan_to_num(np.exp(1j * angles))
    offsets = np.nan_to_num(np.angle(turns * (weights @ turns).conj()))
    rests = np.angle(weights @ turns) + weights @ offsets / (weights @ abs(turns))
    rests *= abs(offsets).max(0) < 0.9 * np.pi  # what goes round has no rest to tell
    camera.zeros.copy_(
        camera.pose_of(torch.tensor(np.r_[rests, np.zeros(camera.positions)][None]).float())[0]
    )
    for own in readings:
        own[:, : camera.angles] = np.angle(np.exp(1j * (own[:, : camera.angles] - rests)))
