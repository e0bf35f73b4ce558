import numpy as np
import pytest
import torch
from rigs import PENDULUM, free_run_error

import physzoo as pz
from physzoo.models.table import build
from physzoo.numerics import integrators
from zoo import quickly, runs, sample, scrambled

START = torch.tensor([[1.0, 0.5]], dtype=torch.float64)
PUSH = torch.tensor([[0.3]], dtype=torch.float64)


def swing(x, u):
    return torch.stack([x[:, 1], u[:, 0] - 4 * x[:, 0].sin()], 1)


def semi_implicit(*arguments):
    return integrators.semi_implicit(*arguments, [0], [1])


def solve(method, steps):
    x = START
    for _ in range(steps):
        x = method(swing, x, PUSH, torch.full_like(PUSH, 1 / steps))
    return x


@pytest.mark.parametrize(
    ("method", "order"),
    [(semi_implicit, 1), (integrators.ralston, 2), (integrators.rk4, 4), (integrators.gauss, 4)],
)
def test_measured_order(method, order):
    exact = solve(integrators.rk4, 400)
    coarse, fine = ((solve(method, steps) - exact).norm() for steps in (20, 40))
    assert np.log2(float(coarse / fine)) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize("method", integrators.ADAPTIVE)
def test_one_long_adaptive_step_meets_its_tolerance(method):
    reached = integrators.adaptive(swing, START, PUSH, torch.ones_like(PUSH), method=method)
    assert (reached - solve(integrators.rk4, 400)).abs().max() < 5e-5


def test_a_blow_up_in_an_adaptive_step_is_bounded_and_spares_the_others(monkeypatch):
    monkeypatch.setattr(integrators, "MAX_ADAPTIVE_STEPS", 60)
    x = torch.tensor([[0.5], [5.0], [-1.0]], dtype=torch.float64)
    reached = integrators.adaptive(lambda x, u: x * x, x, x[:, :0], torch.ones_like(x))[:, 0]
    assert reached[1].isnan() and reached[[0, 2]].tolist() == pytest.approx([1, -0.5], abs=1e-5)


@pytest.mark.parametrize("integrator", ["rk4", "ralston", "gauss", "dopri5"])
def test_inputs_are_held_so_a_short_pulse_counts_in_full(integrator):
    system = pz.System([pz.Scalar("y")], [pz.Input("u")])
    model = build("ude", system, known={"y": "u"}, learned=[], integrator=integrator)
    y = model.predict([0, 1, 1.05, 5], [[0.0]], [0, 20, 0, 99])[:, 0]
    assert y == pytest.approx([0, 0, 1, 1])


@pytest.mark.parametrize("adjoint", [False, True])
def test_adaptive_gradients_match_finite_differences(adjoint):
    model = scrambled("node", width=4, integrator="dopri5", adjoint=adjoint)
    x, u = (part.requires_grad_() for part in sample(model))
    dt, weight = model.tensor([0.02, 0.05, 0.03]).requires_grad_(), model.network.hidden[0].weight

    def outcome():
        return model.step(model.initial(x), u, dt).x.square().sum()

    sources = x, u, dt, weight
    for source, gradient in zip(sources, torch.autograd.grad(outcome(), sources)):
        values = []
        with torch.no_grad():
            for shift in (1e-5, -2e-5, 1e-5):
                source += shift
                values.append(float(outcome()))
        assert gradient.sum().item() == pytest.approx((values[0] - values[1]) / 2e-5, rel=1e-4)


def test_one_long_gap_is_subdivided():
    model = quickly(
        "ude", runs(), known={"w": "-g*sin(q) - 0.2*w + u"}, constants={"g": 9}, learned=[]
    )
    dense = model.predict(np.linspace(0, 3, 301), [[1, 0]], np.zeros(301))
    assert model.predict([0, 3], [[1, 0]], [0, 0])[-1] == pytest.approx(dense[-1], abs=5e-3)


@pytest.mark.parametrize("name", ["lnn", "hnn", "diffsim"])
def test_data_from_a_semi_implicit_simulator_are_recognised(name):
    u = torch.from_numpy(np.random.default_rng(0).uniform(-2, 2, (80, 3, 1)))
    x = [torch.tensor([[1.0, 0], [-2, 1], [0.3, 3]], dtype=torch.float64)]
    for held in u[:-1]:
        x.append(semi_implicit(swing, x[-1], held, torch.full_like(held, 0.1)))
    parts = [list(part.transpose(0, 1).numpy()) for part in (torch.stack(x), u)]
    data = pz.Trajectories(PENDULUM, [0.1 * np.arange(80)] * 3, *parts)
    model = quickly(name, data)
    assert model.facts["integrator"] == "semi-implicit" and free_run_error(model, data) < 0.01


@pytest.mark.parametrize("dt", [-0.02, float("nan"), 1e9])
def test_a_step_backwards_or_without_end_is_refused(dt):
    model = scrambled("node")
    x, u = sample(model)
    with pytest.raises(pz.PhyszooError, match="unit of time"):
        model.step(model.initial(x), u, dt)
