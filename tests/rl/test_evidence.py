"""What training refuses to take on trust: a declared symmetry, and a model beyond its logs."""

from contextlib import nullcontext

import numpy as np
import pytest
import rigs
from plants import QUICK, REWARD, SLED, Sled, train
from traps import REACTOR, WHEEL

import physzoo as pz
from physzoo.constraints import Plane

UNPRACTISED = QUICK | {"steps": 0, "updates": 0}


def pendulum_logs(torque, noise):
    return rigs.simulate(
        rigs.PENDULUM, lambda x, u: rigs.pendulum(x, torque(u)), dt=0.05, noise=noise
    )


@pytest.mark.parametrize("noise", [0, 0.05])
@pytest.mark.parametrize(
    ("torque", "mirror"),
    [(lambda u: u + 1, "all"), (lambda u: np.maximum(u, u / 3), "all"), (lambda u: u, ["q", "w"])],
    ids=["a load", "a weak direction", "a name left out"],
)
def test_a_false_mirror_is_refused(torque, mirror, noise):
    with pytest.raises(pz.PhyszooError, match=r"contradict mirror=.*rate of 'w'"):
        pz.train(logs=pendulum_logs(torque, noise), reward="cos(q)", mirror=mirror, **UNPRACTISED)


@pytest.mark.parametrize("noise", [0, 0.2])
def test_a_true_mirror_is_kept_however_noisy(noise):
    pz.train(logs=pendulum_logs(lambda u: u, noise), reward="q", mirror="all", **UNPRACTISED)


def test_a_reward_can_contradict_a_symmetry():
    with pytest.raises(pz.PhyszooError, match=r"contradict mirror=.*the reward"):
        train(mirror="all", equivariant=True, reward="-(s - 1)**2", updates=0)
    with pytest.raises(pz.PhyszooError, match=r"contradict invariant=\['s'\].*the reward"):
        train(invariant=["s"], updates=0)


def test_a_channel_that_the_motion_depends_on_is_not_invariant():
    sprung = rigs.simulate(
        SLED, lambda x, u: np.c_[x[:, 1], u[:, 0] - x.sum(1)], dt=0.05, noise=0.02
    )
    with pytest.raises(pz.PhyszooError, match=r"contradict invariant=.*rate of 'v'"):
        pz.train(logs=sprung, reward="v", invariant=["s"], **UNPRACTISED)


@pytest.mark.parametrize("wind", [0, 5])
def test_a_heading_is_invariant_unless_a_wind_blows(wind):
    places = [pz.Position(name) for name in "xyz"]
    rates = [pz.Velocity(f"v{name}", of=name) for name in "xyz"]
    channels = [*places, pz.Quaternion("q"), *rates, pz.AngularVelocity("w", of="q")]
    boat = pz.System(channels, [pz.Input(name, limits=(-3, 3)) for name in ("thrust", "rudder")])

    def field(x, u):
        push = u[:, :1] * np.c_[np.cos(x[:, 2]), np.sin(x[:, 2])]
        push[:, 0] += wind
        return np.c_[x[:, 3:], push - x[:, 3:5], u[:, 1] - x[:, 5]]

    flat = pz.System([pz.Scalar(name) for name in "abcdef"], boat.inputs)
    runs = rigs.simulate(flat, field, runs=8, dt=0.05, reach=3)
    x, y, turn, vx, vy, spin = np.moveaxis(runs.x, 2, 0)
    o = np.zeros_like(x)
    states = np.stack([x, y, o, np.cos(turn / 2), o, o, np.sin(turn / 2), vx, vy, o, o, o, spin], 2)
    logs = pz.Trajectories(boat, runs.t, list(states), runs.u)
    with pytest.raises(pz.PhyszooError, match="contradict invariant") if wind else nullcontext():
        pz.train(logs=logs, reward="-z", invariant=["x", "y", "q"], model="linear", **UNPRACTISED)


def last_state(trap, **settings):
    settings |= {"steps": 0, "updates": 60, "discount": 0.97}
    settings |= {"model": "sindy", "options": {"degree": 1}}
    return trap.under(pz.train(logs=trap.logs(), reward=trap.reward, **QUICK | settings))[-1]


def test_from_logs_alone_the_policy_keeps_to_the_logged_states():
    assert last_state(REACTOR, pessimism=False)[1] < 0.2
    assert last_state(REACTOR)[1] > 1


def test_from_logs_alone_the_policy_keeps_to_the_actions_logged_in_each_state():
    assert last_state(WHEEL, pessimism=False)[0] < -2
    assert -1 < last_state(WHEEL)[0] < 2


def test_the_evidence_is_saved_and_is_dropped_once_there_is_an_environment(tmp_path):
    logs = rigs.simulate(SLED, lambda x, u: np.hstack([x[:, 1:], u - x[:, 1:]]), 6, 30, Sled.dt)
    agent = pz.train(logs=logs, reward=REWARD, plan=8, **UNPRACTISED)
    agent.save(tmp_path)
    assert pz.load_agent(tmp_path).act([1.0, 0.0]) == agent.act([1.0, 0.0])
    online = pz.train(Sled(), start=agent, **QUICK | {"steps": 40, "updates": 0})
    assert online.actor_critic.evidence.points is None


def test_safety_in_training_keeps_a_wrapped_models_constraint():
    model = pz.Filtered(pz.Projected(train(updates=0).model, Plane(["s"], [-1], -1.5)))
    agent = train(model=model, safety=True, reward="s", steps=80)
    env = Sled()
    x, places = env.reset(seed=0)[0], []
    for _ in range(40):
        x = env.step(agent.act(x).astype(np.float32))[0]
        places.append(x[0])
    assert 0.5 < max(places) < 1.5
