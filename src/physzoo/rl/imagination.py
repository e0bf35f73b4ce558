"""Decisions played out in the model."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from physzoo.compile.kernel import Kernel, compiled
from physzoo.dynamics.state import State
from physzoo.dynamics.step_length import advanced, fewest_parts
from physzoo.rl.features import FeatureEncoder

STEP_TOLERANCE = 3e-3  # of a channel's spread: what fewer, longer substeps may cost in one decision
FAR = 100.0  # spreads from the centre, beyond which a state has diverged
OPERATIONS = 150_000  # in one decision; up to here the interpreter beats torch


class Rollout(NamedTuple):
    """H decisions of a batch. A sample that diverges stays where it was."""

    z: Tensor  # (H + 1, batch, state size): flat states
    features: Tensor  # (H + 1, batch, encoder.size)
    actions: Tensor  # (H, batch, inputs), in [-1, 1]
    sound: Tensor  # (H, batch): 1 until the sample diverges, then 0


class Imagination:
    """Decisions that last `length` seconds, in `parts` substeps. It is a snapshot of the model."""

    def __init__(self, encoder: FeatureEncoder, length: float, parts: int) -> None:
        self.encoder, self.world, self.length, self.parts = encoder, encoder.world, length, parts
        rest = encoder.rest.flat()
        self.size = rest.shape[1]
        spread = self.world.scales.spread.expand_as(encoder.rest.x).flatten()
        self.units = pad(spread, (0, self.size - len(spread))).float()
        example = torch.cat([rest, torch.zeros_like(encoder.middle)[None]], 1)
        self._noise: torch.Generator | None = None
        self._decision = compiled(self._decide, example, limit=OPERATIONS * self.world.is_smooth)
        self.is_compiled = isinstance(self._decision, Kernel)
        self.sense = compiled(encoder.of_flat, rest)

    def sample(self) -> None:
        """From here on, draw the noise of a model that is not smooth, if it has any."""
        if not self.world.is_smooth:
            self._noise = torch.Generator().manual_seed(int(torch.randint(2**31, ())))

    @torch.no_grad()
    def rollout(self, z: Tensor, policy: Callable[[int, Tensor], Tensor], horizon: int) -> Rollout:
        """Follow `policy(decision, features)` from the states `z` (batch, state size)."""
        results = [torch.cat([z, self.sense(z), torch.ones_like(z[:, :1])], 1)]
        actions = []
        for decision in range(horizon):
            actions.append(policy(decision, results[-1][:, self.size : -1]))
            results.append(self._decision(torch.cat([results[-1][:, : self.size], actions[-1]], 1)))
        z, features, sound = torch.stack(results).split([self.size, self.encoder.size, 1], 2)
        return Rollout(z, features, torch.stack(actions), sound[1:, :, 0].cumprod(0))

    @torch.no_grad()
    def backpropagate(
        self, rollout: Rollout, by_z: Tensor, by_features: Tensor, by_actions: Tensor, gains: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The whole gradient of an objective by each action, through the model and the policy;
        and that of all its later terms by each state and its features, side by side.

        The objective's direct gradients are shaped like the rollout's fields. `gains` (H, batch,
        inputs, features) is the policy's Jacobian. Autograd would give the same, at twice the cost
        of this short loop.
        """
        points = torch.cat([rollout.z[:-1], rollout.actions], 2).unbind(0)
        direct = pad(torch.cat([by_z, by_features], 2), (0, 1))[1:, :, None].unbind(0)
        feedback = pad(gains, (self.size, 1)).unbind(0)
        totals, carried = by_actions.clone(), torch.zeros_like(direct[0])
        costates = []
        for decision in reversed(range(len(points))):
            weights = (carried + direct[decision])[:, 0]
            pulled = self._decision.pull(points[decision], weights).nan_to_num_(0, 0, 0)
            total = totals[decision].add_(pulled[:, self.size :])
            carried = torch.bmm(total[:, None], feedback[decision])
            carried[:, 0, : self.size] = pulled[:, : self.size]
            costates.append(carried[:, 0, :-1])
        return totals, torch.stack(costates[::-1])

    def _decide(self, row: Tensor) -> Tensor:
        exact = self.world.tensor(row)
        before = State.from_flat(exact[:, : self.size], self.world.system)
        u = self.encoder.command(exact[:, self.size :])
        after = advanced(self.world, before, u, self.length, self.parts, self._noise)
        sizes = torch.cat([self.world.scales.state(after.x).flatten(1), after.hidden / FAR], 1)
        sound = (sizes.abs() < FAR).all(1)
        after = after.where(sound, before)
        return torch.cat([after.flat(), self.encoder(after), sound[:, None].to(exact)], 1).to(row)


def most_parts(encoder: FeatureEncoder, dt: float, repeat: int) -> int:
    """The substeps of a decision at the data's own rate."""
    return int(encoder.world.substeps(encoder.world.tensor(dt))) * repeat


@torch.no_grad()
def enough_parts(encoder: FeatureEncoder, dt: float, repeat: int, visited: Tensor) -> int:
    """The fewest substeps that agree with the data's own rate, at the flat states `visited`."""
    most, world = most_parts(encoder, dt, repeat), encoder.world
    if not world.is_smooth:
        return most
    state = State.from_flat(visited[torch.randint(len(visited), (128,))], world.system)
    action = 2 * torch.rand(128, len(encoder.middle)).to(visited) - 1
    return fewest_parts(world, state, encoder.command(action), dt * repeat, most, STEP_TOLERANCE)
