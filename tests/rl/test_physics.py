"""Each way of giving the loop physics learns, saves, and has the property that it claims."""

import gymnasium
import numpy as np
import pytest
import rigs
import torch
from plants import GOOD, QUICK, REWARD, SLED, Sled, score, train, trained

import physzoo as pz
from physzoo.rl.exploration import ExplorationBonus
from physzoo.rl.imagination import Imagination
from physzoo.rl.starts import Starts


def logs():
    return rigs.simulate(SLED, lambda x, u: np.hstack([x[:, 1:], u - x[:, 1:]]), 6, 30, Sled.dt)


def reloaded(agent, folder, **functions):
    agent.save(folder)
    return pz.load_agent(folder, **functions)


def learned(folder, **settings):
    """A reloaded agent, which must do as well as the one that was trained."""
    agent = train(**settings)
    again = reloaded(agent, folder)
    assert score(again) == score(agent) > GOOD
    return again


def imagined_speeds(agent):
    """Of many imagined runs, after one full push from rest."""
    torch.manual_seed(0)
    world = agent.encoder.world
    z = world.drawn(world.initial(world.tensor([[0.0, 0.0]] * 200)).flat().float())
    return agent.imagination().rollout(z, lambda k, seen: torch.ones(200, 1), 1).z[1, :, 1]


def test_shaping_adds_its_potential_to_the_value(tmp_path):
    learned(tmp_path, shaping="-abs(s) / 4")
    agent = train(shaping="-abs(s) / 4", updates=0)
    near, far = agent.actor_critic.value(
        agent.encoder.of_flat(torch.tensor([[0.0, 0], [2, 0]]))
    ).tolist()
    assert near - far == pytest.approx(0.5 * agent.actor_critic.reward_model.unit, rel=1e-4)


def test_features_reach_the_actor(tmp_path):
    agent = learned(tmp_path, features=["energy", "s * v"])
    seen = agent.encoder.of_flat(torch.tensor([[0.5, -0.6]]))
    assert seen[0, -1].item() == pytest.approx(-0.3)
    blind = torch.cat([seen[:, :-1], torch.zeros(1, 1)], 1)
    assert agent.actor_critic.residual(seen) != agent.actor_critic.residual(blind)


def test_a_primitive_follows_its_clock_and_holds_the_last_phase(tmp_path):
    agent = learned(tmp_path, primitive=2.0, updates=50)
    agent.reset()
    actions = np.array([agent.act([0.2, 0.0])[0] for _ in range(25)])
    assert np.ptp(actions[:20]) > 0.1 and np.ptp(actions[21:]) == 0


def test_each_imagined_run_follows_one_member_of_an_ensemble(tmp_path):
    agent = learned(tmp_path, ensemble=2, model="node", options={"width": 2, "depth": 1})
    for parameter in agent.model.members[0].parameters():  # both fits are exact
        parameter.data += 0.01
    members = agent.model.members
    members[1].scales.rate *= 1.1  # both are exact, and so alike
    assert len(imagined_speeds(agent).unique()) == 2


def test_randomize_scales_the_input_and_the_acceleration(tmp_path):
    factors = imagined_speeds(learned(tmp_path, randomize=0.2)) / 0.4
    assert 0.8**2 - 0.01 < factors.min() < 0.8 and 1.2 < factors.max() < 1.2**2 + 0.01


def test_the_score_gradient_takes_no_slope_of_the_model(tmp_path, monkeypatch):
    monkeypatch.delattr(Imagination, "backpropagate")
    learned(tmp_path, gradient="score", updates=60, batch=128)


def test_a_plan_makes_up_for_an_unpractised_policy(tmp_path):
    learned(tmp_path, plan=32, updates=0)


@pytest.mark.parametrize("curriculum", [True, False])
def test_a_curriculum_starts_runs_around_the_goal(curriculum, monkeypatch):
    goals, draw = [], Starts.__call__
    monkeypatch.setattr(Starts, "__call__", lambda s, *z: goals.append(s.goals) or draw(s, *z))
    train(curriculum=curriculum, reward=REWARD, updates=1)
    assert bool(len(goals[-1])) == curriculum and (goals[-1].abs() < 0.2).all()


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
        assert agent.encoder.goal.state.abs().max() < 0.05


def test_a_mirror_teaches_the_model_the_side_that_it_never_saw():
    one_sided = rigs.simulate(SLED, lambda x, u: np.c_[x[:, 1], u - x[:, 1:] ** 3], 6, 30, Sled.dt)
    shifted = pz.Trajectories(
        SLED, one_sided.t, [x + np.array([20, 0]) for x in one_sided.x], one_sided.u
    )
    agent = pz.train(
        logs=shifted, reward=REWARD, mirror="all", **QUICK | {"steps": 0, "updates": 0}
    )
    x, u = -shifted.x[0], -shifted.u[0]
    assert agent.model.scales.center.abs().max() < 1e-9
    assert np.abs(agent.model.predict(shifted.t[0][:3], x[:1], u[:3]) - x[:3]).max() < 0.2


def test_an_equivariant_policy_mirrors_its_actions():
    agent = train(mirror="all", equivariant=True)
    assert score(agent) > GOOD
    for x in np.random.default_rng(0).normal(size=(5, 2)):
        assert agent.act(x) == pytest.approx(-agent.act(-x), abs=1e-5)


def test_it_learns_from_logs_alone():
    agent = pz.train(logs=logs(), reward=REWARD, **QUICK | {"steps": 0})
    assert agent.history[-1]["steps"] == 0
    assert score(agent) > GOOD


def test_a_given_model_is_copied_and_keeps_what_it_knows():
    model = trained().model
    before = {name: value.clone() for name, value in model.state_dict().items()}
    agent = train(Sled(gain=2), model=model)
    assert score(agent, Sled(gain=2)) > GOOD and agent.model.scales.rate.equal(model.scales.rate)
    assert all(value.equal(before[name]) for name, value in model.state_dict().items())


def test_logs_add_to_the_episodes():
    data = logs()
    model = train(logs=data, steps=3, updates=0).model
    assert rigs.free_run_error(model, data) < 0.2
    assert score(train(logs=data)) > GOOD


def test_an_agent_adapts_to_a_changed_plant():
    reversed_ = Sled(gain=-1)
    assert score(trained(), reversed_) < 8
    assert score(pz.train(Sled(), start=trained(), **QUICK | {"steps": 40, "updates": 0})) > GOOD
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
    exploration, seen = ExplorationBonus(3), 0.3 * torch.randn(2000, 3) + 1
    exploration.fit(seen)
    assert exploration(seen).mean() < 0.1 * exploration(-seen).mean()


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
