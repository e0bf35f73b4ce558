"""What a safety filter knows of channels that are not measured, and when it knows too little."""

import numpy as np

from physzoo.control.observer import Observer
from physzoo.estimation.estimator import Estimator
from physzoo.numerics.matrices import array
from physzoo.system.channels import Momentum, Velocity

PATIENCE = 0.5  # radians of the fastest typical motion, for which a prediction stands in for a row
FEWEST_MISSED = 3  # calls that may always be missed


class Sensors:
    """Takes in measurements, with NaN where there is none, and ages what they leave out.

    A velocity or momentum follows from its coordinate. Any other channel is needed if a barrier
    has `read` it, or if it was ever measured, here or in the model's data. The rest is hidden.
    """

    def __init__(self, observer: Observer, frequency: float, read: np.ndarray) -> None:
        system = observer.model.system
        self._observer = observer
        self._q, self._v = system.pairs(Velocity, Momentum)
        self._estimator = Estimator(observer.model, observer.dt, exact=True)
        self._patience = max(FEWEST_MISSED, PATIENCE / (frequency * observer.dt))
        was_logged = observer.model.logged_channels
        self._needed = np.broadcast_to(read | was_logged, observer.shape).copy()
        self._has_sensor = np.broadcast_to(
            was_logged & ("range" in observer.model.facts), observer.shape
        ).copy()
        self.reset()

    def reset(self) -> None:
        self._observer.expected = None
        self._ages = np.full(self._observer.shape, np.inf)
        self._estimator.reset()

    @property
    def missed(self) -> np.ndarray:
        """For each channel, the calls since it was last known, at its worst site."""
        ages = self._ages.copy()
        ages[..., self._v] = np.minimum(ages[..., self._v], ages[..., self._q])
        return np.where(self._needed, ages, 0).reshape(-1, ages.shape[-1]).max(0)

    @property
    def dead(self) -> np.ndarray:
        """Whether each channel has gone unknown for too long, (channels,)."""
        return self.missed > self._patience

    def observe(self, measured: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The flat state; and how far it lies from the expected `x`, NaN where that is unknown."""
        observer, model, estimator = self._observer, self._observer.model, self._estimator
        x, expected = observer.physical(measured), observer.expected
        is_measured, is_filtered = ~np.isnan(x), estimator.filter and np.isnan(x).any()
        if is_filtered:
            before, u = (
                observer.committed if expected is not None else (None, observer.low * np.nan)
            )
            if estimator.z is None and before is not None:
                estimator.z = model.tensor(before[None])
            z = array(estimator.update(model.tensor(x[None]), model.tensor(u[None])).flat())[0]
        else:
            z = observer.observe(measured)
            estimator.reset()
        surprise = np.full(x.shape, np.nan)
        if expected is not None:
            is_corrected = ~is_measured & bool(is_filtered and is_measured.any())
            rows = np.where(is_corrected, observer.physical(z), x), observer.physical(expected)
            surprise = array(model.geometry.difference(*map(model.tensor, rows)))
        self._has_sensor |= is_measured
        if estimator.filter and is_filtered and is_measured[model.derived].any():
            # Outputs tell of the channels that they read, and of those with no sensor to lose.
            chart = estimator.filter.chart
            live = [chart.rows.index(column) for column in model.derived if is_measured[column]]
            read = array(chart.sensitivity(model.tensor(z)))[live].any(0)
            is_measured[np.array(chart.entries)[read]] = True
            is_measured |= ~self._has_sensor & (np.arange(len(x)) < model.derived[0])
        self._ages = np.where(is_measured, 0, self._ages + 1)
        self._needed |= is_measured
        return z, surprise
