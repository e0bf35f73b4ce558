"""Finds a model's hidden state from a history, one row at a time."""

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.data.trajectories import Trajectories
from physzoo.data.windows import Windows
from physzoo.dynamics.interface import Dynamics
from physzoo.dynamics.stepper import Stepper

HISTORIES, ROWS, AHEAD = 32, 48, 8
ITERATIONS = 15


class Encoder(nn.Module):
    """A first guess from one row, and a gain from each later surprise to the hidden state.

    Both are fitted after the dynamics and are not among the trainable parameters.
    """

    def __init__(self, embedded: int, channels: int, hidden: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(hidden, channels), requires_grad=False)
        self.guess = nn.Parameter(torch.zeros(embedded + 1, hidden), requires_grad=False)

    def start(self, embedded: Tensor) -> Tensor:
        return embedded @ self.guess[:-1] + self.guess[-1]

    def correction(self, surprise: Tensor) -> Tensor:
        return surprise @ self.gain.T

    @torch.no_grad()
    def fit(self, model: Dynamics, data: Trajectories) -> None:
        """Choose the gain that makes the best short free runs after histories of every length."""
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

        flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
        for parameter, _ in flags:  # so that the kernels read the gain afresh, and nothing else
            parameter.requires_grad_(parameter is self.gain)
        try:
            stepper, first = Stepper(model, tuned=True), model.initial(batch.start).flat()

            def followed(gain: np.ndarray) -> Tensor:
                self.gain.copy_(torch.from_numpy(gain).view_as(self.gain))
                return stepper.rollout(first, batch.u, batch.dt, batch.x[:, 1:])[:, cuts - 1]

            def errors(gain: np.ndarray) -> np.ndarray:
                runs = stepper.rollout(followed(gain).flatten(0, 1), u, dt)[..., :size]
                misses = model.scales.error(runs, targets).nan_to_num(10, 10, -10).clamp(-10, 10)
                return misses.flatten().double().cpu().numpy()

            current = self.gain.flatten().double().cpu().numpy().copy()
            best = min(
                (current, current / 2, current / 4, 0 * current), key=lambda g: errors(g).std()
            )
            scale = float(np.sqrt(np.mean(errors(best) ** 2))) + 1e-9

            def objective(gain: np.ndarray) -> np.ndarray:
                return np.r_[errors(gain) / scale, 0.1 * gain]

            found = least_squares(objective, best, loss="soft_l1", ftol=1e-3, max_nfev=ITERATIONS)
            states = followed(found.x)[~batch.x[:, cuts].isnan().all(-1)]
        finally:
            for parameter, flag in flags:
                parameter.requires_grad_(flag)
        self._fit_guess(model, states[states.isfinite().all(1)])

    def _fit_guess(self, model: Dynamics, states: Tensor) -> None:
        size = model.system.size
        causes = torch.cat(
            [model.scales.state(states[:, :size]), torch.ones_like(states[:, :1])], 1
        )
        ridge = causes.T @ causes + torch.eye(causes.shape[1]).to(causes)
        hidden = states[:, size : size + len(self.gain)]
        self.guess.copy_(torch.linalg.solve(ridge, causes.T @ hidden))
