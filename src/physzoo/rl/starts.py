"""Where imagined runs begin."""

import torch
from torch import Tensor

from physzoo.dynamics.state import State
from physzoo.rl.worlds import World

CARRIED_OVER = 0.75  # the share of imagined runs that go on from where the last rollout ended
FROM_FIRST = 0.25  # of the others: the share that begin where an episode did
FROM_GOAL = 0.25  # and, under a curriculum, around the goal


class Starts:
    """All are flat states. `visited` is in the order of time, and the latest are drawn most."""

    def __init__(
        self, world: World, visited: Tensor, firsts: Tensor, goals: Tensor, X: dict
    ) -> None:
        self.world, self.goals, self.X = world, goals, X
        self.visited, self.firsts = visited.float(), firsts.float()

    def __call__(self, z: Tensor, alive: Tensor) -> Tensor:
        """The next starts, given where the last rollout ended and the chance that it is alive."""
        count, X = len(alive), self.X
        age, kind, carry = torch.rand(3, count).to(alive)
        fresh = self.visited[
            -1 - (age.square() * len(self.visited)).long().clamp(max=len(self.visited) - 1)
        ]
        fresh = torch.where(
            kind[:, None] < X.get("init", FROM_FIRST), _any(self.firsts, count), fresh
        )
        if len(self.goals):
            # From all but at the goal to a whole spread away: the near ones are mastered first.
            x = _any(self.goals, count)
            x = x + 10 ** (
                -X.get("dec10", 2) * age[:, None]
            ) * self.world.scales.spread * torch.randn_like(x)
            near = self.world.initial(x).flat().float()
            fresh = torch.where(kind[:, None] > 1 - X.get("goal", FROM_GOAL), near, fresh)
        return torch.where(
            (carry < X.get("keep", CARRIED_OVER) * alive)[:, None], z, self.world.drawn(fresh)
        )

    def beginnings(self, count: int) -> Tensor:
        """Starts of episodes, each a little off."""
        state = State.from_flat(_any(self.firsts, count), self.world.system)
        x = state.x + 0.01 * self.world.scales.spread.to(state.x) * torch.randn_like(state.x)
        return self.world.drawn(State(x, state.hidden).flat())


def _any(rows: Tensor, count: int) -> Tensor:
    return rows[torch.randint(len(rows), (count,))]
