"""Pessimism for training from logs alone: a run that leaves the logs earns the worst, for good.

Its chance of doing so grows with the distance from the nearest logged state and action, beyond the
gaps that the logs have among themselves. Kidambi et al., "MOReL" (2020).
"""

from typing import Any

import torch
from torch import Tensor, nn

from physzoo.dynamics.scales import Scales

MOST_POINTS, MOST_SEARCHED = 1024, 20_000
STRETCHES = 20  # a logged point's neighbours in time say nothing of the gaps
COVERED = 0.98  # the share of the logged points that would have been in no doubt, had they been new
NARROWEST = 0.05  # spreads
SAVED = ("points", "axes", "gap")


class Evidence(nn.Module):
    """It doubts nothing, and saves nothing, until it has been given logs."""

    scales: Scales
    points: Tensor | None  # (count, numbers), in coordinates in which the logs are round
    axes: Tensor | None  # (numbers, numbers): to those coordinates
    gap: Tensor | None

    def __init__(self, scales: Scales) -> None:
        super().__init__()
        self.__dict__["scales"] = scales  # the model's, and saved with it
        for name in SAVED:
            self.register_buffer(name, None)

    def fit(self, x: Tensor, u: Tensor) -> None:
        """Take in the logged states after each step, and the inputs that led to them."""
        seen = self._placed(x, u)[:: len(x) // MOST_SEARCHED + 1]
        # Under feedback the logs are a thin band, and a step across it is much further than along.
        sizes, axes = torch.linalg.eigh(seen.T.cov(correction=0))
        self.axes = axes / sizes.clamp(min=NARROWEST**2).sqrt()
        seen = seen @ self.axes
        # Each point that is kept is the furthest from those before, so none of the rim is lost.
        kept, nearest = [0], (seen - seen[0]).norm(dim=1)
        while len(kept) < MOST_POINTS and nearest.max() > NARROWEST:
            kept.append(int(nearest.argmax()))
            nearest = nearest.minimum((seen - seen[kept[-1]]).norm(dim=1))
        stretches = torch.arange(len(seen), device=seen.device) * STRETCHES // len(seen)
        distances = torch.cdist(seen, seen[kept])
        distances[stretches[:, None] == stretches[kept]] = torch.inf
        gaps = distances.amin(1).nan_to_num(posinf=1.0)
        self.points, self.gap = seen[kept], gaps.quantile(COVERED).clamp(min=NARROWEST)

    def forget(self) -> None:
        self.points = self.axes = self.gap = None

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        """How far each state and input lies outside the logs, (batch,), in their gaps."""
        assert self.points is not None and self.axes is not None and self.gap is not None
        here = self._placed(x, u).nan_to_num() @ self.axes
        nearest = self.points[torch.cdist(here.detach(), self.points).argmin(1)]
        return (((here - nearest).square().sum(1) + 1e-12).sqrt() / self.gap - 1).relu()

    def _placed(self, x: Tensor, u: Tensor) -> Tensor:
        scales, geometry = self.scales, self.scales.geometry
        spreads = scales.spread[geometry.sources].index_fill(
            0, torch.arange(len(geometry.others), device=x.device), 1
        )
        state = scales.state(x) / spreads
        sites = state[0].numel() / state.shape[-1]
        return torch.cat([state.flatten(1) / sites**0.5, scales.inputs(u)], 1).float()

    def _load_from_state_dict(self, saved: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name in SAVED:
            found = saved.get(prefix + name)
            setattr(
                self, name, None if found is None else found.to(self.scales.center.device).clone()
            )
        super()._load_from_state_dict(saved, prefix, *rest)
