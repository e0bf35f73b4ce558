"""The innovations form of a state-space model, on which `linear` and `nss` are built.

    ξ[k+1] = A ξ[k] + B u[k] + a + K e[k]        y[k] = C ξ[k] + D u[k] + c + e[k]

e is what a measured row holds beyond its prediction, and zero in a free run. K is the Kalman gain,
so the model holds its own noise model and its own observer. D is there only with `lead`.
Ljung, "System Identification: Theory for the User" (1999).
"""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.state import State
from physzoo.models.interface import Dynamics, Learner
from physzoo.models.layers import refuse_domain, whole_number
from physzoo.models.linear.signals import signals_of
from physzoo.models.linear.subspace import Realisation, Subspace
from physzoo.numerics.matrices import array, nearest_stable, pulled_inside
from physzoo.system.channels import Velocity
from physzoo.system.system import System

MAX_ORDER, MOST_ESTIMATED = 200, 20
SETTLED = 1e-3  # of the observer's first error


class InnovationsForm(Dynamics):
    """`order` is the size of ξ. With `stable`, the poles of A are held inside the unit circle.

    `hidden` holds ξ; and with `lead` the row's own inputs, which act on the next step as well.
    """

    steps_outputs = True
    is_nonlinear: ClassVar[bool] = False
    pace: Tensor  # (order,) the usual change of ξ in one step, which is of unit variance
    strengths: Tensor  # (order,) how much each entry of ξ tells of the outputs, at most 1
    surprise: Tensor  # (channels,) one over the deviation of e in spreads; 0 if never measured
    guess: Tensor  # (channels + 1, order): ξ from one row

    def __init__(self, system: System, order: int | None, stable: bool, **options: Any) -> None:
        order = whole_number(system.size if order is None else order, "order", 1, MAX_ORDER)
        super().__init__(system, order=order, stable=bool(stable), **options)
        refuse_domain(system, self.family)
        self.order, seen = order, order + len(system.inputs) + 1
        self.change = nn.Parameter(-0.1 * torch.eye(order, seen))  # (A - 1, B, a) over `pace`
        self.output = nn.Parameter(torch.eye(system.size, order).contiguous())
        self.direct = nn.Parameter(torch.zeros(system.size, len(system.inputs) + 1))  # (D, c)
        self.gain = nn.Parameter(torch.zeros(order, system.size))
        for name, size in (("pace", order), ("strengths", order), ("surprise", system.size)):
            self.register_buffer(name, torch.ones(size))
        self.register_buffer("guess", torch.eye(system.size + 1, order))

    def nonlinear_change(self, state: Tensor, inputs: Tensor) -> Tensor | float:
        """What a family adds to the change of ξ, in units of `pace`."""
        return 0.0

    def nonlinear_output(self, state: Tensor, inputs: Tensor) -> Tensor | float:
        """What a family adds to y, in spreads."""
        return 0.0

    def shuffle(self) -> None:
        """Draw the random weights of the nonlinear part anew."""

    @property
    def core(self) -> list[nn.Parameter]:
        """The linear weights. They come first among the parameters."""
        return [self.change, self.output, self.direct, self.gain]

    @property
    def has_feedthrough(self) -> bool:
        return self.facts.get("lead") == 1

    @property
    def memory(self) -> int:
        return 2 * self.order + 4

    @property
    def latent_states(self) -> int:
        """A large model's state is left to its own observer."""
        return self.order * (self.order + self.system.size <= MOST_ESTIMATED)

    @property
    def settling(self) -> float:
        radius = np.abs(np.linalg.eigvals(np.nan_to_num(array(self.matrices()[1])))).max()
        return self.order + np.log(SETTLED) / np.log(max(radius, 1e-9)) if radius < 1 else np.inf

    @property
    def lag(self) -> int:
        return int(self.has_feedthrough)

    def initial(self, x: Tensor) -> State:
        x = self.geometry.aligned(super().initial(x).x, self.scales.center)
        scaled = self.geometry.difference(x, self.scales.center) / self.scales.spread
        inputs = x.new_zeros(len(x), len(self.system.inputs) * self.has_feedthrough)
        return State(x, torch.cat([scaled @ self.guess[:-1] + self.guess[-1], inputs], 1))

    def with_held_inputs(self, state: State, u: Tensor) -> State:
        if not self.has_feedthrough:
            return state
        return State(state.x, torch.cat([state.hidden[:, : self.order], self.scales.inputs(u)], 1))

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        now, given = state.hidden[:, : self.order], self.scales.inputs(u)
        acting = state.hidden[:, self.order :] if self.has_feedthrough else given
        innovation = -self.scales.error(self._row(now, acting), state.x) * self.surprise
        change = torch.cat([now, acting, torch.ones_like(now[:, :1])], 1) @ self.change.T
        change = self.pace * (change + self.nonlinear_change(now, acting))
        share = dt[:, None] / self.facts.get("step", 1.0)
        bend = self.pace * (change @ self.change[:, : self.order].T)
        later = now + share * change + share * (share - 1) / 2 * bend  # Newton's series of A^share
        later = later + self.pace * (innovation @ self.gain.T)
        hidden = torch.cat([later, given], 1) if self.has_feedthrough else later
        return State(self._row(later, given), hidden)

    def matrices(self) -> tuple[Tensor, Tensor]:
        """Return A, and A - K C, by which the observer's errors fade."""
        a = torch.eye(self.order).to(self.pace) + self.pace[:, None] * self.change[:, : self.order]
        return a, a - self.pace[:, None] * (self.gain * self.surprise) @ self.output

    def learner(self) -> Learner:
        return "prediction-error"

    @torch.no_grad()
    def adapt(self, data: Trajectories, subspace: Subspace | None = None) -> None:
        """Start from a subspace regression, which models of several orders may share."""
        super().adapt(data)
        lead = self.has_feedthrough
        subspace = subspace or Subspace(signals_of(data, self.scales, lead), lead, self.order)
        measured = np.flatnonzero(data.measured).tolist()
        found = subspace.realised(self.order)
        self.pace.copy_(self.tensor(found.pace.clip(min=1e-3)))
        self.strengths.copy_(self.tensor(found.strengths))
        self.surprise.zero_()[measured] = self.tensor(1 / found.innovations.std(0).clip(min=1e-6))
        causes = np.c_[found.y, np.ones(len(found.y))]
        guess = np.linalg.lstsq(causes, found.states, 1e-4)[0]
        self.guess.zero_()[[*measured, -1]] = self.tensor(guess)
        self.take(found)
        self.trust()

    @torch.no_grad()
    def take(self, found: Realisation) -> None:
        """Set the linear weights. An unmeasured velocity is the rate of its coordinate."""
        measured, pace = self.surprise > 0, self.pace[:, None]
        self.change.copy_(self.tensor(found.step - np.eye(*found.step.shape)) / pace)
        for weights in (self.output, self.direct, self.gain):
            weights.zero_()
        parts = self.tensor(found.output).tensor_split([self.order], 1)
        self.output[measured], self.direct[measured] = parts
        self.gain[:, measured] = self.tensor(found.gain) / self.surprise[measured] / pace
        self.stabilise()
        self.stabilise_observer()
        for coordinate, velocity in zip(*self.system.pairs(Velocity)):
            if not measured[velocity]:
                rate = self.output[coordinate] @ (self.pace[:, None] * self.change)
                rate *= self.scales.spread[coordinate] / self.scales.spread[velocity]
                self.output[velocity] = rate[: self.order] / self.facts["step"]

    @torch.no_grad()
    def stabilise(self) -> None:
        """Move the poles inside the unit circle, if they must lie there."""
        if self.options["stable"]:
            a = array(self.matrices()[0])
            change = self.tensor(nearest_stable(a, array(self.pace)) - a)
            self.change[:, : self.order] += change / self.pace[:, None]

    @torch.no_grad()
    def stabilise_observer(self) -> None:
        """Take the stable gain that gives the noise the same spectrum."""
        from scipy.linalg import solve_discrete_are

        observer, c = array(self.matrices()[1]), array(self.output * self.surprise[:, None])
        if pulled_inside(observer) is observer:
            return
        unit = np.eye(len(c))
        try:
            doubt = solve_discrete_are(observer.T, c.T, 1e-9 * np.eye(len(observer)), unit)
        except (np.linalg.LinAlgError, ValueError):  # no gain makes it stable
            self.gain.zero_()
        else:
            more = observer @ doubt @ c.T @ np.linalg.inv(c @ doubt @ c.T + unit)
            self.gain.add_(self.tensor(more) / self.pace[:, None])

    def trust(self, deviations: Tensor | float = torch.inf) -> None:
        """Tell the estimator that rows are exact, and miss their predictions by so many spreads.

        A slow observer's errors hold its start too, so those of the regression are the limit.
        """
        errors = array(torch.where(self.surprise > 0, (1 / self.surprise).clamp(max=deviations), 0))
        errors = np.nan_to_num(errors, nan=1).clip(min=1e-7)
        self.facts["error"] = (errors * array(self.scales.spread)).tolist()
        a, gain = array(self.matrices()[0]), array(self.pace[:, None] * self.gain * self.surprise)
        # K = A L, where L is the filter's gain. A mode that fades at once shows none of it in K.
        kept = np.diag(array(self.output) @ np.linalg.pinv(np.nan_to_num(a), 0.1) @ gain)
        self.facts["estimation"] = {
            "kept": np.where((array(self.surprise) > 0) & (kept < 1), kept.clip(0), 1).tolist(),
            "noise": (errors / 100).tolist(),
            "drift": errors.tolist() + [0.0] * self.latent_states,
            "always": False,
            "tuned": False,
            "fitted": True,
            "cost": 1.0,
        }

    def _row(self, state: Tensor, inputs: Tensor) -> Tensor:
        scaled = state @ self.output.T + self.direct[:, -1] + self.nonlinear_output(state, inputs)
        if self.has_feedthrough:
            scaled = scaled + inputs @ self.direct[:, :-1].T
        return self.geometry.normalised(self.scales.center + self.scales.spread * scaled)
