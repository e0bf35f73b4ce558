"""`linear`: a linear state-space model with its Kalman gain, as `innovations` defines it.

`fit` finds its order, delays and feedthrough. Its poles lie inside the unit circle unless the data
are decisive that one does not. It steps exactly by the step of its data and by multiples of that,
and to second order by any other.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from physzoo.dynamics.linearisation import Linearisation
from physzoo.models.linear.innovations import InnovationsForm
from physzoo.numerics.matrices import array
from physzoo.system.system import System


class Linear(InnovationsForm):
    family = "linear"

    def __init__(self, system: System, *, order: int | None = None, stable: bool = True) -> None:
        super().__init__(system, order, stable)

    @property
    def poles(self) -> np.ndarray:
        """Those of one step, the slowest first. A delay's are left out."""
        return self._undelayed().poles

    def state_space(self) -> Linearisation:
        """Return the matrices in the user's units, for offsets from the means of the data.

        Each step of an input's delay adds a state.
        """
        found = self._undelayed()
        for place, delay in enumerate(self.facts.get("delays", ())):
            steps = round(delay / found.dt, 6)
            for step in range(math.ceil(steps)):
                found = found.delayed(place, min(steps - step, 1))
        return found

    def step_response(self, steps: int) -> np.ndarray:
        """Return each channel's answer to a unit step in each input, (steps, channels, inputs)."""
        return self.state_space().step_response(steps)

    def frequency_response(self, frequencies: ArrayLike) -> np.ndarray:
        """Return the complex gains (frequencies, channels, inputs) at these frequencies in Hz."""
        return self.state_space().frequency_response(frequencies)

    def to_scipy(self) -> Any:
        return self.state_space().to_scipy()

    def to_control(self) -> Any:
        return self.state_space().to_control()

    def _undelayed(self) -> Linearisation:
        scales, spread = self.scales, array(self.scales.spread)[:, None]
        b, drift = np.hsplit(array(self.pace[:, None] * self.change[:, self.order :]), [-1])
        units, c = array(scales.input_spread), spread * array(self.output)
        d = spread * array(self.direct[:, :-1]) / units * self.has_feedthrough
        a, step = array(self.matrices()[0]), self.facts.get("step", 1.0)
        return Linearisation(a, b / units, c, drift[:, 0], step, d)
