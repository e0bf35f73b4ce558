import numpy as np
import pytest
from rigs import PENDULUM

import physzoo as pz
import zoo
from physzoo.models.table import build


def pendulum():
    return build("ude", PENDULUM, known={"w": "-9.81*sin(q) - 0.2*w + u"}, learned=[])


@pytest.mark.parametrize("name", ["mlp", "lnn", "phnn", "ensemble", "all three"])
def test_it_predicts_small_offsets(name):
    model, x, u, dx, du = zoo.make(name), np.array([0.3, -0.2]), 0.5, np.array([1, 2]) * 1e-5, 3e-5
    linear = pz.linearise(model, x, [u])
    here, near = (model.predict([0, zoo.DT], [a], [b, b])[1] for a, b in ((x, u), (x + dx, u + du)))
    assert here - x == pytest.approx(linear.drift)
    assert near - here == pytest.approx(linear.A @ dx + linear.B[:, 0] * du, rel=1e-4)


def test_a_hidden_state_that_moves_is_kept():
    linear = pz.linearise(zoo.make("rssm"), [0.3, -0.2])
    assert linear.C.shape == (2, len(linear.A)) and len(linear.A) > 2


def test_the_continuous_form_is_the_textbooks():
    linear = pz.linearise(pendulum(), [np.pi, 0], dt=0.01).continuous()
    found = np.column_stack([linear.A, linear.B, linear.drift])
    assert found == pytest.approx(np.array([[0, 1, 0, 0], [9.81, -0.2, 1, 0]]), abs=1e-5)


def test_lqr_from_python_control_balances_the_model():
    control, model = pytest.importorskip("control"), pz.Filtered(pendulum(), bandwidth=5.0)
    top = np.array([np.pi, 0])
    gain = control.dlqr(pz.linearise(model, top, dt=0.02).to_control(), np.eye(2), 1)[0]
    env = pz.ModelEnv(model, dt=0.02, start=top + 0.1)
    x = env.reset()[0]
    for _ in range(150):
        x = env.step(-gain @ (x - top))[0]
    assert x == pytest.approx(top, abs=1e-3)


def test_a_bad_point_is_refused():
    for x, u, dt in (
        ([1], None, 0.1),
        ([1, np.nan], None, 0.1),
        ([1, 2], "a", 0.1),
        ([1, 2], [0], 0),
    ):
        with pytest.raises(pz.PhyszooError):
            pz.linearise(pendulum(), x, u, dt)
