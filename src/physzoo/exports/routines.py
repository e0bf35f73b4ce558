"""What an export holds: a few pure functions of a model, each traced to a graph of scalars.

Nothing here knows a family, and no writer knows torch.
"""

import hashlib
import re
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from physzoo.compile.routine import Routine, traced
from physzoo.control.compensator import Compensator
from physzoo.control.mpc.sqp import RealTimeSQP
from physzoo.dynamics.process import Process
from physzoo.dynamics.state import State
from physzoo.dynamics.step_length import advanced
from physzoo.estimation.estimator import Estimator
from physzoo.io import storage
from physzoo.models.interface import Dynamics

if TYPE_CHECKING:
    from physzoo.rl.agent import Agent

ROUTINES = ("step", "initial", "observe", "advance", "act", "compensate", "estimate")
STAMP = re.compile(rb"physzoo-model-[0-9a-f]{16}")


class Routines:
    """The routines of `model` at a step of `dt`, and of a controller or estimator that uses it.

    x holds the channels, and z those and then the model's hidden state. The others' `memory` is
    all zero before its first call.
    """

    def __init__(
        self,
        model: Dynamics,
        dt: float,
        agent: "Agent | None" = None,
        compensator: Compensator | None = None,
        estimator: Estimator | None = None,
        sqp: RealTimeSQP | None = None,
    ) -> None:
        self.estimator, self.sqp = estimator, sqp
        self.model, self.dt, self.agent, self.compensator = model, dt, agent, compensator
        self.parts = int(model.substeps(model.tensor(dt)))
        self.x, self.u = model.scales.center[None], model.scales.input_center[None]
        self.z = model.initial(self.x).flat()
        self.has_hidden = self.z.shape != self.x.shape

    @cached_property
    def origin(self) -> str:
        """A stamp that is the same for every export of this model, and differs for another."""
        digest = hashlib.sha256(storage.as_json(self.model.config()).encode())
        for values in self.model.state_dict().values():
            digest.update(values.numpy().tobytes())
        return f"physzoo-model-{digest.hexdigest()[:16]}"

    def fixed(self) -> dict[str, Routine]:
        """All that a target without loops needs, by name."""
        model = self.model
        routines = {
            "step": traced(
                lambda x, u: {"x_next": self._ahead(model, model.initial(x), u).x},
                x=self.x,
                u=self.u,
            )
        }
        if self.has_hidden:
            routines |= self.estimation() | {
                "advance": traced(
                    lambda z, u: {"z_next": self._ahead(model, self._state(z), u).flat()},
                    z=self.z,
                    u=self.u,
                )
            }
        return routines | self.control

    def part(self) -> Routine:
        """One undivided step of any length."""
        return traced(
            lambda z, u, dt: {"z_next": self.model.advance(self._state(z), u, dt[0]).flat()},
            z=self.z,
            u=self.u,
            dt=self.x.new_full((1, 1), self.dt / self.parts),
        )

    def estimation(self) -> dict[str, Routine]:
        return {
            "initial": traced(lambda x: {"z": self.model.initial(x).flat()}, x=self.x),
            "observe": traced(
                lambda z, x: {"z_next": self.model.observe(self._state(z), x).flat()},
                z=self.z,
                x=self.x,
            ),
        }

    @cached_property
    def control(self) -> dict[str, Routine]:
        agent, estimator, system = self.agent, self.estimator, self.model.system
        kalman = estimator and estimator.filter
        remembers = agent is not None and (self.model.memory or agent.encoder.is_latent)
        followed = [self.model] if remembers and not kalman else []
        followed += [self.compensator.model] if self.compensator else []
        parts = [self.x.new_zeros(1, 1), *(model.initial(self.x).flat() for model in followed)]
        adapts = bool(agent and self.compensator and agent.encoder.world.loads)
        parts += [self.x.new_zeros(1, 1), self.u] * adapts  # the last gain less one, and the load
        parts += [self.x.new_zeros(1, sum(kalman.sizes)), self.u] if kalman else []
        memory, sizes = torch.cat(parts, 1), [part.shape[1] for part in parts]
        low, high = self.model.tensor(agent.bounds if agent else system.input_bounds)

        def estimate(memory: Tensor, row: Tensor, u: Tensor) -> dict[str, Tensor]:
            assert kalman
            memory, x, covariance = kalman(
                memory, row, u, lambda z, u: self._ahead(kalman.model, self._state(z), u).flat()
            )
            return {"x": x, "covariance": covariance, "memory_next": memory}

        def tick(memory: Tensor, x: Tensor, u: Tensor | None = None) -> dict[str, Tensor]:
            (started, *expected), state, belief = memory.split(sizes, 1), None, []
            if kalman and agent:
                last = torch.where(started != 0, expected[-1], torch.nan)
                belief = [estimate(expected[-2], x, last)["memory_next"]]
                state = agent.encoder.world.inner(self._state(kalman.belief(belief[0]).z))
                x = state.x
            states = [self._taken_in(m, started, z, x) for m, z in zip(followed, expected)]
            if u is None:
                assert agent
                state = state or (states[0] if remembers else self.model.initial(x))
                found = [1 + expected[len(followed)], expected[len(followed) + 1]] if adapts else []
                u = agent.policy(state, *found).clamp(low, high)
            if self.compensator:
                u, gain, load = self.compensator.corrected(states[-1], u)
                u = u.clamp(low, high)
            kept = [self._ahead(m, state, u).flat() for m, state in zip(followed, states)]
            kept += [gain - 1, load] if adapts else []
            kept = [torch.ones_like(started), *kept, *belief, *[u] * len(belief)]
            return {"action": u, "memory_next": torch.cat(kept, 1)}

        if agent:
            sources = agent.reader.sources or [(i,) for i in range(system.size)]

            def act(memory: Tensor, observation: Tensor) -> dict[str, Tensor]:
                unmeasured = (torch.full_like(memory[:, 0], torch.nan),)
                read = [observation[:, list(s)].unbind(1) if s else unmeasured for s in sources]
                x = [pair[1].atan2(pair[0]) if pair[1:] else pair[0] for pair in read]
                return tick(memory, torch.stack(x, 1))

            observation = self.x.new_ones(1, agent.reader.size)
            return {"act": traced(act, memory=memory, observation=observation)}
        if self.compensator:
            return {"compensate": traced(tick, memory=memory, x=self.x, u=self.u)}
        if kalman:
            return {"estimate": traced(estimate, memory=parts[-2], row=self.x, u=self.u)}
        return {}

    def _state(self, z: Tensor) -> State:
        return State.from_flat(z, self.model.system)

    def _ahead(self, model: Process, state: State, u: Tensor) -> State:
        return advanced(model, state, u, self.dt, self.parts)

    def _taken_in(self, model: Dynamics, started: Tensor, expected: Tensor, x: Tensor) -> State:
        """It starts afresh at the first call, and whenever its state has been lost."""
        state = model.observe(self._state(expected), x)
        is_sound = (started[:, 0] != 0) & state.flat().isfinite().all(1)
        return state.where(is_sound, model.initial(x))
