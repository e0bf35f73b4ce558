"""Free runs from measured rows, in NumPy and in the user's units."""

from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, proxy

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from physzoo.data.trajectories import Run, checked_inputs, checked_states, checked_times
from physzoo.dynamics.state import State
from physzoo.dynamics.stepper import Stepper
from physzoo.errors import DivergenceError, PhyszooError
from physzoo.system.channels import Angle

if TYPE_CHECKING:
    from physzoo.dynamics.interface import Dynamics

WORTH_COMPILING = 50  # steps

_steppers: "WeakKeyDictionary[Dynamics, tuple[int, Stepper]]" = WeakKeyDictionary()


@torch.no_grad()
def predict(model: "Dynamics", t: ArrayLike, past: ArrayLike, u: ArrayLike | None) -> np.ndarray:
    system, times = model.system, checked_times(t)
    rows, inputs = checked_states(system, past, "past: "), checked_inputs(system, u, len(times))
    known = len(rows)
    if not 1 <= known <= len(times):
        raise PhyszooError(f"past must have 1 to {len(times)} rows, as t has, not {known}.")
    if np.isnan(rows).all():
        raise PhyszooError("past holds no measurement.")

    stepper = stepper_for(model, len(times))
    z = follow(stepper, Run(times[:known], rows, inputs[:known]))
    if known < len(times):
        held, dt = model.tensor(inputs[None, known - 1 : -1]), np.diff(times[known - 1 :])
        z = torch.cat([z, stepper.rollout(z[-1:], held, model.tensor(dt[None]))[0]])
    x = State.from_flat(z, system).x.cpu().numpy().astype(np.float64)

    for column in system.indices(Angle):
        _run_on(x[..., column], rows[..., column])
    x[:known] = np.where(np.isnan(rows), x[:known], rows)
    broken = ~np.isfinite(x).reshape(len(x), -1).all(1)
    if broken.any():
        raise DivergenceError(
            f"The free run diverged at t = {times[broken.argmax()]:g}: the model is unstable or "
            "too stiff there. Fit on data that cover this motion, or use a structured family."
        )
    return x


def follow(stepper: Stepper, run: Run) -> Tensor:
    """The model's flat state at each row, (T, size), having taken in the rows so far."""
    model = stepper.model
    z = model.initial(model.tensor(run.x[:1])).flat()
    if len(run.t) == 1:
        return z
    u, dt, x = (model.tensor(part[None]) for part in (run.u[:-1], np.diff(run.t), run.x[1:]))
    return torch.cat([z, stepper.rollout(z, u, dt, x)[0]])


def stepper_for(model: "Dynamics", steps: int) -> Stepper:
    """A stepper for the model as it is now. Its kernels are kept until the model changes."""
    if steps < WORTH_COMPILING or model.system.domain is not None:
        return Stepper(model, compile=False)
    weights = (tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
    version = hash((repr(model.config()), model.scales.center.device, *weights))
    if _steppers.get(model, (None,))[0] != version:
        _steppers[model] = version, Stepper(proxy(model))
    return _steppers[model][1]


def _run_on(predicted: np.ndarray, given: np.ndarray) -> None:
    """Shift an angle (T, *sites) by whole turns, so that it continues from its last measurement."""
    measured = ~np.isnan(given)
    last = (len(given) - 1 - measured[::-1].argmax(0))[None]
    gap = np.take_along_axis(given - predicted[: len(given)], last, 0)
    predicted += 2 * np.pi * np.nan_to_num(np.round(gap / (2 * np.pi)))
