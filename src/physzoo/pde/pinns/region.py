"""A part of a box, where some functions of the axes are all zero or more; and points on it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from physzoo.errors import PhyszooError
from physzoo.system.equations import Expression

Draw = Callable[[int], Tensor]
TRIES = 100  # draws, so a region must fill a hundredth of its box
NEWTON_STEPS = 8
NEAR = 0.1  # the share of even points that is moved onto an edge, so that they stay nearly even
ON = 1e-7  # of the box: how near a point must be to an edge


class Region:
    """`edges` maps the name of each edge to a text that is zero on it, and positive inside."""

    def __init__(
        self, edges: Mapping[str, str], axes: Sequence[str], constants: Mapping[str, float]
    ) -> None:
        if not isinstance(edges, Mapping):
            raise PhyszooError('region names each edge, as in {"rim": "1 - x**2 - y**2"}.')
        self.axes, self.constants = axes, constants
        self.edges = {name: Expression(text, [*axes, *constants]) for name, text in edges.items()}
        for name, edge in self.edges.items():
            if not edge.names & set(axes):
                raise PhyszooError(f"The edge {name!r} names no axis.")

    def level(self, name: str, points: Tensor) -> tuple[Tensor, Tensor]:
        """An edge's function at `points`, and its gradient."""
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            values: dict[str, Any] = {n: points.new_tensor(v) for n, v in self.constants.items()}
            level = self.edges[name](values | dict(zip(self.axes, points.T)))
            return level.detach(), torch.autograd.grad(level.sum(), points)[0]

    def holds(self, points: Tensor, box: Tensor) -> Tensor:
        sides = box[1] - box[0]
        inside = ((points - box.mean(0)).abs() <= (0.5 + ON) * sides).all(1)
        for name in self.edges:
            level, slope = self.level(name, points)
            inside &= level >= -10 * ON * (slope * sides).norm(dim=1).nan_to_num(0, 0)
        return inside

    def within(self, draw: Draw, box: Tensor) -> Draw | None:
        """Return a draw of those points that lie in the region; None if hardly any do."""
        if not self.edges:
            return draw

        def kept(count: int) -> Tensor:
            found = box[:0]
            for _ in range(TRIES):
                points = draw(max(2 * count, 200))
                if len(found := torch.cat([found, points[self.holds(points, box)]])) >= count:
                    break
            return found[:count]

        return kept if self.holds(draw(2000), box).sum() > 2000 / TRIES else None

    def along(self, name: str, draw: Draw, box: Tensor, is_moved: Tensor) -> Draw:
        """Return a draw on an edge, to which points go along the axes that are `is_moved`."""
        sides = (box[1] - box[0]) * is_moved

        def step(points: Tensor) -> Tensor:
            level, slope = self.level(name, points)
            slope = slope * sides
            return (level / slope.square().sum(1))[:, None] * slope

        def drawn(count: int) -> Tensor:
            points = draw(round(count / NEAR))
            points = points[step(points).norm(dim=1).nan_to_num(torch.inf).argsort()[:count]]
            for _ in range(NEWTON_STEPS):
                points = points - step(points) * sides
            points = points[step(points).norm(dim=1) < ON]
            return points[torch.randperm(len(points))]

        return drawn
