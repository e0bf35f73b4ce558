"""Video files, decoded by FFmpeg through PyAV."""

from pathlib import Path

import numpy as np
from tqdm import tqdm

from physzoo.errors import PhyszooError, require
from physzoo.perception.pictures import check_size

# No playlist is among them: one would have FFmpeg open other files, or addresses.
CONTAINERS = "mov,avi,matroska,gif,mpeg,mpegts"
SIDE = 256  # pixels along the longer side of a frame, at which a bob's place is known to 1 in 5,000
FEWEST_FRAMES, MOST_BYTES = 20, 2**30  # the second holds five minutes at 30 frames a second


def read_clip(path: Path, progress: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Return each frame's time from the first, and the frames (T, height, width, 3), upright."""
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
            for frame in shown:
                if max(stream.frames, len(frames)) > (most := MOST_BYTES // (3 * width * height)):
                    raise PhyszooError(f"{path} is over the limit of {most} frames. Cut it short.")
                small = frame.reformat(width, height, "rgb24", interpolation="AREA").to_ndarray()
                frames.append(np.rot90(small, round(frame.rotation / 90)))
                times.append(len(times) / stream.guessed_rate if frame.time is None else frame.time)
    except (av.FFmpegError, IndexError, OSError) as error:
        raise PhyszooError(
            f"{path} cannot be read as a video. It is damaged, or is not MP4, MOV, AVI, "
            "MKV, WebM, MPEG or GIF."
        ) from error
    if len(frames) < FEWEST_FRAMES:
        raise PhyszooError(f"{path} holds {len(frames)} frames, and {FEWEST_FRAMES} are needed.")
    t, rows = np.unique(np.array(times, float), return_index=True)
    return t - t[0], np.stack([frames[row] for row in rows])
