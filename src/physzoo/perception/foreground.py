"""What moves before a still camera, as a cloud of weighted pixels.

All later work is done on some hundred pixels, and not on the whole picture.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from physzoo.errors import PhyszooError

MOST_POINTS = 256  # of a cloud, whose cost grows with their square; more are pooled
VIEWS = 48  # frames of which the background is the median
NOISE = 3.5  # times the median difference from the background, which noise passes in 1 of 10⁶
FAINT = 0.1  # of the foreground's contrast: a shadow or a reflection, at most
DIMMEST, NOISIEST = 0.08, 0.3  # distances in colour, of which black to white is 1.7
SHADOW, DARKEST = 0.8, 0.7  # the share of a shadow that is discounted; the light that it takes
CROWDED = 0.3  # of the picture: more than a machine before a still background covers
REACHES = (1.0, 2.5)  # pixels, over which a point's surroundings are described
THIN = 6.0  # the weight within the longer reach of a line one pixel wide
UNITS = 10  # of length, along the picture's longer side
FEATURES = 4 + 7 * len(REACHES)


class Cloud(NamedTuple):
    places: Tensor  # (batch, points, 2): right and down from the middle, in `Foreground.unit`
    weights: Tensor  # (batch, points), from 0 to 1
    colours: Tensor  # (batch, points, 3), from -1 to 1
    features: Tensor  # (batch, points, FEATURES), which no turn or shift of the picture changes

    def pick(self, rows: Tensor | slice) -> "Cloud":
        return Cloud(*(part[rows] for part in self))


class Foreground(nn.Module):
    """Frames of `height` and `width` are pooled by `pool`, and their `points` pixels that differ
    most from the background are kept."""

    background: Tensor  # (pixels, 3), from 0 to 1
    levels: Tensor  # the difference from which a pixel counts, and that at which it counts fully
    area: Tensor  # pixels that the foreground usually covers
    grid: Tensor  # (pixels, 2): right and down from the middle
    hub: Tensor  # (2,): the place that is most often covered, which is mostly a pivot

    def __init__(self, height: int, width: int, pool: int, points: int) -> None:
        super().__init__()
        self.sizes = [height, width, pool, points]
        self.pool, self.points, self.shape = pool, points, (height // pool, width // pool)
        self.unit = max(self.shape) / UNITS  # pixels
        down, right = torch.meshgrid(
            *(torch.arange(n) - (n - 1) / 2 for n in self.shape), indexing="ij"
        )
        self.register_buffer("grid", torch.stack([right, down], 2).flatten(0, 1), persistent=False)
        self.register_buffer("background", torch.zeros(down.numel(), 3))
        self.register_buffer("levels", torch.ones(2))
        self.register_buffer("area", torch.zeros(()))
        self.register_buffer("hub", torch.zeros(2))

    @classmethod
    def of(cls, frames: Tensor) -> "Foreground":
        """Measure the background of some hundred frames (frames, height, width, 3)."""
        frames = frames[_diverse(frames)]
        for pool in range(1, min(frames.shape[1:3]) // 4):
            found = cls(frames.shape[1], frames.shape[2], pool, MOST_POINTS)
            pixels = found._pixels(frames)
            found.background.copy_(pixels.median(0).values)
            pixels, changes = found._lit(pixels)
            sizes = _lengths(changes)
            contrast = sizes.amax(1).quantile(0.75)
            floor = (NOISE * sizes.median()).clamp(min=FAINT * contrast).clamp(min=2 / 255)
            covered = (sizes > floor).float()
            if (sizes > floor.clamp(max=NOISIEST)).float().mean() > CROWDED:
                raise PhyszooError(
                    "Most of the picture changes. The camera and the background must stand still."
                )
            if (count := int(covered.sum(1).quantile(0.9))) < 0.9 * MOST_POINTS:
                break
        # Noise and the ringing of compression cancel over a few pixels, and a machine does not.
        patches = found._patches(pixels - found.background)
        if contrast < 1.5 * floor or patches.norm(dim=1).amax((1, 2)).quantile(0.75) < DIMMEST:
            raise PhyszooError(
                "Nothing moves in the pictures, beyond their noise. The machine must be in view, "
                "stand out from its background, and move."
            )
        found.points = found.sizes[3] = min(int(1.1 * count) + 8, len(found.grid) - 1)
        found.levels.copy_(torch.stack([floor, 0.7 * contrast]))
        found.area.copy_((sizes / contrast * covered).clamp(max=1).sum(1).median())
        often = avg_pool2d(covered.mean(0).view(1, *found.shape), 5, 1, 2)
        found.hub.copy_(found.grid[often.argmax()] / found.unit)
        return found

    def forward(self, frames: Tensor) -> Cloud:
        pixels, changes = self._lit(self._pixels(frames))
        sizes, chosen = _lengths(changes).topk(self.points + 1, 1)
        # A weight falls to zero at the cut, so that a pixel enters the cloud without a jump.
        weights = (sizes[:, :-1] - sizes[:, -1:].maximum(self.levels[0])).clamp(min=0)
        weights, chosen = (weights / self.levels[1]).tanh(), chosen[:, :-1]
        places = self.grid[chosen]
        colours = 2 * pixels.gather(1, chosen[..., None].expand(-1, -1, 3)) - 1
        around, density = _surroundings(places, weights, colours)
        features = torch.cat([2 * weights[..., None] - 1, colours, *around], 2)
        # The inside of a large shape tells less than a thin link, which it must not outvote.
        weights = weights / (density / THIN).clamp(min=1).sqrt()
        return Cloud(places / self.unit, weights, colours, features)

    def in_pixels(self, places: Tensor) -> Tensor:
        """Return the column and the row of places (..., 2) in a frame."""
        return (places * self.unit - self.grid[0] + 0.5) * self.pool - 0.5

    def explained(self, frames: Tensor, drawn: Tensor) -> Tensor:
        """Return the share of each frame's foreground that another picture shows, (batch,)."""
        real, shown = (self._lit(self._pixels(each))[1] for each in (frames, drawn))
        left, whole = (self._patches(x).square().sum((1, 2, 3)) for x in (real - shown, real))
        return 1 - left / (whole + 1e-9)

    def _patches(self, pixels: Tensor) -> Tensor:
        return avg_pool2d(pixels.mT.unflatten(2, self.shape), 3, 1)

    def _pixels(self, frames: Tensor) -> Tensor:
        x = frames.float() / 255
        if self.pool > 1:
            x = avg_pool2d(x.permute(0, 3, 1, 2), self.pool).permute(0, 2, 3, 1)
        return x.flatten(1, 2)

    def _lit(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The pixels at the background's exposure, and how each then differs from it."""
        still = self.background
        counted = (1 / (1 + (_lengths(pixels - still) / FAINT) ** 4))[:, None]
        gain = ((counted @ pixels).sum((1, 2)) + 1) / ((counted @ still).sum((1, 2)) + 1)
        pixels = pixels / gain[:, None, None]
        # A shadow dims the background and keeps its hue. Most of that is not counted.
        shade = (pixels * still) @ still.new_ones(3) / (still.square().sum(1) + 1e-6) - 1
        return pixels, pixels - still * (1 + SHADOW * shade.clamp(-DARKEST, 0.0)[..., None])


def _lengths(colours: Tensor) -> Tensor:
    """Several times faster than `norm`, along so short an axis."""
    return (colours.square() @ colours.new_ones(3)).sqrt()


def squared_distances(points: Tensor, others: Tensor) -> Tensor:
    """From (batch, n, size) and (batch, m, size) to (batch, n, m)."""
    squares = points.square().sum(2, keepdim=True) + others.square().sum(2)[:, None]
    return (squares - 2 * points @ others.transpose(1, 2)).clamp(min=0)


def _surroundings(places: Tensor, weights: Tensor, colours: Tensor) -> tuple[list[Tensor], Tensor]:
    """How dense the cloud is around each point, its colour, and how lopsided, wide and long;
    and the weight within the last reach.
    """
    distances, features = squared_distances(places, places), []
    terms = torch.cat([places, places * places, places[..., :1] * places[..., 1:], colours], 2)
    for reach in REACHES:
        near = (distances / (-2 * reach**2)).clamp(min=-30).exp() * weights[:, None]
        mass = near.sum(2, keepdim=True) + 1e-3
        mean, squares, product, colour = (near @ terms / mass).split([2, 2, 1, 3], 2)
        across, down = (squares - mean * mean).split([1, 1], 2)
        skew = product - mean[..., :1] * mean[..., 1:]
        offset = (mean - places).square().sum(2, keepdim=True).sqrt() * reach
        length = ((across - down).square() + 4 * skew.square()).sqrt()
        shape = (torch.cat([offset, across + down, length], 2) / reach**2).tanh()
        features += [mass / reach**2 - 2, colour, 4 * shape - 2]
    return features, mass[..., 0]


def _diverse(frames: Tensor) -> list[int]:
    """Frames that differ most from each other, so that no resting pose passes for background."""
    x = avg_pool2d(frames.permute(0, 3, 1, 2).float(), -(-max(frames.shape[1:3]) // 32)).flatten(1)
    distances = torch.cdist(x := x - x.mean(0), x)
    chosen, nearest = [0], distances[0]
    while len(chosen) < VIEWS and nearest.max() > 0:
        chosen.append(int(nearest.argmax()))
        nearest = nearest.minimum(distances[chosen[-1]])
        nearest[chosen] = 0
    return chosen
