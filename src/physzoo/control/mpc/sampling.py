"""The same problem by MPPI, for a model or a cost that has no useful derivatives."""

import numpy as np
import torch
from torch import Tensor

from physzoo.control.mpc import status
from physzoo.control.mpc.objective import VIOLATED, ControlObjective
from physzoo.control.mpc.stages import VIOLATION
from physzoo.control.mppi import MPPI
from physzoo.dynamics.state import State
from physzoo.dynamics.threads import threads_for
from physzoo.estimation.estimator import Estimator
from physzoo.numerics.matrices import array


class SamplingPlanner:
    """It is called as `RealTimeSQP` is. It has no LQR tail, and does not tighten constraints."""

    def __init__(
        self,
        estimator: Estimator,
        objective: ControlObjective,
        stages: int,
        samples: int,
        iterations: int,
        seed: int,
    ) -> None:
        self.estimator, self.objective, self.model = estimator, objective, objective.model
        self.parameters = np.zeros((stages, len(objective.names)))
        self.action = np.zeros(len(objective.reach))
        idle = self.model.tensor(np.zeros((stages, 1, len(self.action))))
        self.search = MPPI(
            self._cost, idle, samples, seed, reach=1, holds=True, iterations=2 * iterations
        )
        self._plan = status.Prediction(
            np.zeros((0, *estimator.shape)), np.zeros((0, len(self.action)))
        )

    @torch.no_grad()
    def __call__(self, row: np.ndarray) -> int:
        tensor, row = self.model.tensor, np.where(np.isfinite(row), row, np.nan)
        with threads_for(self.model):
            z = self.estimator.update(
                tensor(row).view(1, *self.estimator.shape), tensor(self.action[None])
            ).flat()
            first = self.search(z)
            x, u, costs, violations = self._tried(
                z, torch.cat([first[None], self.search.plan[:-1]])
            )
        self._plan = status.Prediction(array(x[0]), array(u[0]))
        if not (costs.sum() + violations.sum()).isfinite():
            self.action[:] = self.action.clip(*self.objective.bounds)
            self.search.reset()
            return status.FAILED
        self.action[:] = self._plan.u[0].clip(*self.objective.bounds)
        if (violations > VIOLATED).any():
            return status.INFEASIBLE
        return status.BLIND if np.isnan(row).all() else status.SOLVED

    def reset(self) -> None:
        self.action[:] = 0
        self.estimator.reset()
        self.search.reset()

    def plan(self) -> status.Prediction:
        return self._plan

    def _cost(self, z: Tensor, plans: Tensor) -> Tensor:
        _, _, costs, violations = self._tried(z, plans)
        return costs + VIOLATION * violations.sum(1)

    def _tried(self, z: Tensor, plans: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return each sample's states and inputs, its cost, and all its violations."""
        objective, tensor, count = self.objective, self.model.tensor, len(z)
        inputs = [tensor(self.action).expand(count, -1)]
        for wanted in tensor(objective.middle) + tensor(objective.reach) * plans:
            inputs.append(objective.allowed(wanted, inputs[-1]))
        before, u = torch.stack(inputs[:-1], 1), torch.stack(inputs[1:], 1)
        later = self.estimator.stepper.rollout(z, u, u.new_full(u.shape[:2], objective.dt))
        x = State.from_flat(torch.cat([z[:, None], later], 1), self.model.system).x
        values = tensor(self.parameters).expand(count, -1, -1)
        arguments = [part.flatten(0, 1) for part in (x[:, :-1], u, before, values)]
        costs = objective.cost(*arguments).view(count, -1).sum(1)
        costs = costs + objective.terminal(x[:, -1], u[:, -1], values[:, -1])
        violations = -objective.constraints(*arguments).clamp(max=0)
        return x[:, :-1], u, costs, violations.reshape(count, violations.numel() // count)
