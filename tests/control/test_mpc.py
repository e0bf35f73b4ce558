"""MPC against SciPy, LQR, and plants that are simulated apart from their models."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from controlled_plants import CartPole, Heater, Pendulum, Quadrotor
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import solve_discrete_are
from scipy.optimize import minimize

import physzoo as pz
from physzoo.dynamics.stepper import Stepper

TRACK = "(q - goal)**2 + 0.01*w**2"
SPEED = ["1.5 - w", "w + 1.5"]
BALANCE = "cart**2 + 10*pole1**2 + cart_rate**2 + pole1_rate**2 + cart_drive**2"
BARE = {"phyfilter": False, "margin": 0}


@cache
def pendulum():
    known, constants = {"w": "-a*sin(q) - b*w + c*tau"}, {"a": 5, "b": 0.3, "c": 1}
    return pz.fit("ude", Pendulum.logs(0, 2, 250), known=known, constants=constants, learned=[])


@cache
def limited():
    return pz.MPC(
        pendulum(), TRACK, parameters={"goal": 1.2}, constraints=SPEED, rates={"tau": 100}
    )


def run(mpc, plant, steps, **parameters):
    mpc.reset()
    statuses = []

    def law(_, row):
        u = mpc(row, **parameters)
        statuses.append(mpc.status)
        return u

    x, _, u = plant.driven(law, steps)
    return x, u, statuses


@pytest.mark.parametrize(("phyfilter", "least", "most"), [(True, 0, 0.004), (False, 0.01, 1)])
def test_phyfilter_removes_the_offset_of_a_load_from_a_noisy_angle_alone(phyfilter, least, most):
    mpc = pz.MPC(pendulum(), TRACK, parameters=["goal"], constraints=SPEED, phyfilter=phyfilter)
    plant = Pendulum(1)
    plant.load = -1.5
    x, _, _ = run(mpc, plant, 300, goal=1.2)
    assert least <= abs(x[-50:, 0].mean() - 1.2) < most
    assert 1.3 < x[:, 1].max() < 1.5 * 1.05


def test_iterations_converge_to_the_optimum_that_scipy_finds():
    model, start, stages = pendulum(), np.array([0.3, 0.5]), 13
    cost = "(q - 2)**2 + 0.01*w**2 + 0.001*tau**2"
    options = {"horizon": stages - 1, "terminal": None, "iterations": 50, "noise": 0} | BARE
    mpc = pz.MPC(model, cost, constraints=["1.5 - w"], **options)
    mpc(start)
    stepper = Stepper(model)

    def states(u):
        u, z = model.tensor(u[None, :-1, None]), model.tensor(start[None])
        return np.r_[z, stepper.rollout(z, u, torch.full_like(u[..., 0], 0.02))[0]]

    def total(u):
        q, w = states(u).T
        return ((q - 2) ** 2 + 0.01 * w**2 + 0.001 * u**2).sum()

    speed = {"type": "ineq", "fun": lambda u: 1.5 - states(u)[:, 1]}
    best = minimize(
        total, np.zeros(stages), bounds=[(-6, 6)] * stages, constraints=speed, tol=1e-10
    )
    assert best.x.max() == pytest.approx(6) and states(best.x)[:, 1].max() == pytest.approx(1.5)
    assert mpc.plan.u[:, 0] == pytest.approx(best.x, abs=0.02)
    assert mpc.plan.x == pytest.approx(states(mpc.plan.u[:, 0]), abs=1e-4)


def test_the_terminal_cost_makes_a_horizon_of_one_the_lqr():
    model = pz.load("cartpole-lnn")
    linear = pz.linearise(model, np.zeros(4), dt=0.02)
    a, b = linear.A, linear.B
    p = solve_discrete_are(a, b, np.diag([1, 10, 1, 1]), np.eye(1))
    gain = np.linalg.solve(1 + b.T @ p @ b, b.T @ p @ a)
    mpc = pz.MPC(model, BALANCE, dt=0.02, horizon=1, **BARE)
    x, u, _ = run(mpc, CartPole(start=[0.1, 0.05, 0, 0]), 150)
    assert u[:, 0] == pytest.approx(-x @ gain[0], abs=0.06 * abs(u).max())
    short = pz.MPC(model, BALANCE, dt=0.02, horizon=1, terminal=None, **BARE)
    assert abs(run(short, CartPole(), 100)[0][:, 1]).max() > 1


def test_an_unstable_plant_comes_to_rest_inside_a_limit_that_its_goal_lies_beyond():
    cost = BALANCE.replace("cart**2", "(cart - 2)**2")
    mpc = pz.MPC(pz.load("cartpole-lnn"), cost, dt=0.02, constraints=["1 - cart"])
    x, u, statuses = run(mpc, CartPole(), 400)
    assert x[:, 0].max() < 1.001 and x[-1, 0] > 0.97 and abs(u[-50:]).max() < 0.01
    assert statuses[-1] == "solved"


def test_an_infeasible_start_is_said_and_braked_as_hard_as_can_be():
    mpc = pz.MPC(pendulum(), TRACK, parameters={"goal": 3}, constraints=SPEED)
    assert mpc([0, 4]) == pytest.approx([-6], abs=1e-3) and mpc.status == "infeasible"
    _, _, statuses = run(mpc, Pendulum(start=[0, 4]), 60, goal=1.2)
    assert "infeasible" in statuses and statuses[-1] == "solved"


def test_constraints_tighten_with_the_noise():
    def room(**options):
        mpc = pz.MPC(
            pendulum(), TRACK, parameters={"goal": 1.2}, constraints=["0.5 - q"], **options
        )
        run(mpc, Pendulum(), 100)
        return 0.5 - mpc.plan.x[5, 0]

    assert abs(room(margin=0)) < 1e-3 < room(noise=0.002) < room(noise=0.05) / 2


NUMBERS = st.one_of(st.floats(-3, 3), st.floats())


@settings(max_examples=30)
@given(st.lists(st.tuples(NUMBERS, NUMBERS), min_size=1, max_size=8))
def test_any_rows_give_inputs_within_their_limits_and_rates(rows):
    mpc, before = limited(), 0.0
    mpc.reset()
    for row in rows:
        [u] = mpc(row)
        assert abs(u) <= 6 and abs(u - before) <= 2 + 1e-9
        before = u


def test_it_rides_out_a_lost_sensor_and_recovers_from_a_wild_row():
    mpc, statuses = limited(), []
    mpc.reset()

    def law(k, row):
        u = mpc([np.nan, np.nan] if 80 <= k < 100 else [1e300, np.inf] if k == 110 else row)
        statuses.append(mpc.status)
        return u

    x, _, _ = Pendulum().driven(law, 300)
    assert set(statuses[80:100]) == {"blind"} and abs(x[99, 0] - 1.2) < 0.05
    assert abs(x[-1, 0] - 1.2) < 0.01 and statuses[-1] == "solved"


def test_references_over_the_horizon_are_met_on_time_through_a_delay():
    system = pz.System([], [pz.Input("power", limits=(0, 100), delay=20)], outputs=[pz.Output("T")])
    logs = Heater.logs(0, 2, 400)
    mpc = pz.MPC(
        pz.fit("linear", pz.Trajectories(system, logs.t, logs.x, logs.u)),
        "(T - goal)**2",
        parameters=["goal"],
        horizon=25,
    )
    goals, errors = 40 + 3 * np.sin(np.arange(400) / 20), []
    for ahead in (1, 100):
        mpc.reset()
        x, _, _ = Heater(1).driven(
            lambda k, row, ahead=ahead: mpc(row, goal=goals[k : k + ahead]), 300
        )
        errors.append(abs(x[150:, 1] - goals[150:300]).mean())
    assert mpc.stages == 25 + 10 + 1 and errors[1] < 0.3 and errors[0] > 1


def test_an_ensemble_of_latent_models_is_planned_by_its_first_member():
    system = pz.System([], [pz.Input("power", limits=(0, 100), delay=20)], outputs=[pz.Output("T")])
    logs = [Heater.logs(seed, 1, 300) for seed in (0, 1)]
    members = [pz.fit("linear", pz.Trajectories(system, a.t, a.x, a.u), order=2) for a in logs]
    actions = [
        Heater(1).driven(lambda k, row, mpc=mpc: mpc(row), 30)[2]
        for mpc in (
            pz.MPC(m, "(T - 23)**2", horizon=10) for m in (pz.Ensemble(members), members[0])
        )
    ]
    assert actions[0] == pytest.approx(actions[1]) and np.ptp(actions[0]) > 1


def test_a_quadrotor_flies_to_its_goal_on_unit_quaternions():
    cost = "10*((x - 1)**2 + y**2 + (z + 1)**2) + vx**2 + vy**2 + vz**2 + 5*o_z**2"
    mpc = pz.MPC(pz.fit("body", Quadrotor.logs(0, 2, 120)), cost, horizon=20)
    x, _, _ = run(mpc, Quadrotor(), 150)
    assert x[-1, :3] == pytest.approx([1, 0, -1], abs=0.02)
    assert np.linalg.norm(mpc.plan.x[:, 3:7], axis=1) == pytest.approx(1)


def test_functions_equal_text_and_parameters_last_until_reset():
    def cost(x, u, goal, tau_rate):
        return (x[:, 0] - goal) ** 2 + 1e-5 * tau_rate**2

    options = {"parameters": {"goal": 0.0, "top": 1.5}, "horizon": 10}
    text = pz.MPC(pendulum(), "(q - goal)**2 + 1e-5*tau_rate**2", constraints="top - w", **options)
    function = pz.MPC(pendulum(), cost, constraints=lambda x, u, top: top - x[:, 1], **options)
    first = text([0, 0], goal=0.5)
    assert function([0, 0], goal=0.5) == pytest.approx(first) and first > 0.1
    assert text([0, 0]) > first
    text.reset()
    assert text([0, 0]) == pytest.approx([0], abs=0.01)


def test_a_cost_with_no_curvature_is_minimised_too():
    x, u, _ = run(pz.MPC(pendulum(), "abs(q - 1) + 0.01*w**2"), Pendulum(), 150)
    assert abs(x[-30:, 0] - 1).max() < 0.02 and u[-30:].std() < 1


@pytest.mark.parametrize(
    "name",
    ["cartpole-mlp", "duffing-nss", "duffing-phnn", "reactor-node", "dfki-double-pendulum-diffsim"],
)
def test_each_kind_of_model_is_led_to_a_goal(name):
    model = pz.load(name)
    center, spread = model.scales.center.numpy(), model.scales.spread.numpy()
    goal = center[0] + 0.1 * spread[0]
    mpc = pz.MPC(
        model,
        lambda x, u: (
            (x[:, 0] - goal) ** 2 + 0.01 * ((x[:, 1] - center[1]) * spread[0] / spread[1]) ** 2
        ),
        horizon=25,
    )
    env = pz.ModelEnv(model, start=center, steps=999)
    x = env.reset()[0]
    for _ in range(250):
        x = env.step(mpc(x))[0]
    assert mpc.solver == "sqp" and abs(x[0] - goal) < 0.03 * spread[0]


def test_a_cost_that_cannot_be_traced_is_sampled_behind_the_same_call():
    def cost(x, u):
        return torch.from_numpy(np.square(x[:, 0].numpy(force=True) - 1)) + 0.01 * x[:, 1] ** 2

    with pytest.warns(pz.FitWarning, match="cannot be compiled"):
        mpc = pz.MPC(pendulum(), cost, constraints=SPEED, horizon=20, rates={"tau": 100})
    x, u, statuses = run(mpc, Pendulum(), 100)
    assert mpc.solver == "mppi" and "NumPy" in mpc.reason and statuses[-1] == "solved"
    assert abs(x[-1, 0] - 1) < 0.05 and x[:, 1].max() < 1.6 and abs(np.diff(u[:, 0])).max() < 2.001
    assert np.isfinite(mpc([np.nan, np.nan])).all() and mpc.status == "blind"
    with pytest.raises(pz.PhyszooError, match="plans by MPPI"):
        pz.export(mpc, "unused")


def test_a_model_on_a_graph_is_sampled():
    model = pz.load("spring-chain-pde")
    name, row = model.system.names[0], np.zeros((*model.system.sites, model.system.size))
    mpc = pz.MPC(model, f"{name}**2", horizon=4, samples=8, constraints=f"1 - {name}")
    row[3, 0] = 1.5
    u = mpc(row)
    assert mpc.status == "infeasible"  # at one site, and not on average
    assert (
        mpc.solver == "mppi"
        and np.isfinite(u).all()
        and mpc.plan.x.shape[:2] == (5, *model.system.sites)
    )


@pytest.mark.parametrize("goal", [30, 1000])
def test_no_goal_is_far_enough_to_pay_for_breaking_a_constraint(goal):
    mpc = pz.MPC(pendulum(), TRACK, parameters={"goal": 0}, constraints=SPEED)
    x, _, _ = run(mpc, Pendulum(), 60, goal=goal)
    assert 1.4 < x[-1, 1] <= x[:, 1].max() < 1.55


def test_the_declared_goal_does_not_change_how_it_controls():
    near, far = (pz.MPC(pendulum(), TRACK, parameters={"goal": goal}) for goal in (0, 20))
    assert far([0, 0], goal=0.1) == pytest.approx(near([0, 0], goal=0.1), rel=0.01)


@pytest.mark.parametrize("solver", ["sqp", "mppi"])
def test_a_copy_goes_its_own_way(solver):
    mpc = pz.MPC(pendulum(), TRACK, parameters={"goal": 1.2}, rates={"tau": 50}, solver=solver)
    first, twin = mpc([0, 0]), copy.copy(mpc)
    assert twin([0, 0], goal=-1) < first < mpc([0, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cost": "(q - gaol)**2"}, "gaol"),
        ({"constraints": ["w - 2", "1 - w", "3 - q"]}, "contradict.*'w - 2' and '1 - w'\\."),
        ({"constraints": ["tau - 7"]}, "contradict.*'tau - 7'"),
        ({"cost": lambda x, u, aim: x[:, 0] - aim}, "parameter of cost.*aim"),
        ({"cost": "goal"}, "depends on no channel"),
        ({"parameters": {"goal": 0, "q": 1}}, "no channel has"),
        ({"parameters": {"goal": "up"}}, "goal"),
        ({"rates": {"torque": 1}}, "torque"),
        ({"rates": {"tau": 0}}, "positive"),
        ({"horizon": 0}, "horizon"),
        ({"horizon": 10**9}, "horizon"),
        ({"dt": -1}, "dt"),
        ({"solver": "ipopt"}, "ipopt"),
    ],
)
def test_a_bad_problem_is_refused(options, message):
    with pytest.raises(pz.PhyszooError, match=message):
        pz.MPC(pendulum(), **{"cost": TRACK, "parameters": {"goal": 0}} | options)


def test_a_narrow_or_distant_feasible_set_is_no_contradiction():
    mpc = pz.MPC(pendulum(), "w**2", constraints=["q - 40", "40.01 - q"], horizon=2)
    mpc([0, 0])
    assert mpc.status == "infeasible"


def test_a_bad_call_is_refused():
    mpc = pz.MPC(pendulum(), TRACK, parameters=["goal"], horizon=2)
    for row, parameters, message in [
        ([0, 0], {}, "goal has no value"),
        ([0, 0], {"gaol": 1}, "gaol"),
        ([0, 0], {"goal": np.nan}, "finite"),
        ([0, 0, 0], {"goal": 1}, "shaped"),
    ]:
        with pytest.raises(pz.PhyszooError, match=message):
            mpc(row, **parameters)
