"""`Compensator`: cancels what a model misses, through the model's own input map.

    u = clip(u_policy - (Gᵀ W G + ε I)⁻¹ Gᵀ W d)        G = (dF/du) / h

d is PhyFilter's estimate. Below the filter's bandwidth the controller then meets the plant that it
was designed for. The part of d outside the range of G remains.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from physzoo.constraints.projected import unprojected
from physzoo.constraints.tracker import Tracker, array
from physzoo.dynamics.interface import Dynamics
from physzoo.dynamics.state import State
from physzoo.errors import PhyszooError
from physzoo.filtering.filtered import Filtered
from physzoo.filtering.phyfilter import positive
from physzoo.kernels.kernel import Eager, compiled

DELAY = 4  # calls: the default filter's mean delay. The loop bears as much unmodelled lag again.
PROBE = 0.02  # of an input's scale
DAMPING = 1e-4  # ε, as a share of the strongest input's effect, squared


class Compensator:
    """Call it once every `dt` with the measured state and the wanted action; apply the result.

    A `Filtered` model keeps its own filter, unless the options here replace it. `lag` is a delay
    that the model leaves out, such as an actuator's: it lowers the default bandwidth.
    """

    def __init__(
        self,
        model: Dynamics,
        dt: float,
        *,
        bandwidth: float | Sequence[float] | None = None,
        order: int | None = None,
        terms: int | None = None,
        channels: Sequence[str] | None = None,
        lag: float = 0.0,
    ) -> None:
        model = unprojected(model)
        plain = model if isinstance(model, Filtered) else Filtered(model, order=1)
        given = {"bandwidth": bandwidth, "order": order, "terms": terms, "channels": channels}
        options = plain.options | {name: v for name, v in given.items() if v is not None}
        if not 0 <= lag < np.inf:
            raise PhyszooError(f"lag must be a time of zero or more, not {lag!r}.")
        if options["bandwidth"] is None:
            options["bandwidth"] = options["order"] / max(DELAY * positive(dt, "dt"), 2 * lag)
        self.model = Filtered(plain.model, **options)
        self._tracker = Tracker(self.model, dt)
        rate = array(model.scales.rate)
        chosen = np.isin(np.arange(len(rate)), self.model.columns) & (rate > 0)
        self._weights = chosen / np.where(chosen, rate, 1.0)
        example = model.tensor(np.zeros((1, self._tracker.stepper.size)))
        is_small = model.system.domain is None
        self._read = compiled(self._estimate, example) if is_small else Eager(self._estimate, None)
        self.reset()

    def reset(self) -> None:
        """Forget the estimate, before a new episode."""
        self._tracker.expected = None
        self.correction = np.zeros(self._tracker.shape)

    def __call__(self, x: ArrayLike, u: ArrayLike) -> np.ndarray:
        tracker = self._tracker
        measured, action = tracker.checked(x, u)
        z = tracker.observe(measured)
        self.correction = array(self._read(self.model.tensor(z[None]))).reshape(tracker.shape)
        probes, nudges = tracker.probes(action, PROBE)
        reached = (tracker.physical(tracker.ahead(z, probes)) * self._weights).reshape(
            len(probes), -1
        )
        gains = (reached[1:] - reached[0]) / (nudges[:, None] * tracker.dt)
        normal = gains @ gains.T
        normal += (DAMPING * normal.max() + 1e-12) * np.eye(len(normal))
        change = np.linalg.solve(normal, gains @ (self.correction * self._weights).ravel())
        if np.isfinite(change).all():
            # A saturated command keeps its excess: cancelling a helpful load must not weaken it.
            wanted = np.asarray(u, dtype=float).reshape(action.shape)
            action = tracker.clipped(wanted - change * tracker.input_scale)
        tracker.commit(z, action)
        return action

    def _estimate(self, z: torch.Tensor) -> torch.Tensor:
        return self.model.correction(State.from_flat(z, self.model.system)).flatten(1)
