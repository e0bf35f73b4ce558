"""The best-rewarded state that the system can rest in, and a regulator that holds it there."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.models.interface import Dynamics
from physzoo.system.channels import Momentum, Velocity

Step = Callable[[Tensor, Tensor], Tensor]  # states (batch, channels) and actions to next states
Reward = Callable[[Tensor, Tensor], Tensor]  # likewise to (batch,), in units of its span

CANDIDATES, CLIMBS = 96, 32
PROBE = 1e-4  # of a spread
HOLDING_COST = 0.1  # of reward, for a full action: what holds a state is not free to steady it


class Goal(nn.Module):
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

    def locate(self, step: Step, reward: Reward, seen: Tensor, rewards: Tensor) -> Tensor:
        """Find the goal, from the states `seen` and their `rewards`. Returns all as good."""
        scales, system = self.model.scales, self.model.system
        units = torch.cat([scales.spread, torch.ones_like(self.action)])
        best = rewards.topk(max(1, len(rewards) // 20)).indices
        # Half the candidates are well-rewarded states, and half mix the channels of any states.
        good = seen[torch.cat([best[:1], best[torch.randint(len(best), (CANDIDATES // 2 - 1,))]])]
        mixed = seen.gather(0, torch.randint(len(seen), good.shape, device=seen.device))
        turned = good + torch.pi * torch.randn_like(good)
        mixed[::2] = torch.where(self.model.geometry.is_angle, turned, good)[::2]
        x = torch.cat([good, mixed]).index_fill(
            1, self.model.tensor(system.indices(Velocity, Momentum)).long(), 0
        )
        points = torch.cat([x, x.new_zeros(len(x), len(self.action))], 1)
        if self.found:
            points[-1] = torch.cat([self.state, self.action])
        wide = torch.where(self.model.geometry.is_angle, torch.inf, 0)
        low = torch.cat([seen.amin(0) - wide, -0.9 * torch.ones_like(self.action)])
        high = torch.cat([seen.amax(0) + wide, 0.9 * torch.ones_like(self.action)])

        def worth(points: Tensor) -> Tensor:
            x, action = points[:, : system.size], points[:, system.size :]
            return reward(x, action) - HOLDING_COST * action.square().mean(1)

        for climb in range(CLIMBS + 4):
            drift, slopes = self._drift(step, points, units)
            inverse = torch.linalg.pinv(slopes, rtol=1e-3)
            move = -(inverse @ drift[..., None])[..., 0]
            if climb < CLIMBS:
                with torch.enable_grad():
                    points = points.detach().requires_grad_()
                    uphill = torch.autograd.grad(worth(points).sum(), points)[0] * units
                uphill = uphill - (inverse @ (slopes @ uphill[..., None]))[..., 0]
                move += 0.4 * 0.82**climb * nn.functional.normalize(uphill)
            points = (points.detach() + move.clamp(-0.3, 0.3) * units).clamp(low, high)
        rests = self._drift(step, points, units)[0].abs().amax(1) < 1e-3
        worths = torch.where(rests, worth(points), -torch.inf)
        # A rest that earns less than motion does is no goal, and none is while all earn the same.
        earns = worths.max() > rewards.quantile(0.75) - 0.1 and rewards.min() < rewards.max()
        self.found.fill_(float(earns))
        top = points[worths.argmax()] if self.found else torch.cat([seen[best[0]], 0 * self.action])
        self.state.copy_(top[: system.size])
        self.action.copy_(top[system.size :])
        if (energies := self.model.energy(torch.cat([self.state[None], seen]))) is not None:
            depth = torch.maximum(energies[0] - energies.min(), energies.std()).clamp(min=1e-12)
            self.energies.copy_(torch.stack([energies[0], depth]))
        return points[(worths > worths.max() - 0.05) & self.found.bool(), : system.size]

    def regulate(self, step: Step, decisions: int) -> None:
        """Design the linear-quadratic regulator, and find how far from the goal it works."""
        from scipy.linalg import solve_discrete_are

        spread, size = self.model.scales.spread, len(self.state)
        units = torch.cat([spread, torch.ones_like(self.action)])
        slopes = self._drift(step, torch.cat([self.state, self.action])[None], units)[1]
        a, b = np.hsplit(slopes[0].double().cpu().numpy(), [size])
        a, effort = a + np.eye(size), np.eye(b.shape[1])
        try:
            cost = solve_discrete_are(a, b, np.eye(size), effort)
            root = self.model.tensor(np.linalg.cholesky(cost)) / spread[:, None]
        except (np.linalg.LinAlgError, ValueError):
            self.found.zero_()
            return
        gain = np.linalg.solve(effort + b.T @ cost @ b, b.T @ cost @ a)
        self.gain.copy_(self.model.tensor(gain.T) / spread[:, None])
        self.root.copy_(root)
        radii = torch.logspace(-1, 2, 19).to(root)
        directions = nn.functional.normalize(torch.randn(32, size).to(root))
        x = self.state + (radii[:, None, None] * directions).flatten(0, 1) @ root.inverse()
        for _ in range(decisions):
            x = step(x, self.regulated(x)[0].clamp(-1, 1)).nan_to_num(0, 0, 0)
        nearer = self.regulated(x)[1].view(len(radii), -1) < radii[:, None].square()
        reached = int((nearer.double().mean(1) > 0.5).cumprod(0).sum())
        self.found.mul_(float(reached > 0))
        self.root.div_(radii[max(reached - 1, 0)])

    def _drift(self, step: Step, points: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
        """The change over one decision, in spreads, and its slopes by state and action."""
        size, probes = len(self.state), PROBE * torch.diag(units)
        around = points[:, None] + torch.cat([0 * probes[:1], probes, -probes])
        x, action = around.flatten(0, 1).split([size, len(self.action)], 1)
        change = ((step(x, action) - x) / units[:size]).nan_to_num(1, 1, -1)
        middle, ahead, behind = change.unflatten(0, around.shape[:2]).tensor_split(
            [1, 1 + len(units)], 1
        )
        return middle[:, 0], (ahead - behind).mT / (2 * PROBE)
