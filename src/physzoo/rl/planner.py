"""`Planner`: a controller from a model and a reward, with no training."""

from dataclasses import replace

import numpy as np

from physzoo.control.formulas import Given
from physzoo.envs.observations import Reader
from physzoo.errors import PhyszooError
from physzoo.models.interface import Dynamics
from physzoo.rl.agent import Agent
from physzoo.rl.settings import Settings
from physzoo.runtime import seeded

KEPT = ("safety", "phyfilter")


class Planner(Agent):
    """At each `act` it samples `samples` plans of `horizon` decisions, and follows the best.

    `source` is a model, or an agent whose model, timing and filters it takes over. With a
    model, observations are states and a decision lasts `dt`, by default the step of its data.
    A new goal is a new `Planner`, which costs a fraction of a second, or a change in a variable
    that a `reward` function reads.
    """

    def __init__(
        self,
        source: Dynamics | Agent,
        reward: Given,
        *,
        dt: float | None = None,
        horizon: int = 32,
        samples: int = 128,
        seed: int = 0,
    ) -> None:
        settings = Settings(reward=reward, horizon=horizon, plan=max(samples, 1), seed=seed, dt=dt)
        if isinstance(source, Agent):
            model, reader, env = source.model, source.reader, source.env
            repeat = max(1, round(dt / source.dt)) if dt else source.action_repeat
            kept = {name: getattr(source.settings, name) for name in KEPT}
            settings = replace(settings, dt=source.dt, action_repeat=repeat, **kept)
        elif isinstance(source, Dynamics) and "step" in source.facts:
            model, reader, env = source, Reader(source.system), None
            settings = replace(settings, dt=dt or source.facts["step"], action_repeat=1)
        else:
            raise PhyszooError("A planner needs a fitted model or an agent.")
        bounds = reader.system.input_bounds
        if reward is None or not bounds.size or not np.isfinite(bounds).all():
            raise PhyszooError("A planner needs a reward, and inputs that all have limits.")
        with seeded(seed):
            super().__init__(
                model, reader, settings, env, source.spaces if isinstance(source, Agent) else None
            )
