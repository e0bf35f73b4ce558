import numpy as np
import pytest
from rigs import PENDULUM, pendulum, simulate

import physzoo as pz
from physzoo.fitting.diagnostics import check_data

DATA = simulate(PENDULUM, pendulum, 4, 300, noise=0.002)


def notes(family, data, **options):
    return {
        note["kind"]: note["message"] for note in pz.fit(family, data, **options).facts["notes"]
    }


def test_a_constant_input_trains_and_is_named():
    free = simulate(PENDULUM, lambda x, u: pendulum(x, 0 * u), 3, 100)
    data = pz.Trajectories(PENDULUM, free.t, free.x, [0 * u for u in free.u])
    with pytest.warns(pz.FitWarning, match="input 'u' is unexcited"):
        model = pz.fit("lnn", data)
    assert pz.evaluate(model, data).rmse["q"] < 1e-3


def test_damped_data_under_a_conservative_model_are_named():
    free = pz.System(PENDULUM.state)
    data = simulate(free, lambda x, u: pendulum(x, np.zeros((len(x), 1))), 4, 300)
    with pytest.warns(pz.FitWarning, match="damped"):
        pz.fit("lnn", data, friction=False, width=0)


def test_a_missing_term_is_named_and_a_right_model_has_no_note():
    options = {"constants": {"g": 9.0}, "learned": []}
    assert not notes("ude", DATA, known={"w": "-g*sin(q) - 0.2*w + u"}, **options)
    assert "'u'" in notes("ude", DATA, known={"w": "-g*sin(q) - 0.2*w"}, **options)["residuals"]


def test_an_undeclared_angle_and_mismatched_units_are_named():
    plain = pz.System([pz.Scalar("q"), pz.Scalar("w")], PENDULUM.inputs)
    wrapped = [np.c_[x[:, 0] % (2 * np.pi), x[:, 1]] for x in DATA.x]
    (note,) = check_data(pz.Trajectories(plain, DATA.t, wrapped, DATA.u))
    assert "'q' jumps by 2 pi" in note.message
    assert not check_data(pz.Trajectories(PENDULUM, DATA.t, wrapped, DATA.u))
    (note,) = check_data(pz.Trajectories(PENDULUM, [1000 * t for t in DATA.t], DATA.x, DATA.u))
    assert note.kind == "units"
