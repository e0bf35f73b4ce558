"""When a plant's inputs act, where the user has not said."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.scales import Scales
from physzoo.models.linear import arx
from physzoo.models.linear.signals import signals_of

FEWEST_ROWS = 100  # from which timing can be told


class Timing(NamedTuple):
    lead: float = 0  # the share of a step by which the inputs are taken ahead
    delays: tuple[float, ...] = ()  # in seconds, for the inputs that declare none

    @classmethod
    def of(cls, data: Trajectories, lead: float | None) -> "Timing":
        """Return what the data show. A `lead` that is given stands."""
        system, is_short = data.system, data.rows < FEWEST_ROWS or max(map(len, data.t)) < 20
        if system.domain is not None or not system.inputs or is_short:
            return cls(lead or 0)
        (scales := Scales(system).double()).measure(data)
        runs = data.acting()
        signals, step = signals_of(runs, scales), float(np.median(data.intervals))
        steps = [n * (c.delay is None) for n, c in zip(arx.delays(signals), system.inputs)]
        lead = arx.act_at_once(signals) if lead is None else lead
        return cls(lead, tuple(float(f"{n * step:.10g}") for n in steps) * any(steps))

    def applied(self, data: Trajectories) -> Trajectories:
        """Return the runs as a model steps through them, with the delays declared."""
        if self.delays:
            pairs = zip(data.system.inputs, self.delays)
            system = replace(data.system, inputs=[replace(c, delay=d or c.delay) for c, d in pairs])
            data = Trajectories(system, data.t, data.x, data.u, data.labels)
        return data.led(self.lead) if self.lead else data
