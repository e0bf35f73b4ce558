"""`design_experiment`: the input, within limits, from which a model's weights are best found.

It maximises log det(1 + Σ SᵀS / noise²), where S is the derivative of the measured channels by the
weights: Bayesian D-optimality. The best such inputs switch between their limits, so the search
mutates stretches of a held signal. Goodwin and Payne, "Dynamic System Identification: Experiment
Design and Data Analysis" (1977).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from tqdm import tqdm

from physzoo.budget import budget, is_spent
from physzoo.compile.kernel import trainable
from physzoo.data.csv_text import csv_text
from physzoo.data.trajectories import checked_states, led_inputs
from physzoo.dynamics.process import Process
from physzoo.dynamics.step_length import step_length
from physzoo.dynamics.stepper import Stepper
from physzoo.dynamics.threads import threads_for
from physzoo.errors import PhyszooError, unknown
from physzoo.estimation.forecasts import pace
from physzoo.io.files import write_atomically
from physzoo.models.interface import Dynamics
from physzoo.numerics.matrices import array
from physzoo.system.channels import Scalar

MOST_STEPS, MOST_WEIGHTS = 20_000, 1000
GENERATIONS, POPULATION, VALUES = 150, 32, 20_000_000  # the last: derivatives in memory at a time
PHASE = 30.0  # radians of typical motion over which errors add up; chaos would swamp a longer run
MARGIN = 0.05  # of a channel's allowed range, or of its spread, which the model's error may use up
SECONDS = 30.0  # of CPU

Limits = Mapping[str, tuple[float | None, float | None]]


@dataclass(frozen=True)
class Experiment:
    """`u` (T, inputs) is held from each of `t` (T,), and the model expects the rows `x`.

    `gain` is how many times smaller the weights' deviations come out, as a geometric mean, than
    under a typical random signal that keeps the same limits.
    """

    t: np.ndarray
    u: np.ndarray
    x: np.ndarray
    gain: float
    input_names: tuple[str, ...]

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the times and the inputs as CSV."""
        rows = np.c_[self.t, self.u].tolist()
        write_atomically(path, csv_text(["t", *self.input_names], rows), overwrite=overwrite)


@torch.no_grad()
def design_experiment(
    model: Dynamics,
    duration: float,
    *,
    limits: Limits | None = None,
    start: ArrayLike | None = None,
    dt: float | None = None,
    hold: int = 1,
    seed: int = 0,
    progress: bool = False,
) -> Experiment:
    """Design `duration` seconds of input, from the row `start` or the mean of the model's data.

    `limits` adds to the system's own, for inputs and channels. Each input needs both sides. An
    input keeps each value for a multiple of `hold` steps of `dt`.
    """
    dt, system = step_length(model, dt), model.system
    if not (isinstance(duration, Real) and 2 <= float(duration) / dt <= MOST_STEPS):
        raise PhyszooError(
            f"duration must be 2 to {MOST_STEPS} steps of {dt:g} s, not {duration!r}."
        )
    steps = round(duration / dt)
    if hold not in range(1, steps + 1):
        raise PhyszooError(f"hold must be a whole number of steps from 1 to {steps}, not {hold!r}.")
    if system.domain is not None or not system.inputs:
        raise PhyszooError("An experiment needs a system with inputs, and no grid or graph.")
    row = (
        array(model.scales.center)
        if start is None
        else checked_states(system, [start], "start: ")[0]
    )  # type: ignore[list-item]
    random, knots = np.random.default_rng(seed), math.ceil(steps / hold)
    with threads_for(model), budget(SECONDS):
        problem = _Information(model, _bounds(model, limits or {}), row, dt, steps, hold)
        signals = np.concatenate(
            [_random_signals(random, knots, len(system.inputs)) for _ in range(3)]
        )
        merits = problem.merits(signals)
        best, merit = signals[merits.argmax()], merits.max()
        typical = np.median(merits[merits > 0]) if merit > 0 else np.nan
        for _ in tqdm(range(GENERATIONS), "designing", leave=False, disable=not progress):
            if is_spent():
                break
            merits = problem.merits(signals := _mutated(random, best))
            if merits.max() > merit:
                best, merit = signals[merits.argmax()], merits.max()
        if merit < 0:
            raise PhyszooError(
                "No input was found that keeps the channels within their limits. Widen them, "
                "shorten the experiment, or give a start inside them."
            )
        u = problem.inputs(best[None])
        x = np.vstack(
            [array(problem.first[:, : system.size]), array(problem.rollout(u)[0, :, : system.size])]
        )
    gain = math.exp((merit - typical) / (2 * problem.determined(best)))
    return Experiment(dt * np.arange(steps + 1), u[0], x, gain, system.input_names)


class _Information:
    """Signals are (batch, knots, inputs), from 0 at an input's lower limit to 1 at its upper."""

    def __init__(
        self, model: Process, bounds: np.ndarray, row: np.ndarray, dt: float, steps: int, hold: int
    ) -> None:
        model = next(iter(model.parts_apart), model)
        self.weights, size = sum(map(torch.numel, trainable(model))), model.system.size
        if not 0 < self.weights <= MOST_WEIGHTS:
            raise PhyszooError(
                f"An experiment is designed for 1 to {MOST_WEIGHTS} weights, and this model has "
                f"{self.weights}."
            )
        self.model, self.stepper = model, Stepper(model, tuned=True)
        self.dt, self.steps, self.hold, self.input_bounds = dt, steps, hold, bounds[:, size:]
        self.first = model.initial(model.tensor(row[None])).flat()
        spread = array(model.scales.spread)
        room = np.diff(bounds[:, :size], axis=0)[0]
        self.bounds = bounds[:, :size] + MARGIN * np.where(room < np.inf, room, spread) * [
            [1],
            [-1],
        ]
        errors = np.array(model.facts.get("error") or 0.01 * spread).clip(min=1e-3 * spread)
        is_measured = [low is not None for low in model.facts.get("range", [[0] * size])[0][:size]]
        self.gains = model.tensor(is_measured / errors)
        self.window = int(min(max(PHASE / pace(model), 50), steps))

    def inputs(self, signals: np.ndarray) -> np.ndarray:
        low, high = self.input_bounds
        rows = np.minimum(np.arange(self.steps + 1), self.steps - 1) // self.hold
        return (low + (high - low) * signals[:, rows]).clip(low, high)

    def rollout(self, u: np.ndarray) -> torch.Tensor:
        held = self._held(u)
        return self.stepper.rollout(
            self.first.expand(len(u), -1), held, torch.full_like(held[..., 0], self.dt)
        )

    def merits(self, signals: np.ndarray) -> np.ndarray:
        """Return the criterion; or, below zero, how far a signal takes the channels too far."""
        u, (low, high) = self.inputs(signals), self.bounds
        x = array(self.rollout(u)[..., : len(low)])
        beyond = np.maximum(low - x, x - high).clip(min=0) / array(self.model.scales.spread)
        merits = -np.nan_to_num(beyond, nan=1e6).clip(max=1e6).sum((1, 2))
        safe = np.flatnonzero(merits == 0)
        size = self.steps * self.stepper.size * (self.stepper.size + self.weights)
        for part in np.array_split(safe, max(len(safe) * size // VALUES, 1)) if len(safe) else ():
            merits[part] = np.log1p(self._strengths(u[part])).sum(1) if len(part) else 0
        return merits

    def determined(self, signal: np.ndarray) -> float:
        """Return how many directions of the weights a signal tells of."""
        strengths = self._strengths(self.inputs(signal[None]))
        return max(float((strengths / (1 + strengths)).sum()), 1.0)

    def _strengths(self, u: np.ndarray) -> np.ndarray:
        """The eigenvalues of the Fisher information."""
        z, total = self.first.expand(len(u), -1), self.first.new_zeros(())
        for held in self._held(u).split(self.window, 1):
            states, slopes = self.stepper.sensitivities(
                z, held, torch.full_like(held[..., 0], self.dt)
            )
            rows = slopes[:, :, : len(self.gains), self.stepper.size :] * self.gains[:, None]
            z, total = states[:, -1], total + rows.flatten(1, 2).mT @ rows.flatten(1, 2)
        return array(torch.linalg.eigvalsh(total.nan_to_num(0, 0, 0))).clip(min=0)

    def _held(self, u: np.ndarray) -> torch.Tensor:
        led = led_inputs(u.swapaxes(0, 1), self.model.facts.get("lead", 0) == 1)
        return self.model.tensor(led[:-1].swapaxes(0, 1))


def _bounds(model: Dynamics, limits: Limits) -> np.ndarray:
    """Return the limits (2, channels + inputs)."""
    system = model.system
    names = system.names + system.input_names
    bounds = np.hstack([system.bounds, system.input_bounds])
    for name, ends in limits.items():
        if name not in names:
            raise unknown("channel in limits:", name, names)
        (low, high), own = Scalar(name, limits=ends).bounds, bounds[:, names.index(name)]
        own[:] = max(own[0], low), min(own[1], high)
    for name, (low, high) in zip(names, bounds.T):
        if not low < high or (name in system.input_names and high - low == np.inf):
            raise PhyszooError(
                f"{name!r} needs a lower and an upper limit within the system's own, as in "
                f"limits={{{name!r}: (-1, 1)}} or --limits {name}=-1:1."
            )
    return bounds


def _random_signals(random: np.random.Generator, knots: int, inputs: int) -> np.ndarray:
    """Binary signals of many speeds and sizes."""
    rates = np.geomspace(2 / knots, 0.5, POPULATION)[:, None, None]
    signs = np.cumsum(random.random((POPULATION, knots, inputs)) < rates, 1) % 2 - 0.5
    sizes = np.minimum(2 ** random.uniform(-4, 2, (POPULATION, 1, 1)), 1)
    return 0.5 + sizes * signs * random.choice([-1, 1], (POPULATION, 1, inputs))


def _mutated(random: np.random.Generator, signal: np.ndarray) -> np.ndarray:
    """Copies in each of which one stretch of one input is set, shifted in time or amplified."""
    copies = np.repeat(signal[None], POPULATION, 0)
    for copy in copies:
        length = int(len(signal) ** random.random())
        first = random.integers(len(signal) - length + 1)
        part = copy[first : first + length, random.integers(signal.shape[1])]
        choices = (
            0.0,
            1.0,
            random.random(),
            np.roll(part, random.integers(-3, 4)),
            1.3 * part - 0.15,
            0.7 * part + 0.15,
            1 - part,
        )
        part[:] = np.clip(choices[random.integers(len(choices))], 0, 1)
    return copies
