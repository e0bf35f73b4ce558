"""Pictures as they come, and frames as they are kept: small, in RGB bytes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from physzoo.errors import PhyszooError

LARGEST = 4096  # pixels a side, which takes in a phone's 4K
SMALLEST = 16  # pixels a side; a smaller array is a table of numbers
KEPT = 96  # pixels a side, at which 25,000 frames take 0.7 GB


@dataclass(frozen=True)
class Pictures:
    """`shape` is (height, width), with 1, 3 or 4 colours before or after, and perhaps a stack of
    the last few pictures first. Values run from 0 to `white`.
    """

    shape: tuple[int, ...]
    white: float = 255

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        check_size(*sorted(self.shape)[-2:])

    @classmethod
    def of(cls, space: Any) -> "Pictures | None":
        """Return None if the arrays of this Gymnasium space are no pictures."""
        shape = space.shape or ()
        if not 2 <= len(shape) <= 4 or sorted(shape)[-2] < SMALLEST or not hasattr(space, "low"):
            return None
        white = 255 if space.dtype == np.uint8 else float(space.high.max())
        return cls(shape, white) if space.low.min() >= 0 and white in (1, 255) else None

    def frames(self, pictures: Tensor) -> Tensor:
        """From (batch, *shape) to (batch, height, width, 3), in whole numbers up to 255."""
        x = self._colours(pictures).float()
        x = avg_pool2d(x, -(-max(x.shape[2:]) // KEPT)) * (255 / self.white)
        return x.round().clamp(0, 255).expand(-1, 3, -1, -1).permute(0, 2, 3, 1)

    def frame(self, picture: Any) -> np.ndarray:
        """Return one picture as a frame of bytes."""
        values = np.array(picture)
        if values.shape != self.shape or values.dtype.kind not in "uif":
            raise PhyszooError(
                f"A picture must be numbers shaped {self.shape}, not {values.dtype} {values.shape}."
            )
        if values.dtype != np.uint8 and not (values.min() >= 0 and values.max() <= self.white):
            raise PhyszooError(f"A picture's values must lie from 0 to {self.white:g}.")
        return self.frames(torch.from_numpy(values)[None])[0].byte().contiguous().numpy()

    def picture(self, frame: np.ndarray) -> np.ndarray:
        """Return a picture of this kind that shows a frame, as far as it can."""
        numbers = torch.arange(int(np.prod(self.shape)), dtype=torch.float64).view(1, *self.shape)
        places = self._colours(numbers)[0].long().numpy()
        pool = -(-max(places.shape[1:]) // KEPT)
        rows, columns = (
            np.minimum(np.arange(n) // pool, m - 1) for n, m in zip(places.shape[1:], frame.shape)
        )
        values = np.zeros(numbers.numel(), np.uint8 if self.white == 255 else np.float32)
        values[places] = frame[rows][:, columns].transpose(2, 0, 1)[: len(places)] * (
            self.white / 255
        )
        return values.reshape(self.shape)

    def _colours(self, pictures: Tensor) -> Tensor:
        """The last picture of each stack, as (batch, 1 or 3, height, width)."""
        x = pictures[:, -1] if len(self.shape) == 4 else pictures
        if len(self.shape) == 2:
            return x[:, None]
        if x.shape[3] < x.shape[1]:
            x = x.permute(0, 3, 1, 2)
            return x[:, :3] if x.shape[1] == 4 else x[:, -3:] if x.shape[1] % 3 == 0 else x[:, -1:]
        return x[:, -3:] if x.shape[1] % 3 == 0 else x[:, -1:]


def check_size(*sides: int) -> None:
    if max(sides) > LARGEST:
        raise PhyszooError(
            f"The pictures are {' x '.join(map(str, sides))}, over the limit of {LARGEST} pixels a "
            "side. Scale them down."
        )
