"""Plants that turn bad just where their logs never go."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import physzoo as pz


def reactor(x, u):
    """The yield rises with the temperature, until the product breaks down above 1.5."""
    return np.array([u[0] - x[0], x[0] - x[1] * (1 + 30 * max(x[0] - 1.5, 0) ** 2)])


def wheel(x, u):
    """It grips while the drive is within 0.6 of its speed, and is thrown back beyond that."""
    return np.sign(u - x) * np.minimum(abs(u - x), 1.8 - 2 * abs(u - x))


class Trap(NamedTuple):
    field: Callable
    system: pz.System
    logged_starts: tuple
    operator: Callable  # from the state and a random number to the logged action
    start: list
    reward: str
    rewards: Callable  # the same, of rows of states

    def driven(self, x, policy, steps=80):
        rows = []
        for step in range(steps):
            rows.append((x, u := policy(x, step)))
            for _ in range(4):
                x = x + 0.025 * self.field(x, u)
        return [np.array(part) for part in zip(*rows)]

    def logs(self):
        random, runs = np.random.default_rng(0), []
        for start in random.uniform(*self.logged_starts, (8, self.system.size)):
            whims = random.uniform(-1, 1, (20, 1)).repeat(4, 0)
            runs.append(self.driven(start, lambda x, k, whims=whims: self.operator(x, whims[k])))
        return pz.Trajectories(self.system, [0.1 * np.arange(80)] * 8, *map(list, zip(*runs)))

    def under(self, agent, steps=80):
        agent.reset()
        return self.driven(np.array(self.start), lambda x, k: agent.act(x), steps)[0]

    def earned(self, x):
        return self.rewards(x).mean()


REACTOR = Trap(
    reactor,
    pz.System([pz.Scalar("T"), pz.Scalar("c")], [pz.Input("u", limits=(0, 3))]),
    (0.3, 1.2),
    lambda x, n: np.clip(2.8 + 1.5 * n - 2 * x[0], 0, 3),
    [0.8, 0.8],
    "c",
    lambda x: x[:, 1],
)
WHEEL = Trap(
    wheel,
    pz.System([pz.Scalar("v")], [pz.Input("u", limits=(-3, 3))]),
    (-2, 2),
    lambda x, n: x + 0.5 * n,
    [-1.0],
    "-(v - 1.5)**2",
    lambda x: -((x - 1.5) ** 2),
)
