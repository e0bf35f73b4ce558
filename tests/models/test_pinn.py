import pytest
from rigs import PENDULUM, free_run_error, pendulum, simulate

import physzoo as pz


def test_the_flow_map_finds_a_constant_and_takes_steps_it_never_saw():
    known = {"w": "-g*sin(q) - 0.2*w + u"}
    data = simulate(PENDULUM, pendulum, rows=100, noise=0.002)
    model = pz.fit("pinn", data, known=known, constants={"g": 4}, learned=[])
    assert model.constants["g"] == pytest.approx(9.81, rel=0.002)
    coarse = simulate(PENDULUM, pendulum, rows=30, dt=0.07, seed=1, reach=0.8)
    assert free_run_error(model, coarse) < 2e-3
    for parameter in model.network.parameters():
        parameter.data.zero_()
    assert free_run_error(model, coarse) > 1e-2  # the network does the work of a higher order


def test_a_field_is_sent_to_the_right_tool():
    from physzoo.models.table import build

    with pytest.raises(pz.PhyszooError, match="solve_pinn"):
        build("pinn", pz.System([pz.Scalar("u")], domain=pz.Grid((8,), (1.0,))))
