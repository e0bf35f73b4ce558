"""A memory for any family: its next error follows from its last ones, and from the last inputs.

    x[k+1] = f(x[k], u[k]) + e[k]        e[k] = Σ A_i e[k-i] + Σ B_i u[k-i] + linear terms

This ARX model takes up what the state does not hold: gusts, flexible parts, and the filters of
sensors. A free body's errors are taken in its own frame. The correction fades out over a long free
run, which then goes on as the family's own. Held-out free runs choose the number of lags. With any,
the model is discrete, and keeps the family's guarantees only once the correction has faded.
"""

import numpy as np
import torch
from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.data.windows import Windows
from physzoo.dynamics.state import State
from physzoo.dynamics.stepper import Stepper
from physzoo.estimation.forecasts import Forecasts, pace, spread_origins
from physzoo.models.adapter import Adapter
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics, Learner, discrete_steps, is_even
from physzoo.numerics.matrices import array, placed, ridge
from physzoo.system.channels import AngularVelocity, Velocity
from physzoo.system.geometry import rotated
from physzoo.system.system import System

LAGS = (2, 6, 16)  # which are tried, beside none
MOST_ROWS, ROWS_PER_WEIGHT = 20_000, 8
PHASE = 4.0  # radians of the fastest typical motion, in the free runs that choose the lags
GAIN = 0.9  # a memory must cut their error to this share
LARGEST = 20.0  # times the usual error, which no correction exceeds


class Remembering(Adapter):
    """After the model's own, `hidden` holds the errors and then the inputs, the newest first; and
    last the trust in the correction. A measurement sets that to 2, and it falls by 1 over a free
    run as long as those that chose the lags."""

    weights: Tensor
    sizes: Tensor  # of the errors

    def __init__(self, model: Dynamics, system: System, memory: bool = True) -> None:
        super().__init__(model, system, memory=memory)
        self.columns, self.rates = model.geometry.tangent, system.indices(Velocity, AngularVelocity)
        size = len(self.columns)
        self.register_buffer("sizes", torch.ones(size))
        self.register_buffer("weights", torch.zeros(self._causes(max(LAGS)), size))
        # The columns that are vectors of the world, to be turned into the frame of a lone body.
        vectors = list(system.pairs(Velocity))
        self.vectors = vectors if len(system.bodies) == 1 and len(vectors[0]) == 3 else []

    @property
    def lags(self) -> int:
        return int(self.facts.get("lags", 0))

    @property
    def memory(self) -> int:
        return max(self.model.memory, 2 * self.lags)

    @property
    def settling(self) -> float:
        return self.lags or self.model.settling

    def energy(self, x: Tensor) -> Tensor | None:
        return None if self.lags else self.model.energy(x)

    def inner(self, state: State) -> State:
        return self._split(state)[0]

    def initial(self, x: Tensor) -> State:
        inner = self.model.initial(x)
        return State(inner.x, torch.cat([inner.hidden, x.new_zeros(len(x), self._kept)], 1))

    def with_held_inputs(self, state: State, u: Tensor) -> State:
        inner, errors, _, trust = self._split(state)
        inputs = self.scales.inputs(u).repeat(1, 2 * self.lags)
        return _joined(self.model.with_held_inputs(inner, u), errors, inputs, trust)

    def observe(self, state: State, x: Tensor) -> State:
        inner, errors, inputs, trust = self._split(state)
        seen, size = self.model.observe(inner, x), len(self.columns) * bool(self.lags)
        newest = (
            _faded(errors[:, :size], trust) + (self._change(seen.x, state.x) / self.sizes)[:, :size]
        )
        is_blank = x.isnan().all(1, keepdim=True)
        newest, trust = (
            torch.where(is_blank, errors[:, :size], newest),
            torch.where(is_blank, trust, 2),
        )
        return _joined(seen, newest, errors[:, size:], inputs, trust)

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        if not self.lags:
            return self.model.advance(state, u, dt, generator)
        inner, errors, inputs, trust = self._split(state)
        for _ in range(self.facts["parts"]):
            inner = self.model.advance(inner, u, dt / self.facts["parts"], generator)
        causes = torch.cat([self._present(state.x, inner.x, u), errors, inputs], 1)
        error = (causes @ self.weights[: causes.shape[1]]).clamp(-LARGEST, LARGEST)
        trust = (trust - 1 / self.facts["horizon"]).clamp(min=0)
        change = placed(0 * inner.x, self.columns, _faded(error, trust) * self.sizes)
        change = self._turned(change, inner.x, False)
        return _joined(
            State(self.geometry.plus(inner.x, change), inner.hidden),
            torch.cat([error, errors], 1)[:, : errors.shape[1]],
            torch.cat([self.scales.inputs(u), inputs], 1)[:, : inputs.shape[1]],
            trust,
        )

    def settle(self, data: Trajectories) -> None:
        """The model has settled in its own fit."""

    def learner(self) -> Learner:
        return self._learn

    def _learn(self, data: Trajectories, fitting: FitOptions) -> None:
        assert fitting.learn is not None
        chosen, facts = self.lags, self.facts
        if chosen:
            facts.update(lags=0, longest_step=facts["step"] / facts["parts"])
            del facts["step_range"]
        fitting.learn(self.model, data, fitting)
        if not (is_even(data) and np.isfinite(np.concatenate(data.x)).mean() > 0.9):
            return
        facts["horizon"] = int(np.clip(PHASE / pace(self), 8, 200))
        with torch.no_grad():
            regression = _StepErrors(self, data)
            if fitting.held_out is not None:
                chosen = self._best_lags(regression, fitting.held_out)
            self._take(regression, chosen)

    def _best_lags(self, regression: "_StepErrors", held: Trajectories) -> int:
        steps, scores = self.facts["horizon"], {}
        origins = spread_origins(held, 64, 4 * max(LAGS), steps)
        for lags in (0, *LAGS):
            if regression.rows < ROWS_PER_WEIGHT * self._causes(lags):
                break
            self._take(regression, lags)
            error = Forecasts(self, held, origins, 4 * max(LAGS), steps).score(Stepper(self))
            scores[lags] = error if lags else GAIN * error
        return min(scores, key=scores.__getitem__, default=0)

    def _take(self, regression: "_StepErrors", lags: int) -> None:
        self.facts.pop("step_range", None)
        self.facts.update(lags=lags, longest_step=regression.longest_step, parts=regression.parts)
        if lags:
            self.weights[: self._causes(lags)] = self.tensor(regression.weights(lags))
            discrete_steps(self, regression.data)

    def _causes(self, lags: int) -> int:
        size, inputs = len(self.columns), len(self.system.inputs)
        return 1 + size + len(self.rates) + inputs + lags * (size + 2 * inputs)

    @property
    def _kept(self) -> int:
        return self._causes(self.lags) - self._causes(0) + bool(self.lags)

    def _present(self, x: Tensor, predicted: Tensor, u: Tensor) -> Tensor:
        """A constant, the family's step, the velocities and the inputs."""
        speeds = self._turned(x, x, True)[:, self.rates] / self.scales.spread[self.rates]
        step = self._change(predicted, x) / self.scales.spread[self.columns]
        return torch.cat([torch.ones_like(x[:, :1]), step, speeds, self.scales.inputs(u)], 1)

    def _change(self, after: Tensor, before: Tensor) -> Tensor:
        return self._turned(self.geometry.minus(after, before), before, True)[:, self.columns]

    def _turned(self, values: Tensor, x: Tensor, into_body: bool) -> Tensor:
        for columns in self.vectors:
            turn = x[:, self.system.bodies[0][0] :][:, :4]
            values = placed(values, columns, rotated(turn, values[:, columns], into_body))
        return values

    def _split(self, state: State) -> tuple[State, Tensor, Tensor, Tensor]:
        sizes = [
            self.lags * len(self.columns),
            2 * self.lags * len(self.system.inputs),
            bool(self.lags),
        ]
        own, errors, inputs, trust = state.hidden.split(
            [state.hidden.shape[1] - self._kept, *map(int, sizes)], 1
        )
        return State(state.x, own), errors, inputs, trust


def _faded(error: Tensor, trust: Tensor) -> Tensor:
    """Only what is applied fades: a recursion whose weights were scaled could turn unstable."""
    return error * trust.clamp(max=1)


def _joined(inner: State, *own: Tensor) -> State:
    return State(inner.x, torch.cat([inner.hidden, *own], 1))


class _StepErrors:
    """The family's one-step errors along the runs, each of which its own `observe` follows."""

    def __init__(self, wrapper: Remembering, data: Trajectories) -> None:
        model, windows = wrapper.model, Windows(data.filled())
        self.data, self.longest_step = data, model.facts["longest_step"]
        self.parts = int(model.substeps(model.tensor(np.float64(model.facts["step"]))))
        steps = min(max(map(len, data.t)) - 1, 1000)
        starts = windows.starts(steps)
        starts = starts[:: len(starts) * steps // MOST_ROWS + 1 if data.rows > MOST_ROWS else 1]
        x, u, dt, first = windows.cut(starts, steps).to(wrapper.sizes)
        stepper, z = Stepper(model), model.with_held_inputs(model.initial(first), u[:, 0]).flat()
        z = torch.cat([z[:, None], stepper.rollout(z, u, dt, x[:, 1:])], 1)
        rows = (part.flatten(0, 1)[:, None] for part in (u, dt))
        size = model.system.size
        predicted = stepper.rollout(z[:, :-1].flatten(0, 1), *rows)[:, 0, :size]
        before, after = (part[..., :size].flatten(0, 1) for part in (z[:, :-1], z[:, 1:]))
        errors = wrapper._change(after, predicted).nan_to_num(0, 0, 0)
        wrapper.sizes.copy_(errors.square().mean(0).sqrt().clamp(min=1e-12))
        self.errors, self.inputs = (
            array(errors / wrapper.sizes),
            array(model.scales.inputs(u.flatten(0, 1))),
        )
        self.present = array(
            wrapper._present(before, predicted, u.flatten(0, 1)).nan_to_num(0, 0, 0)
        )
        is_usable = (dt > 0) & (torch.arange(dt.shape[1]).to(dt) >= 2 * max(LAGS))
        self.places = np.flatnonzero(array(is_usable))
        self.rows = len(self.places)

    def weights(self, lags: int) -> np.ndarray:
        earlier = self.places[:, None] - 1 - np.arange(2 * lags)
        parts = self.present[self.places, 1:], self.errors[earlier[:, :lags]], self.inputs[earlier]
        causes = np.hstack([part.reshape(self.rows, -1) for part in parts])
        effects, spread = self.errors[self.places], causes.std(0) + 1e-12
        slopes = ridge(causes / spread, effects) / spread[:, None]
        return np.vstack([effects.mean(0) - causes.mean(0) @ slopes, slopes])
