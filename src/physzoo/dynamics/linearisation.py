"""`linearise`: a model near one point, as the matrices that LQR and python-control take."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from physzoo.data.arrays import by_label
from physzoo.dynamics.chart import Chart
from physzoo.dynamics.process import Process
from physzoo.dynamics.step_length import step_length
from physzoo.dynamics.stepper import Stepper, is_foreign
from physzoo.dynamics.threads import threads_for
from physzoo.errors import PhyszooError, require
from physzoo.numerics.matrices import array
from physzoo.runtime import ordinary_tensors

MAX_STATES = 4096


@dataclass(frozen=True)
class Linearisation:
    """z[k+1] = A z[k] + B u[k] + drift        x[k] = C z[k]

    z and u are offsets from the point. z holds the state's channels, with a rotation vector in the
    body's frame for each quaternion; then whatever of the hidden state they or the inputs move.
    `drift` is zero at an equilibrium. If `dt` is 0, the left side is the derivative of z.
    """

    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    drift: np.ndarray
    dt: float
    D: np.ndarray | None = None  # where the inputs act on x in the same row

    @property
    def poles(self) -> np.ndarray:
        """The eigenvalues of A, the slowest first."""
        values = np.linalg.eigvals(self.A).astype(complex)
        return values[np.argsort(-(np.abs(values) if self.dt else values.real), kind="stable")]

    def frequency_response(self, frequencies: ArrayLike) -> np.ndarray:
        """Return the complex gains (frequencies, channels, inputs) at these frequencies in Hz."""
        rates = 2j * np.pi * np.atleast_1d(np.asarray(frequencies, float))
        points, unit = np.exp(rates * self.dt) if self.dt else rates, np.eye(len(self.A))
        gains = [self.C @ np.linalg.solve(point * unit - self.A, self.B) for point in points]
        return np.array(gains) + self._direct

    def step_response(self, steps: int) -> np.ndarray:
        """Return each channel's answer to a unit step in each input, (steps, channels, inputs)."""
        if not self.dt:
            raise PhyszooError("A step response is counted in steps. Take it before continuous().")
        states = [0 * self.B]
        for _ in range(steps - 1):
            states.append(self.A @ states[-1] + self.B)
        return self.C @ np.array(states) + self._direct

    def delayed(self, place: int, share: float) -> "Linearisation":
        """Return it with one more state, through which this share of an input acts a step late."""
        late = share * np.eye(self.B.shape[1])[place]
        a = np.pad(np.column_stack([self.A, self.B @ late]), ((0, 1), (0, 0)))
        b, c = np.vstack([self.B * (1 - late), late / share]), np.c_[self.C, self._direct @ late]
        return Linearisation(a, b, c, np.r_[self.drift, 0], self.dt, self._direct * (1 - late))

    def continuous(self) -> "Linearisation":
        """The differential equation that gives these steps when u is held."""
        from scipy.linalg import logm

        if not self.dt:
            return self
        size, held = len(self.A), np.column_stack([self.A, self.B, self.drift])
        poles = np.linalg.eigvals(self.A)
        if ((np.abs(poles.imag) < 1e-12) & (poles.real < 1e-12)).any():
            raise PhyszooError(
                "No differential equation gives these steps: A has an eigenvalue that is zero or "
                "negative. Use the discrete form, or a shorter dt."
            )
        rates = logm(np.vstack([held, np.eye(held.shape[1])[size:]])).real[:size] / self.dt
        return replace(self, A=rates[:, :size], B=rates[:, size:-1], drift=rates[:, -1], dt=0.0)

    def to_control(self) -> Any:
        """A `control.StateSpace`."""
        return require("control", "export").ss(self.A, self.B, self.C, self._direct, self.dt)

    def to_scipy(self) -> Any:
        """A `scipy.signal.StateSpace`."""
        from scipy import signal

        return signal.StateSpace(
            self.A, self.B, self.C, self._direct, **{"dt": self.dt} if self.dt else {}
        )

    @property
    def _direct(self) -> np.ndarray:
        return np.zeros((len(self.C), self.B.shape[1])) if self.D is None else self.D


@ordinary_tensors()
def linearise(
    model: Process, x: ArrayLike, u: ArrayLike | None = None, dt: float | None = None
) -> Linearisation:
    """The derivative of one step at `x` under `u`: by default no input, and the data's step."""
    system = model.system
    shape, count = (*system.sites, system.size), len(system.inputs)
    dt = step_length(model, dt)
    if model.derived and np.size(x) == math.prod(shape) - len(model.derived):  # type: ignore[arg-type]
        x = np.r_[
            by_label(x, system.names[: -len(model.derived)], "x"), np.zeros(len(model.derived))
        ]
    x = model.tensor(_vector(x, system.names, math.prod(shape), f"x ({', '.join(system.names)})"))
    u = model.tensor(np.zeros(count) if u is None else _vector(u, system.input_names, count, "u"))
    state = model.with_held_inputs(model.initial(x.view(1, *shape)), u[None])
    z = model.with_outputs(state).flat()[0].detach()
    if len(z) > MAX_STATES:
        raise PhyszooError(f"This model has {len(z)} states; at most {MAX_STATES} are linearised.")

    # Only a trace shows whether a step leaves torch, where autograd would give zeros.
    stepper = Stepper(model, compile=is_foreign(model))

    is_curved = system.domain is None and (model.derived or model.geometry.quaternions)
    chart = Chart(model, len(z) - len(x)) if is_curved else None

    def step(change: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """The offset after a step, and the row at its start."""
        if chart is None:
            return stepper.step((z + change)[None], u[None], dt)[0] - z, change[: len(x)]
        units = chart.scale[chart.entries]
        moved = chart.with_outputs(chart.plus(z[None], change[None] / units))
        return chart.minus(stepper.step(moved, u[None], dt)[0], z) * units, moved[0, : len(x)]

    with threads_for(model, batch=1):
        rest = z.new_zeros(len(z) if chart is None else chart.size)
        by_step, by_row = torch.autograd.functional.jacobian(step, (rest, u))
        a, b, c, drift = map(array, (*by_step, by_row[0], step(rest, u)[0]))
    # An ensemble's weights and a filter's estimate stand still. They would be modes that no input
    # reaches, and LQR would have no solution.
    kept = (np.arange(len(a)) < len(a) - len(z) + len(x)) | b.any(1)
    while (more := a[:, kept].any(1) & ~kept).any():
        kept |= more
    a, b, drift = a[kept][:, kept], b[kept], drift[kept]
    if not np.isfinite(np.column_stack([a, b, drift])).all():
        raise PhyszooError("The model has no finite derivative at this point.")
    return Linearisation(a, b, c[:, kept], drift, dt)


def _vector(values: ArrayLike, names: tuple[str, ...], size: int, name: str) -> np.ndarray:
    vector = by_label(values, names, name).ravel()
    if len(vector) != size or not np.isfinite(vector).all():
        raise PhyszooError(f"{name} must be {size} finite numbers, not {values!r:.200}.")
    return vector
