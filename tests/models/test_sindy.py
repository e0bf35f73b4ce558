import bodies
import numpy as np
import pytest
import rigs
import sympy

import physzoo as pz
from physzoo.dynamics.stepper import Stepper
from physzoo.system.equations import Expression


def constants(model, channel):
    names = model.system.names + model.system.input_names
    found = Expression(model.text[channel], names).sympy().as_coefficients_dict()
    return {str(term): float(value) for term, value in found.items()}


@pytest.mark.parametrize("unit", [1.0, 1000.0])
def test_finds_a_pendulum_in_any_unit_of_torque(unit):
    data = rigs.simulate(rigs.PENDULUM, rigs.pendulum, noise=0.002)
    data = pz.Trajectories(data.system, data.t, data.x, [u * unit for u in data.u])
    model = pz.fit("sindy", data)
    expected = {"sin(q)": -9.81, "w": -0.2, "u": 1 / unit}
    assert constants(model, "w") == pytest.approx(expected, rel=0.03)
    assert model.text["q"] == "w"
    assert type(Stepper(model).kernel).__name__ == "Kernel"


def test_learns_a_simulator_with_semi_implicit_steps_from_one_episode():
    u = np.random.default_rng(0).uniform(-2, 2, (200, 1))
    x = [np.array([2.0, 0.0])]
    for (torque,) in u[:-1]:
        w = x[-1][1] + 0.05 * (15 * np.sin(x[-1][0]) + 3 * torque)
        x.append(np.array([x[-1][0] + 0.05 * w, w]))
    model = pz.fit("sindy", pz.Trajectories(rigs.PENDULUM, [0.05 * np.arange(200)], [x], [u]))
    assert constants(model, "w") == pytest.approx({"sin(q)": 15, "u": 3}, rel=1e-6)


def test_a_channel_that_never_moves_has_no_terms():
    t = np.linspace(0, 5, 100)
    system = pz.System([pz.Scalar("a"), pz.Scalar("b")])
    model = pz.fit("sindy", pz.Trajectories(system, [t], [np.c_[np.exp(-t), 0 * t]]))
    assert Expression(model.text["b"], "ab").sympy() == sympy.S.Zero
    assert constants(model, "a") == pytest.approx({"a": -1}, rel=1e-3)


def test_penalties_are_refused():
    data = rigs.simulate(rigs.PENDULUM, rigs.pendulum, rows=30)
    with pytest.raises(pz.PhyszooError, match="cannot heed penalties"):
        pz.fit("sindy", data, penalties=[pz.InvariantPenalty("w")])


def test_a_threshold_asks_for_thresholded_least_squares():
    pytest.importorskip("pysindy")
    data = rigs.simulate(rigs.PENDULUM, rigs.pendulum, noise=0.002)
    found = constants(pz.fit("sindy", data, degree=1, threshold=0.1), "w")
    assert found == pytest.approx({"sin(q)": -9.81, "u": 1}, rel=0.1)


def test_finds_eulers_equations_and_thrust_along_a_body_axis(tmp_path):
    data = bodies.flown(bodies.DRONE, bodies.drone, noise=0.002)
    model = pz.fit("sindy", bodies.with_flipped_signs(data))
    assert constants(model, "w_x") == pytest.approx({"a": 1, "w_y*w_z": -0.7}, rel=0.005)
    t, x, u = bodies.flown(bodies.DRONE, bodies.drone, runs=1, rows=101, seed=1)[0]
    predicted = model.predict(t, x[:1], u)
    assert np.abs(predicted - x).max() < 0.01 and model.weight.numel() < 100
    model.save(tmp_path)
    assert np.array_equal(pz.load(tmp_path).predict(t, x[:1], u), predicted)
