"""Constants and their intervals under process noise, feedback, stiffness and smooth inputs."""

import warnings

import numpy as np
import pytest
from scipy.integrate import odeint
from scipy.signal import lfilter

import physzoo as pz

SISO = pz.System([pz.Scalar("y")], [pz.Input("u")])
STEP = 0.1


def grey(data, known, constants, **options):
    with warnings.catch_warnings(action="ignore"):
        return pz.fit("ude", data, known=known, constants=constants, learned=[], **options)


def first_order(seed, a, gain=0.0, process=0.0, noise=0.02, colour=0.0, rows=800):
    """y' = a y + 2 u, where u feeds the measurement back."""
    random, (y, u), x = np.random.default_rng(seed), np.zeros((2, rows)), 0.0
    errors = lfilter([noise], [1, -colour], random.standard_normal(rows))
    targets, pole = np.repeat(random.uniform(-0.5, 0.5, rows // 5), 5), np.exp(a * STEP)
    for k in range(rows):
        y[k] = x + errors[k]
        u[k] = targets[k] - gain * y[k]
        x = pole * x + 2 * (pole - 1) / a * u[k] + process * random.standard_normal()
    return pz.Trajectories(SISO, [STEP * np.arange(rows)], [y], [u])


@pytest.mark.parametrize(
    ("a", "settings"),
    [
        (-1.0, {"noise": 0.05}),
        (-1.0, {"noise": 0.03, "colour": 0.9}),
        (-1.0, {"gain": 2.0, "process": 0.05}),
        (1.5, {"gain": 2.0, "process": 0.03}),
    ],
)
def test_intervals_hold_the_truth_and_are_tight(a, settings):
    misses = []
    for seed in range(3):
        model = grey(first_order(seed, a, **settings), {"y": "a*y + b*u"}, {"a": -0.5, "b": 1})
        for name, truth in (("a", a), ("b", 2)):
            low, high = model.intervals[name]
            assert low < model.constants[name] < high < low + 1
            misses.append(abs(model.constants[name] - truth) / (high - low) * 2 * 1.96)
    assert max(misses) < 3.3 and np.mean(misses) > 0.2  # in standard errors


def test_an_interval_ends_at_a_bound_and_is_saved(tmp_path):
    known, constants = {"y": "-y + 2*u + c"}, {"c": 0.1}
    grey(first_order(0, -1.0), known, constants, bounds={"c": (0, None)}).save(tmp_path)
    low, high = pz.load(tmp_path).intervals["c"]
    assert 0 <= low < 1e-3 and low < high < 0.01


def test_a_constant_may_differ_from_run_to_run():
    def run(seed, room):
        t, y, u = first_order(seed, -1.0, rows=200)[0]
        return t, y + room, u

    data = pz.Trajectories(SISO, *map(list, zip(*map(run, range(5), (19, 23, 20, 22, 21.5)))))
    known, constants = {"y": "(room - y)/tau + b*u"}, {"room": 20, "tau": 2, "b": 1}
    model = grey(data, known, constants, per_run=["room"])
    assert (model.constants["tau"], model.constants["b"]) == pytest.approx((1, 2), 0.03)
    assert 19 < model.constants["room"] < 23
    t, y, u = run(9, 24.0)
    assert np.std(model.predict(t, y[:50], u) - y) < 0.03
    assert np.abs(model.predict(t, y[:50], u) - y)[50:].mean() < 0.03


def test_stiff_equations_are_integrated_implicitly():
    t, system = np.linspace(0, 40, 81), pz.System([pz.Scalar("slow"), pz.Scalar("fast")])
    x = odeint(lambda x, _: [-0.1 * x[1], 400 * (x[0] ** 2 - x[1])], [2, 4], t)
    known = {"slow": "-a*fast", "fast": "400*(b*slow**2 - fast)"}
    model = grey(pz.Trajectories(system, [t], [x]), known, {"a": 0.3, "b": 0.7})
    assert model.facts["integrator"] == "implicit"
    assert model.constants == pytest.approx({"a": 0.1, "b": 1}, 0.005)


def test_a_map_takes_its_next_values_and_no_other_step():
    x = [0.2]
    for _ in range(150):
        x.append(x[-1] * np.exp(2.8 * (1 - x[-1] / 1.5)))
    t, data = 0.5 * np.arange(151), x + 0.001 * np.random.default_rng(0).standard_normal(151)
    runs = pz.Trajectories(pz.System([pz.Scalar("n")]), [t], [data])
    model = grey(runs, {"n": "n*exp(r*(1 - n/K))"}, {"r": 2, "K": 1}, discrete=True)
    assert model.constants == pytest.approx({"r": 2.8, "K": 1.5}, 0.002)
    with pytest.raises(pz.PhyszooError, match="is discrete"):
        model.predict([0, 0.2], [[1.0]])


@pytest.mark.parametrize("is_held", [False, True])
def test_whether_an_input_is_held_comes_from_the_data(is_held):
    t = STEP * np.arange(400)
    u = np.sin(1.3 * t) + np.sin(3.1 * t)
    y = odeint(lambda y, s: -y + 2 * (np.sin(1.3 * s) + np.sin(3.1 * s)), 0, t)[:, 0]
    y = lfilter([0, 2 - 2 * np.exp(-STEP)], [1, -np.exp(-STEP)], u) if is_held else y
    y += 0.005 * np.random.default_rng(0).standard_normal(400)
    model = grey(pz.Trajectories(SISO, [t], [y], [u]), {"y": "a*y + b*u"}, {"a": -2, "b": 1})
    assert model.facts.get("lead") == (None if is_held else 0.5)
    assert model.constants == pytest.approx({"a": -1, "b": 2}, 0.01)


def test_an_unmeasured_state_needs_no_typical_value():
    system = pz.System([pz.Scalar("y"), pz.Scalar("core")], SISO.inputs)
    random, t = np.random.default_rng(0), STEP * np.arange(600)
    u = np.repeat(random.uniform(0, 1, 12), 50)
    rate = lambda x, s: [2 * (x[1] - x[0]), (300 + 40 * u[min(int(s / STEP), 599)] - x[1]) / 3]  # noqa: E731
    y = odeint(rate, [300, 300], t, hmax=0.05)[:, 0] + 0.05 * random.standard_normal(600)
    data = pz.Trajectories(system, [t], [np.c_[y, y * np.nan]], [u])
    known = {"y": "2*(core - y)", "core": "(base + gain*u - core)/tau"}
    model = grey(data, known, {"base": 290, "gain": 30, "tau": 4})
    assert model.constants == pytest.approx({"base": 300, "gain": 40, "tau": 3}, 0.01)


def test_single_steps_give_constants_and_no_intervals():
    starts = np.random.default_rng(0).uniform(0.5, 2, 100)
    steps = [np.array([x, x * np.exp(-0.07)]) for x in starts]
    data = pz.Trajectories(pz.System([pz.Scalar("x")]), [np.array([0, 0.1])] * 100, steps)
    with warnings.catch_warnings(action="ignore", category=pz.FitWarning):
        model = pz.fit("ude", data, known={"x": "-k*x"}, constants={"k": 0.3}, learned=[])
    assert model.constants["k"] == pytest.approx(0.7, rel=1e-3)
    with pytest.raises(pz.PhyszooError, match="three rows"):
        assert model.intervals
