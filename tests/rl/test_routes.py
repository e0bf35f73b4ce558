"""Routes to the goal: optimised in the model, remembered, and followed on the plant."""

from functools import cache

import numpy as np
import pytest
from plants import QUICK, REWARD, Sled, score, train

import physzoo as pz
from physzoo.envs.plant import Plant
from physzoo.rl.collocation import LIMIT, DirectCollocation
from physzoo.rl.episodes import evaluate


@cache
def sledder():
    return train(base="lqr", route=20, updates=0, reward=REWARD)


def test_collocation_turns_a_jump_into_the_fastest_motion_that_the_limits_allow():
    course = sledder().navigator.course
    guess = np.tile(course.goal, (20, 1))
    guess[0, 0] = 2 / float(course.spread[0])
    [route] = DirectCollocation(course, [guess]).solve(np.geomspace(1, 1e6, 14))
    assert abs(course.difference(route[1:], course.step(route[:-1]))).max() < 1e-4
    assert (route[0, :2] == guess[0, :2]).all() and (route[-1] == course.goal).all()
    assert route[:5, 2] == pytest.approx(-LIMIT) and route[:, 2].max() == pytest.approx(LIMIT)


def test_routes_that_are_solved_together_do_not_affect_each_other():
    course, weights = sledder().navigator.course, np.geomspace(1, 1e6, 10)
    guesses = [np.linspace([start, 0, 0], course.goal, n) for start, n in ((1, 15), (-2, 22))]
    for guess, route in zip(guesses, DirectCollocation(course, guesses).solve(weights)):
        [alone] = DirectCollocation(course, [guess]).solve(weights)
        assert course.cost(route).sum() == pytest.approx(course.cost(alone).sum(), rel=1e-3)


def test_a_route_that_misses_the_goal_is_of_no_worth():
    course = sledder().navigator.course
    assert course.drive(np.tile(course.goal, (3, 1)), np.array([1e3, 0])).regret == np.inf


def test_starts_that_differ_are_not_remembered_and_a_changed_plant_is_still_steered_home():
    agent = sledder()
    assert not agent.brain.route_lengths.any()
    assert score(agent) > 34
    [episode] = evaluate(Plant(Sled(gain=0.7)), agent, 1)
    assert abs(episode.observations[-1]).max() < 0.05


def test_a_swing_up_needs_no_practice_and_is_saved_with_the_agent(tmp_path):
    settings = {"steps": 600, "updates": 0, "action_repeat": 10, "base": "lqr", "route": 50}
    agent = pz.train("pendulum", reward="(1 + cos(pole1)) / 2", **QUICK | settings)
    agent.save(tmp_path)
    loaded = pz.load_agent(tmp_path)
    assert loaded.brain.route_lengths[0] > 10
    returns = [evaluate(Plant("pendulum"), each, 1)[0].rewards.sum() for each in (agent, loaded)]
    assert returns[0] == returns[1] > 750
    assert loaded.brain.routes.equal(agent.brain.routes)
    with pytest.raises(pz.PhyszooError, match="route"):
        pz.export(agent, tmp_path / "code", format="c")


def test_a_route_needs_a_regulator():
    with pytest.raises(pz.PhyszooError, match='base="lqr"'):
        train(route=20)


def test_the_shortest_routes_survive_many_rehearsals():
    navigator = train(base="lqr", route=4, updates=0, reward=REWARD, steps=40).navigator
    for seed in range(4):
        navigator.rehearse(np.array([[0.01, 0.0]]), seed)
    assert 2 <= navigator.brain.route_lengths[0] <= 4
