"""Steps a description in MuJoCo, for a batch and any weights, with derivatives by differences."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from physzoo.errors import PhyszooError
from physzoo.models.rigid.description import compiled_model, read_description
from physzoo.models.rigid.parameters import Parameters
from physzoo.models.rigid.supported import is_on
from physzoo.numerics.jacobian import jacobian

NUDGE = 1e-5  # of a typical size; MuJoCo's solver leaves about eight digits
FIELDS = ("qpos", "qvel", "act", "ctrl", "qfrc_applied")
AT_ONCE = 20_000  # simulations, which bounds the memory


class Engine:
    """A row is (qpos, qvel, act, ctrl, applied force, dt), and a step returns the first three.

    The shared vector is the weights, then the units of those, then the typical size of each entry
    of a row. Only the weights that are `active` are differentiated by.
    """

    batched = 1

    def __init__(self, saved: dict[str, str]) -> None:
        self.spec = read_description(saved)
        self.model = model = compiled_model(self.spec)
        self.parameters = Parameters(self.spec, "guessed" in saved)
        self.size, self.count = model.nq + model.nv + model.na, len(self.parameters.names)
        self.edges = np.cumsum([model.nq, model.nv, model.na, model.nu, model.nv])
        self.active = np.ones(self.count, bool)
        self.by_state, self.by_force = True, False  # whether to differentiate by these
        self._models: dict[bytes, Any] = {}
        self._batches: dict[tuple[int, int], tuple[Any, np.ndarray]] = {}
        self._saved = saved

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self._saved,)

    @property
    def can_collide(self) -> bool:
        has_pairs = self.model.npair or np.count_nonzero(self.model.geom_contype) > 1
        return bool(has_pairs and is_on(self.model, "CONTACT", "CONSTRAINT"))

    def substeps(self, dt: Any) -> Any:
        return np.ceil(dt / self.model.opt.timestep - 0.25).clip(min=1)

    def __call__(self, rows: Tensor, shared: Tensor) -> Tensor:
        model = self.under(shared.numpy(force=True))
        return torch.from_numpy(self._stepped(model, rows.numpy(force=True)))

    def zero(self, rows: Tensor, shared: Tensor) -> Tensor:
        """Return zeros, which have the slopes of a step."""
        return rows.new_zeros(len(rows), self.size)

    def run(
        self, z: np.ndarray, ctrl: np.ndarray, dt: np.ndarray, shared: np.ndarray
    ) -> np.ndarray:
        """Return the states (batch, T, size) with no applied force. A step of zero changes none."""
        model, states = self.under(shared), [z]
        rest = np.concatenate([ctrl, np.zeros((*dt.shape, self.model.nv)), dt[..., None]], 2)
        for given in rest.swapaxes(0, 1):
            after = self._stepped(model, np.hstack([states[-1], given]))
            states.append(np.where(given[:, -1:] > 0, after, states[-1]))
        return np.stack(states, 1)[:, 1:]

    def slopes(self, function: Callable[..., Tensor], place: int, *arguments: Tensor) -> Tensor:
        """Return the derivative (batch, numbers, size) by each number of an argument."""
        if function not in (self, self.zero):
            raise PhyszooError("mujoco has first derivatives only. Use diffsim for higher ones.")
        rows, shared = (argument.numpy(force=True).astype(float) for argument in arguments)
        model = self.under(shared)
        found = np.zeros((len(rows), (rows, shared)[place].shape[-1], self.size))
        if place == 0:
            own = slice(0 if self.by_state else self.size, self.edges[-1 if self.by_force else -2])

            def stepped(points: np.ndarray) -> np.ndarray:
                whole = np.repeat(rows[:, None], points.shape[1], 1)
                whole[..., own] = points
                after = self._stepped(model, whole.reshape(-1, rows.shape[1]))
                return after.reshape(len(rows), -1, self.size)

            steps = NUDGE * shared[2 * self.count :][own]
            found[:, own] = jacobian(stepped, rows[:, own], steps)[1].mT
        else:
            active = np.flatnonzero(self.active)

            def under(points: np.ndarray) -> np.ndarray:
                whole = np.tile(shared, (len(points), 1))
                whole[:, active] = points
                return np.array([self._stepped(self.under(w), rows).ravel() for w in whole])

            by = jacobian(under, shared[active], NUDGE)[1]
            found[:, active] = by.reshape(len(rows), self.size, len(active)).mT
        return torch.from_numpy(np.nan_to_num(found, posinf=0, neginf=0))

    def under(self, shared: np.ndarray) -> Any:
        """Return the `mujoco.MjModel` for these weights, or None if they give no sound one."""
        weights, units = shared[: 2 * self.count].astype(float).reshape(2, -1)
        if (key := shared[: 2 * self.count].tobytes()) not in self._models:
            if len(self._models) > self.count + 8:
                self._models.clear()
            self._models[key] = None
            with np.errstate(all="ignore"), suppress(PhyszooError):
                if np.isfinite(values := self.parameters.values(weights, units)).all():
                    self.parameters.assign(values)
                    self._models[key] = compiled_model(self.spec)
        return self._models[key]

    def forward(self, rows: np.ndarray, *names: str) -> list[np.ndarray]:
        """Return these fields of `mujoco.MjData` at `rows`, for the description as it was given."""
        batch = self._loaded(self.model, rows, np.full(len(rows), self.model.opt.timestep))
        fields = [batch.bind(name) for name in names]
        with _quiet():
            batch.forward()
        return fields

    def _stepped(self, model: Any, rows: np.ndarray) -> np.ndarray:
        """A simulation that diverges gives NaN."""
        after = np.full((len(rows), self.size), np.nan)
        usable = np.isfinite(rows).all(1) & (rows[:, -1] > 0) & (model is not None)
        counts = self.substeps(rows[:, -1])
        for count in set(counts[usable].tolist()):
            chosen = np.flatnonzero(usable & (counts == count))
            for part in (chosen[i : i + AT_ONCE] for i in range(0, len(chosen), AT_ONCE)):
                after[part] = self._simulated(model, rows[part], int(count))
        return after

    def _simulated(self, model: Any, rows: np.ndarray, count: int) -> np.ndarray:
        from mujoco.batch import SimulationError

        lengths = rows[:, -1] / count
        model.opt.timestep = lengths[0]
        batch = self._loaded(model, rows, lengths if np.ptp(lengths) > 1e-9 * lengths[0] else None)
        with _quiet(), suppress(SimulationError):
            batch.step(nstep=count)
        after = np.hstack([batch.qpos, batch.qvel, batch.act])
        after[(batch.status != 0) | batch.warning[..., 1].any(1)] = np.nan
        return after

    def _loaded(self, model: Any, rows: np.ndarray, lengths: np.ndarray | None = None) -> Any:
        """Making a batch costs as much as fifty steps, so the last few are kept."""
        if lengths is None:
            batch, blank = self._batch(len(rows), model)
            batch.set_models(model)
            batch.state[:], batch.warning[:] = blank, 0
        else:
            batch = _new_batch(model, len(rows))
            batch.expand("opt.timestep")[:] = lengths
        for name, start, stop in zip(FIELDS, [0, *self.edges], self.edges):
            batch.bind(name)[:] = rows[:, start:stop]
        return batch

    def _batch(self, count: int, model: Any) -> tuple[Any, np.ndarray]:
        layout = model.nC  # the mass matrix has fewer entries where a body is simple
        if (count, layout) not in self._batches:
            if len(self._batches) > 8:
                self._batches.clear()
            batch = _new_batch(model, count)
            self._batches[count, layout] = batch, batch.state[0].copy()
        return self._batches[count, layout]


def _new_batch(model: Any, count: int) -> Any:
    from mujoco.batch import Batch

    return Batch(model, count, nthread=1)


@contextmanager
def _quiet() -> Iterator[None]:
    """MuJoCo would print each warning, and log it to a file in the working folder."""
    import mujoco

    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(before)
