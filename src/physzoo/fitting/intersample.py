"""Whether inputs were held between rows, as a command is, or went on, as a measured force does."""

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector

from physzoo.compile.kernel import trainable
from physzoo.data.trajectories import Trajectories
from physzoo.fitting.ard import persistence
from physzoo.fitting.likelihood import MOST_WEIGHTS
from physzoo.fitting.scores import CLEARLY
from physzoo.fitting.stages import Stages
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics
from physzoo.models.linear.arx import DECISIVE
from physzoo.numerics.matrices import assign

STEPS, POINTS, ITERATIONS = 24, 2400, 5


@torch.no_grad()
def inputs_vary_smoothly(model: Dynamics, data: Trajectories) -> bool:
    """Fit short windows both ways, and leave the model as it was."""
    weights = trainable(model)
    is_small = 0 < sum(map(torch.numel, weights)) <= MOST_WEIGHTS and not model.memory
    is_simulated = model.learner() == "second-order" or model.facts.get("refined")
    is_map = "step_range" in model.facts or model.facts.get("integrator") == "semi-implicit"
    if (
        is_map
        or model.facts.get("lead")
        or not (is_small and is_simulated and data.has_smooth_inputs)
    ):
        return False
    before, fits = parameters_to_vector(weights).detach(), []
    for runs in (data, data.led(0.5)):
        fits.append(Stages(model, runs, FitOptions()).shooting(before, STEPS, POINTS))
        fits[-1].solve(ITERATIONS)
        assign(weights, before)
    held, smooth = fits
    gain = 2 * float(held.counts.to(before) @ (held.error / smooth.error).log())
    least = DECISIVE if persistence(smooth) < 2 else -2 * np.log(CLEARLY) * float(held.counts.sum())
    return gain > least
