"""Runs that are too large for memory, of which a sample is held at a time."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from physzoo.data.trajectories import Run, Trajectories
from physzoo.system.system import System

ROWS, FEWEST = 32, 5  # in a stretch; stretches in a sample, so that one can be held out


class Stretch(NamedTuple):
    source: int
    run: int  # among those of its source
    start: int
    stop: int


class Streamed(Trajectories):
    """As `Trajectories`, it is an even sample of stretches, of about `size` bytes. A network's fit
    reads the others in turn, by `redraw`."""

    def __init__(
        self,
        system: System,
        runs: Sequence[Stretch],
        read: Callable[[Sequence[Stretch]], list[tuple[str, Run]]],
        size: int,
    ) -> None:
        stretches = [
            run._replace(start=start, stop=min(start + ROWS + 1, run.stop))
            for run in runs
            for start in range(0, run.stop - 1, ROWS)
        ]
        count = max(size // (8 * ROWS * system.size * math.prod(system.sites)), FEWEST)
        chosen = set(np.random.default_rng(0).permutation(len(stretches))[:count].tolist())
        self.read, self.count = read, count
        self.others = [each for place, each in enumerate(stretches) if place not in chosen]
        labels, sample = zip(*read([stretches[place] for place in sorted(chosen)]))
        t, x, u = zip(*sample)
        super().__init__(system, t, x, u, labels)

    def redraw(self, random: np.random.Generator) -> Trajectories:
        """Other stretches. None is of this sample, a part of which a fit holds out."""
        places = np.sort(random.permutation(len(self.others))[: self.count])
        found = self.read([self.others[place] for place in places])
        return Trajectories.from_runs(self.system, [run for _, run in found])
