import numpy as np
import pytest
import torch
from declared_plants import (
    DT,
    GREY_BOX,
    JOINT,
    TIP,
    TORQUE,
    TRUE,
    errors,
    pendulum,
    runs,
    swing,
    tip_alone,
)

import physzoo as pz
from physzoo.models.table import build

pytestmark = pytest.mark.filterwarnings("ignore::physzoo.FitWarning")


def tip_runs(seed, count=4, rows=150, noise=0.002):
    return runs(TIP, pendulum, swing, np.random.default_rng(seed), count, rows, tip_alone, noise)


@pytest.fixture(scope="module")
def arm():
    return pz.fit("ude", tip_runs(0), **GREY_BOX)


def test_a_grey_box_seen_only_through_its_tip_gives_its_constants(arm):
    assert arm.constants == pytest.approx(TRUE, rel=0.02)


def test_a_prediction_holds_the_state_and_then_the_outputs(arm):
    def whole(x):
        return *x, *tip_alone(x)[2:]

    t, x, u = runs(TIP, pendulum, swing, np.random.default_rng(1), 1, 120, whole)[0]
    past = x[:20].copy()
    past[:, :2] = np.nan
    np.testing.assert_allclose(arm.predict(t, past, u), x, atol=0.02)


def test_it_is_saved_and_exported_whole(arm, tmp_path):
    t, x, u = tip_runs(2, 1)[0]
    arm.save(tmp_path / "arm")
    again = pz.load(tmp_path / "arm")
    assert (again.family, again.constants) == ("ude", arm.constants)
    np.testing.assert_array_equal(again.predict(t, x[:20], u), arm.predict(t, x[:20], u))
    assert pz.export(again, tmp_path / "casadi", "casadi").error < 1e-6


def test_outputs_follow_a_state_that_was_projected(arm):
    limited = pz.Projected(arm, limits={"q": (-0.1, 0.1)})
    x = limited.predict(DT * np.arange(40), [[0, 2, np.nan, np.nan]], np.zeros((40, 1)))
    assert x[:, 0].max() == pytest.approx(0.1)
    np.testing.assert_allclose(x[:, 2], arm.constants["l"] * np.sin(x[:, 0]), atol=1e-9)


@pytest.mark.parametrize("family", ["lnn", "sindy", "mlp"])
def test_any_family_learns_behind_a_known_sensor(family):
    model = pz.fit(family, tip_runs(3, noise=0), outputs=GREY_BOX["outputs"], constants={"l": 1})
    assert model.constants["l"] == pytest.approx(0.7, rel=0.01)
    assert errors(model, tip_runs(4, 2, 50, 0))[2:].max() < 0.05


def test_an_output_without_an_equation_is_learned_from_the_measured_state():
    system = pz.System(JOINT, TORQUE, outputs=[pz.Output("strain")])

    def made(seed, count):
        random = np.random.default_rng(seed)
        return runs(system, pendulum, swing, random, count, 100, lambda x: [*x, 3 * np.sin(x[0])])

    assert errors(pz.fit("sindy", made(0, 6)), made(1, 2))[2] < 0.05


def test_an_output_may_read_the_input_that_has_acted():
    system = pz.System(JOINT, TORQUE, outputs=[pz.Output("load")])
    model = build("ude", system, known={"w": "tau"}, outputs={"load": "2*tau + w"}, learned=[])
    start = model.initial(torch.tensor([[0.0, 1.0, torch.nan]], dtype=torch.float64))
    x = model.step(start, torch.tensor([[3.0]], dtype=torch.float64), 0.1).x
    assert x[0, 1:].tolist() == pytest.approx([1.3, 7.3])


def test_a_system_may_declare_no_state():
    system = pz.System(inputs=TORQUE, outputs=[pz.Output("y")])

    def made(seed, count):
        random = np.random.default_rng(seed)
        return runs(system, lag, lambda _: [0, 0], random, count, 200, lambda x: x[:1])

    def lag(_, x, u):
        return [x[1], 30 * (u[0] - x[0]) - 4 * x[1]]

    assert errors(pz.fit("nss", made(0, 3), width=0), made(1, 2))[0] < 0.02


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": {"across": "sin(theta)"}}, "theta"),
        ({"outputs": {"across": "2*tau"}}, "names no state"),
        ({"outputs": {"side": "sin(q)"}}, "side"),
        ({"outputs": {"up": "q"}, "constants": {"l": 1}}, "No equation uses"),
        ({}, "nothing ties the outputs"),
    ],
)
def test_a_sensor_that_makes_no_sense_is_refused(options, message):
    with pytest.raises(pz.PhyszooError, match=message):
        pz.fit("lnn", tip_runs(0, 1, 50), **options)
