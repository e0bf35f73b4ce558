import numpy as np
import pytest
import torch
from declared_plants import DT, JOINT, errors, pendulum, runs, swing
from hypothesis import given
from hypothesis import strategies as st

import physzoo as pz
from physzoo.models.table import build

pytestmark = pytest.mark.filterwarnings("ignore::physzoo.FitWarning")


def late_runs(steps, seed, count=4, rows=120):
    system = pz.System(JOINT, [pz.Input("tau", delay=steps * DT)])
    return runs(system, pendulum, swing, np.random.default_rng(seed), count, rows)


@pytest.fixture(scope="module")
def late():
    return pz.fit("lnn", late_runs(3, 0))


def test_a_declared_delay_is_fitted_exactly(late):
    assert errors(late, late_runs(3, 1, 2))[0] < 1e-4


@pytest.mark.parametrize(("family", "most"), [("lnn", 2e-3), ("sindy", 0.01), ("auto", 0.01)])
def test_a_delay_may_be_a_fraction_of_a_step(family, most):
    assert errors(pz.fit(family, late_runs(2.4, 2)), late_runs(2.4, 3, 2))[0] < most


@given(st.floats(0.01, 5), st.lists(st.floats(0.1, 1), min_size=1, max_size=8))
def test_the_whole_of_each_input_acts_once_whatever_the_steps(delay, steps):
    system = pz.System([pz.Scalar("y")], [pz.Input("u", delay=delay)])
    model = build("ude", system, known={"y": "u"}, learned=[])
    state = model.initial(model.tensor([[0.0]]))
    with torch.no_grad():
        for dt in steps:
            state = model.step(state, model.tensor([[1.0]]), dt)
        if sum(steps) < np.floor(delay):
            assert state.x.item() < 1e-3
        for _ in range(8):
            state = model.step(state, model.tensor([[0.0]]), 1.0)
    assert state.x.item() == pytest.approx(sum(steps), abs=0.3)


def test_it_is_saved_and_exported_whole(late, tmp_path):
    t, x, u = late_runs(3, 4, 1)[0]
    late.save(tmp_path / "late")
    again = pz.load(tmp_path / "late")
    assert again.system.delays == [3 * DT]
    np.testing.assert_array_equal(again.predict(t, x[:5], u), late.predict(t, x[:5], u))
    assert pz.export(again, tmp_path / "onnx", "onnx").error < 1e-6


def test_discovered_equations_keep_the_delay(tmp_path):
    found = pz.discover(late_runs(3, 5))
    assert "tau" in str(found)
    found.save(tmp_path / "found")
    assert errors(pz.load(tmp_path / "found"), late_runs(3, 6, 2))[0] < 1e-3


def test_an_ensemble_keeps_the_delay():
    data = late_runs(2, 7)
    members = [build("sindy", data.system) for _ in range(2)]
    assert errors(pz.fit(pz.Ensemble(members), data), late_runs(2, 8, 2))[0] < 0.02


@pytest.mark.parametrize("delay", [-0.1, float("nan"), "soon"])
def test_a_delay_is_zero_or_more_seconds(delay):
    with pytest.raises(pz.PhyszooError, match="zero or more seconds"):
        pz.Input("tau", delay=delay)
