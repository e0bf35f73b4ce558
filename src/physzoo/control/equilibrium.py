"""The cheapest state that a system can rest in, and a regulator that holds it there."""

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.control.collocation import DirectCollocation
from physzoo.control.problem import OptimalControlProblem
from physzoo.models.interface import Dynamics
from physzoo.numerics.matrices import array
from physzoo.numerics.riccati import steady_state
from physzoo.system.channels import Momentum, Velocity

CANDIDATES = 96  # starts of the search, half of them among the best states seen
WEIGHTS = np.geomspace(1e2, 1e6, 5)  # of the drift in one decision
RESTING = 1e-3  # spreads of that drift
HOLDING = 0.9  # the largest action at rest: what holds a state is not free to steady it
SETTLING = 50  # decisions in which the regulator must bring a state nearer


class Equilibrium(nn.Module):
    """Actions are in [-1, 1]. All is in the learned model, and nothing counts until `found`."""

    model: Dynamics
    found: Tensor
    state: Tensor  # (channels,)
    action: Tensor  # (inputs,): holds it
    gain: Tensor  # (channels, inputs)
    root: Tensor  # (channels, channels): of the cost to go, which is 1 where the regulator fails
    energies: Tensor  # the goal's, and how far the lowest seen lies below that

    def __init__(self, model: Dynamics) -> None:
        super().__init__()
        self.__dict__["model"] = model
        size, inputs, zeros = model.system.size, len(model.system.inputs), model.tensor(0).new_zeros
        self.register_buffer("found", zeros(()))
        self.register_buffer("state", zeros(size))
        self.register_buffer("action", zeros(inputs))
        self.register_buffer("gain", zeros(size, inputs))
        self.register_buffer("root", zeros(size, size))
        self.register_buffer("energies", model.tensor([0.0, 1.0]))

    @property
    def point(self) -> np.ndarray:
        """The state and the action, as a point of an `OptimalControlProblem`."""
        return array(torch.cat([self.state / self.model.scales.spread, self.action]))

    def regulated(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The regulator's action (batch, inputs), and its cost to go (batch, 1)."""
        error = self.model.geometry.difference(x, self.state.expand_as(x))
        cost = (error @ self.root).square().sum(1, keepdim=True)
        return self.action - error @ self.gain, cost + 1e6 * (1 - self.found)

    def energy(self, x: Tensor) -> Tensor:
        """The model's energy (batch,): 0 at the goal, and -1 at the lowest that was seen."""
        energy = self.model.energy(x)
        assert energy is not None
        return (energy - self.energies[0]) / self.energies[1]

    def locate(self, problem: OptimalControlProblem, seen: Tensor, costs: Tensor) -> Tensor:
        """Search from the states `seen` and their `costs`. Return all equally good equilibria."""
        model, size, is_angle = self.model, problem.size, self.model.geometry.is_angle
        best = costs.topk(max(1, len(costs) // 20), largest=False).indices
        # Half the candidates are cheap states. The others mix the channels of any, or turn angles.
        good = seen[torch.cat([best[:1], best[torch.randint(len(best), (CANDIDATES // 2 - 1,))]])]
        mixed = seen.gather(0, torch.randint(len(seen), good.shape, device=seen.device))
        mixed[::2] = torch.where(is_angle, good + torch.pi * torch.randn_like(good), good)[::2]
        points = np.zeros((CANDIDATES, size + len(self.action)))
        points[:, :size] = array(torch.cat([good, mixed])) / problem.spread
        points[:, model.system.indices(Velocity, Momentum)] = 0
        if self.found:
            points[-1] = self.point
        bounds, wide = (
            np.outer([-HOLDING, HOLDING], np.ones(points.shape[1])),
            torch.where(is_angle, torch.inf, 0),
        )
        bounds[:, :size] = (
            array(torch.stack([seen.amin(0) - wide, seen.amax(0) + wide])) / problem.spread
        )
        search = DirectCollocation(problem, list(points.clip(*bounds)[:, None]), bounds)
        search.solve(WEIGHTS)
        ends, gaps, found = map(model.tensor, search.found)
        found = found.where(gaps.abs().amax(1) < RESTING, torch.inf)
        x = ends[:, :size] * model.scales.spread
        # A rest that costs more than motion does is no goal, and none is while all cost the same.
        self.found.fill_(
            float(found.min() < costs.quantile(0.25) + 0.1 and costs.min() < costs.max())
        )
        self.state.copy_(x[found.argmin()] if self.found else seen[best[0]])
        self.action.copy_(ends[found.argmin(), size:] * self.found)
        if (energies := model.energy(torch.cat([self.state[None], seen]))) is not None:
            depth = torch.maximum(energies[0] - energies.min(), energies.std()).clamp(min=1e-12)
            self.energies.copy_(torch.stack([energies[0], depth]))
        return x[(found < found.min() + 0.05) & self.found.bool()]

    def regulate(self, problem: OptimalControlProblem) -> None:
        """Design the linear-quadratic regulator, and find how far from the goal it works."""
        try:
            gain, cost_to_go = steady_state(problem.jacobians(self.point))
            root = np.linalg.cholesky(cost_to_go)
        except (np.linalg.LinAlgError, ValueError):
            self.found.zero_()
            return
        radii, size, goal = np.logspace(-1, 2, 19), problem.size, self.point
        directions = array(nn.functional.normalize(torch.randn(32, size)))
        errors = radii[:, None, None] * directions @ np.linalg.inv(root)
        for _ in range(SETTLING):
            actions = (goal[size:] - errors @ gain.T).clip(-1, 1)
            after = problem.step(np.concatenate([goal[:size] + errors, actions], 2))
            errors = problem.difference(after, goal)
        nearer = np.linalg.norm(errors @ root, axis=2) < radii[:, None]
        reached = int((nearer.mean(1) > 0.5).cumprod().sum())
        self.found.mul_(float(reached > 0))
        self.gain.copy_(self.model.tensor(gain.T / problem.spread[:, None]))
        self.root.copy_(
            self.model.tensor(root / problem.spread[:, None] / radii[max(reached - 1, 0)])
        )
