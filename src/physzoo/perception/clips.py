"""Video files, decoded by FFmpeg through PyAV."""

from pathlib import Path

import numpy as np
from tqdm import tqdm

from physzoo.errors import PhyszooError, require
from physzoo.perception.pictures import check_size

# No playlist is among them: one would have FFmpeg open other files, or addresses.
CONTAINERS = "mov,avi,matroska,gif,mpeg,mpegts"
SIDE = 256  # pixels along the longer side of a frame, which tell an angle to a few milliradians
FEWEST_FRAMES, MOST_BYTES = 20, 2**30  # the second holds five minutes at 30 frames a second


def read_clip(
    path: Path,
    span: tuple[float, float] = (0, np.inf),
    fps: float | None = None,
    progress: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the seconds from the start within `span`, and their frames (T, height, width, 3).

    They are turned upright, as a player would.
    """
    av = require("av", "video")
    if not path.is_file():
        raise PhyszooError(f"{path}: there is no such file.")
    times, frames = list[float](), list[np.ndarray]()
    try:
        with (
            path.open("rb") as file,
            av.open(file, options={"format_whitelist": CONTAINERS}) as clip,
        ):
            stream = clip.streams.video[0]
            sides = stream.codec_context.width, stream.codec_context.height
            check_size(*sides)
            shrink = min(SIDE / max(*sides, 1), 1)
            width, height = (max(round(shrink * side), 1) for side in sides)
            shown = tqdm(
                clip.decode(stream), "decoding", stream.frames or None, False, disable=not progress
            )
            most, first = MOST_BYTES // (3 * width * height), None
            expected = stream.frames * (span == (0, np.inf))
            for index, frame in enumerate(shown):
                now = (
                    index / (fps or stream.guessed_rate)
                    if fps or frame.time is None
                    else frame.time
                )
                first = now if first is None else first
                if now - first > span[1]:
                    break
                if now - first < span[0]:
                    continue
                if max(expected, len(frames) + 1) > most:
                    raise PhyszooError(f"{path} is over the limit of {most} frames. Give a span.")
                small = frame.reformat(width, height, "rgb24", interpolation="AREA").to_ndarray()
                frames.append(np.rot90(small, round(frame.rotation / 90)))
                times.append(now - first)
    except (av.FFmpegError, IndexError, OSError) as error:
        raise PhyszooError(
            f"{path} cannot be read as a video. It is damaged, or is not MP4, MOV, AVI, "
            "MKV, WebM, MPEG or GIF."
        ) from error
    if len(frames) < FEWEST_FRAMES:
        raise PhyszooError(f"{path} gives {len(frames)} frames, and {FEWEST_FRAMES} are needed.")
    t, rows = np.unique(np.array(times, float), return_index=True)
    return t, np.stack([frames[row] for row in rows])
