"""Finds the positions and headings that nothing depends on, such as a walker's place on a floor.

A small network learns each step's change and its reward, with the candidates hidden at random. One
is invariant if hiding it costs nothing on held-out stretches. That also holds for a walker's
height, which its angles give away. So a position is a candidate only once it roams, or if it is a
free body's first or second.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.models.neural.frames import LocalFrame
from physzoo.numerics.soap import regress
from physzoo.rl.networks import Head
from physzoo.system.geometry import Geometry

FEWEST_ROWS, STRETCH, FOLDS = 1000, 50, 4
UPDATES, BATCH, WIDTH, RATE = 400, 256, 64, 0.01
# Times the error: over all channels, in any one, and in the reward, which is noisier.
HARMLESS, HARMLESS_TO_ANY, HARMLESS_TO_REWARD = 1.01, 1.05, 1.1
BENEFIT = 4  # times the harm that is allowed, to one that is already held
ROAMING = 2.5  # times the spread that a position had in the first episodes
REWARDED = 0.05  # the share of steps whose reward must differ from the usual, for a test of it


class Invariants(NamedTuple):
    of_motion: list[str]
    of_task: list[str]  # of the reward and the episode's end as well


@torch.no_grad()
def find_invariants(
    data: Trajectories, rewards: list[np.ndarray], first: int, held: Sequence[str] = ()
) -> Invariants:
    """`rewards` has an entry for each step of each run. The `first` runs were random.

    What is already `held` to be invariant is given up only on clearer evidence.
    """
    if data.system.domain is not None or data.rows < FEWEST_ROWS:
        return Invariants([], [])
    frame = LocalFrame(data.system, Geometry(data.system))
    steps = zip(*((x[:-1], x[1:], u[:-1], np.diff(t)[:, None]) for t, x, u in data))
    before, after, u, dt, earned = (
        torch.tensor(np.concatenate(part)) for part in (*steps, rewards)
    )
    early = before[: sum(len(t) - 1 for t in data.t[:first])]
    level = [start - 3 + axis for start, _ in frame.travels for axis in (0, 1)]
    for column, name in enumerate(data.system.names):
        if column not in level and before[:, column].std() <= ROAMING * early[:, column].std():
            frame.groups.pop(name, None)
    if not frame.groups or not before.isfinite().all():
        return Invariants([], [])
    seen = _standard(torch.cat([frame.seen(before), u], 1))
    wanted = _standard(torch.cat([frame.change(before, after, dt), earned[:, None]], 1))
    places = seen.new_zeros(len(frame.groups), seen.shape[1])
    for row, group in zip(places, frame.groups.values()):
        row[group] = 1
    network = Head(seen.shape[1] + len(places), wanted.shape[1], WIDTH)
    is_held = torch.arange(len(seen)) // STRETCH % FOLDS == 1
    fitted = (~is_held).nonzero()[:, 0]

    def errors(rows: Tensor, hidden: Tensor) -> Tensor:
        shown = torch.cat([seen[rows] * (1 - hidden @ places), hidden], 1)
        return (network(shown) - wanted[rows]).abs().mean(0)

    def loss() -> Tensor:
        hidden = (torch.rand(BATCH, len(places)) < 0.3).float()
        return errors(fitted[torch.randint(len(fitted), (BATCH,))], hidden).mean()

    regress(network, loss, UPDATES, RATE)
    trials = torch.cat([torch.zeros(1, len(places)), torch.eye(len(places))])
    whole, *parts = (errors(is_held, hidden.expand(int(is_held.sum()), -1)) for hidden in trials)
    moves = wanted.std(0)[:-1] > 0
    is_rewarded = (earned != earned.median()).float().mean() > REWARDED
    found = Invariants([], [])
    for name, ratios in zip(frame.groups, torch.stack(parts) / whole):
        ratios = ratios ** (1 / BENEFIT if name in held else 1)
        if ratios[:-1][moves].mean() < HARMLESS and ratios[:-1][moves].max() < HARMLESS_TO_ANY:
            found.of_motion.append(name)
            found.of_task.extend([name] * bool(is_rewarded and ratios[-1] < HARMLESS_TO_REWARD))
    return found


def _standard(values: Tensor) -> Tensor:
    spread = values.std(0)
    return torch.where(
        spread > 1e-9 * values.abs().amax(0), (values - values.mean(0)) / spread, 0
    ).float()
