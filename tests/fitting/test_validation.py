import warnings

import numpy as np
import pytest
from rigs import PENDULUM, pendulum, simulate
from scipy.integrate import odeint
from scipy.signal import lfilter

import physzoo as pz
from physzoo.fitting import fit as fitting
from physzoo.fitting.diagnostics import check_data
from physzoo.fitting.validation import validate

DATA = simulate(PENDULUM, pendulum, 4, 150, noise=0.005)
SISO = pz.System([pz.Scalar("y")], [pz.Input("u")])
TRUE = {"g": 9.81, "c": 0.2, "b": 1.0}


def grey_box(text, data=DATA, **constants):
    with warnings.catch_warnings(action="ignore"):
        return pz.fit("ude", data, known={"w": text}, constants=constants, learned=[])


def notes(model):
    return {note["kind"]: note["message"] for note in model.facts["notes"]}


def lagging(seed=0, rows=300, noise=0.01):
    random = np.random.default_rng(seed)
    u = random.uniform(-1, 1, rows // 5).repeat(5)
    y = lfilter([0, 0.05, 0.04], [1, -1.5, 0.62], u) + noise * random.standard_normal(rows)
    return pz.Trajectories(SISO, [np.arange(rows)], [y], [u])


@pytest.mark.parametrize(
    "guesses", [(1e-9, 1, 1), (1e7, 1e5, 1), (-3e4, 1e-8, 1e9), (0, 0, 0), (5, 0.1, -1e-6)]
)
def test_constants_are_found_from_guesses_that_are_far_off(guesses, tmp_path):
    model = grey_box("-g*sin(q) - c*w + b*u", **dict(zip(TRUE, guesses)))
    assert model.constants == pytest.approx(TRUE, abs=0.01) and not notes(model)
    model.save(tmp_path)
    assert pz.load(tmp_path).constants == model.constants


def test_a_constant_that_divides_or_lies_in_an_exponent_is_found_too():
    model = grey_box("-9.81*sin(q) - exp(-e)*w + u/m", e=1e3, m=1e-6)
    assert model.constants == pytest.approx({"e": np.log(5), "m": 1}, abs=0.02)


@pytest.mark.parametrize(
    ("text", "finding"),
    [
        ("-a*b*sin(q) - c*w + u", "tell the constants 'a' and 'b' apart"),
        ("(-a*sin(q) - 0.2*b*w + c*u)/b", "tell the constants 'a', 'b' and 'c' apart"),
        ("-a*sin(q) - b*w + u + c*max(q - 50, 0)", "determine the constant 'c'"),
    ],
)
def test_constants_that_the_data_leave_open_are_named(text, finding):
    assert finding in notes(grey_box(text, a=3, b=1.5, c=1))["undetermined"]


def test_a_constant_that_is_truly_zero_is_determined():
    assert not notes(grey_box("-a*sin(q) - 0.2*w + u + c", a=5, c=1))


def test_a_force_that_was_not_logged_is_named_and_mere_noise_is_not():
    unlogged = pz.Trajectories(pz.System(PENDULUM.state), DATA.t, DATA.x)
    with pytest.warns(pz.FitWarning, match="miss .* of the motion of 'w'.*not logged"):
        pz.fit("lnn", unlogged)
    noisy = simulate(PENDULUM, pendulum, 4, 150, noise=0.2)
    assert not notes(grey_box("-g*sin(q) - 0.2*w + u", noisy, g=5))


@pytest.mark.parametrize(
    ("law", "is_named"),
    [
        (lambda y, before, extra: 0.3 - 2 * y, True),
        (lambda y, before, extra: np.clip(-4 * y, -1, 1), True),
        (lambda y, before, extra: -y - 3 * (y - before), True),
        (lambda y, before, extra: -2 * y + 0.3 * extra, False),
    ],
)
def test_an_input_is_named_if_it_is_feedback_alone(law, is_named):
    random, y, u = np.random.default_rng(0), np.zeros(400), np.zeros(400)
    for k in range(1, 399):
        u[k] = law(y[k], y[k - 1], random.normal())
        y[k + 1] = 0.95 * y[k] + 0.1 * u[k] + 0.1 * random.normal()
    kinds = [note.kind for note in check_data(pz.Trajectories(SISO, [np.arange(400)], [y], [u]))]
    assert kinds == ["feedback"] * is_named


def test_a_smooth_input_is_no_feedback():
    t = np.arange(0, 30, 0.01)
    u = np.sin(t) + np.sin(0.37 * t**1.3)
    y = odeint(lambda y, s: -y + np.interp(s, t, u), [1.0], t)
    assert not check_data(pz.Trajectories(SISO, [t], [y], [u]))


def test_a_model_that_diverges_on_its_data_says_so():
    with pytest.warns(pz.FitWarning) as said:
        model = pz.fit("ude", lagging(), known={"y": "0.05*y + 0.1*u"}, learned=[])
    assert any("diverges: 'y'" in str(warning.message) for warning in said)
    assert validate(model, lagging()).diverges


def test_auto_passes_over_a_family_that_diverges_and_keeps_a_baseline_that_wins(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        options = {"known": {"y": "0.05*y + 0.1*u"}, "learned": [], "width": 0}
        model = pz.fit("auto", lagging(), **options)
    rows = {row["model"]: row for row in model.facts["ranking"]}
    (kept,) = (row for row in rows.values() if row["note"] == "kept")
    assert "diverges" in rows["ude"]["note"] and kept["model"].startswith(model.family)
    assert kept["error"] <= min(rows["linear"]["error"], rows["persistence"]["error"])
    model.save(tmp_path)
    assert pz.evaluate(pz.load(tmp_path), lagging(1)).rmse["y"] < 0.015


def test_where_nothing_beats_holding_the_last_value_that_is_kept(tmp_path):
    runs = list(np.cumsum(np.random.default_rng(5).standard_normal((5, 40)), 1))  # random walks
    data = pz.Trajectories(pz.System([pz.Scalar("y")]), [np.arange(40)] * 5, runs)
    with pytest.warns(pz.FitWarning) as said:
        model = pz.fit("auto", data)
    assert any("beats the persistence" in str(warning.message) for warning in said)
    model.save(tmp_path)
    assert pz.load(tmp_path).predict(np.arange(5), [[2.0]]).ravel().tolist() == [2] * 5


def test_a_last_fit_that_does_harm_is_dropped(monkeypatch):
    learn = fitting.learn

    def harmful(model, data, fitting):
        learn(model, data, fitting)
        if fitting.final:
            model.offsets.data += 0.1

    monkeypatch.setattr(fitting, "learn", harmful)
    assert grey_box("-g*sin(q) - 0.2*w + u", g=5).constants["g"] == pytest.approx(9.81, abs=0.01)
