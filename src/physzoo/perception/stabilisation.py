"""Takes out the shaking of a camera in the hand.

Each tile of the picture votes for a shift, by the method of Lucas and Kanade (1981). The affine
motion that most of them agree on is the camera's; a machine covers only a few.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, affine_grid, avg_pool2d, grid_sample

TILES = 6  # along each side
POOLS = (8, 8, 4, 4, 2, 2, 2)  # of the picture, in each step: a shake of 10 pixels is found
BLANK = 1e-5  # the squared slope, for each pixel, below which a tile tells nothing
STEADY = 0.15  # pixels: less is noise, and resampling would only blur the frames
CHUNK = 64


@torch.no_grad()
def stabilise(frames: np.ndarray, reference: np.ndarray) -> None:
    """Align `frames` (T, height, width, 3) with a `reference` frame, in place."""
    chunks, still = (
        torch.from_numpy(frames).split(CHUNK),
        _channels_first(torch.tensor(reference[None])),
    )
    motions = [_motions(_channels_first(chunk), still) for chunk in chunks]
    shifts = (torch.cat(motions) - torch.eye(2, 3)).abs().sum(2).amax(1) * max(reference.shape) / 2
    if shifts.median() < STEADY:
        return
    for chunk, motion in zip(chunks, motions):
        moved = _warped(
            torch.cat([x := _channels_first(chunk), torch.ones_like(x[:, :1])], 1), motion, "zeros"
        )
        whole = moved[:, :3] + (1 - moved[:, 3:]) * still  # what is out of view is as it was
        chunk.copy_((255 * whole).round().permute(0, 2, 3, 1))


def _motions(pictures: Tensor, still: Tensor) -> Tensor:
    """Return (batch, 2, 3), as `affine_grid` takes them."""
    motion, grey = torch.eye(2, 3).repeat(len(pictures), 1, 1), pictures.mean(1, keepdim=True)
    places = affine_grid(torch.eye(2, 3)[None], [1, 1, TILES, TILES], False).view(-1, 2)
    places = torch.cat([places, torch.ones(len(places), 1)], 1)
    for pool in POOLS:
        pool = max(round(pool * max(grey.shape[2:]) / 256), 1)
        wanted, seen = (avg_pool2d(x, pool) for x in (still.mean(1, keepdim=True), grey))
        seen = _warped(seen, motion, "border")
        seen = seen * wanted.mean() / seen.mean((2, 3), keepdim=True).clamp(min=1e-6)
        slopes = torch.stack(torch.gradient((seen + wanted)[:, 0] / 2, dim=(2, 1)), 1)
        terms = slopes[:, :, None] * torch.cat([slopes, wanted - seen], 1)[:, None]
        sums = adaptive_avg_pool2d(terms.flatten(1, 2), TILES).flatten(2).mT.unflatten(2, (2, 3))
        votes = torch.linalg.solve(sums[..., :2] + BLANK * torch.eye(2), sums[..., 2])
        weights = torch.ones_like(votes[..., :1])
        for _ in range(8):  # least absolute deviations
            step = torch.linalg.solve(places.T @ (weights * places), places.T @ (weights * votes))
            weights = 1 / ((places @ step - votes).norm(dim=2, keepdim=True) + 0.01)
        motion = motion + step.mT * 2 / torch.tensor(seen.shape[:1:-1])[:, None]
    return motion


def _warped(pictures: Tensor, motion: Tensor, padding: str) -> Tensor:
    grid = affine_grid(motion, list(pictures.shape), False)
    return grid_sample(pictures, grid, padding_mode=padding, align_corners=False)


def _channels_first(frames: Tensor) -> Tensor:
    return frames.permute(0, 3, 1, 2).float() / 255
