import contextlib

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import physzoo as pz
from physzoo.pde.pinns.network import JetNetwork
from physzoo.pde.pinns.problem import Problem
from physzoo.runtime import seeded

A, B = np.random.default_rng(0).random((2, 200))
SPRING = {"equations": "q_tt = -k*q", "over": {"t": (0, 2)}}


@pytest.fixture(scope="module")
def spring():
    return pz.solve_pinn(**SPRING, conditions={"t=0": ["q = 0", "q_t = 3e-3"]}, constants={"k": 9})


def test_an_ode_and_its_derivative_in_small_units(spring):
    assert spring(t=2 * A) == pytest.approx(1e-3 * np.sin(6 * A), abs=1e-6)
    assert spring("q_t", t=2 * A) == pytest.approx(3e-3 * np.cos(6 * A), abs=1e-5)
    with pytest.raises(pz.PhyszooError, match="within 0 to 2"):
        spring(t=2.5)


def test_a_solution_reloads_exactly(spring, tmp_path):
    spring.save(tmp_path)
    assert np.array_equal(pz.load_solution(tmp_path)(t=A), spring(t=A))


def test_heat_on_a_ring():
    start = {"t=0": "T = 300 + sin(2*pi*x)"}
    over = {"t": (0, 1), "x": (0, 1)}
    solution = pz.solve_pinn("T_t = 0.02*T_xx", over, start, periodic="x", tolerance=3e-3)
    exact = 300 + np.exp(-0.08 * np.pi**2 * A) * np.sin(2 * np.pi * B)
    assert solution(t=A, x=B) == pytest.approx(exact, abs=5e-3)


def test_a_steady_plane_with_a_flux_on_one_side():
    sides = {
        "x=0": "u = sin(y)",
        "x=1": "u_x = exp(1)*sin(y)",
        "y=0": "u = 0",
        "y=1": "u = exp(x)*sin(1)",
    }
    solution = pz.solve_pinn(
        "u_xx + u_yy = 0", {"x": (0, 1), "y": (0, 1)}, sides, width=6, tolerance=2e-3
    )
    assert solution(x=A, y=B) == pytest.approx(np.exp(A) * np.sin(B), abs=5e-3)


def test_an_unknown_constant_from_noisy_measurements_alone():
    q = np.sin(6 * A + 1) + 0.01 * np.random.default_rng(1).standard_normal(len(A))
    q[::7] = np.nan
    solution = pz.solve_pinn(**SPRING, unknown={"k": 2}, measurements={"t": 2 * A, "q": q}, width=8)
    assert solution.constants["k"] == pytest.approx(9, rel=0.01)


@pytest.mark.parametrize("along", [(0,), (1, 1), (0, 1), (0, 0, 1), (1, 1, 1, 1), (0, 0, 1, 1)])
def test_carried_derivatives_match_finite_differences(along):
    box, one = torch.tensor([[0.0, -1], [2, 2]]).double(), torch.ones(1).double()
    network, points = JetNetwork(box, [1], one, 2 * one, 5, 2, one), torch.tensor(np.c_[A, B])
    with seeded(0):
        network.draw()
    shift = 1e-5 * torch.eye(2).double()[along[-1]]
    slope = (network(points + shift, along[:-1]) - network(points - shift, along[:-1])) / 2e-5
    torch.testing.assert_close(network(points, along), slope, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"conditions": {"t=0": "q = 1"}}, "need 2 condition"),
        ({"conditions": {"t=3": "q = 1"}}, "outside"),
        ({"conditions": {"t=0": ["1", "q_t = 0"]}}, "names no field"),
        ({"equations": "q_tt = -kk*q"}, "kk"),
        ({"equations": "q_tt = p_t"}, "one equation for each"),
        ({"over": {"t": (1, 1)}}, "ranges"),
        ({"constants": {}, "unknown": {"k": 1}}, "needs measurements"),
        ({"measurements": {"t": A, "y": B}}, "'y'"),
    ],
)
def test_a_faulty_problem_is_named(change, message):
    problem = SPRING | {"conditions": {"t=0": ["q = 1", "q_t = 0"]}, "constants": {"k": 1}}
    with pytest.raises(pz.PhyszooError, match=message):
        pz.solve_pinn(**problem | change)


WORDS = st.lists(
    st.sampled_from([*"u_tx=()*/-1 `", "u_t", "u_xx", "sin", "1e999"]), max_size=9
).map("".join)


@given(WORDS, WORDS, WORDS)
def test_any_text_is_read_or_refused(equation, place, condition):
    with contextlib.suppress(pz.PhyszooError):
        conditions = {f"t={place}": condition}
        problem = Problem(f"u_t={equation}", {"t": (0, 1), "x": (0, 1)}, conditions, (), {}, {})
        assert 0 <= problem.conditions[0].at <= 1


def decay(text, **unknown):
    t = np.linspace(0, 1, 30)
    y = np.exp(-3 * t) + 0.002 * np.random.default_rng(0).standard_normal(30)
    y[7] = -9999
    measured = {"measurements": pd.DataFrame({"y": y, "t": t}), "unknown": unknown, "width": 8}
    with pytest.warns(pz.FitWarning) as said:
        solution = pz.solve_pinn(text, {"t": (0, 1)}, {"t=0": "y = 1"}, **measured)
    return solution.constants, " ".join(str(warning.message) for warning in said[1:])


@pytest.mark.parametrize("guess", [1e-8, 1e7])
def test_neither_a_sentinel_nor_a_far_off_guess_changes_a_constant(guess):
    assert decay("y_t = -k*y", k=guess) == ({"k": pytest.approx(3, abs=0.02)}, "")


def test_what_the_measurements_do_not_bear_out_is_named():
    assert "cannot tell the constants 'a' and 'b' apart" in decay("y_t = -a*b*y", a=1, b=2)[1]
    assert "of the motion of 'y'" in decay("y_t = -k", k=1)[1]
    with pytest.raises(pz.PhyszooError, match="only their ratios"):
        decay("m*y_t = -k*y", m=1, k=1)
