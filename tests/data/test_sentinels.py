import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rigs import PENDULUM, pendulum, simulate

import physzoo as pz
from physzoo.data.sentinels import without_sentinels

DATA = simulate(PENDULUM, pendulum, 3, 100, noise=0.005)
ONE = pz.System([pz.Scalar("y")], [pz.Input("u")])
T = np.arange(200.0)


def found(y, u=0 * T, system=ONE):
    return without_sentinels(pz.Trajectories(system, [T], [y], [u]))


@given(
    st.sampled_from([-9999, -999.9, 65535, 1e30, -3.4e38, 1234.5, -4000]),
    st.integers(0, 199),
    st.integers(1, 90),
)
def test_a_sentinel_is_unmeasured_wherever_and_however_long_it_stands(value, first, length):
    y = 20 + np.sin(T / 9)
    marked, expected = y.copy(), y.copy()
    marked[first : first + length], expected[first : first + length] = value, np.nan
    data, (sentinel,) = found(marked)
    np.testing.assert_array_equal(data.x[0][:, 0], expected)
    assert sentinel[:2] == ("y", value) and np.isfinite(marked).all()


def test_a_sensor_that_drops_to_zero_is_unmeasured():
    assert np.isnan(found(np.where(T % 50 == 9, 0, 300 + np.sin(T)))[0].x[0][:, 0]).sum() == 4


@pytest.mark.parametrize(
    "y",
    [
        0.1**T,
        np.r_[1, 0.2 * 0.7 ** T[:-1]],
        np.where(T > 150, 50, 0) + 0.01 * np.sin(T),
        np.where(T % 40 == 7, 1.0, 0),
        np.exp(T / 5),
        990 + T / 10,
        np.convolve(T % 70 == 30, 0.2 ** T[:9])[:200] + 1e-4 * np.sin(T),
    ],
    ids=["decay", "far start", "step", "switch", "growth", "through 999", "pulses"],
)
def test_real_motion_is_kept(y):
    assert not found(y)[1]


def test_a_wrapped_angle_is_kept():
    q = (np.pi - 0.02 + 0.01 * np.random.default_rng(0).normal(size=200) + np.pi) % (
        2 * np.pi
    ) - np.pi
    assert q.min() < 0 and not found(q, system=pz.System([pz.Angle("y")], ONE.inputs))[1]


def test_an_input_is_held_over_a_code_and_keeps_a_pulse():
    u = np.sin(T)
    u[[20, 60]] = -9999, 400
    held = found(np.sin(T), u)[0].u[0][:, 0]
    assert held[20] == u[19] and held[60] == 400


def test_sentinels_change_no_fit_score_or_equation():
    x, u = [x.copy() for x in DATA.x], [u.copy() for u in DATA.u]
    x[0][0, 0], x[1][40:48, 1], u[2][33] = -9999, 32767, -9999
    spoiled = pz.Trajectories(PENDULUM, DATA.t, x, u)
    with pytest.warns(pz.FitWarning, match="missing readings"):
        model, equations = pz.fit("node", spoiled, width=4, depth=1), pz.discover(spoiled).equations
    assert max(pz.evaluate(model, data).rmse["q"] for data in (DATA, spoiled)) < 0.05
    terms = {str(term): c for term, c in equations["w"].as_coefficients_dict().items()}
    assert terms == pytest.approx({"sin(q)": -9.81, "w": -0.2, "u": 1}, abs=0.02)


def test_a_code_in_the_past_of_a_prediction_is_no_measurement():
    model, (t, x, u) = pz.fit("node", DATA, width=4, depth=1), DATA[0]
    coded, blank = x[:10].copy(), x[:10].copy()
    coded[-1, 1], blank[-1, 1] = -9999, np.nan
    assert np.array_equal(model.predict(t, coded, u), model.predict(t, blank, u))


def test_training_from_logs_passes_over_sentinels():
    x = [x.copy() for x in DATA.x]
    x[1][40:48, 1] = 32767
    logs = pz.Trajectories(PENDULUM, DATA.t, x, DATA.u)
    with pytest.warns(pz.FitWarning, match="missing readings"):
        agent = pz.train(logs=logs, reward="-w**2", updates=1)
    assert agent.model.scales.spread[1] < 10
