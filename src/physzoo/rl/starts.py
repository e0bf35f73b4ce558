"""Where imagined runs begin."""

import torch
from torch import Tensor

from physzoo.dynamics.state import State
from physzoo.rl.worlds import World
from physzoo.system.channels import Position

CARRIED_OVER = 0.75  # the share of imagined runs that go on from where the last rollout ended
FROM_FIRST = 0.25  # of the others: the share that begin where an episode did
FROM_GOAL = 0.25  # and, under a curriculum, around a goal
BEYOND = 0.5  # of a position's visited range: how far outside it a run may go on


class Starts:
    """`visited` and `firsts` are flat states. The latest visited are drawn most.

    Runs also begin around any `goals`, (goals, channels).
    """

    def __init__(self, world: World, visited: Tensor, firsts: Tensor) -> None:
        self.world, self.goals = world, visited[:0]
        self.visited, self.firsts = visited.float(), firsts.float()
        x = State.from_flat(self.visited, world.system).x.flatten(0, -2)
        self.middle, reach = (x.amin(0) + x.amax(0)) / 2, (x.amax(0) - x.amin(0)) * (0.5 + BEYOND)
        self.reach = torch.full_like(reach, torch.inf)
        positions = world.system.indices(Position)
        self.reach[positions] = (reach + world.scales.spread.float())[positions]
        is_target = (world.scales.rate == 0) & (world.system.domain is None)
        self.targets = is_target.nonzero()[:, 0]
        self.spread = torch.where(
            world.geometry.is_angle, 1, x.std(0, correction=0).maximum(world.scales.spread)
        )

    def __call__(self, z: Tensor, alive: Tensor) -> Tensor:
        """The next starts, given where the last rollout ended and the chance that it is alive."""
        count, world = len(alive), self.world
        age, kind, carry = torch.rand(3, count, 1).to(alive)
        fresh = self.visited[-1 - (age[:, 0].square() * (len(self.visited) - 1)).long()]
        fresh = torch.where(kind < FROM_FIRST, _any(self.firsts, count), fresh)
        if len(self.goals):
            # From all but at the goal to a whole spread away: the near ones are mastered first.
            x = _any(self.goals, count)
            x = x + 100**-age * self.spread * torch.randn_like(x)
            fresh = torch.where(kind > 1 - FROM_GOAL, world.initial(x).flat().float(), fresh)
        if len(self.targets):  # what never changes in a run could have been set otherwise
            fresh[::2, self.targets] = _any(self.firsts, count)[::2, self.targets]
        near = ((State.from_flat(z, world.system).x - self.middle).abs() <= self.reach).flatten(1)
        goes_on = (carry[:, 0] < CARRIED_OVER * alive) & near.all(1)
        return torch.where(goes_on[:, None], z, world.drawn(fresh))


def _any(rows: Tensor, count: int) -> Tensor:
    return rows[torch.randint(len(rows), (count,))]
