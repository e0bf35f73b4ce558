"""All that an agent learns beside its model."""

import torch
from torch import Tensor, nn

from physzoo.rl.networks import Head
from physzoo.rl.outcomes import Outcomes
from physzoo.rl.senses import Senses
from physzoo.rl.settings import Settings


class Brain(nn.Module):
    """The actor gives actions before they are squashed. A value is a discounted mean reward."""

    def __init__(self, senses: Senses, settings: Settings) -> None:
        super().__init__()
        self.actions, self.physical = len(senses.middle), senses.physical
        self.actor = Head(senses.size, self.actions, settings.width)
        self.critic = Head(senses.size, 1, settings.x.get("cw", settings.width))
        self.outcomes = Outcomes(
            senses.physical, self.actions, settings.x.get("rw", settings.width)
        )

    def value(self, features: Tensor) -> Tensor:
        return self.outcomes.span[1] + self.outcomes.unit * self.critic(features)[..., 0]

    def returns(
        self, features: Tensor, actions: Tensor, sound: Tensor, settings: Settings
    ) -> tuple[Tensor, Tensor]:
        """The lambda-return from before each decision, and the chance of being alive after it.

        The arguments are (H, batch, ...), with `features` taken after each decision. A diverged
        sample earns the worst reward ever seen, for good.
        """
        rewards, goes_on = self.outcomes(features[..., : self.physical], actions)
        worst = self.outcomes.span[0]
        rewards, values = (
            torch.where(sound > 0, x, worst) for x in (rewards, self.value(features))
        )
        returns = lambda_returns(rewards, values, goes_on, settings.discount, settings.trace)
        return returns, sound * goes_on.detach().cumprod(0)


def lambda_returns(
    rewards: Tensor, values: Tensor, goes_on: Tensor, discount: float, trace: float
) -> Tensor:
    """The return from before each step. All are (T, batch), and describe the state after it."""
    carried = discount * goes_on
    own = ((1 - discount) * rewards + (1 - trace) * carried * values).unbind(0)
    returns = [values[-1]]
    for immediate, share in zip(own[::-1], (trace * carried).unbind(0)[::-1]):
        returns.append(torch.addcmul(immediate, share, returns[-1]))
    return torch.stack(returns[:0:-1])
