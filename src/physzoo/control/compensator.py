"""`Compensator`: cancels what a model misses, through the model's own input map.

    u = clip((u_policy - (Gᵀ W G + ε I)⁻¹ Gᵀ W d) / κ)        G = (dF/du) / h

κ is the inputs' gain, and d what that leaves of PhyFilter's estimate. Below the filter's bandwidth
the controller then meets the plant that it was designed for.
The part of d outside the range of G remains.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from physzoo.constraints.layers import layers, without
from physzoo.constraints.projected import unprojected
from physzoo.control.barriers import limits_of
from physzoo.control.input_gain import InputGainEstimator
from physzoo.control.observer import PROBE, Observer
from physzoo.dynamics.state import State
from physzoo.errors import PhyszooError
from physzoo.filtering.filtered import Filtered
from physzoo.filtering.phyfilter import positive
from physzoo.models.interface import Dynamics
from physzoo.numerics.jacobian import jacobian
from physzoo.numerics.matrices import array

DELAY = 4  # calls: the default filter's mean delay. The loop bears as much unmodelled lag again.
DAMPING = 1e-4  # ε, as a share of the strongest input's effect, squared


class Compensator:
    """Call it once every `dt` with the measured state and the wanted action; apply the result.

    A `Filtered` model keeps its own filter, unless the options here replace it. `lag` is a delay
    that the model leaves out, such as an actuator's: it lowers the default bandwidth. With
    neither a bandwidth nor a lag, it also follows the inputs' gain.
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
        plain = next(iter(layers(model, Filtered)), None) or Filtered(model, order=1)
        given = {"bandwidth": bandwidth, "order": order, "terms": terms, "channels": channels}
        options: dict[str, Any] = plain.options | {k: v for k, v in given.items() if v is not None}
        if not 0 <= lag < np.inf:
            raise PhyszooError(f"lag must be a time of zero or more, not {lag!r}.")
        kind = InputGainEstimator if options["bandwidth"] is None and not lag else Filtered
        if options["bandwidth"] is None:
            options["bandwidth"] = options["order"] / max(DELAY * positive(dt, "dt"), 2 * lag)
        # A filter that was left inside would take up the load, and this one would see none.
        self.model = kind(without(unprojected(model), Filtered), **options)
        self.model.bounds = model.tensor(limits_of(model))
        self._observer = observer = Observer(self.model, dt)
        self.dt = observer.dt
        rate = model.scales.rate
        chosen = self.model.direct.any(0) & (rate > 0)
        self._weights = chosen / torch.where(chosen, rate, 1.0)
        self._act = observer.kernel(self._acted, model.scales.input_center[None])
        self.reset()

    def reset(self) -> None:
        """Forget the estimate, before a new episode."""
        self._observer.expected = None
        self.correction = np.zeros(self._observer.shape)
        self.gain, self.load = np.ones(1), np.zeros(len(self._observer.low))

    def __call__(self, x: ArrayLike, u: ArrayLike) -> np.ndarray:
        observer = self._observer
        measured, wanted = observer.checked(x, u)
        z = observer.observe(measured)
        result = array(self._act(self.model.tensor(np.concatenate([z, wanted])[None])))[0]
        _, self.gain, self.load, correction = np.split(
            result, np.cumsum([len(wanted), 1, len(wanted)])
        )
        self.correction = correction.reshape(observer.shape)
        action = observer.clipped(result[: len(wanted)])
        observer.commit(z, action)
        return action

    def applied(self, u: ArrayLike) -> None:
        """Tell it that `u` acts in place of its last result, such as after a safety filter."""
        self._observer.replace_action(u)

    def corrected(self, state: State, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The actions to apply in place of `u` (batch, inputs), in a state of `self.model`; the
        inputs' gain (batch, 1); and the load, as inputs."""
        observer, (batch, count) = self._observer, u.shape
        low, high, scale = map(u.new_tensor, (observer.low, observer.high, observer.input_scale))
        held = u.clamp(low, high)
        nudges = torch.where(held + PROBE * scale > high, -PROBE * scale, PROBE * scale)
        # The estimate is a rate that is added in each part of a step, so G is taken over one part.
        h = observer.dt / observer.parts

        def rates(probes: Tensor) -> Tensor:
            copies = (p[:, None].expand(-1, count + 1, *p.shape[1:]).flatten(0, 1) for p in state)
            lengths = u.new_full((batch * (count + 1),), h)
            probes = probes.flatten(0, 1)  # which have acted for long, if they act late
            before = self.model.with_held_inputs(State(*copies), probes)
            after = Filtered.advance(self.model, before, probes, lengths)
            return (after.x * self._weights / h).reshape(batch, count + 1, -1)

        gains = (jacobian(rates, held, nudges[:, None])[1] * scale).mT
        normal = gains @ gains.mT
        ridge = DAMPING * normal.amax((1, 2), keepdim=True) + 1e-12
        gain, load = torch.ones_like(u[:, :1]), self.model.correction(state)
        if isinstance(self.model, InputGainEstimator):
            gain, load = self.model.gain_and_load(state)
        missed = (load * self._weights).reshape(batch, -1, 1)
        normal = normal + ridge * torch.eye(count).to(u)
        change = torch.linalg.solve_ex(normal, gains @ missed)[0][..., 0]
        # A saturated command keeps its excess: cancelling a helpful load must not weaken it.
        change = scale * change.nan_to_num(0.0, 0.0, 0.0)
        gain = gain.nan_to_num(1.0)
        return ((u - change) / gain).clamp(low, high), gain, change

    def _acted(self, state: State, u: Tensor) -> Tensor:
        return torch.cat([*self.corrected(state, u), self.model.correction(state).flatten(1)], 1)
