"""Nested observations, discrete actions and vector environments."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from plants import GOOD, QUICK, SLED, Sled, score

import physzoo as pz
from physzoo.envs.plant import Plant
from physzoo.envs.spaces import Spaces
from physzoo.rl.episodes import RandomPolicy, run_episodes

NUMBER = spaces.Box(-np.inf, np.inf, (1,), float)


class Panel(gymnasium.Wrapper):
    """The sled behind two gauges and a switch with the positions -1, 0 and 1."""

    def __init__(self):
        super().__init__(Sled())
        self.observation_space = spaces.Dict(v=NUMBER, s=NUMBER, sort_keys=False)
        self.action_space = spaces.Discrete(3, start=-1)

    def reset(self, **options):
        return self.shown(self.env.reset(**options)[0]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        x, *rest = self.env.step(np.float32([4 * action]))
        return self.shown(x), *rest

    def shown(self, x):
        return {"v": x[1:], "s": x[:1]}


def test_a_dict_and_a_switch_are_learned_and_saved(tmp_path):
    agent = pz.train(Panel(), **QUICK | {"steps": 400, "updates": 40})
    agent.save(tmp_path / "agent")
    loaded = pz.load_agent(tmp_path / "agent")
    assert score(loaded, Panel()) == score(agent, Panel()) > GOOD
    assert loaded.act({"s": [1.0], "v": [0.0]}) == -1
    pz.export(loaded, tmp_path / "c", format="c")
    with pytest.raises(pz.PhyszooError, match="must hold"):
        loaded.act({"s": [1.0]})


@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(2, 5)), min_size=1, max_size=4))
def test_discrete_actions_survive_the_way_to_inputs_and_back(choices):
    starts, counts = zip(*choices)
    acted = spaces.MultiDiscrete(counts, start=starts, seed=0)
    coding, action = Spaces.of(NUMBER, acted, None), acted.sample()
    assert coding.inputs(action).sum() == len(counts)
    np.testing.assert_array_equal(coding.action(coding.inputs(action)), action)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_no_episode_of_a_vector_environment_spans_a_reset(mode):
    env = SyncVectorEnv([lambda: Sled(cliff=1.2), Sled], autoreset_mode=mode)
    plant = Plant(env)
    episodes = run_episodes(plant, RandomPolicy(plant.bounds, 5, np.random.default_rng(0)), 0)
    assert len(episodes) > 2
    assert sum(len(episode.rewards) for episode in episodes) == sum(e.steps for e in env.envs)
    for seen, actions, _, terminated, _ in episodes:
        pushes = actions[:, 0] - seen[:-1, 1]
        np.testing.assert_allclose(np.diff(seen[:, 1]), Sled.dt * pushes, atol=1e-9)
        assert not terminated or abs(seen[-1, 0]) > 1.2


def test_every_step_of_a_vector_environment_is_counted():
    env = SyncVectorEnv([Sled, Sled])
    agent = pz.train(env, SLED, **QUICK)
    assert sum(each.steps for each in env.envs) == agent.history[-1]["steps"] == QUICK["steps"]
    assert score(agent) > GOOD
