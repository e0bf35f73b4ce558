"""The learner for small models: single steps first, then longer and longer simulated windows."""

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector

from physzoo.data.trajectories import Trajectories
from physzoo.data.windows import Windows
from physzoo.dynamics.effort import Effort
from physzoo.dynamics.interface import Dynamics
from physzoo.dynamics.stepper import Stepper
from physzoo.fitting.shooting import Shooting
from physzoo.kernels.kernel import trainable

WINDOWS = (1, 16, 64)


def fit_second_order(model: Dynamics, data: Trajectories, effort: Effort) -> None:
    stepper, random = Stepper(model, tuned=True), np.random.default_rng(effort.seed)
    anchor = parameters_to_vector(trainable(model)).detach()
    anchor = torch.zeros_like(anchor) if effort.warm else anchor
    lengths = WINDOWS[:1] if effort.quick else WINDOWS
    iterations = 25 if effort.quick else 60
    with effort.bar(len(lengths) * iterations) as bar:
        for steps in lengths:
            windows = Windows(data.filled() if steps == 1 else data)
            starts = windows.starts(steps)
            starts = np.sort(random.permutation(starts)[: (2000 if steps == 1 else 8000) // steps])
            batch = windows.cut(starts, steps).to(anchor)
            shooting = Shooting(stepper, batch, anchor, free_starts=steps > 1)
            error = shooting.solve(iterations, 2e-2 if effort.quick else 2e-3, bar.update)
    model.facts["error"] = (error * model.scales.spread).tolist()
