"""Model-predictive path integral control: a plan is the mean of sampled ones, by their cost.

Noise is correlated in time and the best plan is kept, as in iCEM. Williams et al., "Information
Theoretic MPC" (2017); Pinneri et al., "Sample-efficient Cross-Entropy Method" (2020).
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import interpolate

KNOT_SPACING = 4  # decisions between independent draws of noise
ELITE = 0.05  # the share of the samples that carries most of the weight


class MPPI:
    """`cost` maps states (samples, n) and plans (horizon, samples, inputs) to costs (samples,).

    `idle` (horizon, 1, inputs) is the first plan, of zeros. Plans are of order one, and within
    `reach`. A plan's new last decision is zero, unless it `holds` the one before.
    """

    def __init__(
        self,
        cost: Callable[[Tensor, Tensor], Tensor],
        idle: Tensor,
        samples: int,
        seed: int,
        reach: float = 3.0,
        holds: bool = False,
        iterations: int = 2,
    ) -> None:
        self.cost, self.plan, self.samples, self.seed = cost, idle, samples, seed
        self.reach, self.holds, self.iterations = reach, holds, iterations
        self.reset()

    def reset(self) -> None:
        self.random, self.plan = torch.Generator().manual_seed(self.seed), 0 * self.plan

    @torch.no_grad()
    def __call__(self, z: Tensor) -> Tensor:
        """Return the first decision (1, inputs) of the best plan from the state `z` (1, n)."""
        for _ in range(self.iterations):
            plans = self.plan + self._noise()
            plans[:, 0], plans[:, 1 % self.samples] = self.plan[:, 0], 0
            costs = self.cost(z.expand(self.samples, -1), plans).nan_to_num(1e30, 1e30, 1e30)
            best = costs.topk(int(ELITE * self.samples) + 1, largest=False).values
            weights = ((best[0] - costs) / (best[-1] - best[0] + 1e-30) * 3).softmax(0)
            self.plan = (
                (plans * weights[:, None]).sum(1, keepdim=True).clamp(-self.reach, self.reach)
            )
        now, self.plan = self.plan[0], torch.cat([self.plan[1:], self.holds * self.plan[-1:]])
        return now

    def _noise(self) -> Tensor:
        """Return (horizon, samples, inputs), at sizes from a fiftieth to two."""
        horizon, _, inputs = self.plan.shape
        shape = self.samples, inputs, horizon // KNOT_SPACING + 2
        knots = torch.randn(shape, generator=self.random)
        smooth = interpolate(knots, horizon, mode="linear", align_corners=True)
        return (smooth.permute(2, 0, 1) * torch.logspace(-1.7, 0.3, self.samples)[:, None]).to(
            self.plan
        )
