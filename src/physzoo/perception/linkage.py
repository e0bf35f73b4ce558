"""Points on a mechanism in a plane, as a camera sees them.

    point = view(centre + Σ arm · exp(i direction) + Σ slide · position)

A pose holds each link's direction in the plane, and then the positions.
"""

import torch
from torch import Tensor, nn

from physzoo.perception.blobs import BLOBS
from physzoo.perception.foreground import UNITS

# Prices, in log-likelihood of a pixel.
APART = 1.0  # of the points of one link turning about different pivots
IDLE = 0.03  # of a point's turning with a link at all
ASLANT = 0.01  # of a view that is not square on
SECTORS, SWEPT = 12, 7  # of a turn; those that a link must have been in, for the view to be found


class Linkage(nn.Module):
    """It is taken to be seen square on until a link has swept half a turn, since a short arc could
    be of any ellipse."""

    is_swept: Tensor

    def __init__(self, angles: int, positions: int) -> None:
        super().__init__()
        self.angles, self.centres = angles, nn.Parameter(torch.zeros(BLOBS, 2))
        self.arms = nn.Parameter(torch.zeros(angles, BLOBS, 2))
        self.slides = nn.Parameter(torch.zeros(positions, BLOBS, 2))
        self.stretch, self.tilt = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
        self.register_buffer("is_swept", torch.tensor(0.0))

    def forward(self, pose: Tensor) -> Tensor:
        """From (batch, size) to (batch, BLOBS, 2)."""
        (along, across), tilt = self.is_swept * self.stretch, self.is_swept * self.tilt
        moves = torch.cat([self.arms, _turned(self.arms), self.slides]).flatten(1)
        flat = self.centres + (self.terms(pose) @ moves).unflatten(1, (BLOBS, 2))
        flat = flat @ torch.stack([1 + along, across, across, 1 - along]).view(2, 2)
        return flat / (1 + flat @ tilt / UNITS).clamp(min=0.3)[..., None]

    def terms(self, pose: Tensor) -> Tensor:
        directions = pose[:, : self.angles]
        return torch.cat([directions.cos(), directions.sin(), pose[:, self.angles :]], 1)

    def reaches(self) -> Tensor:
        """How far each point lies along each link, (angles, BLOBS)."""
        return (self.arms.square().sum(2) + 1e-4).sqrt()

    def prior(self) -> Tensor:
        reaches = self.reaches()
        turns = (3 * reaches.detach()).square().tanh()
        pivots = turns @ self.centres / (turns.sum(1, keepdim=True) + 1e-6)
        apart = turns * (self.centres - pivots[:, None]).square().sum(2)
        price = (APART * apart + IDLE * (6 * reaches).tanh()).sum(0).mean()
        return price + ASLANT * torch.cat([self.stretch, self.tilt]).square().sum()

    def note(self, pose: Tensor) -> None:
        """Take in which directions the links have had."""
        sectors = (pose[:, : self.angles] / (2 * torch.pi) * SECTORS).floor() % SECTORS
        shares = (sectors[..., None] == torch.arange(SECTORS)).float().mean(0)
        self.is_swept.clamp_(min=float(((shares > 0.01).sum(1) >= SWEPT).any()))

    @torch.no_grad()
    def assume(self, pose: Tensor, tracks: Tensor) -> None:
        """Take the rigid motion, seen square on, that is nearest to `tracks` (batch, BLOBS, 2)."""
        turns = (1j * pose[:, : self.angles]).exp()
        terms = torch.cat([torch.ones_like(pose[:, :1]), turns, pose[:, self.angles :]], 1).to(
            torch.cdouble
        )
        gram = terms.H @ terms + 1e-6 * len(terms) * torch.eye(terms.shape[1])
        found = torch.linalg.solve(gram, terms.H @ torch.view_as_complex(tracks.double()))
        parts = torch.view_as_real(found).tensor_split([1, 1 + self.angles])
        for parameter, part in zip((self.centres[None], self.arms, self.slides), parts):
            parameter.copy_(part)
        self.note(pose)


def _turned(arms: Tensor) -> Tensor:
    """By a quarter turn, from right towards down."""
    return torch.stack([-arms[..., 1], arms[..., 0]], -1)
