"""`Estimator`: a model's state from measurements, one row at a time or over a whole run."""

import math
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from physzoo.compile.kernel import Eager, compiled
from physzoo.data.arrays import by_label
from physzoo.data.trajectories import checked_times
from physzoo.dynamics.process import Process
from physzoo.dynamics.state import State
from physzoo.dynamics.step_length import step_length
from physzoo.dynamics.stepper import Stepper
from physzoo.dynamics.threads import threads_for
from physzoo.errors import PhyszooError
from physzoo.estimation.history import can_smooth
from physzoo.estimation.kalman import KalmanFilter, denoised
from physzoo.estimation.prediction import checked_history, estimated, rows_of
from physzoo.numerics.matrices import array


class Estimator:
    """Call it every `dt` with the measured row and the action that has acted since the last call.

    It returns the row that the model finds likeliest, with every column filled, and its covariance.
    A quaternion has three coordinates in that: a rotation in the body's frame. On a grid, a graph
    or over 40 channels, measured values are taken as they are, and the covariance is None.

    `noise` fixes each column's standard deviation; without it, that is found from the rows. With
    `exact`, a row that holds the whole state is taken as it is. It is a snapshot of the model.
    """

    def __init__(
        self,
        model: Process,
        dt: float | None = None,
        *,
        noise: ArrayLike | None = None,
        exact: bool = False,
    ) -> None:
        if not isinstance(model, Process):
            raise PhyszooError(f"An estimator needs a model, not {model!r:.100}.")
        self.model, self.dt, self.exact = model, step_length(model, dt), exact
        system, self.stepper = model.system, Stepper(model)
        self.shape = (*system.sites, system.size)
        self.parts = int(model.substeps(model.tensor(np.float64(self.dt))))
        self._columns = [column for column in range(system.size) if column not in model.derived]
        self.filter = None
        if can_smooth(model):
            deviations = None if noise is None else self._deviations(noise)
            self.filter = KalmanFilter(model, self.dt, self.stepper.size, deviations, not exact)
        self.reset()

    def reset(self) -> None:
        """Forget all rows, before a new episode."""
        self.z: Tensor | None = None  # the flat state at the last row, (1, size)
        self.covariance: np.ndarray | None = None
        self._memory: Tensor | None = None  # None while every row has been taken as it is

    def __call__(
        self, row: ArrayLike, last_action: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """`row` may hold NaN. At the first call, `last_action` may be left out."""
        system = self.model.system
        values = by_label(row, system.names, "A row")
        if values.size != math.prod(self.shape) or np.isinf(values).any():
            raise PhyszooError(
                f"A row must be shaped {self.shape} ({', '.join(system.names)}), with NaN for what "
                f"is not measured; not {row!r:.200}."
            )
        u = np.full(len(system.inputs), np.nan)
        if last_action is not None:
            u = by_label(last_action, system.input_names, "last_action").ravel()
        is_needed = last_action is not None or self.z is not None
        if len(u) != len(system.inputs) or (is_needed and not np.isfinite(u).all()):
            raise PhyszooError(
                f"last_action must be {len(system.inputs)} finite numbers "
                f"({', '.join(system.input_names)}), not {last_action!r:.200}."
            )
        with threads_for(self.model, 1):
            self.update(self.model.tensor(values).view(1, *self.shape), self.model.tensor(u[None]))
        return array(self._row[0]).copy(), self.covariance

    @torch.no_grad()
    def update(self, row: Tensor, u: Tensor) -> State:
        """Take in a row (1, *sites, channels) after the inputs `u` (1, inputs), unchecked."""
        model, kalman = self.model, self.filter
        if kalman is None or (self.exact and not row[:, self._columns].isnan().any()):
            self.z, self._memory, self.covariance = self._followed(row, u), None, None
            state = State.from_flat(self.z, model.system)
            self._row = state.x
            return state
        memory = self._memory
        if memory is None:
            memory = model.tensor(np.zeros((1, sum(kalman.sizes))))
            if self.z is not None:
                memory[:, 0], memory[:, 1 : 1 + self.stepper.size] = 1, self.z
        points = self._points(memory).view(-1, self.stepper.size)
        after = self.stepper.step(points, u.expand(len(points), -1), self.dt, self.parts)
        result = self._updated(torch.cat([memory, after.view(1, -1), row, u], 1))
        ends = [memory.shape[1], memory.shape[1] + row.shape[1]]
        self._memory, self._row, covariance = result.tensor_split(ends, 1)
        self.z = self._memory[:, 1 : 1 + self.stepper.size]
        self.covariance = array(covariance).reshape(len(kalman.chart.rows), -1)
        return State.from_flat(self.z, model.system)

    def smooth(self, t: ArrayLike, rows: ArrayLike, u: ArrayLike | None = None) -> np.ndarray:
        """Return the likeliest rows (T, *sites, channels) of a whole run, each given all of it."""
        run = checked_history(self.model, checked_times(t), rows, u)
        if len(run.x) != len(run.t):
            raise PhyszooError(f"t has {len(run.t)} rows, and the measurements {len(run.x)}.")
        with threads_for(self.model, 1):
            z = estimated(self.stepper, run, whole=True)
            if self.filter is not None and self.filter.kept is not None:
                u, dt = (self.model.tensor(part)[:, None] for part in (run.u[:-1], np.diff(run.t)))
                size, predicted = self.model.system.size, self.stepper.rollout(z[:-1], u, dt)[:, 0]
                z[1:, :size] = denoised(
                    self.model, predicted[:, :size], z[1:, :size], self.filter.kept
                )
            return rows_of(self.model, z, run.x)

    def _followed(self, row: Tensor, u: Tensor) -> Tensor:
        """The state by the model's own `observe`. It starts afresh whenever it has been lost."""
        if self.z is not None:
            z = self.stepper.rollout(self.z, u[None], u.new_full((1, 1), self.dt), row[None])[:, 0]
            if z.isfinite().all():
                return z
        state = self.model.initial(row)
        return (state if u.isnan().any() else self.model.with_held_inputs(state, u)).flat()

    def _deviations(self, noise: ArrayLike) -> np.ndarray:
        names = self.model.system.names
        values = by_label(noise, names, "noise").ravel()
        if len(values) not in (1, len(names)) or not (np.isfinite(values) & (values >= 0)).all():
            raise PhyszooError(f"noise must be a deviation for each of {', '.join(names)}.")
        return np.broadcast_to(values, len(names)).copy()

    @cached_property
    def _points(self) -> Eager:
        assert self.filter is not None
        return compiled(self.filter.points, self.model.tensor(np.ones((1, sum(self.filter.sizes)))))

    @cached_property
    def _updated(self) -> Eager:
        kalman = self.filter
        assert kalman is not None
        points, system = (kalman.chart.size + 1) * self.stepper.size, self.model.system
        sizes = [sum(kalman.sizes), points, system.size, len(system.inputs)]

        def updated(values: Tensor) -> Tensor:
            return torch.cat(kalman.updated(*values.split(sizes, 1)), 1)

        return compiled(updated, self.model.tensor(np.ones((1, sum(sizes)))))
