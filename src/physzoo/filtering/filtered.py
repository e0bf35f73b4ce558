"""`Filtered`: a model with PhyFilter around it, and the ways to tune that on recorded runs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from physzoo.data.trajectories import Trajectories
from physzoo.filtering import records, tuning
from physzoo.filtering.layer import FilterLayer
from physzoo.fitting.fit import fit
from physzoo.models.interface import Dynamics


class Filtered(FilterLayer):
    """`channels` names the filtered columns: by default all but those that are kinematics.

    `bandwidth` is one number or one for each of them, and gives the linear filter. Without it, an
    estimate that noise could explain is not applied. `fade` is the time in which the correction
    fades during a free run; None holds it, which suits a constant load.
    """

    def corrections(self, data: Trajectories) -> list[np.ndarray]:
        """For each run, the estimate at each row, (T, *sites, channels), from the rows so far."""
        return records.corrections(self, data)

    def tuned(
        self,
        data: Trajectories,
        labels: Sequence[ArrayLike] | None = None,
        *,
        horizon: int = 50,
        max_bandwidth: float | None = None,
        seed: int = 0,
    ) -> "Filtered":
        """The same model with each channel's bandwidth, and the fade, tuned on `data`.

        `labels` holds for each run the true missed rate, shaped as its `x`. The fade is chosen
        for free runs of `horizon` steps.
        """
        residuals, dt = records.residuals(self, data), [np.diff(t) for t in data.t]
        targets = None if labels is None else records.labelled(self, data, labels)
        start = self.filter
        if np.size(start.bandwidth) == 1:
            start = replace(start, bandwidth=np.full(len(self.columns), start.bandwidth))
        best = tuning.tune(start, residuals, dt, targets, max_bandwidth=max_bandwidth, seed=seed)
        fade = tuning.best_fade(best, residuals, dt, horizon)
        return self.around(self.model, bandwidth=best.bandwidth, fade=fade)

    def absorbed(self, data: Trajectories, *, rounds: int = 2, seed: int = 0) -> "Filtered":
        """The same filter around a copy of the model that has learned what it finds in `data`."""
        result = self
        for _ in range(rounds):
            result = self.around(fit(result.model, records.corrected_runs(result, data), seed=seed))
        return result

    def around(self, model: Dynamics, **changes: Any) -> "Filtered":
        return Filtered(model, **(self.options | changes))
