"""Logs of a rig that exists only as equations."""

from collections.abc import Mapping, Sequence

import numpy as np

from physzoo.numerics.integrators import rk4
from physzoo.system.channels import Angle
from physzoo.system.equations import Expression
from physzoo.system.kinematics import Kinematics
from physzoo.system.system import System

SUBSTEPS = 2  # of RK4, from one row to the next


def simulated(
    system: System,
    *,
    equations: Mapping[str, str],
    ranges: Mapping[str, Sequence[float]],
    runs: int,
    rows: int,
    step: float,
    hold: int = 10,
    noise: Mapping[str, float] | None = None,
    jitter: float = 0.0,
    unmeasured: Sequence[str] = (),
    seed: int | Sequence[int] = 0,
) -> tuple[list[np.ndarray], list[np.ndarray], list[np.ndarray]]:
    """`t`, `x` and `u` of runs under random inputs that change every `hold` rows.

    First states and inputs are drawn from `ranges`. `noise` is each channel's deviation, and
    `jitter` a share of the step. Angles are wrapped.
    """
    random, names = np.random.default_rng(seed), system.names + system.input_names
    texts = {names[i]: text for i, text in Kinematics(system).texts.items()} | dict(equations)
    rates = [Expression(texts[name], names) for name in system.names]
    low, high = np.array([ranges.get(name, (0, 0)) for name in names], float).T
    drawn = random.uniform(low, high, (rows // hold + 1, runs, len(names)))
    u = drawn[..., system.size :].repeat(hold, 0)[:rows]
    t = step * (np.arange(rows)[:, None] + jitter * random.uniform(-0.5, 0.5, (rows, runs)))

    def field(x: np.ndarray, held: np.ndarray) -> np.ndarray:
        values, slope = dict(zip(names, [*x.T, *held.T])), np.empty_like(x)
        for column, rate in enumerate(rates):
            slope[:, column] = rate.numpy(values)
        return slope

    states = [drawn[0, :, : system.size]]
    for held, h in zip(u, np.diff(t, axis=0)[..., None] / SUBSTEPS):
        x = states[-1]
        for _ in range(SUBSTEPS):
            x = rk4(field, x, held, h)
        states.append(x)
    x, angles = np.stack(states, 1), system.indices(Angle)
    x += [(noise or {}).get(name, 0.0) for name in system.names] * random.standard_normal(x.shape)
    x[..., angles] = (x[..., angles] + np.pi) % (2 * np.pi) - np.pi
    x[..., [system.index(name) for name in unmeasured]] = np.nan
    return list((t - t[0]).T), list(x), list(u.swapaxes(0, 1))
