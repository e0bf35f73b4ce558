"""The learner for small models: single steps first, then longer and longer simulated windows.

Short windows have one minimum, and long ones make free runs right. After every few iterations the
model runs freely on the held-out data, and the weights that did best there are kept.
"""

import os
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from physzoo.data.trajectories import Trajectories, guesses
from physzoo.data.windows import Batch, Windows
from physzoo.dynamics.effort import Effort
from physzoo.dynamics.interface import Dynamics
from physzoo.dynamics.stepper import Stepper
from physzoo.fitting.forecasts import Forecasts, pace, spread_origins
from physzoo.fitting.levels import tuned_levels
from physzoo.fitting.scores import standard_forecasts
from physzoo.fitting.shooting import Shooting, merged_steps
from physzoo.kernels.kernel import trainable

# (points in a window, points in all, iterations); a point is a row, or the mean of several
STAGES = (
    (1, 2000, 60),
    (8, 2000, 20),
    (32, 4000, 20),
    (128, 8000, 16),
    (512, 12000, 12),
    (2048, 12000, 8),
)
MAX_ROWS = 80_000  # simulated in a stage
CHECK_EVERY = 4  # iterations
WORSE = 1.1  # a held-out error this much over the best is more than chance
EXACT = 1e-4  # of the spread: held-out free runs this close need no longer windows
DEBUG = os.environ.get("DEBUG")


def fit_second_order(model: Dynamics, data: Trajectories, effort: Effort) -> None:
    if not trainable(model):
        return
    with torch.no_grad():
        fitter = _Fitter(model, data if effort.quick else data.split_at_gaps(), effort)
        if effort.quick:
            fitter.quickly()
        elif effort.final:
            fitter.finish()
        else:
            fitter.thoroughly()


class _Fitter:
    def __init__(self, model: Dynamics, data: Trajectories, effort: Effort) -> None:
        self.model, self.data, self.effort = model, data, effort
        self.stepper, self.random = Stepper(model, tuned=True), np.random.default_rng(effort.seed)
        with torch.enable_grad():
            self.terms = [penalty.bind(model, data) for penalty in effort.penalties]
        self.anchor = self.weights * (
            effort.warm and not model.facts.get("from_zero", not effort.warm)
            if effort.final
            else effort.warm
        )
        guess = guesses(data.system, list(data), smooth=not effort.quick)
        self.windows = Windows(data, guess)
        self.is_latent = bool(model.memory or np.isnan(self.windows.guess).any())
        self.fitted: tuple[np.ndarray, Tensor] | None = None

    @property
    def weights(self) -> Tensor:
        return parameters_to_vector(trainable(self.model)).detach()

    def quickly(self) -> None:
        steps, points = (16, 4000) if self.is_latent else (1, 2000)
        shooting = self.shooting(steps, points, 1)
        with self.effort.bar(25) as bar:
            shooting.solve(25, 2e-2, bar.update)
        self.record(shooting)

    def finish(self) -> None:
        """A few iterations on the windows that served best."""
        window, stride = self.model.facts.get("window", (1, 1))
        shooting = self.shooting(window, 1.25 * self.points(window), stride)
        shooting.solve(8, 3e-3)

    def thoroughly(self) -> None:
        model, longest = self.model, max(map(len, self.data.t)) - 1
        judge = _Judge(self.stepper, self.effort.held_out or self.data)
        best, kept = np.inf, self.snapshot()
        if self.effort.warm:
            judge.tune()
            best = judge()
        model.facts["from_zero"] = not self.effort.warm
        stages = [stage for stage in STAGES if stage[0] > 1 or not self.is_latent]
        with self.effort.bar(sum(stage[2] for stage in stages)) as bar:
            failures = 0
            for window, _, iterations in stages:
                stride = self.stride() if window > 1 else 1
                shooting = self.shooting(window, self.points(window), stride)
                before = best
                stalled, lowest, strikes, done = 0, np.inf, 0, 0
                steps = islice(shooting.iterate(), iterations)
                while True:
                    gain = next(steps, None)
                    done += 1
                    bar.update()
                    stalled = stalled + 1 if gain is None or gain < 3e-3 else 0
                    ended = gain is None or stalled == 2
                    if not ended and (
                        done % (CHECK_EVERY * (3 if window == 1 else 1)) or done == iterations
                    ):
                        continue
                    if (ended and window <= 8) or not judge.settings:
                        judge.tune()
                    score = judge()
                    if DEBUG:
                        import time

                        print(
                            f"w{window} s{stride} it{done} score {score:.5f} err {shooting.error.numpy().round(5)} damp {shooting.damping:.0e} t={time.process_time():.1f}",
                            flush=True,
                        )
                    if score < 1.03 * best:
                        model.facts["window"] = [window, stride]
                        self.record(shooting)
                        best, kept = min(best, score), self.snapshot()
                    strikes = (
                        strikes + 1
                        if score > WORSE * min(lowest, before) and score > 0.9 * lowest
                        else 0
                    )
                    lowest = min(lowest, score)
                    if ended or strikes == 2 or score < EXACT / 10:
                        break
                bar.update(max(iterations - done, 0))
                failures = failures + 1 if lowest > 0.99 * before else 0
                self.remember(shooting)
                if best < EXACT or failures == 2 or window * stride >= longest:
                    break
                if window >= 32 and float(shooting.error.max()) > 0.5:
                    break
                if model.memory and window <= 32:
                    model.settle(self.data)
                    self.stepper = judge.stepper = Stepper(model, tuned=True)
        model.load_state_dict(kept[0])
        model.facts.update(kept[1])

    def snapshot(self) -> tuple[dict[str, Tensor], dict]:
        state = {name: value.clone() for name, value in self.model.state_dict().items()}
        return state, dict(self.model.facts)

    def record(self, shooting: Shooting) -> None:
        self.model.facts["error"] = (shooting.error * self.model.scales.spread).tolist()

    def points(self, window: int) -> float:
        """Fewer for a model that costs more."""
        points = next((stage[1] for stage in STAGES if stage[0] >= window), STAGES[-1][1])
        cost = len(self.anchor) * self.stepper.size
        return max(points * np.clip(800 / cost, 0.4, 2), 2000) if window > 1 else points

    def shooting(self, window: int, points: float, stride: int) -> Shooting:
        steps = window * stride
        starts = self.windows.starts(steps)
        rows = np.minimum(self.windows.steps_left[starts], steps).mean()
        count = max(int(min(points * stride, MAX_ROWS) / rows), 1)
        starts = self.chosen = np.sort(self.random.permutation(starts)[:count])
        batch = self.windows.cut(starts, steps).to(self.anchor)
        if window == 1:
            after = self.model.tensor(self.windows.guess[starts + 1])
            batch = batch._replace(x=torch.stack([batch.start, after], 1))
        return Shooting(
            self.stepper,
            batch,
            self.anchor,
            free_starts=window > 1,
            starts=self.first_states(starts, batch),
            stride=stride,
            terms=self.terms,
        )

    def first_states(self, starts: np.ndarray, batch: Batch) -> Tensor:
        """From the stage before where it had a window there, and else from the data."""
        z = self.model.initial(batch.start).flat()
        lead_in = np.minimum(self.windows.row[starts], max(64, self.model.memory))
        if self.is_latent and lead_in.any():
            before = self.windows.cut(starts - lead_in, lead_in).to(z)
            first = self.model.initial(before.start).flat()
            followed = self.stepper.rollout(first, before.u, before.dt, before.x[:, 1:])[:, -1]
            size = self.model.system.size
            followed[:, :size] = torch.where(batch.start.isnan(), followed[:, :size], batch.start)
            z = torch.where(followed.abs() < 1e3 * (1 + z.abs()), followed, z)
        if self.fitted is not None:
            earlier, states = self.fitted
            window = (np.searchsorted(earlier, starts, side="right") - 1).clip(min=0)
            offset = starts - earlier[window]
            covered = (offset >= 0) & (
                offset < np.minimum(states.shape[1] - 1, self.windows.steps_left[earlier[window]])
            )
            found = states[window[covered], offset[covered]]
            z[covered] = torch.where(found.isfinite(), found, z[covered])
        return z

    def remember(self, shooting: Shooting) -> None:
        if shooting.free_starts:
            self.fitted = self.chosen, shooting.states

    def stride(self) -> int:
        """The most rows that one long step can stand for, as far as its slopes go."""
        stride = int(min(0.4 / pace(self.model), self.data.rows / 1000, 32))
        starts = self.windows.starts(max(stride, 1))
        starts = starts[self.windows.steps_left[starts] >= stride]
        while stride > 1 and len(starts):
            batch = self.windows.cut(self.random.choice(starts, 64), stride).to(self.anchor)
            z, size = self.model.initial(batch.start).flat(), self.stepper.size
            fine = self.stepper.sensitivities(z, batch.u, batch.dt)[1][:, -1]
            coarse = self.stepper.chained(z[:, None], merged_steps(batch.u, batch.dt, stride))[:, 0]
            units = torch.cat([self.model.scales.spread, z.new_ones(size - batch.x.shape[2])])
            by = torch.cat([units, torch.ones_like(self.anchor)]) / units[:, None]
            miss, change = (coarse - fine) * by, (fine - torch.eye(*by.shape).to(z)) * by
            parts = slice(size), slice(size, None)
            if all(miss[..., part].norm() < 0.1 * change[..., part].norm() for part in parts):
                return stride
            stride = stride * 2 // 3
        return 1


class _Judge:
    """Scores the model as it stands by free runs."""

    def __init__(self, stepper: Stepper, data: Trajectories) -> None:
        self.stepper, self.data, self.settings = stepper, data, None
        self.forecasts, self.shortest = standard_forecasts(stepper, data)
        origins = spread_origins(data, 32, 40, 4 * self.shortest)
        self.short = Forecasts(stepper.model, data, origins, 40, 4 * self.shortest)

    def tune(self) -> None:
        self.settings = tuned_levels(self.stepper, self.short, thorough=False)

    def __call__(self) -> float:
        pasts = self.forecasts.pasts
        z = pasts.ends(pasts.estimated(self.stepper, self.settings))
        return self.forecasts.score(self.stepper, z, self.shortest)
