"""Impacts: the `contact` model, and the transitions that a critic learns from."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plants import trained

import physzoo as pz
from physzoo.models.fit_options import FitOptions
from physzoo.models.neural.frames import LocalFrame
from physzoo.rl.model_choice import ModelChoice
from physzoo.rl.model_errors import relative_errors
from physzoo.rl.replay import Replay
from physzoo.rl.settings import Settings
from physzoo.runtime import seeded
from physzoo.system.geometry import Geometry

BALL = pz.System([pz.Position("z"), pz.Velocity("v", of="z")], [pz.Input("push")])


def thrown(seed, floor):
    random, runs = np.random.default_rng(seed), []
    for _ in range(8):
        u, x = random.uniform(-5, 5, (100, 1)), [np.array([random.uniform(0.05, 0.3), 0])]
        for [push] in u[:-1]:
            z, v = x[-1]
            for _ in range(20):
                v += 0.001 * (push - 9.8 - 20 * z)
                z += 0.001 * v
                v = -0.8 * v if floor and z < 0 and v < 0 else v
            x.append(np.array([z, v]))
        runs.append((0.02 * np.arange(100), np.array(x), u))
    return pz.Trajectories(BALL, *map(list, zip(*runs)))


@cache
def chosen(floor):
    with seeded(0):
        return ModelChoice(Settings(), None, "cpu", 1).first(
            thrown(0, floor), FitOptions(quick=True)
        )


def test_impacts_are_given_to_a_model_that_can_hold_them(tmp_path):
    assert chosen(False).is_smooth
    model = chosen(True)
    assert model.family == "contact"
    assert relative_errors(model, thrown(1, True), 6)[-1] < 0.15
    model.save(tmp_path / "model")
    given = 0.02 * np.arange(30), [[0.1, 0.0]], np.zeros(30)
    np.testing.assert_array_equal(
        pz.load(tmp_path / "model").predict(*given), model.predict(*given)
    )


def test_a_channel_that_begins_to_move_gets_a_new_model():
    def filled(level):
        t, u = np.arange(40.0), np.random.default_rng(0).random((40, 1))
        first = level + 0.05 * np.r_[0, u[:-1, 0].cumsum()]
        return t, np.c_[first, 0.1 * np.r_[0, (first[:-1] - 2).clip(min=0).cumsum()]], u

    system = pz.System([pz.Scalar("upper"), pz.Scalar("lower")], [pz.Input("inflow")])
    early, late = (
        pz.Trajectories(system, *map(list, zip(*map(filled, levels))))
        for levels in ([0, 0.5], [0, 0.5, 1.5, 2])
    )
    choice = ModelChoice(Settings(model="node"), None, "cpu", 1)
    with seeded(0):
        model = choice.refitted(
            choice.first(early, quick := FitOptions(quick=True)), late, quick, False, False
        )
    t, x, u = filled(1.8)
    assert model.predict(t, x[:1], u)[-1, 1] == pytest.approx(x[-1, 1], rel=0.2)


@given(st.integers(0, 10**6))
def test_a_step_in_a_bodys_frame_can_be_undone_and_does_not_depend_on_the_heading(seed):
    places = [pz.Position(axis) for axis in "xyz"]
    rates = [pz.Velocity(f"v{axis}", of=axis) for axis in "xyz"]
    system = pz.System([*places, pz.Quaternion("q"), *rates, pz.AngularVelocity("w", of="q")])
    frame = LocalFrame(system, geometry := Geometry(system))
    random, dt = np.random.default_rng(seed), torch.tensor([[0.02]], dtype=torch.float64)
    before = geometry.normalised(torch.tensor(random.normal(size=(1, 13))))
    after = geometry.plus(before, 0.1 * torch.tensor(random.normal(size=(1, 13))))
    again = frame.changed(before, frame.change(before, after, dt), dt)
    assert geometry.difference(again, after).abs().max() < 1e-9
    kept = [i for i in range(frame.size) if i not in frame.groups["q"]]
    turned = geometry.facing_forward(before, 3)
    assert (frame.seen(turned) - frame.seen(before))[:, kept].abs().max() < 1e-9


@pytest.mark.parametrize("span", [1, 3])
def test_a_transition_holds_the_discounted_rewards_of_its_decisions(span):
    agent = trained()
    actor_critic, discount = agent.actor_critic, agent.settings.discount
    rollout = agent.dream().rollout(torch.tensor([[1.0, 0]]), lambda *_: -torch.ones(1, 1) / 2, 4)
    replay = Replay(actor_critic, 10, span)
    replay.add(rollout)
    _, _, earned, carried, after = replay.split(replay.rows[: replay.count])
    rewards = actor_critic.outcomes(rollout, discount)[0][:, 0].detach()
    for start in range(4):
        own = rewards[start : start + span] / actor_critic.reward_model.unit
        wanted = (1 - discount) * (own * discount ** torch.arange(len(own))).sum()
        assert earned[start, 0] == pytest.approx(wanted)
        assert carried[start, 0] == pytest.approx(discount ** len(own))
        assert after[start].equal(rollout.features[start + len(own), 0])
