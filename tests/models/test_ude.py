import numpy as np
import pytest
import sympy
import torch
from rigs import PENDULUM, free_run_error, pendulum, simulate

import physzoo as pz
from physzoo.models.table import build
from zoo import runs, scrambled


def test_constants_are_found_from_far_off_and_fixed_ones_stay():
    known, guesses = {"w": "-g/length*sin(q) - c*w + u"}, {"g": 0.1, "c": -1.0}
    model = pz.fit("ude", runs(), known=known, constants=guesses, fixed={"length": 2}, learned=[])
    assert model.constants == pytest.approx({"g": 19.62, "c": 0.2}, rel=1e-3)


def test_the_learned_term_is_the_missing_friction():
    data = simulate(PENDULUM, pendulum, rows=100, noise=0.002)
    known = {"w": "-g*sin(q) + u"}
    model = pz.fit("ude", data, known=known, constants={"g": 5}, reads=["w"])
    x = np.stack([np.zeros(5), np.linspace(-2, 2, 5)], 1)
    assert model.constants["g"] == pytest.approx(9.81, rel=0.01)
    assert model.learned_term(x) == pytest.approx(-0.2 * x * [0, 1], abs=0.03)


def test_channels_that_are_not_learned_follow_their_equations_exactly():
    data = simulate(pz.System([pz.Scalar("a"), pz.Scalar("b")], PENDULUM.inputs), pendulum, rows=9)
    model = scrambled("ude", data, 1.0, known={"a": "2*b + u"}, learned=["b"])
    x, u = torch.randn(4, 2).double(), torch.randn(4, 1).double()
    assert torch.equal(model.derivative(x, u)[:, 0], 2 * x[:, 1] + u[:, 0])


def test_a_function_must_be_given_again_at_load(tmp_path):
    def known(x, u, constants):
        return torch.stack([x[:, 1], u[:, 0] - constants["g"] * x[:, 0].sin() - 0.2 * x[:, 1]], 1)

    pz.fit("ude", runs(), known=known, constants={"g": 5}, learned=[]).save(tmp_path)
    with pytest.raises(pz.PhyszooError, match="Pass known="):
        pz.load(tmp_path)
    assert pz.load(tmp_path, known=known).constants["g"] == pytest.approx(9.81, rel=1e-3)


def test_sympy_is_known_physics_whatever_the_names():
    system = pz.System([pz.Scalar("E"), pz.Scalar("tank 2")])
    a, b = sympy.Symbol("E"), sympy.Symbol("tank 2")
    model = build("ude", system, known={"E": sympy.E * a - abs(b) / 3, "tank 2": 2}, learned=[])
    slope = model.derivative(torch.tensor([[2.0, -6.0]]).double(), torch.zeros(1, 0))
    assert slope[0].tolist() == pytest.approx([2 * np.e - 2, 2])


@pytest.mark.parametrize(
    "options",
    [
        {"known": "w"},
        {"known": {"z": "w"}},
        {"known": {"w": "g"}},
        {"known": {"w": "__import__('os')"}},
        {"known": lambda x, u: x[:, 0]},
        {"known": lambda x: x},
        {"known": {"w": "q"}, "constants": {"q": 1}},
        {"known": {"w": "q"}, "constants": {"g": 1}},
        {"known": {"w": "g"}, "constants": {"g": "high"}},
        {"known": {"w": "g"}, "constants": {"g": 1}, "fixed": {"g": 1}},
        {"learned": ["u"]},
        {"reads": []},
        {"typical": {"z": 1}},
        {"width": 0.5},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(pz.PhyszooError):
        build("ude", PENDULUM, **options)


def test_equations_with_nothing_to_learn_are_fitted_and_saved(tmp_path):
    data = simulate(PENDULUM, pendulum, rows=60)
    pz.fit("ude", data, known={"w": "-9.81*sin(q) - 0.2*w + u"}, learned=[]).save(tmp_path)
    assert free_run_error(pz.load(tmp_path), data) < 1e-3
