"""Decisions played out in the model."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from physzoo.dynamics.state import State
from physzoo.kernels.kernel import compiled
from physzoo.rl.senses import Senses

STEP_TOLERANCE = 2e-3  # of a channel's spread: what fewer, longer substeps may cost in one decision
FAR = 100.0  # a feature beyond this marks a diverged state


class Rollout(NamedTuple):
    """H decisions of a batch. A sample that diverges stays where it was."""

    z: Tensor  # (H + 1, batch, state size): flat states
    features: Tensor  # (H + 1, batch, senses.size)
    actions: Tensor  # (H, batch, inputs), in [-1, 1]
    sound: Tensor  # (H, batch): 1 until the sample diverges, then 0


class Imagination:
    """Decisions of `repeat` steps of `dt`, compiled. `visited` (n, state size) sets the substeps."""

    def __init__(self, senses: Senses, dt: float, repeat: int, visited: Tensor) -> None:
        self.senses, self.model, self.length = senses, senses.model, dt * repeat
        self.size = visited.shape[1]
        fewest = int(self.model.substeps(visited.new_tensor(dt))) * repeat
        self.parts = self._enough_parts(visited, fewest)
        example = torch.cat([visited[:1], senses.middle[None] * 0], 1)
        self._decision = compiled(self._decide, example)
        self._sense = compiled(senses.of_flat, visited[:1])

    @torch.no_grad()
    def rollout(self, z: Tensor, policy: Callable[[int, Tensor], Tensor], horizon: int) -> Rollout:
        """Follow `policy(decision, features)` from the states `z` (batch, state size)."""
        results = [torch.cat([z, self._sense(z), torch.ones_like(z[:, :1])], 1)]
        actions = []
        for decision in range(horizon):
            actions.append(policy(decision, results[-1][:, self.size : -1]))
            results.append(self._decision(torch.cat([results[-1][:, : self.size], actions[-1]], 1)))
        z, features, sound = torch.stack(results).split([self.size, self.senses.size, 1], 2)
        return Rollout(z, features, torch.stack(actions), sound[1:, :, 0].cumprod(0))

    @torch.no_grad()
    def backpropagate(
        self, rollout: Rollout, by_features: Tensor, by_actions: Tensor, feedback: Tensor
    ) -> Tensor:
        """The whole gradient of an objective by each action, through the model and the policy.

        The objective's direct gradients are `by_features` (H, batch, features), after each
        decision, and `by_actions` (H, batch, inputs). `feedback` (H, batch, inputs, features) is
        the policy's Jacobian. Autograd would give the same, at twice the cost of this short loop.
        """
        points = torch.cat([rollout.z[:-1], rollout.actions], 2).unbind(0)
        direct = pad(by_features, (self.size, 1))[:, :, None].unbind(0)
        gains = pad(feedback, (self.size, 1)).unbind(0)
        totals, carried = by_actions.clone(), torch.zeros_like(direct[0])
        for decision in reversed(range(len(points))):
            weights = (carried + direct[decision])[:, 0]
            pulled = self._decision.pull(points[decision], weights).nan_to_num_(0, 0, 0)
            total = totals[decision].add_(pulled[:, self.size :])
            carried = torch.bmm(total[:, None], gains[decision])
            carried[:, 0, : self.size] = pulled[:, : self.size]
        return totals

    def _decide(self, row: Tensor) -> Tensor:
        exact = self.model.tensor(row)
        before = State.from_flat(exact[:, : self.size], self.model.system)
        after = self._advance(before, exact[:, self.size :], self.parts)
        sound = (self.senses(after).abs() < FAR).all(1)
        after = after.where(sound, before)
        return torch.cat([after.flat(), self.senses(after), sound[:, None].to(exact)], 1).to(row)

    def _advance(self, state: State, action: Tensor, parts: int) -> State:
        u, length = (
            self.senses.command(action),
            action.new_full((len(action),), self.length / parts),
        )
        for _ in range(parts):
            state = self.model.advance(state, u, length)
        return state

    @torch.no_grad()
    def _enough_parts(self, visited: Tensor, most: int) -> int:
        """The fewest substeps that agree with stepping at the data's own rate."""
        state = State.from_flat(visited[torch.randint(len(visited), (128,))], self.model.system)
        action = 2 * torch.rand(128, len(self.senses.middle)).to(visited) - 1
        reference = self._advance(state, action, most).x
        for parts in (n for n in (1, 2, 4) if n < most):
            errors = self.model.scales.error(self._advance(state, action, parts).x, reference)
            if errors.abs().flatten(1).amax(1).quantile(0.9) < STEP_TOLERANCE:
                return parts
        return most
