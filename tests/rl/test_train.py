import csv

import gymnasium
import numpy as np
import pytest
import torch
from plants import GOOD, QUICK, SLED, Sled, score, train, trained
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import physzoo as pz
from physzoo.rl import off_policy, trainer


def same_weights(first, second):
    first, second = first.tensors(), second.tensors()
    return first.keys() == second.keys() and all(first[k].equal(second[k]) for k in first)


def test_it_learns_to_swing_up_a_pendulum_that_it_knows_nothing_of():
    agent = pz.train("Pendulum-v1", steps=600, updates=70, seed=3, eval_episodes=8)
    assert agent.model.family == "lnn"
    assert agent.history[-1]["return"] > -300  # doing nothing earns about -1200


def test_every_step_is_counted_and_the_same_seed_gives_the_same_agent():
    env, before = Sled(), torch.get_rng_state()
    agent = train(env)
    assert env.steps == agent.history[-1]["steps"] == QUICK["steps"]
    assert score(agent) > GOOD
    assert same_weights(agent, trained())
    assert torch.get_rng_state().equal(before)


def test_a_saved_agent_acts_as_before(tmp_path):
    trained().save(tmp_path / "agent")
    assert score(pz.load_agent(tmp_path / "agent")) == score(trained())
    assert pz.load(tmp_path / "agent").system.names == SLED.names
    with pytest.raises(pz.PhyszooError, match="already exists"):
        trained().save(tmp_path / "agent")


@pytest.mark.parametrize("settings", [{}, {"model": "contact", "updates": 20}])
def test_an_interrupted_run_loses_no_episode_and_ends_as_an_unbroken_one(
    tmp_path, monkeypatch, settings
):
    train_policy, rounds = trainer.train_policy, []
    monkeypatch.setattr(off_policy, "WARM_UP", 4)
    unbroken = train(**settings) if settings else trained()

    def interrupted(*arguments):
        rounds.append(None)
        if len(rounds) == 2:
            raise KeyboardInterrupt
        train_policy(*arguments)

    monkeypatch.setattr(trainer, "train_policy", interrupted)
    env = Sled()
    with pytest.raises(KeyboardInterrupt):
        train(env, out=tmp_path, **settings)
    with pytest.raises(pz.PhyszooError, match=r"in use.*--resume"):
        train(env, out=tmp_path)
    with pytest.raises(pz.PhyszooError, match="started with seed=0, not 1"):
        pz.train(env, out=tmp_path, resume=True, seed=1)
    agent = pz.train(env, out=tmp_path, resume=True)
    assert env.steps == QUICK["steps"]
    assert same_weights(agent, unbroken)

    with (tmp_path / "metrics.csv").open() as file:
        steps = [int(row["steps"]) for row in csv.DictReader(file)]
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("mean_reward")
    assert steps == [event.step for event in events] == [row["steps"] for row in agent.history]


def test_it_learns_where_episodes_end():
    class Alive(gymnasium.RewardWrapper):
        def reward(self, reward):
            return 1.0

    class Drifting(Sled):
        def step(self, action):
            self.x = self.x * [1.1, 1]
            return super().step(action)

    agent = pz.train(Alive(Drifting(cliff=2)), **QUICK | {"updates": 50, "steps": 300})
    assert score(agent, Alive(Drifting(cliff=2))) == 40


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"env": Sled(broken_at=7)}, "NaN or infinity .* at step 7"),
        ({"model": "lnm"}, "Did you mean 'lnn'"),
        ({"stepz": 3}, "Did you mean 'steps'"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"steps": 0}, "unless logs and a reward"),
        ({"device": "abacus"}, "Device 'abacus'"),
        ({"safety": True}, "nothing to guard"),
        ({"reward": "-z"}, "Unknown name in an equation"),
        ({"reward": "log(s - 100)"}, "reward is not finite"),
        ({"mirror": ["z"]}, "Unknown channel in mirror"),
        ({"equivariant": True}, "needs mirror"),
        ({"base": ["s", "v"]}, "base must give 1"),
    ],
)
def test_bad_input_is_named(settings, cause):
    with pytest.raises(pz.PhyszooError, match=cause):
        train(**settings)


def test_an_observation_of_the_wrong_size_is_refused():
    with pytest.raises(pz.PhyszooError, match="2 finite numbers"):
        trained().act(np.zeros(3))
