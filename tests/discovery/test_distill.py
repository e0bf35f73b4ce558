import numpy as np
import pytest
import rigs

import physzoo as pz

pytestmark = pytest.mark.filterwarnings("ignore::physzoo.errors.FitWarning")


def constants(found):
    return {term["term"]: term["value"] for term in found.terms}


def rubbing(x, u):
    q, w = x.T
    return np.stack([w, -9.81 * np.sin(q) - (0.2 + 0.1 * w) * w + u[:, 0]], 1)


@pytest.fixture(scope="module")
def fitted():
    data = rigs.simulate(rigs.PENDULUM, rubbing, noise=0.005)
    return pz.fit("ude", data, known={"w": "-9.81*sin(q) + u"}), data


def test_a_learned_term_gives_back_the_friction(fitted):
    model, data = fitted
    found = pz.distill(model.learned_term, data)
    assert constants(found) == pytest.approx({"w": -0.2, "w**2": -0.1}, rel=0.03)


def test_a_whole_model_gives_back_the_whole_equation(fitted):
    expected = {"sin(q)": -9.81, "u": 1, "w": -0.2, "w**2": -0.1}
    assert constants(pz.distill(*fitted)) == pytest.approx(expected, rel=0.03)


def test_a_function_of_the_wrong_shape_is_refused(fitted):
    with pytest.raises(pz.PhyszooError, match="shaped like x"):
        pz.distill(lambda x, u: u, fitted[1])
