import pytest
import torch
from rigs import PENDULUM, pendulum, simulate
from torch.nn.utils import parameters_to_vector

from physzoo.compile.kernel import trainable
from physzoo.fitting.shooting import _Point
from physzoo.fitting.stages import Stages
from physzoo.models.fit_options import FitOptions
from zoo import scrambled


@pytest.mark.parametrize(("stride", "tolerance"), [(1, 1e-3), (4, 0.15)])
@torch.no_grad()
def test_a_short_step_gains_what_its_slopes_promise(stride, tolerance):
    data = simulate(PENDULUM, pendulum, 2, 100, noise=0.01)
    model = scrambled("node", data, width=4, depth=1)
    theta = parameters_to_vector(trainable(model))
    shooting = Stages(model, data, FitOptions()).shooting(0 * theta, 16, 200, stride)
    next(shooting.iterate())
    theta = parameters_to_vector(trainable(model))
    shooting.outlier = 500.0
    shooting.prior *= 0
    shooting.guess = shooting.starts
    start = _Point(theta, shooting.starts, shooting.states, shooting.misses)
    equations = shooting.linearised(start)
    step = 1e-4 * equations.solver(1e-2)(equations.gradient)
    after = shooting.moved(start, step).residuals
    gain = ((shooting.misses**2 - after**2) / shooting.variance).sum() / 2
    assert float(gain) == pytest.approx(equations.promised(step), rel=tolerance)
