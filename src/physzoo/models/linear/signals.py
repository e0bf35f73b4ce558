"""Runs as the regressions take them."""

import math

import numpy as np

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.scales import Scales
from physzoo.errors import PhyszooError
from physzoo.models.linear.arx import Signals
from physzoo.numerics.matrices import array
from physzoo.system.channels import Angle

FEWEST_ROWS = 8  # in the longest run


def signals_of(
    data: Trajectories, scales: Scales, is_led: bool = False, columns: list[int] | None = None
) -> Signals:
    """Return the measured channels or these `columns`, and the inputs: scaled, on an even clock.

    Inputs that were `led` go back to their own rows.
    """
    center, spread, u_center, u_spread = map(
        array, (scales.center, scales.spread, scales.input_center, scales.input_spread)
    )
    step, angles = float(np.median(data.intervals)), data.system.indices(Angle)
    signals, measured = Signals([], []), columns or data.measured
    for t, x, u in data.filled():
        x = x - center
        x[:, angles] -= math.tau * np.round(x[0, angles] / math.tau)
        if np.abs(np.diff(t) / step - 1).max() > 0.25:
            even = np.arange(t[0], t[-1] + step / 2, step)
            x = np.stack([np.interp(even, t, column) for column in x.T], 1)
            u = u[np.searchsorted(t, even + step / 2) - 1]
        signals.y.append((x / spread)[int(is_led) :, measured])
        signals.u.append((u[: len(u) - is_led] - u_center) / u_spread)
    if max(map(len, signals.y)) < FEWEST_ROWS:
        raise PhyszooError(
            f"There is too little data for this model: it takes a run of {FEWEST_ROWS} rows."
        )
    return signals
