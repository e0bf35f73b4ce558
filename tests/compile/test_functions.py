"""A user's function gives the same result compiled, batched and differentiated as it does alone."""

import math
import warnings

import numpy as np
import pytest
import torch
from rigs import PENDULUM, pendulum, simulate

import physzoo as pz
from physzoo.compile.functions import UserFunction
from physzoo.compile.kernel import Eager, Kernel, compiled
from physzoo.constraints import Surface
from physzoo.models.table import build

GRID = np.linspace(-8, 8, 3201)
DATA = simulate(PENDULUM, pendulum, 3, 60)
ROWS = torch.linspace(-2, 2, 12, dtype=torch.float64).view(6, 2)

# Each is sin(q), in a way that a trace cannot follow.
SINES = {
    "numpy": lambda q: torch.from_numpy(np.interp(q.detach().numpy(), GRID, np.sin(GRID))),
    "array": lambda q: torch.as_tensor(np.sin(np.asarray(q))),
    "list": lambda q: q.new_tensor([math.sin(value) for value in q.tolist()]),
    "float": lambda q: torch.tensor([math.sin(value) for value in q], dtype=q.dtype),
    "rebuilt": lambda q: torch.tensor(list(q.sin()), dtype=q.dtype),
    "branch": lambda q: q.abs().sin() if q[0] > 0 else -q.abs().sin(),
    "branches": lambda q: (
        q.sin() if (q.abs() > 1).any() else -(-q).sin() if q.max() < 0 else q.sin()
    ),
    "item": lambda q: q.abs().sin() * (1 if q[0].item() > 0 else -1),
    "branch in numpy": lambda q: q.abs().sin() * (1 if q.detach().numpy()[0] > 0 else -1),
}


@pytest.mark.parametrize("name", SINES)
def test_a_value_that_leaves_torch_ends_a_trace(name):
    assert not isinstance(compiled(lambda x: SINES[name](x[:, 0])[:, None], ROWS), Kernel)


@pytest.mark.parametrize("name", SINES)
def test_an_untraceable_function_says_so_and_has_its_true_slopes(name):
    with pytest.warns(pz.FitWarning, match="spring cannot be compiled.*runs in torch"):
        function = UserFunction(
            lambda x: x[:, 1:] * SINES[name](x[:, 0])[:, None], "spring", [ROWS]
        )
    q, w = ROWS.T
    torch.testing.assert_close(function(ROWS)[:, 0], w * q.sin(), atol=1e-5, rtol=0)
    slopes, eager = torch.stack([w * q.cos(), q.sin()], 1), Eager(function, None)
    torch.testing.assert_close(eager.jacobian(ROWS, 2)[:, 0], slopes, atol=5e-3, rtol=0)
    torch.testing.assert_close(
        eager.pull(ROWS, ROWS[:, :1]), q[:, None] * slopes, atol=1e-2, rtol=0
    )


def test_second_derivatives_pass_through_numpy():
    with pytest.warns(pz.FitWarning):
        energy = UserFunction(lambda x: SINES["array"](x[:, 0]), "energy", [ROWS])
    force = Eager(torch.func.grad(lambda x: energy(x).sum()), None)
    torch.testing.assert_close(force.jacobian(ROWS, 1)[:, 0, 0], -ROWS[:, 0].sin())


def test_a_function_written_for_one_sample_is_applied_to_each():
    with warnings.catch_warnings(action="error"):
        function = UserFunction(lambda x: x * x[0, 1], "first", [ROWS])
    torch.testing.assert_close(function(ROWS), ROWS * ROWS[:, 1:])
    torch.testing.assert_close(Kernel(function, ROWS)(ROWS), ROWS * ROWS[:, 1:])


def test_a_constant_beside_a_lookup_table_is_fitted():
    def table(x, u, c):
        swing = -c["g"] * SINES["numpy"](x[:, 0]) - c["d"] * x[:, 1] + u[:, 0]
        return torch.stack([x[:, 1], swing], 1)

    with pytest.warns(pz.FitWarning, match="known cannot be compiled"):
        model = pz.fit("ude", DATA, known=table, constants={"g": 5, "d": 1}, learned=[])
    assert model.constants == pytest.approx({"g": 9.81, "d": 0.2}, abs=2e-3)
    rates = pz.linearise(model, [0, 0]).continuous().A
    assert rates == pytest.approx(np.array([[0, 1], [-9.81, -0.2]]), abs=5e-3)


def test_a_kernel_follows_whatever_a_function_closes_over():
    settings, gains, far = {"bias": 1.0}, torch.ones(2, dtype=torch.float64), [50.0]

    def function(x):
        return gains * x.clamp(max=far[0]) + settings["bias"]

    kernel = Kernel(UserFunction(function, "function", [ROWS]), ROWS)
    changes = [lambda: settings.update(bias=2.0), lambda: gains.mul_(3), lambda: far.insert(0, 0.5)]
    for change in changes:
        kernel.jacobian(ROWS, 2)
        change()
        torch.testing.assert_close(kernel(ROWS), function(ROWS))
        torch.testing.assert_close(
            kernel.jacobian(ROWS, 2), Eager(function, None).jacobian(ROWS, 2)
        )


class Decay(pz.Flow):
    family, rate = "decay", 1.0

    def derivative(self, x, u):
        return -self.rate * x


class Tabled(pz.Flow):
    family = "tabled"

    def __init__(self, system):
        super().__init__(system)
        self.gravity = torch.nn.Parameter(torch.ones((), dtype=torch.float64))
        self.double()

    def derivative(self, x, u):
        swing = -5 * self.gravity * SINES["numpy"](x[:, 0]) - 0.2 * x[:, 1] + u[:, 0]
        return torch.stack([x[:, 1], swing], 1)


def test_predictions_follow_a_change_in_a_function_or_in_a_family_of_ones_own():
    system, t, rate = pz.System([pz.Scalar("y")]), np.linspace(0, 1, 100), 1.0
    closed = build("ude", system, known=lambda x, u: -rate * x, learned=[])
    own = Decay(system).double()
    for rate in (1.0, 3.0):
        own.rate = rate
        for model in (closed, own):
            assert model.predict(t, [[1.0]])[:, 0] == pytest.approx(np.exp(-rate * t), abs=1e-6)


def test_a_family_of_ones_own_may_leave_torch():
    with pytest.warns(pz.FitWarning, match="step of tabled cannot be compiled"):
        model = pz.fit(Tabled(PENDULUM), DATA)
        assert pz.linearise(model, [0, 0]).continuous().A[1, 0] == pytest.approx(-9.81, abs=0.01)


def test_inference_mode_changes_no_result():
    def work():
        loaded = pz.load("cartpole-lnn")
        fitted = pz.fit("ude", DATA, known={"w": "-g*sin(q) + u"}, constants={"g": 5}, width=2)
        descended = pz.fit("rssm", DATA, updates=3)
        solved = pz.solve_pinn("y_t = -y", {"t": (0, 1)}, {"t=0": "y = 1"})
        return [
            pz.linearise(loaded, np.zeros(4), dt=0.02).A,
            pz.linearise(fitted, [0.5, 0]).B,
            descended.predict(*DATA[0].rows(0, 9)._replace(x=DATA.x[0][:1])),
            solved(t=[0.5]),
        ]

    with warnings.catch_warnings(action="ignore"):
        with torch.inference_mode():
            inside = work()
        for found, expected in zip(inside, work()):
            assert np.abs(expected).max() > 0 and found == pytest.approx(expected)


def test_a_planner_and_a_constraint_follow_what_their_functions_read():
    model, aim = pz.load("pendulum-sindy"), {"speed": 2.0, "wall": 0.5}
    planner = pz.Planner(model, lambda x, u: -((x[:, 1] - aim["speed"]) ** 2), horizon=5)
    walled = pz.Projected(model, Surface(lambda x: aim["wall"] - x[:, 0]))
    for aim["speed"], aim["wall"] in ((2.0, 0.5), (-2.0, 0.2)):
        planner.reset()
        assert planner.act([0, 0])[0] * aim["speed"] > 0
        x = walled.predict(0.02 * np.arange(60), [[0, 4]], np.zeros(60))
        assert x[:, 0].max() == pytest.approx(aim["wall"], abs=1e-6)


def test_a_reward_may_leave_torch():
    def reward(x, u):
        return torch.from_numpy(np.interp(x[:, 1].numpy(), [-9, 2, 9], [-11, 0, -7]))

    with pytest.warns(pz.FitWarning, match="reward cannot be compiled"):
        planner = pz.Planner(pz.load("pendulum-sindy"), reward, horizon=5)
    assert planner.act([0, 0])[0] > 0
    planner.reset()
    assert planner.act([0, 5])[0] < 0
