import pytest
import torch
from rigs import PENDULUM, pendulum, simulate
from torch.nn.utils import parameters_to_vector

from physzoo.dynamics.effort import Effort
from physzoo.fitting.stages import Stages
from physzoo.kernels.kernel import trainable
from zoo import scrambled


@pytest.mark.parametrize(("stride", "tolerance"), [(1, 1e-3), (4, 0.15)])
@torch.no_grad()
def test_a_short_step_gains_what_its_slopes_promise(stride, tolerance):
    data = simulate(PENDULUM, pendulum, 2, 100, noise=0.01)
    model = scrambled("node", data, width=4, depth=1)
    theta = parameters_to_vector(trainable(model))
    shooting = Stages(model, data, Effort()).shooting(0 * theta, 16, 200, stride)
    next(shooting.iterate())
    theta = parameters_to_vector(trainable(model))
    shooting.variance = shooting.error.square() * 1e4  # so that no error counts as an outlier
    shooting.prior *= 0
    shooting.guess = shooting.starts
    equations = shooting.linearise(theta)
    step = tuple(1e-4 * part for part in equations.solver(1e-2)(equations.gradient))
    after = shooting._moved(theta, step).misses
    gain = ((shooting.misses**2 - after**2) / shooting.variance).sum() / 2
    assert float(gain) == pytest.approx(equations.promised(step), rel=tolerance)
