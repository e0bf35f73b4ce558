"""Each way of giving the loop physics learns, saves, and has the property that it claims."""

import gymnasium
import numpy as np
import pytest
import rigs
import torch
from plants import GOOD, QUICK, REWARD, SLED, Sled, score, train, trained

import physzoo as pz
from physzoo.rl.curiosity import Curiosity


def logs():
    return rigs.simulate(SLED, lambda x, u: np.hstack([x[:, 1:], u - x[:, 1:]]), 6, 30, Sled.dt)


def reloaded(agent, folder, **functions):
    agent.save(folder)
    return pz.load_agent(folder, **functions)


@pytest.mark.parametrize(
    "settings",
    [
        {"shaping": "-abs(s) / 4", "features": ["s * v", "energy"]},
        {"primitive": 2.0, "updates": 50},
        {"ensemble": 2, "randomize": 0.2, "model": "node", "options": {"width": 2, "depth": 1}},
        {"gradient": "score", "updates": 60, "batch": 128},
        {"plan": 16, "horizon": 6},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_each_option_learns_and_reloads(settings, tmp_path):
    agent = train(**settings)
    assert score(reloaded(agent, tmp_path)) == score(agent) > GOOD


def test_a_known_reward_replaces_the_environments():
    misleading = gymnasium.wrappers.TransformReward(Sled(), lambda reward: -reward)
    assert score(train(misleading, reward=lambda x, u: 1 / (1 + 4 * x[:, 0] ** 2))) > GOOD


@pytest.mark.parametrize("base", ["lqr", lambda x: -4 * x[:, :1] - 3 * x[:, 1:]])
def test_a_base_controller_works_before_any_practice(base, tmp_path):
    agent = train(base=base, updates=0, reward=REWARD)
    assert score(reloaded(agent, tmp_path, base=base)) == score(agent) > GOOD
    if callable(base):
        with pytest.raises(pz.PhyszooError, match=r"Pass base=\.\.\."):
            pz.load_agent(tmp_path)
    else:
        assert agent.senses.goal.state.abs().max() < 0.05


def test_an_equivariant_policy_mirrors_its_actions():
    agent = train(mirror="all", equivariant=True)
    assert score(agent) > GOOD
    for x in np.random.default_rng(0).normal(size=(5, 2)):
        assert agent.act(x) == pytest.approx(-agent.act(-x), abs=1e-5)


def test_it_learns_from_logs_alone():
    agent = pz.train(logs=logs(), reward=REWARD, **QUICK | {"steps": 0})
    assert agent.history[-1]["steps"] == 0
    assert score(agent) > GOOD


def test_a_given_model_is_copied_and_logs_add_to_the_episodes():
    model = trained().model
    before = {name: value.clone() for name, value in model.state_dict().items()}
    assert score(train(Sled(gain=2), model=model), Sled(gain=2)) > GOOD
    assert all(value.equal(before[name]) for name, value in model.state_dict().items())
    assert score(train(logs=logs())) > GOOD


def test_an_agent_adapts_to_a_changed_plant():
    reversed_ = Sled(gain=-1)
    assert score(trained(), reversed_) < 8
    assert score(pz.train(reversed_, start=trained(), **QUICK | {"updates": 50}), reversed_) > GOOD
    assert score(trained()) > GOOD


@pytest.mark.parametrize("goal", [-2.0, 0.5])
def test_a_planner_takes_a_new_goal_with_no_training(goal):
    planner, env = pz.Planner(trained().model, f"-(s - {goal})**2", horizon=12, samples=64), Sled()
    x = env.reset(seed=0)[0]
    for _ in range(40):
        x = env.step(planner.act(x).astype(np.float32))[0]
    assert x[0] == pytest.approx(goal, abs=0.05)


def test_safety_keeps_training_within_the_limits():
    class Watched(Sled):
        furthest = 0.0

        def step(self, action):
            result = super().step(action)
            self.furthest = max(self.furthest, abs(self.x[0]))
            return result

    system = pz.System([pz.Position("s", limits=(-1.4, 1.4)), pz.Velocity("v", of="s")])
    guarded, free = Watched(), Watched()
    pz.train(guarded, system, safety=True, **QUICK)
    train(free, updates=0)
    assert guarded.furthest <= 1.4 < free.furthest


def test_disagreement_is_low_only_where_there_are_data():
    torch.manual_seed(0)
    curiosity, seen = Curiosity(3), 0.3 * torch.randn(2000, 3) + 1
    curiosity.fit(seen)
    assert curiosity(seen).mean() < 0.1 * curiosity(-seen).mean()


def test_an_invariant_channel_is_never_seen_and_never_ends_an_episode(tmp_path):
    agent = reloaded(train(reward="tanh(v / 2)", invariant=["s"], curriculum=False), tmp_path)
    assert agent.act([0.0, 1.0]) == agent.act([1e4, 1.0]) > 3
    assert agent.history[-1]["episodes"] == 200 // 40
    with pytest.raises(pz.PhyszooError, match="channel in invariant"):
        train(invariant=["place"])


def test_no_step_is_fitted_across_a_pause_in_the_logs():
    whole = logs()
    t = np.concatenate([times + 1000 * index for index, times in enumerate(whole.t)])
    paused = pz.Trajectories(SLED, [t], [np.concatenate(whole.x)], [np.concatenate(whole.u)])
    agent = pz.train(logs=paused, reward=REWARD, **QUICK | {"steps": 0, "updates": 0})
    assert max(agent.model.facts["error"]) < 1e-2


def test_an_environment_without_a_clock_takes_that_of_the_logs():
    class Clockless(Sled):
        dt = property(lambda self: np.array(0.1))

    system = pz.System([pz.Scalar("s"), pz.Scalar("v")], SLED.inputs)
    data = logs()
    data = pz.Trajectories(system, data.t, data.x, data.u)
    agent = pz.train(Clockless(), logs=data, **QUICK | {"steps": 40, "updates": 0})
    assert agent.dt == pytest.approx(0.1)


def test_a_planner_keeps_an_agents_filters():
    assert pz.Planner(train(phyfilter=True, steps=40, updates=0), REWARD).compensator is not None
