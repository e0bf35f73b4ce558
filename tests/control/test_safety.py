import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import nnls

import physzoo as pz
from physzoo.control.certificate import Certificate
from physzoo.numerics.quadratic import multipliers

DT = 0.05


class Puck(pz.Flow):
    """A unit mass pushed along each axis."""

    family = "puck"

    def derivative(self, x, u):
        return torch.cat([x[:, u.shape[1] :], u], 1)


def puck(axes="x", limits=(-1, 1)):
    state = [pz.Position(name, limits=limits) for name in axes]
    state += [pz.Velocity(f"v{name}", of=name) for name in axes]
    return Puck(pz.System(state, [pz.Input(f"f{name}", limits=(-2, 2)) for name in axes])).double()


def drive(guard, policy, start, steps=150, load=0.0):
    x, path = np.array(start, float), []
    for step in range(steps):
        push = guard(x, policy(x, step)) + load
        q, v = np.split(x, 2)
        x = np.r_[q + DT * v + DT**2 / 2 * push, v + DT * push]
        path.append(x)
    return np.array(path)


def test_full_thrust_stops_just_short_of_the_limit():
    guard = pz.SafetyFilter(pz.Projected(puck()), DT)
    path = drive(guard, lambda x, step: [2.0 if step < 70 else -2.0], [0, 0])
    assert 0.97 < path[:, 0].max() < 1 and -1 < path[:, 0].min() < -0.97
    assert guard.interventions > 50 and not guard.failures


def test_only_what_is_unsafe_is_changed_and_by_the_least():
    guard = pz.SafetyFilter(puck("xy"), DT, margin=0, clearance=0, effort=1)
    assert np.array_equal(guard([0, 0, 0.1, 0.1], [1.0, -0.5]), [1.0, -0.5])

    def room(q, v):
        t = DT * np.arange(100)
        return (1 - q - v * t + t**2).min()

    guard.reset()
    action = guard([0.6, 0, 1.1, 0], [2.0, 0.7])
    after = room(0.6 + DT * 1.1 + DT**2 / 2 * action[0], 1.1 + DT * action[0])
    assert action[1] == pytest.approx(0.7) and -2 < action[0] < 2
    assert after == pytest.approx(room(0.6, 1.1) / 2, abs=1e-5)


def test_the_margin_follows_the_measured_error():
    paths = []
    for margin in (0, 3):
        guard = pz.SafetyFilter(puck(), DT, margin=margin, clearance=0)
        paths.append(drive(guard, lambda x, step: [2.0], [-0.9, 0], load=0.3))
    assert paths[0][:, 0].max() > 1 > paths[1][:, 0].max() > 0.9
    assert guard.error[1] == pytest.approx(0.3 * DT, rel=0.01)


def test_a_hopeless_state_brakes_fully_and_says_so():
    guard = pz.SafetyFilter(puck(), DT)
    assert guard([0.9, 3.0], [2.0]) == -2 and not guard.feasible and guard.failures == 1


def test_a_written_barrier_steers_round_an_obstacle():
    guard = pz.SafetyFilter(puck("xy", None), DT, "sqrt(x**2 + y**2) - 0.5")
    path = drive(
        guard, lambda x, step: 2 * ([1.5, 0] - x[:2]) - 2.5 * x[2:], [-1.5, 0.2, 0, 0], 250
    )
    assert 0.5 < np.hypot(*path[:, :2].T).min() < 0.6 and path[-1, 0] > 1.4


@pytest.mark.parametrize("start", [-0.8, 0.0])
def test_a_barrier_with_two_sides_is_kept_on_both(start):
    guard = pz.SafetyFilter(puck(limits=None), DT, "1 - x**2")
    assert guard([start, 0.05], [0.3]) == 0.3
    guard.reset()
    path = drive(guard, lambda x, step: [2.0 if step < 60 else -2.0], [start, 0], 140)
    assert 0.9 < path[:, 0].max() < 1 and -1 < path[:, 0].min() < -0.9


def test_a_learned_certificate_keeps_out_of_the_unsafe_samples(tmp_path):
    model, x = puck(limits=None), np.random.default_rng(0).uniform([-1.5, -3], [1.5, 3], (3000, 2))
    safe, unsafe = x[(np.abs(x) < [0.5, 0.6]).all(1)], x[np.abs(x[:, 0]) > 1]
    Certificate.learn(model, DT, safe, unsafe, updates=600).save(tmp_path)
    certificate = Certificate.load(tmp_path)
    assert min(certificate.scores.values()) > 0.95
    assert certificate([[0.7, 2.5]]) < 0  # neither kind of sample, but too fast to stop
    guard = pz.SafetyFilter(model, DT, certificate)
    path = drive(guard, lambda x, step: [2.0 if step < 50 else -2.0], [0, 0], 120)
    assert 0.4 < np.abs(path[:, 0]).max() < 1 and guard.failures < 10
    with pytest.raises(pz.PhyszooError, match="No certificate"):
        Certificate.learn(model, DT, safe, safe, updates=3)


@given(st.integers(0, 10**6), st.integers(1, 6))
def test_the_quadratic_program_agrees_with_nnls(seed, rows):
    random = np.random.default_rng(seed)
    slopes, target = random.normal(size=(rows, 4)), random.normal(size=4)
    found = multipliers((slopes @ slopes.T)[None], -(slopes @ target)[None], np.zeros(rows, bool))
    np.testing.assert_allclose(found[0][0] @ slopes, nnls(slopes.T, target)[0] @ slopes, atol=1e-7)


@pytest.mark.parametrize(
    "make",
    [
        lambda: pz.SafetyFilter(puck(limits=None), DT),
        lambda: pz.SafetyFilter(puck(), -1),
        lambda: pz.SafetyFilter(puck(), DT, "z - 1"),
        lambda: pz.SafetyFilter(puck(), DT, effort=2),
        lambda: pz.SafetyFilter(puck(), DT)([0, np.inf], [0]),
        lambda: Certificate.learn(puck(), DT, np.zeros((3, 2)), np.ones((30, 2))),
    ],
)
def test_bad_input_is_refused(make):
    with pytest.raises(pz.PhyszooError):
        make()
