"""The safety filter under wrappers, at any rate, with failing sensors and with bad barriers."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

import physzoo as pz
from physzoo.constraints import FrictionCone, Inequality, Plane, Sphere, Surface
from physzoo.control.observer import Observer
from physzoo.models.delayed import Delayed
from physzoo.models.table import build

NAN = np.nan


class Trolley(pz.Flow):
    family = "trolley"

    def derivative(self, x, u):
        return torch.cat([x[:, u.shape[1] :], u / self.options["mass"]], 1)


def trolley(mass=1.0, axes="s", limits=(-1, 1), **facts):
    state = [pz.Position(name, limits=limits) for name in axes]
    state += [pz.Velocity(f"v{name}", of=name) for name in axes]
    system = pz.System(state, [pz.Input(f"f{name}", limits=(-2, 2)) for name in axes])
    model = Trolley(system, mass=mass).double()
    model.facts.update({"step": 0.05, "longest_step": 0.05} | facts)
    return model


def thrust(guard, calls, dt=0.05, start=(0, 0), mass=1.0, load=0.0, seen=lambda x, call: x):
    """The first coordinate and the verdict after each call, under full thrust."""
    x, places, verdicts = np.array(start, float), [], []
    for call in range(calls):
        action = guard(seen(x, call), [2.0] * (len(x) // 2))
        assert np.isfinite(action).all()
        (q, v), push = np.split(x, 2), (action + load) / mass
        x = np.r_[q + dt * v + dt**2 / 2 * push, v + dt * push]
        places.append(x[0])
        verdicts.append(guard.feasible)
    return np.array(places), np.array(verdicts)


WALLS = {
    "limits": {"limits": {"s": (None, 0.4)}},
    "plane": {"constraints": Plane(["s"], [-2], -0.8)},
    "ball": {"constraints": Sphere(["s"], 0.9, 0.5)},
    "shell": {"constraints": Sphere(["s"], 0.0, 0.4, "inside")},
    "text": {"constraints": Inequality("0.16 - s**2")},
    "function": {"constraints": Surface(lambda x: 0.4 - x[:, 0])},
}
ORDERS = {
    "filtered outside": lambda m, wall: pz.Filtered(pz.Projected(m, **wall)),
    "filtered inside": lambda m, wall: pz.Projected(pz.Filtered(m), **wall),
    "twice": lambda m, wall: pz.Projected(pz.Filtered(pz.Projected(m, **wall))),
    "one member": lambda m, wall: pz.Ensemble(
        [copy.deepcopy(m), pz.Filtered(pz.Projected(m, **wall))]
    ),
}


@pytest.mark.parametrize("wall", WALLS)
def test_each_kind_of_wall_is_kept(wall):
    places, verdicts = thrust(pz.SafetyFilter(pz.Projected(trolley(), **WALLS[wall]), 0.05), 50)
    assert 0.35 < places.max() < 0.4 and verdicts.all()


@pytest.mark.parametrize("wall", ["limits", "plane"])
@pytest.mark.parametrize("order", ORDERS)
def test_a_wall_is_kept_in_any_order_of_wrappers(order, wall):
    model = ORDERS[order](trolley(), WALLS[wall])
    before = model.config()
    places, verdicts = thrust(pz.SafetyFilter(model, 0.05), 50)
    assert 0.35 < places.max() < 0.4 and verdicts.all() and model.config() == before


def test_a_cone_is_kept():
    cone = pz.Projected(trolley(axes="st", limits=None), FrictionCone("vt", ["vs"], 0.5))
    assert pz.SafetyFilter(cone, 0.05)([0, 0, 0.45, 1], [2, 0])[0] < 1


def test_a_rod_stays_in_the_model_that_brakes():
    rod = Sphere(["s", "t"], 0.0, 1.0, "on")
    model = pz.Projected(trolley(axes="st", limits=None), [rod, Plane(["s"], [-1], -0.4)])
    x = pz.SafetyFilter(model, 0.05).model.predict(
        0.05 * np.arange(20), [[0, 1, 1, 0]], [[0, 0]] * 20
    )
    assert x[-1, 0] > 0.7 and np.allclose(np.hypot(x[:, 0], x[:, 1]), 1)


@pytest.mark.parametrize("order", ["filtered outside", "twice", "one member"])
def test_a_compensator_cancels_a_load_through_any_wrappers(order):
    compensator = pz.Compensator(ORDERS[order](trolley(limits=None), {}), 0.05)
    x = np.zeros(2)
    for _ in range(80):
        push = compensator(x, [0.0])[0] + 0.5
        x = x + 0.05 * np.array([x[1] + 0.025 * push, push])
    assert abs(push) < 0.02


@pytest.mark.parametrize(
    ("dt", "mass", "facts"),
    [
        (1e-3, 1.0, {}),
        (1e-4, 1.0, {}),
        (1e-3, 1e4, {}),
        (0.05, 1e6, {}),
        (1e-3, 1e4, {"longest_step": 1e-3, "step_range": [1e-3, 1e-3]}),
    ],
)
def test_braking_starts_where_the_stopping_distance_says(dt, mass, facts, monkeypatch):
    guard = pz.SafetyFilter(trolley(mass, **facts), dt, clearance=0)
    steps, ahead = [], Observer.ahead
    monkeypatch.setattr(Observer, "ahead", lambda *given: steps.append(ahead(*given)) or steps[-1])
    for distance, is_free in [(0.4 if facts else 0.98, True), (1.02, False)]:
        guard.reset()
        speed = (2 * 0.8 * 2 / mass * distance) ** 0.5
        assert guard([0, speed], [2.0])[0] == (2 if is_free else -2) and guard.feasible == is_free
        if is_free:
            assert sum(path.shape[1] for path in steps) < (2010 if facts else 300)


def test_a_fast_loop_stops_at_the_limit():
    places, verdicts = thrust(pz.SafetyFilter(trolley(), 1e-3), 700, 1e-3, (0.8, 0.5))
    assert 0.97 < places.max() < 1 and verdicts.all()


@pytest.mark.parametrize("since", [0, 5])
@pytest.mark.parametrize("lost", [[NAN, NAN], [NAN, 0]])
def test_a_dead_sensor_is_named_until_it_returns(lost, since):
    guard = pz.SafetyFilter(trolley(), 0.05)
    _, verdicts = thrust(guard, 40, load=0.2, seen=lambda x, k: x + lost if k >= since else x)
    assert not verdicts[since and 16 :].any() and guard.dead[0] == "s"
    guard([0, 0], [0])
    assert not guard.dead


@pytest.mark.parametrize(
    "seen",
    [
        lambda x, call: x * [1, NAN],
        lambda x, call: x * [1, NAN] if call > 9 else x,
        lambda x, call: x * NAN if call % 7 == 3 else x,
    ],
    ids=["no velocity", "velocity lost", "dropped samples"],
)
def test_what_can_be_inferred_need_not_be_measured(seen):
    guard = pz.SafetyFilter(trolley(), 0.05)
    places, verdicts = thrust(guard, 120, start=(-0.5, 0.8), load=0.2, seen=seen)
    assert 0.85 < places.max() < 1 and verdicts.mean() > 0.9 and verdicts[-1] and not guard.dead


@pytest.mark.parametrize(
    "barrier",
    [
        lambda x: x[:, 0] < 0.5,
        lambda x: (x[:, 0] < 0.5).long(),
        lambda x: (x[:, 0] < 0.5).double(),
        lambda x: 0.5 - x[:, 0] + 0j,
        lambda x: x[:, 0] * NAN,
        lambda x: 0.5 - x,
        lambda x: 0.5 - x[0],
        lambda x: None,
        "sqrt(s - 0.5)",
        "s < 0.5",
        None,
        [0.5],
    ],
)
def test_a_barrier_that_is_no_real_number_is_refused(barrier):
    with pytest.raises(pz.PhyszooError):
        pz.SafetyFilter(trolley(), 0.05, barrier)([0, 0], [2.0])


def test_a_barrier_that_is_undefined_past_the_border_is_kept():
    places, _ = thrust(pz.SafetyFilter(trolley(), 0.05, "sqrt(0.5 - s) - 0.2"), 60)
    assert 0.35 < places.max() < 0.46


def test_a_constraint_that_gives_booleans_is_refused():
    with pytest.raises(pz.PhyszooError, match="real numbers"):
        pz.Projected(trolley(), Inequality(lambda x: x[:, 0] < 0.5)).project([[0.0, 0.0]])


def late_trolley(steps):
    model = trolley()
    inputs = [replace(model.system.inputs[0], delay=0.05 * steps)]
    return Delayed(model, replace(model.system, inputs=inputs))


def delayed(correction, steps):
    pending = [np.zeros(1)] * steps

    def acting(x, u):
        pending.append(correction(x, u))
        return pending.pop(0)

    return acting


@pytest.mark.parametrize("steps", [1, 4, 40])
def test_it_brakes_early_for_an_input_that_acts_late(steps):
    guard = pz.SafetyFilter(late_trolley(steps), 0.05)
    acting, x, places = delayed(guard, steps), np.zeros(2), []
    for _ in range(200):
        push = acting(x, [2.0])[0]
        x = x + 0.05 * np.array([x[1] + 0.025 * push, push])
        places.append(x[0])
    assert 0.9 < max(places) <= 1 and not guard.failures


def test_a_load_is_cancelled_through_an_input_that_acts_late():
    acting, x = delayed(pz.Compensator(late_trolley(4), 0.05), 4), np.zeros(2)
    for _ in range(30):
        push = acting(x, [0.0])[0] + 0.3
        x = x + 0.05 * np.array([x[1] + 0.025 * push, push])
    assert abs(push) < 0.01


def test_a_live_output_does_not_vouch_for_a_channel_that_it_does_not_read():
    system = pz.System(
        [pz.Scalar("a"), pz.Scalar("b", limits=(-2, 2))],
        [pz.Input("u", limits=(-1, 1))],
        outputs=[pz.Output("y")],
    )
    model = build("ude", system, known={"a": "-a", "b": "u - b"}, learned=[], outputs={"y": "2*a"})
    guard = pz.SafetyFilter(model, 0.1)
    guard([NAN, 0, 0], [0])
    for _ in range(20):
        guard([NAN, NAN, 0], [0])
    assert guard.dead == ["b"]
