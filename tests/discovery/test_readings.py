"""Discovery under smooth and late inputs, behind sensors, of maps, and of many channels."""

import numpy as np
import pytest
import sympy
from scipy.integrate import odeint

import physzoo as pz

FORCED = pz.System([pz.Position("x"), pz.Velocity("v", of="x")], [pz.Input("f")])
SWING = [pz.Angle("q"), pz.Velocity("w", of="q")]


def coefficients(equation):
    return {
        str(term): float(c) for term, c in sympy.expand(equation).as_coefficients_dict().items()
    }


def reloaded(model, folder):
    model.save(folder)
    return pz.load(folder)


def test_a_smooth_input_is_not_taken_as_held(tmp_path):
    t = np.arange(0, 40, 0.05)
    force = np.sin(2.3 * t) + np.cos(0.6 * t)
    x = odeint(
        lambda x, t: [x[1], -0.3 * x[1] - 2 * x[0] + np.sin(2.3 * t) + np.cos(0.6 * t)], [0, 0], t
    )
    noisy = x + 0.003 * np.random.default_rng(1).standard_normal(x.shape)
    found = reloaded(pz.discover(pz.Trajectories(FORCED, [t], [noisy], [force])), tmp_path)
    assert coefficients(found.equations["v"]) == pytest.approx({"v": -0.3, "x": -2, "f": 1}, 0.01)
    assert np.abs(found.predict(t, x[:1], force) - x).max() < 0.01


def test_a_delay_that_was_not_declared_is_found(tmp_path):
    random, t, x = np.random.default_rng(0), np.arange(700) * 0.05, [np.zeros(2)]
    u = np.repeat(random.uniform(-2, 2, 140), 5)
    for force in np.r_[np.zeros(6), u[:-7]]:
        rate = lambda x, _, f=force: [x[1], -0.5 * x[1] - x[0] - x[0] ** 3 + f]  # noqa: E731
        x.append(odeint(rate, x[-1], [0, 0.05])[1])
    noisy = x + 0.002 * random.standard_normal((700, 2))
    found = reloaded(pz.discover(pz.Trajectories(FORCED, [t], [noisy], [u])), tmp_path)
    assert found.system.delays == pytest.approx([0.3])
    expected = {"v": -0.5, "x": -1, "x**3": -1, "f": 1}
    assert coefficients(found.equations["v"]) == pytest.approx(expected, 0.02)
    assert np.abs(found.predict(t[:200], noisy[:50], u[:200]) - x[:200]).max() < 0.03


@pytest.mark.parametrize("step", [1.0, 0.1])
def test_a_map_is_found_as_one(step, tmp_path):
    x = [(0.1, 0.1)]
    for _ in range(320):
        x.append((1 - 1.4 * x[-1][0] ** 2 + x[-1][1], 0.3 * x[-1][0]))
    t, x, system = step * np.arange(300), np.array(x), pz.System([pz.Scalar("a"), pz.Scalar("b")])
    found = reloaded(pz.discover(pz.Trajectories(system, [t], [x[:300]])), tmp_path)
    assert coefficients(found.equations["a"]) == pytest.approx({"1": 1, "a**2": -1.4, "b": 1}, 1e-4)
    assert str(found).startswith("a[k+1] = ") and "a[k+1]" in found.latex
    assert np.abs(found.predict(t[:8], x[310:311]) - x[310:318]).max() < 1e-3


def swings(noise):
    t, random = np.linspace(0, 6, 300), np.random.default_rng(0)
    runs = [odeint(lambda x, _: [x[1], -9 * np.sin(x[0]) - 0.3 * x[1]], [q, 0], t) for q in (2, -1)]
    tips = [np.c_[x, 0.5 * np.sin(x[:, 0]), -0.5 * np.cos(x[:, 0])] for x in runs]
    system = pz.System(SWING, outputs=[pz.Output("across"), pz.Output("up")])
    return system, t, tips, [x + noise * random.standard_normal(x.shape) for x in tips]


def test_a_state_that_only_sensors_show(tmp_path):
    system, t, true, rows = swings(0.001)
    for x in rows:
        x[:, :2] = np.nan
    outputs = {"across": "0.5*sin(q)", "up": "-0.5*cos(q)"}
    found = reloaded(pz.discover(pz.Trajectories(system, [t, t], rows), outputs=outputs), tmp_path)
    assert coefficients(found.equations["w"]) == pytest.approx({"sin(q)": -9, "w": -0.3}, 0.01)
    assert np.abs(found.predict(t, rows[0][:40]) - true[0])[:, 2:].max() < 0.02


def test_the_equations_of_outputs_are_found():
    system, t, true, rows = swings(0.002)
    found = pz.discover(pz.Trajectories(system, [t, t], rows))
    assert "across = 0.5" in str(found).replace("0.499", "0.5") and "*cos(q)" in str(found)
    assert np.abs(found.predict(t, rows[0][:40]) - true[0])[:, 2:].max() < 0.02


def test_outputs_that_tell_nothing_of_the_state_are_refused():
    system, t, _, rows = swings(0.0)
    rows[0][:, :2] = np.nan
    with pytest.raises(pz.PhyszooError, match="nothing ties the outputs"):
        pz.discover(pz.Trajectories(system, [t], rows[:1]))


def test_more_than_sixteen_channels():
    size, random, t = 18, np.random.default_rng(0), np.arange(300) * 0.02

    def ring(x, _):
        return (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + 8

    x = odeint(ring, 4 * random.standard_normal(size), t) + 0.005 * random.standard_normal(
        (300, size)
    )
    system = pz.System([pz.Scalar(f"x{i}") for i in range(size)])
    found = pz.discover(pz.Trajectories(system, [t], [x]))
    assert len(found.terms) == 4 * size
    expected = {"1": 8, "x5": -1, "x4*x6": 1, "x3*x4": -1}
    assert coefficients(found.equations["x5"]) == pytest.approx(expected, 0.02)
