"""What a safety filter knows of channels that are not measured, and when it knows too little."""

import numpy as np

from physzoo.control.observer import Observer
from physzoo.numerics.matrices import array
from physzoo.system.channels import Momentum, Velocity

# In radians of the model's fastest typical motion: for how long its prediction stands in for a
# measurement, and over how long a velocity is averaged from its coordinate.
PATIENCE, SMOOTHING = 0.5, 0.1
FEWEST_MISSED = 3  # calls that may always be missed


class Sensors:
    """Takes in measurements, with NaN where there is none, and ages what they leave out.

    A velocity or momentum follows from its coordinate. Any other channel is needed if a barrier
    has `read` it, or if it was ever measured, here or in the model's data. The rest is hidden.
    """

    def __init__(self, observer: Observer, frequency: float, read: np.ndarray) -> None:
        system, scales = observer.model.system, observer.model.scales
        self._observer = observer
        self._q, self._v = system.pairs(Velocity, Momentum)
        masses = array(scales.spread)[self._v] / array(scales.rate)[self._q].clip(1e-300)
        self._masses = np.where(np.isin(self._v, system.indices(Velocity)), 1.0, masses)
        self._patience = max(FEWEST_MISSED, PATIENCE / (frequency * observer.dt))
        self._smoothing = SMOOTHING / (frequency * observer.dt)
        lows = observer.model.facts.get("range", [[0] * system.size])[0][: system.size]
        was_logged = np.array([low is not None for low in lows])
        self._needed = np.broadcast_to(read | was_logged, observer.shape).copy()
        self.reset()

    def reset(self) -> None:
        self._observer.expected = None
        self._ages, self._calls = np.full(self._observer.shape, np.inf), 0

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
        observer, q, v = self._observer, self._q, self._v
        x, z = observer.physical(measured), observer.observe(measured)
        is_measured, ages = ~np.isnan(x), self._ages + 1
        surprise = np.full(x.shape, np.nan)
        if observer.expected is not None:
            surprise = x - observer.physical(observer.expected)
            turns = np.round(surprise / (2 * np.pi)) * array(observer.model.geometry.is_angle)
            surprise -= 2 * np.pi * turns
        if not (is_measured.all() or observer.model.memory):
            span = np.maximum(ages[..., q], min(self._calls, self._smoothing)) * observer.dt
            change = np.nan_to_num(self._masses * surprise[..., q] / span) * ~is_measured[..., v]
            observer.physical(z)[..., v] += change
            surprise[..., v] = np.where(change != 0, change, surprise[..., v])
        self._needed |= is_measured
        self._ages, self._calls = np.where(is_measured, 0, ages), self._calls + 1
        return z, surprise
