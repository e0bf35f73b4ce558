"""Collocation, equilibria, LQR and MPPI on a pendulum that is given as a step and a cost."""

import numpy as np
import pytest
import torch
from rigs import PENDULUM

from physzoo.control.collocation import DirectCollocation
from physzoo.control.equilibrium import Equilibrium
from physzoo.control.lqr import TimeVaryingLQR
from physzoo.control.mppi import MPPI
from physzoo.control.problem import OptimalControlProblem
from physzoo.models.table import build
from physzoo.numerics.riccati import steady_state, time_varying_gains

BOUNDS = np.outer([-1, 1], [np.inf, np.inf, 1])
MODEL = build("node", PENDULUM)  # for its channels and scales alone


def step(x, u):
    """The angle is taken from upright, and the motor cannot hold the pendulum level."""
    w = x[:, 1] + 0.1 * (x[:, 0].sin() + 0.6 * u[:, 0])
    return torch.stack([x[:, 0] + 0.1 * w, w], 1)


def cost(x, u):
    return (1 - x[:, 0].cos()) / 2 + 1e-3 * u[:, 0] ** 2


PROBLEM = OptimalControlProblem(step, cost, MODEL.scales)


def upright():
    torch.manual_seed(0)
    seen, equilibrium = torch.randn(200, 2).double() + MODEL.tensor([2.5, 0]), Equilibrium(MODEL)
    equilibrium.locate(PROBLEM, seen, cost(seen, 0 * seen))
    equilibrium.regulate(PROBLEM)
    return equilibrium


def test_the_cheapest_equilibrium_is_found_outside_the_states_that_were_seen():
    equilibrium = upright()
    assert (
        equilibrium.found and abs(PROBLEM.difference(equilibrium.point, np.zeros(3))).max() < 1e-3
    )


def test_collocation_turns_a_jump_into_the_fastest_motion_that_the_limits_allow():
    guess = np.zeros((40, 3))
    guess[0, 0] = 0.5
    [plan] = DirectCollocation(PROBLEM, [guess], BOUNDS).solve(np.geomspace(1, 1e6, 14))
    assert abs(PROBLEM.difference(plan[1:], PROBLEM.step(plan[:-1]))).max() < 1e-4
    assert (plan[0, :2] == guess[0, :2]).all() and not plan[-1].any()
    assert plan[:5, 2] == pytest.approx(-1)
    lqr = TimeVaryingLQR(PROBLEM, upright())
    assert lqr.drive(plan, np.array([0.48, 0])).regret < PROBLEM.cost(plan).sum()
    assert lqr.drive(plan, np.array([2.0, 0])).regret == np.inf


def test_trajectories_that_are_solved_together_do_not_affect_each_other():
    weights = np.geomspace(1, 1e6, 10)
    guesses = [np.linspace([start, 0, 0], np.zeros(3), n) for start, n in ((0.2, 25), (-0.4, 42))]
    for guess, plan in zip(guesses, DirectCollocation(PROBLEM, guesses, BOUNDS).solve(weights)):
        [alone] = DirectCollocation(PROBLEM, [guess], BOUNDS).solve(weights)
        assert PROBLEM.cost(plan).sum() == pytest.approx(PROBLEM.cost(alone).sum(), rel=1e-3)


def test_the_riccati_recursion_settles_at_the_steady_state():
    jacobian = PROBLEM.jacobians(np.zeros(3))
    gains = time_varying_gains(np.tile(jacobian, (500, 1, 1)), np.eye(2))
    assert gains[0] == pytest.approx(steady_state(jacobian)[0])


def test_mppi_balances_the_pendulum():
    def total(x, plans):
        return sum(cost(x := step(x, u.tanh()), u) for u in plans)

    planner, x = MPPI(total, torch.zeros(20, 1, 1), 64, 0), torch.tensor([[0.3, 0.0]])
    for _ in range(60):
        x = step(x, planner(x).tanh())
    assert x[0, 0].abs() < 0.05
