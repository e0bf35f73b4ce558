"""Model-predictive path integral control: the best offsets to a policy's next actions.

Offsets are added before squashing, while the policy keeps reacting, so that sampled plans stay
upright where open-loop ones would fall. Noise is correlated in time and the best plan is kept, as
in iCEM. Williams et al., "Information Theoretic MPC" (2017); Pinneri et al., "Sample-efficient
Cross-Entropy Method" (2020).
"""

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from physzoo.dynamics.state import State
from physzoo.rl.actor_critic import ActorCritic
from physzoo.rl.imagination import Imagination

ITERATIONS = 2
KNOT_SPACING = 4  # decisions between independent draws of noise
ELITE = 0.05  # the share of the samples that carries most of the weight


class MPPI:
    """If `guided`, plans begin from the policy and end with the critic; if not, from nothing."""

    def __init__(self, brain: ActorCritic, dream: Imagination, guided: bool) -> None:
        self.brain, self.dream, self.guided = brain, dream, guided
        self.reset()

    def reset(self) -> None:
        settings = self.brain.settings
        self.random = torch.Generator().manual_seed(settings.seed)
        self.plan = self.brain.outcomes.span.new_zeros(settings.horizon, 1, self.brain.actions)

    @torch.no_grad()
    def __call__(self, state: State) -> Tensor:
        """The residual (1, inputs) to apply now."""
        samples, first = self.brain.settings.plan, state.flat().float()
        for _ in range(ITERATIONS):
            plans = self.plan + self._noise(samples)
            plans[:, 0], plans[:, 1 % samples] = self.plan[:, 0], 0
            worths = self._worths(first.expand(samples, -1), plans).nan_to_num(-1e30, -1e30, -1e30)
            best = worths.topk(int(ELITE * samples) + 1).values
            weights = ((worths - best[0]) / (best[0] - best[-1] + 1e-30) * 3).softmax(0)
            self.plan = (plans * weights[:, None]).sum(1, keepdim=True).clamp(-3, 3)
        now, self.plan = self.plan[0], pad(self.plan[1:], (0, 0, 0, 0, 0, 1))
        return now + self._prior(self.brain.senses(state).float())

    def _worths(self, z: Tensor, plans: Tensor) -> Tensor:
        brain = self.brain
        rollout = self.dream.rollout(
            z,
            lambda k, features: brain.action(features, self._prior(features) + plans[k]),
            len(plans),
        )
        if self.guided:
            return brain.returns(rollout, 1.0, brain.settings.discount)[0][0]
        x = State.from_flat(rollout.z[1:].flatten(0, 1), self.dream.world.system).x
        rewards = brain.reward(x, rollout.features[1:].flatten(0, 1), rollout.actions.flatten(0, 1))
        return torch.where(rollout.sound[-1] > 0, rewards.view(len(plans), -1).sum(0), torch.nan)

    def _prior(self, features: Tensor) -> Tensor | float:
        return self.brain.residual(features) if self.guided else 0.0

    def _noise(self, samples: int) -> Tensor:
        """(H, samples, inputs), at sizes from a hundredth to twice the actions' range."""
        horizon, _, actions = self.plan.shape
        knots = torch.randn(samples, actions, horizon // KNOT_SPACING + 2, generator=self.random)
        smooth = interpolate(knots, horizon, mode="linear", align_corners=True)
        return (
            (smooth * torch.logspace(-1.7, 0.3, samples)[:, None, None])
            .permute(2, 0, 1)
            .to(self.plan)
        )
