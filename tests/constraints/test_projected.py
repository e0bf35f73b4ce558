from copy import deepcopy

import numpy as np
import pytest
import rigs
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

import physzoo as pz
from physzoo.compile.kernel import Kernel
from physzoo.constraints import (
    Equality,
    FrictionCone,
    Inequality,
    Invariant,
    Plane,
    Sphere,
    Surface,
)
from physzoo.constraints.projected import InfeasibleError
from physzoo.constraints.shortcut import WORTH_COMPILING
from physzoo.dynamics.stepper import Stepper
from physzoo.models.table import build

POINT = pz.System([pz.Scalar("a"), pz.Scalar("b"), pz.Scalar("c")])
BALL = pz.System(
    [pz.Position("x"), pz.Position("y"), pz.Velocity("vx", of="x"), pz.Velocity("vy", of="y")]
)
T = 0.01 * np.arange(200)


class Falling(pz.Flow):
    family = "falling"

    def derivative(self, x, u):
        return torch.cat([x[:, 2:], x.new_tensor([0, -9.81]).expand(len(x), 2)], 1)


def falling(constraints, **options):
    return pz.Projected(Falling(BALL).double(), constraints, **options)


def points(constraints, **options):
    return pz.Projected(build("node", POINT), constraints, **options)


def cloud(count, size, seed=0, scale=1.5):
    return scale * torch.from_numpy(np.random.default_rng(seed).standard_normal((count, size)))


CONVEX = {
    "plane": ([Plane(["a", "b"], [1, 2], 0.5)], {}, lambda p: [p[0] + 2 * p[1] - 0.5]),
    "ball": (
        [Sphere(["a", "b", "c"], 0.2, 1, "inside")],
        {},
        lambda p: [1 - ((p - 0.2) ** 2).sum()],
    ),
    "cone": (
        [FrictionCone("a", ["b", "c"], 0.6)],
        {},
        lambda p: [0.6 * p[0] - np.sqrt(p[1] ** 2 + p[2] ** 2 + 1e-18)],
    ),
    "wedge": (
        [Plane(["a", "b"], [1, 0.05]), Plane(["a", "b"], [-1, 0.05])],
        {},
        lambda p: [p[0] + 0.05 * p[1], 0.05 * p[1] - p[0]],
    ),
    "ellipsoid, plane and limit": (
        [Inequality("1 - a**2 - 4*b**2 - c**2/4"), Plane(["a", "c"], [1, 1], 0.3)],
        {"b": (0.1, None)},
        lambda p: [1 - p[0] ** 2 - 4 * p[1] ** 2 - p[2] ** 2 / 4, p[0] + p[2] - 0.3, p[1] - 0.1],
    ),
}


@pytest.mark.parametrize("name", CONVEX)
@pytest.mark.parametrize("heavy", [1.0, 3.0])
def test_agrees_with_slsqp(name, heavy):
    constraints, limits, reference = CONVEX[name]
    x, weights = cloud(12, 3), np.array([heavy, 1, 1])
    found = points(constraints, limits=limits, weights={"a": heavy}).project(x)
    assert found.feasible.all() and found.converged.all() and found.remaining.max() < 1e-9
    assert found.violation.max() > 0.1
    for start, ours in zip(x.numpy(), found.x.numpy()):
        theirs = minimize(
            lambda p, start=start: weights @ (p - start) ** 2,
            np.array([0.3, 0.2, 0.3]),
            constraints={"type": "ineq", "fun": reference},
            method="SLSQP",
            tol=1e-14,
            options={"maxiter": 500},
        )
        np.testing.assert_allclose(ours, theirs.x, atol=2e-4)


@pytest.mark.parametrize(
    "constraints",
    [
        [Plane(["x", "y"], [0.3, 1], friction=0.4, restitution=0.5)],
        [Sphere(["x", "y"], 0, 1.5, friction=0.2)],
        [Sphere(["x", "y"], 0, 1, "on"), Invariant("(vx**2 + vy**2)/2 + y")],
        [Plane(["x", "y"], [1, 1], friction=0.3), Surface("y - 0.3*x**2 + 0.2")],
        [Equality(lambda x: x[:, 0] ** 2 + 2 * x[:, 1] ** 2 - 1, ["x", "y"])],
    ],
)
def test_gradients_match_finite_differences(constraints):
    model, before = (
        falling(constraints),
        cloud(4, 4, seed=3, scale=0.7) + torch.tensor([0, 0, 2, 0]),
    )
    x = before + cloud(4, 4, seed=4, scale=0.1)
    assert model.project(x, before).moved.max() > 0.01
    inputs = x.requires_grad_(), before.requires_grad_()
    assert torch.autograd.gradcheck(
        lambda *states: model.project(*states).x, inputs, eps=1e-5, atol=2e-4, fast_mode=True
    )


def test_a_rod_and_an_energy_make_a_pendulum_of_a_falling_mass():
    model = falling([Equality("sqrt(x**2 + y**2) - 1"), Invariant("(vx**2 + vy**2)/2 + 9.81*y")])
    t = 0.005 * np.arange(150)
    x, y, vx, vy = model.predict(t, [[np.sin(0.5), -np.cos(0.5), 0, 0]]).T
    np.testing.assert_allclose(np.hypot(x, y), 1, atol=1e-10)
    np.testing.assert_allclose(x * vx + y * vy, 0, atol=1e-9)
    np.testing.assert_allclose((vx**2 + vy**2) / 2 + 9.81 * y, -9.81 * np.cos(0.5), atol=1e-9)
    quarter = np.pi / 2 / 9.81**0.5 * (1 + 0.5**2 / 16)
    assert t[np.argmax(x < 0)] == pytest.approx(quarter, abs=0.01)


@pytest.mark.parametrize("friction", [0.2, 0.5])
@pytest.mark.parametrize("written", [False, True])
def test_a_block_sticks_or_slides_as_coulomb_says(friction, written):
    sin, cos = np.sin(0.35), np.cos(0.35)
    slope = Plane(["x", "y"], [sin, cos], friction=friction)
    if written:
        slope = Surface(f"{sin}*x + {cos}*y", friction=friction)
    x = falling([slope]).predict(T[:60], np.zeros((1, 4)))
    acceleration = 9.81 * max(0, sin - friction * cos)
    assert np.hypot(*x[-1, :2]) == pytest.approx(acceleration * T[59] ** 2 / 2, abs=1e-6)
    assert np.hypot(*x[-1, 2:]) == pytest.approx(acceleration * T[59], abs=1e-6)


def test_a_ball_bounces_by_its_restitution():
    x = falling(Plane("y", [1], restitution=0.5)).predict(T[:90], [[0, 1, 1, 0]])
    assert x[:, 1].min() >= 0 and x[50:, 1].max() == pytest.approx(0.25, abs=0.02)
    np.testing.assert_allclose(x[:, 2], 1)


def test_a_ball_comes_to_rest_in_a_wedge():
    sides = [Plane(["x", "y"], [1, 0.3]), Plane(["x", "y"], [-1, 0.3])]
    x = falling(sides).predict(T[:80], [[0.1, 1, 0, 0]])
    assert (0.3 * x[:, 1] - np.abs(x[:, 0])).min() > -1e-10
    np.testing.assert_allclose(x[-1], 0, atol=1e-8)


@given(st.integers(0, 10**6), st.floats(0.01, 1e3))
def test_projection_is_feasible_and_idempotent(seed, scale):
    model = OBSTACLE_COURSE
    found = model.project(cloud(8, 4, seed, scale))
    assert found.feasible.all() and found.remaining.max() < 1e-8
    assert model.project(found.x).moved.max() < 1e-7 * max(1, scale)


OBSTACLE_COURSE = falling(
    [Sphere(["x", "y"], 0, 1), Plane(["x", "y"], [1, 1], -3)], limits={"x": (-2, 2), "vy": (-1, 1)}
)


def test_quaternions_are_unit_even_from_zero():
    model = pz.Projected(build("mlp", pz.System([pz.Quaternion("q"), pz.Scalar("s")])))
    x = torch.cat([cloud(5, 5), torch.zeros(1, 5)])
    found = model.project(x).x
    torch.testing.assert_close(found[:, :4].norm(dim=1), torch.ones(6).double())
    assert torch.equal(found[:, 4], x[:, 4])


def test_a_contradiction_is_reported_and_spares_the_other_samples():
    model = falling([Invariant("x"), Inequality("1 - x**2 - y**2")])
    x = torch.tensor([[0.5, 0, 0, 0], [2.0, 0, 0, 0], [torch.nan, 0, 0, 0]]).double()
    assert model.project(x).feasible.tolist() == [True, False, False]
    stepped = model.step(pz.State(x, x[:, :0]), x[:, :0], 0.01).x
    assert stepped[0].isfinite().all() and stepped[1:].isnan().all()
    with pytest.raises(InfeasibleError, match=r"t = 0\.01"):
        model.predict(T[:5], x[1:2].numpy())


def test_the_audit_shows_what_projection_hides():
    model = falling([], limits={"y": (0, None)})
    report = model.audit(T, [[0, 0.5, 0, 0]])
    np.testing.assert_allclose(report.x, model.predict(T, [[0, 0.5, 0, 0]])[1:], atol=1e-12)
    assert not report.violation[:30].any() and not report.remaining.any() and report.feasible.all()
    assert report.violation[-1] == pytest.approx(9.81 * 0.01**2 / 2)
    assert report.moved[-1] == pytest.approx(np.hypot(report.violation[-1], 0.0981))


def test_closed_forms_compile_and_the_solver_does_not():
    for constraints in ([], [Plane(["x", "y"], [1, 2], friction=0.3)], [Sphere(["x", "y"], 0, 1)]):
        model = falling(constraints)
        stepper, x = Stepper(model), cloud(20, 4)
        assert type(stepper.kernel).__name__ == "Kernel"
        expected = model.step(model.initial(x), x[:, :0], 0.1).x
        torch.testing.assert_close(stepper.step(x, x[:, :0], 0.1), expected)
    assert type(Stepper(falling([Equality("x*y - 1")])).kernel).__name__ == "Eager"


def test_limits_hold_exactly_in_single_precision():
    model = pz.Projected(build("node", POINT).float(), limits={"a": (-1000.1, 1000.2)})
    x = model.step(model.initial(cloud(20, 3, scale=1e4).float()), torch.zeros(20, 0), 0.1).x
    assert -1000.1 <= x[:, 0].double().min() < -1000 and 1000 < x[:, 0].double().max() <= 1000.2


def test_a_long_loop_takes_the_compiled_shortcut_and_keeps_its_gradients():
    model = pz.Projected(build("node", rigs.PENDULUM), Plane(["q"], [1], 0.1, restitution=0.5))
    x, u = cloud(30, 2), torch.zeros(30, 1).double()

    def stepped(x):
        return model.step(model.initial(x), u, 0.05).x

    def slope():
        return torch.autograd.functional.jacobian(lambda x: stepped(x).sum(), x)

    first, before = stepped(x).detach(), slope()
    with torch.no_grad():
        last = [stepped(x) for _ in range(WORTH_COMPILING)][-1]
        assert isinstance(model._shortcut.kernel, Kernel)
        traced = Stepper(deepcopy(model)).step(x, u, 0.05)
    assert torch.allclose(first, last, atol=1e-12) and torch.allclose(first, traced, atol=1e-12)
    assert torch.equal(before, slope()) and (first[:, 0] < 0.1 + 1e-9).any()


def test_a_stack_is_saved_and_a_function_is_asked_for(tmp_path):
    data = rigs.simulate(rigs.PENDULUM, rigs.pendulum, runs=1, rows=20)
    inner, run = build("node", rigs.PENDULUM), data[0]
    inner.adapt(data)
    ceiling = Inequality(lambda x: 0.5 - x[:, 1], ["w"])
    for name, constraint in {"text": Inequality("0.5 - w"), "function": ceiling}.items():
        model = pz.Projected(pz.Filtered(inner), [constraint], limits={"q": (None, 0.3)})
        model.save(tmp_path / name)
        again = {"constraints": [ceiling]} if name == "function" else {}
        loaded = pz.load(tmp_path / name, **again)
        x = [m.predict(run.t, run.x[:5], run.u) for m in (model, loaded)]
        assert np.array_equal(*x) and x[0][5:, 0].max() <= 0.3
    with pytest.raises(pz.PhyszooError, match="constraints="):
        pz.load(tmp_path / "function")


@pytest.mark.parametrize(
    "make",
    [
        lambda: falling(["x > 0"]),
        lambda: falling([Plane(["x", "z"], [1, 1])]),
        lambda: falling([Plane(["x", "y"], [1, 1, 1])]),
        lambda: falling([Plane(["x", "y"], [0, 0])]),
        lambda: falling([Plane("vx", [1], friction=0.5)]),
        lambda: falling([Plane("x", [1], restitution=2)]),
        lambda: falling([Sphere(["x", "y"], 0, -1)]),
        lambda: falling([Equality("1 + 1")]),
        lambda: falling([Equality("open('x')")]),
        lambda: falling([], limits={"x": (1, 0)}),
        lambda: falling([], weights={"x": 0}),
        lambda: falling([]).project(torch.zeros(3, 5)),
    ],
)
def test_bad_input_is_refused(make):
    with pytest.raises(pz.PhyszooError):
        make()
