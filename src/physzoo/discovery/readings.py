"""The ways in which rows may have come about: inputs held, smooth or late; a flow or a map."""

from typing import Any, NamedTuple

import numpy as np

from physzoo.data.trajectories import Trajectories
from physzoo.errors import PhyszooError
from physzoo.fitting.learning import timing_notes
from physzoo.models.contenders import is_coarse, is_even
from physzoo.models.delayed import Delayed
from physzoo.models.fit_options import FitOptions
from physzoo.models.linear.timing import Timing


class Reading(NamedTuple):
    timing: Timing
    is_map: bool
    logged: Trajectories  # with the delays declared, and the inputs led
    data: Trajectories  # with the inputs as they acted

    @property
    def runs(self) -> Trajectories:
        """The data to search. A map's clock counts its steps."""
        data, step = self.data, np.median(self.data.intervals)
        if not self.is_map:
            return data
        t = [np.r_[0, np.cumsum(np.round(np.diff(t) / step).clip(min=1))] for t in data.t]
        return Trajectories(data.system, t, data.x, data.u, data.labels).split_at_gaps(1.5)

    @property
    def notes(self) -> list[str]:
        return [
            note.message for note in timing_notes(self.timing, FitOptions(), self.logged, False)
        ]

    def wrapped(self, model: Any) -> Any:
        """Return the model of the logs, given that of `data`."""
        if self.timing.lead:
            model.facts["lead"] = self.timing.lead
        return Delayed.around(model, self.logged) if self.timing.delays else model


def readings(data: Trajectories, discrete: bool | None) -> list[Reading]:
    """The plainest comes first. All keep the same rows, so that they can be compared."""
    if discrete and not (is_even(data) and data.measured.all()):
        raise PhyszooError("A map needs rows at even steps, with every channel measured.")
    has_rates = data.system.bodies or not data.measured.all()
    may_map = discrete is None and not has_rates and is_even(data) and is_coarse(data)
    late = Timing.of(data, 0).delays
    timings = [Timing(lead, delays) for delays in dict.fromkeys([(), late]) for lead in (0, 0.5)]
    found = []
    for is_map in (False, True) if may_map else (bool(discrete),):
        for timing in timings:
            if not timing.lead or (data.has_smooth_inputs and not is_map):
                logged = timing.applied(data)
                acting = logged.delayed(logged.system.delays, max(late)) if late else logged
                found.append(Reading(timing, is_map, logged, acting))
    return found
