"""Tries a new policy against earlier ones, before the user is handed it."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from physzoo.rl.actor_critic import ActorCritic
from physzoo.rl.episodes import Episode
from physzoo.rl.imagination import Imagination

RUNS, LONGEST = 32, 250  # of a trial; its decisions
MATERIAL = 0.02  # units of reward, for each step


class PolicyValidation(nn.Module):
    """Keeps the policy that earned most in a round, and any that the run was started from.

    Only training episodes and imagined runs count, and never an evaluation.
    """

    record: Tensor  # what `best` earned for each step
    has_start: Tensor

    def __init__(self, actor_critic: ActorCritic) -> None:
        super().__init__()
        self.best, self.start = copy.deepcopy(actor_critic.actor), copy.deepcopy(actor_critic.actor)
        self.register_buffer("record", torch.tensor(-torch.inf))
        self.register_buffer("has_start", torch.tensor(False))

    def start_from(self, actor_critic: ActorCritic) -> None:
        """Keep the present actor to the end. It has learned from far more than one lucky round."""
        self.start.load_state_dict(actor_critic.actor.state_dict())
        self.has_start.fill_(True)

    def note(self, actor_critic: ActorCritic, earned: float) -> None:
        """The present actor has just `earned` this for each step."""
        if earned >= self.record:
            self.record.fill_(earned)
            self.best.load_state_dict(actor_critic.actor.state_dict())

    def settle(
        self, actor_critic: ActorCritic, dream: Imagination, firsts: Tensor, decisions: int
    ) -> bool:
        """Put an earlier actor back if it does clearly better in the model, and say whether."""
        earlier = [self.best] * bool(self.record.isfinite()) + [self.start] * bool(self.has_start)
        if not earlier:
            return False
        starts, new = firsts[torch.randint(len(firsts), (RUNS,))], actor_critic.actor
        earned = []
        for actor_critic.actor in (*earlier, new):
            earned.append(
                imagined_rewards(actor_critic, dream, starts, min(decisions, LONGEST)).mean(0)
            )
        rival = int(torch.stack(earned[:-1]).mean(1).argmax())
        gains = earned[rival] - earned[-1]
        least = max(2 * float(gains.std()) / RUNS**0.5, MATERIAL * actor_critic.reward_model.unit)
        if is_worse := bool(gains.mean() > least):
            new.load_state_dict(earlier[rival].state_dict())
        return is_worse


@torch.no_grad()
def imagined_rewards(
    actor_critic: ActorCritic, dream: Imagination, z: Tensor, decisions: int
) -> Tensor:
    """What the policy earns in the model from the flat states `z`, (decisions, batch)."""
    dream.sample()
    rollout = dream.rollout(
        dream.world.drawn(z.float()),
        lambda _, features: actor_critic.action(features, actor_critic.residual(features)),
        decisions,
    )
    rewards, goes_on = actor_critic.outcomes(rollout, actor_critic.settings.discount, True)
    return rewards * torch.cat([torch.ones_like(goes_on[:1]), goes_on[:-1].cumprod(0)])


def mean_reward(episodes: Sequence[Episode], longest: int) -> float:
    """For each step. An episode that terminated earns nothing for the rest of `longest` steps."""
    steps = sum(longest if episode.terminated else len(episode.rewards) for episode in episodes)
    return float(sum(episode.rewards.sum() for episode in episodes) / steps)
