"""Routes to the goal: optimised in the model, remembered, and followed on the plant."""

from functools import cache

import numpy as np
import pytest
from plants import QUICK, REWARD, Sled, score, train

import physzoo as pz
from physzoo.envs.plant import Plant
from physzoo.rl.episodes import evaluate


@cache
def sledder():
    return train(base="lqr", route=20, updates=0, reward=REWARD)


def test_starts_that_differ_are_not_remembered_and_a_changed_plant_is_still_steered_home():
    agent = sledder()
    assert not agent.actor_critic.route_lengths.any()
    assert score(agent) > 34
    [episode] = evaluate(Plant(Sled(gain=0.7)), agent, 1)
    assert abs(episode.observations[-1]).max() < 0.1


def test_a_swing_up_needs_no_practice_and_is_saved_with_the_agent(tmp_path):
    settings = {"steps": 600, "updates": 0, "action_repeat": 10, "base": "lqr", "route": 50}
    agent = pz.train("pendulum", reward="(1 + cos(pole1)) / 2", **QUICK | settings)
    agent.save(tmp_path)
    loaded = pz.load_agent(tmp_path)
    assert loaded.actor_critic.route_lengths[0] > 10
    returns = [evaluate(Plant("pendulum"), each, 1)[0].rewards.sum() for each in (agent, loaded)]
    assert returns[0] == returns[1] > 750
    assert loaded.actor_critic.routes.equal(agent.actor_critic.routes)
    with pytest.raises(pz.PhyszooError, match="route"):
        pz.export(agent, tmp_path / "code", format="c")


def test_a_route_needs_a_regulator():
    with pytest.raises(pz.PhyszooError, match='base="lqr"'):
        train(route=20)


def test_the_shortest_routes_survive_many_refinements():
    tracker = train(base="lqr", route=4, updates=0, reward=REWARD, steps=40).tracker
    for seed in range(4):
        tracker.refine(np.array([[0.01, 0.0]]), 3, seed)
    assert 2 <= len(tracker.known[0]) <= 4
