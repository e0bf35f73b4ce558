"""`Camera`: a sensor that reads the angles and positions of a machine from its picture.

Keypoints give a first guess. Blobs, which move with the coordinates as points of a mechanism in a
plane do, are then registered to the pixels. Neither learns from anything but pictures.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from physzoo.numerics.matrices import array
from physzoo.perception.blobs import BLOBS, Blobs
from physzoo.perception.foreground import UNITS, Cloud, Foreground, squared_distances
from physzoo.perception.keypoints import KEYPOINTS, Keypoints
from physzoo.perception.linkage import Linkage
from physzoo.runtime import one_thread
from physzoo.system.channels import Angle, Channel, Position, Scalar, Velocity

REGISTRATIONS = 4  # steps of expectation-maximisation, each of which about halves the error
EXPLAINED = 0.65  # machines in a plane reach 0.75 to 0.95, and a camera that follows one 0.45
CHUNK = 32  # frames whose clouds fit in the processor's cache


class Camera(nn.Module):
    """Its readings are `angles` in radians, then `positions` in lengths of the picture.

    An angle is counter-clockwise, from the link before it or else from straight down. A reading is
    NaN while the picture does not show it. `settled` lists the positions that never move in a run.
    """

    chain: Tensor  # (angles, angles): from the links' directions to the joints' angles
    zeros: Tensor  # (coordinates,)
    limits: Tensor  # (coordinates + 1,): the largest variance of each, and misfit, of a reading

    def __init__(self, foreground: Foreground, angles: int, positions: int) -> None:
        super().__init__()
        self.foreground, self.angles, self.positions = foreground, angles, positions
        self.settled: list[int] = []
        self.explained = 1.0  # the share of what moves in a usual frame that `drawn` shows
        self.keypoints, self.blobs = Keypoints(), Blobs(foreground.unit)
        self.readout = nn.Linear(2 * KEYPOINTS, 2 * angles + positions)
        self.linkage = Linkage(angles, positions)
        self.register_buffer("chain", torch.eye(angles))
        self.register_buffer("zeros", torch.zeros(self.size))
        self.register_buffer("limits", torch.full((self.size + 1,), torch.inf))

    @property
    def size(self) -> int:
        return self.angles + self.positions

    @property
    def coordinates(self) -> list[Channel]:
        """Angles are q, or q1, q2, ...; positions p, or p1, p2, ..."""

        def names(letter: str, count: int) -> list[str]:
            return [f"{letter}{n + 1}" if count > 1 else letter for n in range(count)]

        places = enumerate(names("p", self.positions), self.angles)
        lines = [(Scalar if place in self.settled else Position)(name) for place, name in places]
        return [*map(Angle, names("q", self.angles)), *lines]

    @property
    def velocities(self) -> list[Channel]:
        """They are w for an angle and v for a position, with its number. No picture shows them."""
        letters = {Angle: "w", Position: "v"}
        moving = [c for c in self.coordinates if type(c) in letters]
        return [Velocity(letters[type(c)] + c.name[1:], of=c.name) for c in moving]

    @property
    def notes(self) -> list[str]:
        """Reasons not to trust the readings."""
        note = (
            f"The joints that were found explain only {max(self.explained, 0):.0%} of what moves "
            "in the pictures. The camera must stand still, and see rigid parts move in one plane."
        )
        return [note] * (self.explained < EXPLAINED)

    def forward(self, frames: Tensor) -> Tensor:
        """From (batch, height, width, 3) to readings (batch, size)."""
        pose, doubts = self.registered(self.foreground(frames))
        is_clear = doubts <= self.limits
        return self.readings(pose).where(is_clear[:, :-1] & is_clear[:, -1:], torch.nan)

    @torch.no_grad()
    def read(self, frames: np.ndarray) -> np.ndarray:
        """Return the readings of one run, in which a settled position keeps its median."""
        with one_thread():
            x = array(torch.cat([self(part) for part in torch.from_numpy(frames).split(CHUNK)]))
        for place in self.settled:
            if len(known := x[np.isfinite(x[:, place]), place]):
                x[:, place] = np.median(known)
        return x

    def readings(self, pose: Tensor) -> Tensor:
        """A pose (batch, size) holds each link's own direction, and positions in `UNITS`."""
        directions, places = (pose - self.zeros).split([self.angles, self.positions], 1)
        if not self.angles:
            return places / UNITS
        angles = directions @ self.chain.T
        return torch.cat(
            [angles - 2 * torch.pi * (angles / (2 * torch.pi)).round(), places / UNITS], 1
        )

    def pose_of(self, readings: Tensor) -> Tensor:
        angles, places = readings.split([self.angles, self.positions], 1)
        return torch.cat([angles @ self.chain.inverse().T, places * UNITS], 1) + self.zeros

    def guessed(self, cloud: Cloud, points: Tensor | None = None) -> Tensor:
        """Return the pose that the keypoints give. They may be at hand, as `points`."""
        points = self.keypoints(cloud, self.foreground.hub) if points is None else points
        terms = self.readout(points.flatten(1))
        cos, sin, places = terms.split([self.angles, self.angles, self.positions], 1)
        return torch.cat([sin.atan2(cos), places], 1) if self.angles else terms

    def registered(self, cloud: Cloud) -> tuple[Tensor, Tensor]:
        """Return the pose, and (batch, size + 1) the variance of each part and then the misfit."""
        pose, unit = self.guessed(cloud), torch.eye(self.size)
        for _ in range(REGISTRATIONS):
            both = self.linkage(
                torch.cat([pose[:, None], pose[:, None] + 0.01 * unit], 1).flatten(0, 1)
            )
            both = both.view(-1, self.size + 1, 2 * BLOBS)
            centres, slopes = both[:, 0].view(-1, BLOBS, 2), (both[:, 1:] - both[:, :1]) / 0.01
            shares = self.blobs.densities(cloud, centres).softmax(2)[..., :-1]
            shares = (shares * cloud.weights[..., None] / self.blobs.variances()).transpose(1, 2)
            mass = shares.sum(2, keepdim=True)
            pulls = (shares @ cloud.places - mass * centres).flatten(1)
            stiffness = slopes * mass.expand(-1, -1, 2).flatten(1)[:, None]
            covariance = _inverse(stiffness @ slopes.transpose(1, 2) + unit)
            pose = pose + (covariance @ slopes @ pulls[..., None])[..., 0]
        misfit = self.blobs.misfit(cloud, self.linkage(pose))
        return pose, torch.cat([(covariance * unit).sum(2), misfit[:, None]], 1)

    @torch.no_grad()
    def drawn(self, readings: np.ndarray) -> np.ndarray:
        """Return the frames (T, height, width, 3) that these readings (T, size) stand for."""
        foreground, blobs = self.foreground, self.blobs
        centres = self.linkage(self.pose_of(torch.tensor(readings).float()))
        distances = squared_distances((foreground.grid / foreground.unit)[None], centres)
        variances = blobs.variances()
        mass = (
            foreground.area
            * blobs.shares.softmax(0)
            / (2 * torch.pi * variances * foreground.unit**2)
        )
        cover = (mass * (distances / (-2 * variances)).exp()).nan_to_num()
        total = cover.sum(2, keepdim=True)
        colours = (cover @ blobs.colours / (total + 1e-9) + 1) / 2
        pixels = foreground.background.lerp(colours, (2 * total).square().tanh()).clamp(0, 1)
        pictures = interpolate(pixels.mT.unflatten(2, foreground.shape), foreground.sizes[:2])
        return (255 * pictures).round().byte().permute(0, 2, 3, 1).numpy()

    def config(self) -> dict[str, Any]:
        sizes = {"angles": self.angles, "positions": self.positions}
        return sizes | {
            "foreground": self.foreground.sizes,
            "settled": self.settled,
            "explained": self.explained,
        }

    @classmethod
    def restored(cls, config: dict[str, Any], tensors: dict[str, Tensor]) -> "Camera":
        camera = cls(Foreground(*config["foreground"]), config["angles"], config["positions"])
        camera.load_state_dict(tensors)
        camera.settled, camera.explained = list(config["settled"]), float(config["explained"])
        return camera


def _inverse(matrices: Tensor) -> Tensor:
    """Of positive definite (batch, n, n), by Gauss-Jordan elimination: ONNX has no solver."""
    unit = torch.eye(matrices.shape[1])
    rows = torch.cat([matrices, unit.expand_as(matrices)], 2)
    for k in range(len(unit)):
        pivot = rows[:, k : k + 1] / rows[:, k : k + 1, k : k + 1]
        rows = rows - (rows[:, :, k : k + 1] - unit[:, k : k + 1]) * pivot
    return rows[:, :, len(unit) :]
