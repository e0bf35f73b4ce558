"""Finds a model's hidden state from a history, one row at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.data.trajectories import Trajectories
from physzoo.data.windows import Batch, Windows
from physzoo.dynamics.stepper import Stepper
from physzoo.models.interface import Dynamics

HISTORIES, ROWS, AHEAD = 32, 48, 8
ITERATIONS = 15
LONG_HISTORIES, LONG_ROWS = 8, 1000  # over which the observer must not diverge


class Encoder(nn.Module):
    """A first guess from one row, and a gain from each later surprise to the hidden state.

    `share` is the part of a surprise that is put down to a readout, where the model has one. At 1
    and with no gain, the observer is a free run, and so is as stable as the model.
    All are fitted after the dynamics and are not among the trainable parameters.
    """

    def __init__(self, embedded: int, channels: int, hidden: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(hidden, channels), requires_grad=False)
        self.share = nn.Parameter(torch.zeros(1), requires_grad=False)
        self.guess = nn.Parameter(torch.zeros(embedded + 1, hidden), requires_grad=False)

    def start(self, embedded: Tensor) -> Tensor:
        return embedded @ self.guess[:-1] + self.guess[-1]

    def correction(self, surprise: Tensor) -> Tensor:
        return surprise @ self.gain.T

    @torch.no_grad()
    def fit(self, model: Dynamics, data: Trajectories) -> None:
        """Choose the gain that makes the best short free runs after histories of every length.

        Of the observers that `_starts` leads to, the first that is stable is taken.
        """
        from scipy.optimize import least_squares

        windows = Windows(data)
        starts = windows.starts(ROWS // 4)
        starts = starts[np.unique(np.linspace(0, len(starts) - 1, HISTORIES).astype(int))]
        batch = windows.cut(starts, ROWS + AHEAD).to(self.gain)
        steps, size = batch.dt.shape[1], model.system.size
        ahead = min(AHEAD, steps // 2)
        if not ahead:
            return
        cuts = np.arange(min(model.memory, steps - ahead), steps - ahead + 1, 4)
        later = cuts[:, None] + np.arange(ahead)
        u, dt, targets = (
            part[:, later].flatten(0, 1) for part in (batch.u, batch.dt, batch.x[:, 1:])
        )

        spaced = windows.starts(LONG_ROWS // 4)
        spaced = spaced[np.unique(np.linspace(0, len(spaced) - 1, LONG_HISTORIES).astype(int))]
        long = windows.cut(spaced, LONG_ROWS).to(self.gain)

        flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
        for parameter, _ in flags:  # so that the kernels read these afresh, and nothing else
            parameter.requires_grad_(parameter is self.gain or parameter is self.share)
        try:
            stepper, first = Stepper(model, tuned=True), model.initial(batch.start).flat()

            def followed(gain: np.ndarray) -> Tensor:
                self.gain.copy_(torch.from_numpy(gain).view_as(self.gain))
                return stepper.rollout(first, batch.u, batch.dt, batch.x[:, 1:])[:, cuts - 1]

            def errors(gain: np.ndarray) -> np.ndarray:
                runs = stepper.rollout(followed(gain).flatten(0, 1), u, dt)[..., :size]
                misses = model.scales.error(runs, targets).nan_to_num(10, 10, -10).clamp(-10, 10)
                return misses.flatten().double().cpu().numpy()

            def tried() -> Iterator[np.ndarray]:
                for share, gains in self._starts(stepper):
                    self.share.fill_(share)
                    best = min(gains, key=lambda gain: errors(gain).std())
                    scale = float(np.sqrt(np.mean(errors(best) ** 2))) + 1e-9
                    yield least_squares(
                        lambda gain, scale=scale: np.r_[errors(gain) / scale, 0.1 * gain],
                        best,
                        loss="soft_l1",
                        ftol=1e-3,
                        max_nfev=ITERATIONS,
                    ).x
                    yield best

            for gain in tried():
                states = followed(gain)[~batch.x[:, cuts].isnan().all(-1)]
                if _is_stable(stepper, long):
                    break
        finally:
            for parameter, flag in flags:
                parameter.requires_grad_(flag)
        self._fit_guess(model, states[(states[:, size:].abs() < 1e3).all(1)])

    def _starts(self, stepper: Stepper) -> Iterator[tuple[float, list[np.ndarray]]]:
        """Yield a share and gains to start from: the present, Kalman's, and those of a free run."""
        from scipy.linalg import solve_discrete_are

        present = self.gain.flatten().double().cpu().numpy().copy()
        yield 0.0, [present * part for part in (1, 0.5, 0.25, 0)]
        model, (hidden, size) = stepper.model, self.gain.shape
        z = model.initial(model.scales.center[None]).flat()
        u, dt = model.scales.input_center[None, None], z.new_full((1, 1), model.facts["step"])
        slopes = stepper.sensitivities(z, u, dt)[1][0, 0, : size + hidden, size : size + hidden]
        seen = (slopes[:size] / model.scales.spread[:, None]).double().cpu().numpy()
        own = slopes[size:].double().cpu().numpy()
        try:
            variance = solve_discrete_are(own.T, seen.T, np.eye(hidden), np.eye(size))
        except (np.linalg.LinAlgError, ValueError):  # no gain makes it stable
            pass
        else:
            gain = own @ variance @ seen.T @ np.linalg.inv(seen @ variance @ seen.T + np.eye(size))
            yield 0.0, [gain.ravel()]
        yield 1.0, [0 * present]

    def _load_from_state_dict(self, weights: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        weights.setdefault(prefix + "share", torch.zeros_like(self.share))  # 0.2.0 saved none
        super()._load_from_state_dict(weights, prefix, *rest)

    def _fit_guess(self, model: Dynamics, states: Tensor) -> None:
        size = model.system.size
        causes = torch.cat(
            [model.scales.state(states[:, :size]), torch.ones_like(states[:, :1])], 1
        )
        ridge = causes.T @ causes + torch.eye(causes.shape[1]).to(causes)
        hidden = states[:, size : size + len(self.gain)]
        self.guess.copy_(torch.linalg.solve(ridge, causes.T @ hidden))


def _is_stable(stepper: Stepper, batch: Batch) -> bool:
    """Whether observers that start a little apart stay close along these histories."""
    model, nudge = stepper.model, 1e-3
    first, size = model.initial(batch.start).flat(), model.system.size
    other = torch.cat([first[:, :size], first[:, size:] + nudge], 1)
    a, b = (
        stepper.rollout(z, batch.u, batch.dt, batch.x[:, 1:])[..., size:] for z in (first, other)
    )
    return bool((a - b)[:, -1].abs().max() < 100 * nudge and a.abs().max() < 1e3)
