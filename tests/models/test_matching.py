import numpy as np
import pytest
import torch
from rigs import PENDULUM, free_run_error, pendulum, simulate

import physzoo as pz
from physzoo.models.layers import Network
from physzoo.models.neural import gradient_matching as matching
from zoo import scrambled

UNSEEN = simulate(PENDULUM, pendulum, rows=50, seed=1, reach=1)


def started(name, data):
    return scrambled(name, data, size=0, width=8)


@pytest.mark.parametrize(("width", "depth"), [(0, 1), (4, 1), (4, 3)])
def test_the_written_slopes_are_the_true_ones(width, depth):
    torch.manual_seed(0)
    network, inputs = Network(3, 2, width, depth), torch.randn(10, 3)
    shares, weights = torch.rand(2, 5), torch.rand(2, 2)
    averages = weights * (shares[:, None] @ network(inputs).view(2, 5, 2))[:, 0]
    rows = (
        torch.autograd.grad(a, [*network.parameters()], retain_graph=True)
        for a in averages.flatten()
    )
    expected = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
    torch.testing.assert_close(matching._slopes(network, inputs, shares, weights), expected)


@pytest.mark.parametrize("name", ["mlp", "node"])
def test_the_start_is_good_despite_noise_blank_rows_a_pause_and_a_spike(name):
    data = simulate(PENDULUM, pendulum, noise=0.005)
    data.x[0][50:80], data.x[1][100, 1] = np.nan, 9.0
    data.t[2][100:] += 50
    assert free_run_error(started(name, data), UNSEEN) < 0.05


def test_a_channel_that_is_exactly_linear_does_not_hold_back_the_others():
    system = pz.System([pz.Scalar("q"), pz.Scalar("w")], PENDULUM.inputs)
    assert free_run_error(started("node", simulate(system, pendulum)), UNSEEN) < 0.02


@pytest.mark.parametrize("name", ["mlp", "node"])
@pytest.mark.parametrize("rows", [2, 5, 40])
def test_few_rows_and_a_constant_channel_give_finite_weights(name, rows):
    system = pz.System([pz.Scalar("a"), pz.Scalar("still")])
    t = 0.1 * np.arange(rows)
    model = started(name, pz.Trajectories(system, [t], [np.column_stack([np.exp(-t), 0 * t + 3])]))
    x = model.predict(t, [[1, 3]])
    assert np.isfinite(x).all() and (x[:, 1] == 3).all()
