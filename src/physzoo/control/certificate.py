"""`Certificate`: a neural control barrier function, learned from safe and unsafe states.

    B > 0 on safe samples      B < 0 on unsafe ones      max over u of B(F(x, u)) >= kept B(x)

The third condition is asked where B >= 0, under the learned model. All three are checked on
samples only, so this is evidence and no proof. After Dawson et al., "Safe Control with Learned
Certificates" (2023).
"""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from physzoo.control.barriers import unstopped
from physzoo.control.observer import input_range
from physzoo.data.splitting import held_rows
from physzoo.data.trajectories import checked_states
from physzoo.dynamics.scales import Scales
from physzoo.dynamics.stepper import Stepper
from physzoo.errors import PhyszooError
from physzoo.io import storage
from physzoo.io.rebuilding import rebuilding
from physzoo.models.interface import Dynamics
from physzoo.models.layers import Network
from physzoo.numerics.adam import Objective, Plan, descend
from physzoo.runtime import one_thread, seeded
from physzoo.system.system import System

MARGIN = 0.1  # how far from zero B is asked to be on the samples
BATCH, RATE = 256, 1e-2
MOST_CORNERS = 32  # of the inputs' box; with more than five inputs, they are drawn
HELD_OUT = 0.2  # of the rows of each group
FEWEST = 10  # samples of each kind


class Certificate(nn.Module):
    """Call it on states (batch, channels), or give it to `SafetyFilter` as a barrier.

    `scores` holds the share of held-out samples that meet each condition.
    """

    def __init__(self, system: System, width: int = 32) -> None:
        super().__init__()
        if system.domain is not None:
            raise PhyszooError("A certificate is for a few channels, not a field.")
        self.system, self.width, self.scales = system, width, Scales(system)
        self.network = Network(self.scales.geometry.embedded_size, 1, width, 2)
        self.scores: dict[str, float] = {}
        self.double()

    def forward(self, x: Tensor) -> Tensor:
        return self.network(self.scales.state(torch.as_tensor(x).to(self.scales.center)))[:, 0]

    @classmethod
    def learn(
        cls,
        model: Dynamics,
        dt: float,
        safe: ArrayLike,
        unsafe: ArrayLike,
        *,
        rate: float | None = None,
        width: int = 32,
        updates: int = 1500,
        seed: int = 0,
    ) -> "Certificate":
        """`safe` and `unsafe` are (samples, channels); `dt` and `rate` are as for `SafetyFilter`.

        Leave a gap between the two: the third condition places the border in it.
        """
        model = unstopped(model)
        kinds = [checked_states(model.system, x, "samples: ") for x in (safe, unsafe)]
        if any(len(x) < FEWEST or np.isnan(x).any() for x in kinds):
            raise PhyszooError(f"Give {FEWEST} or more whole states each as safe and as unsafe.")
        if not (dt > 0 and updates > 0 and (rate is None or rate > 0)):
            raise PhyszooError("dt, rate and updates must be positive.")
        kept = 0.5 if rate is None else math.exp(-rate * dt)
        with seeded(seed), one_thread():
            self = cls(model.system, width)
            every = torch.from_numpy(np.concatenate(kinds))
            self.scales.center.copy_(every.mean(0))
            self.scales.spread.copy_(every.std(0).where(every.std(0) > 0, 1.0))
            # Points between two samples reach into the gap, where the border will lie.
            pairs = every[torch.randint(len(every), (2, max(4000, len(every))))]
            between = pairs[0].lerp(pairs[1], torch.rand(pairs.shape[1], 1).double() ** 2)
            groups = [*map(torch.from_numpy, kinds), _with_successors(model, between, dt)]
            groups = [group[torch.randperm(len(group))] for group in groups]
            problem = _Conditions(self, groups, kept, updates)
            descend(problem, Plan(((1, 1.0, BATCH),), updates, RATE, patience=updates, seed=seed))
        self.requires_grad_(False)
        inside, outside, here, gain = problem.values(problem.held)
        shares = {"safe": inside >= 0, "unsafe": outside < 0, "invariant": gain[here >= 0] >= 0}
        self.scores = {name: float(met.double().mean()) for name, met in shares.items()}
        if not all(share > 0.5 for share in self.scores.values()):
            raise PhyszooError(
                f"No certificate was found: the shares of samples that pass are {self.scores}. "
                "The two kinds overlap, or the inputs cannot keep the safe samples safe."
            )
        return self

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the folder that `Certificate.load` opens."""
        config = {"system": self.system.to_dict(), "width": self.width, "scores": self.scores}
        storage.save(Path(folder), {"certificate": config}, self.state_dict(), overwrite=overwrite)

    @classmethod
    def load(cls, folder: str | Path) -> "Certificate":
        config, tensors = storage.read(Path(folder))
        with rebuilding(folder, "hold a certificate", tensors):
            saved = config["certificate"]
            self = cls(System.from_dict(saved["system"]), saved["width"])
            self.load_state_dict(tensors)
            self.scores = saved["scores"]
        return self.requires_grad_(False)


class _Conditions(Objective):
    """`groups` holds the safe states, the unsafe ones, and others with their successors."""

    def __init__(
        self, barrier: Certificate, groups: list[Tensor], kept: float, updates: int
    ) -> None:
        super().__init__()
        self.barrier, self.kept, self.updates, self.taken = barrier, kept, updates, 0
        cuts = [-held_rows(np.array([len(group)]), HELD_OUT)[0] for group in groups]
        self.fitted, self.held = zip(*((g[:cut], g[cut:]) for g, cut in zip(groups, cuts)))

    def loss(self, steps: int, size: int, random: np.random.Generator) -> Tensor:
        self.taken += 1
        batch = [group[random.integers(len(group), size=size)] for group in self.fitted]
        # Asked from the start, the third condition would be met by an empty set.
        return self._shortfall(batch, min(1, 3 * self.taken / self.updates))

    def held_out(self, steps: int, size: int) -> Tensor:
        return self._shortfall(self.held, 1.0)

    def values(self, groups: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return B on the safe, the unsafe and the other points, and the last ones' best gain."""
        values = self.barrier(torch.cat([group.flatten(0, -2) for group in groups]))
        inside, outside, rest = values.split([group[..., 0].numel() for group in groups])
        rest = rest.view(len(groups[2]), -1)
        return inside, outside, rest[:, 0], rest[:, 1:].amax(1) - self.kept * rest[:, 0]

    def _shortfall(self, groups: Sequence[Tensor], weight: float) -> Tensor:
        inside, outside, here, gain = self.values(groups)
        wrong = (MARGIN - inside).relu().mean() + (MARGIN + outside).relu().mean()
        # A state that cannot be kept inside may instead be put outside.
        return wrong + weight * (MARGIN / 10 - gain).minimum(MARGIN + here).relu().mean()


@torch.no_grad()
def _with_successors(model: Dynamics, x: Tensor, dt: float) -> Tensor:
    """Each state, then where the corners of the input range take it: (batch, 1 + corners, n)."""
    ends = input_range(model).T
    corners = np.array(list(itertools.islice(itertools.product(*ends), MOST_CORNERS + 1)))
    if len(corners) > MOST_CORNERS:
        corners = ends[np.arange(len(ends)), torch.randint(2, (MOST_CORNERS, len(ends))).numpy()]
    stepper, z = Stepper(model), model.initial(model.tensor(x)).flat()
    reached = [stepper.step(z, z.new_tensor(u).expand(len(z), -1), dt) for u in corners]
    states = torch.stack([x, *(z[:, : x.shape[1]].to(x) for z in reached)], 1)
    return states[states.isfinite().flatten(1).all(1)]
