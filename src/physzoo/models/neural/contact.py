"""`contact`: a probabilistic network for motion with impacts.

    v[k+1] = v[k] + f(x[k], u[k]) + e,    q[k+1] = q[k] + dt (v[k] + v[k+1]) / 2 + g(x[k], u[k]) + e

It knows the kinematics, and works in the frame of each free body; it guarantees nothing else. The
size of the noise e is learned too, so an impact that cannot be foreseen does not blur the rest.
It is discrete. Chua et al., "Deep Reinforcement Learning in a Handful of Trials using Probabilistic
Dynamics Models" (2018), with the loss of Seitzer et al., "On the Pitfalls of Heteroscedastic
Uncertainty Estimation" (2022).
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.state import State
from physzoo.errors import PhyszooError
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Discrete, Learner
from physzoo.models.layers import refuse_domain, whole_number
from physzoo.models.neural.frames import LocalFrame
from physzoo.numerics.soap import THRIFT, regress
from physzoo.system.system import System

BATCH, RATE = 256, 0.012
FEWEST_UPDATES, MOST_UPDATES, ROWS = 150, 1000, 10  # of a fit; rows for each update
KNEE = 0.3  # of the noise: a larger miss costs its size, and not its square
QUIETEST, LOUDEST = -5.0, 1.0  # logarithms of the noise, in spreads of a step


class ContactNetwork(Discrete):
    """The network has scales of its own, which follow the data from fit to fit."""

    family = "contact"
    precision = torch.float32
    center: Tensor  # (inputs of the network,)
    gain: Tensor  # the same; 0 for one that is ignored
    size: Tensor  # (channels,) of a step's change

    def __init__(self, system: System, *, width: int = 96, depth: int = 5) -> None:
        super().__init__(system, width=width, depth=depth)
        refuse_domain(system, self.family)
        width, depth = whole_number(width, "width", 1, 4096), whole_number(depth, "depth", 1, 32)
        self.frame = LocalFrame(system, self.geometry)
        inputs = self.frame.size + len(system.inputs)
        self.network = _Residual(inputs, 2 * system.size, width, depth)
        self.register_buffer("center", torch.zeros(inputs))
        self.register_buffer("gain", torch.ones(inputs))
        self.register_buffer("size", torch.ones(system.size))

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        change, noise = self.distribution((self.seen(state.x, u) - self.center) * self.gain)
        if generator is not None:
            change = change + noise.exp() * torch.randn(change.shape, generator=generator).to(u)
        return State(self.frame.changed(state.x, self.size * change, dt[:, None]), state.hidden)

    def seen(self, x: Tensor, u: Tensor) -> Tensor:
        return torch.cat([self.frame.seen(x), u], 1)

    def distribution(self, scaled: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of the scaled change, and the logarithm of its deviation."""
        mean, noise = self.network(scaled).chunk(2, 1)
        return mean, QUIETEST + (LOUDEST - QUIETEST) * (noise + 1).sigmoid()

    def steps(self, data: Trajectories) -> tuple[Tensor, Tensor]:
        """The network's input for each measured step of usual length, and that step's change."""
        before, after, u, dt = (
            self.tensor(np.concatenate(part))
            for part in zip(*((x[:-1], x[1:], u[:-1], np.diff(t)[:, None]) for t, x, u in data))
        )
        is_usual = (dt[:, 0] / self.facts["step"] - 1).abs() < 0.25
        seen, change = self.seen(before, u), self.frame.change(before, after, dt)
        usable = is_usual & (before + after).isfinite().all(1)
        if not usable.any():
            raise PhyszooError(f"{self.family} needs rows in which every channel is measured.")
        return seen[usable], change[usable]

    def ignore(self, names: Sequence[str]) -> None:
        self.facts["ignored"] = list(names)

    @property
    def has_stops(self) -> bool:
        return True

    @property
    def is_smooth(self) -> bool:
        return False

    @property
    def has_impacts(self) -> bool:
        return True

    def learner(self) -> Learner:
        return self._fit

    @torch.no_grad()
    def _fit(self, data: Trajectories, fitting: FitOptions) -> None:
        seen, change = self.steps(data)
        self.scales.measure(data)
        self._rescale(seen, change, fitting.warm)
        seen, change = (seen - self.center) * self.gain, change / self.size.clamp(min=1e-30)

        def loss() -> Tensor:
            # Half the rows lean to the latest, which are those that a policy now meets.
            ages = torch.rand(BATCH) ** (1 + fitting.quick * (torch.arange(BATCH) % 2))
            rows = -1 - (ages * len(seen)).long()
            mean, noise = self.distribution(seen[rows])
            misses = (mean - change[rows]) * (-noise).exp()
            return ((misses.hypot(misses.new_tensor(KNEE)) + noise) * noise.detach().exp()).mean()

        usual = np.clip(len(seen) // ROWS, FEWEST_UPDATES, MOST_UPDATES) * (
            1 if fitting.quick else 5
        )
        regress(self.network, loss, fitting.updates or int(usual), RATE, THRIFT)

    def _rescale(self, seen: Tensor, change: Tensor, is_kept: bool) -> None:
        """If the function `is_kept`, the first and last layers undo the change of scales."""
        center, spread = seen.mean(0), seen.std(0, correction=0)
        gain = torch.where(spread > 1e-6 * center.abs() + 1e-20, 1 / spread, 0)
        for name in self.facts.get("ignored", ()):
            gain[self.frame.groups[name]] = 0
        size = change.square().mean(0).sqrt()
        if is_kept:
            first, last, means = self.network.first, self.network.last, slice(len(size))
            first.bias.add_(first.weight @ ((center - self.center) * self.gain))
            first.weight.mul_(torch.where(gain > 0, self.gain / gain, 0))
            ratio = torch.where(size > 0, self.size / size, 0)
            last.weight[means] *= ratio[:, None]
            last.bias[means] *= ratio
        for buffer, values in ((self.center, center), (self.gain, gain), (self.size, size)):
            buffer.copy_(values)


class _Residual(nn.Module):
    """Each layer adds to a linear function of the input."""

    def __init__(self, inputs: int, outputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(inputs, width), nn.Linear(width, outputs)
        self.hidden = nn.ModuleList(nn.Linear(width, width) for _ in range(depth - 1))
        with torch.no_grad():
            self.last.weight.mul_(0.1)
            self.last.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for layer in self.hidden:
            x = x + silu(layer(x))
        return self.last(x)
