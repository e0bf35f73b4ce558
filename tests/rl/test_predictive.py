"""MPC in an agent and under one, and a policy that reads PhyFilter's estimates."""

import copy
import shutil
from functools import cache

import gymnasium
import numpy as np
import pytest
import torch

import physzoo as pz
from physzoo.rl.settings import Settings
from physzoo.rl.worlds import World

SYSTEM = pz.System([pz.Position("s"), pz.Velocity("v", of="s")], [pz.Input("f", limits=(-1, 1))])


class Slider(gymnasium.Env):
    """It earns most at rest at 0.5."""

    dt, system = 0.1, SYSTEM
    action_space, observation_space = (
        gymnasium.spaces.Box(-1, 1),
        gymnasium.spaces.Box(-9, 9, (2,), float),
    )

    def __init__(self, load=0.0):
        self.load = load

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.steps = np.array([self.np_random.uniform(-1, 1), 0]), 0
        return self.x, {}

    def step(self, action):
        push = 3 * (np.clip(action[0], -1, 1) + self.load) - self.x[1]
        self.x, self.steps = (
            self.x + 0.1 * np.array([self.x[1] + 0.05 * push, push]),
            self.steps + 1,
        )
        return self.x, -float((self.x[0] - 0.5) ** 2), False, self.steps >= 50, {}


def end_of(env, agent):
    x, is_over = env.reset(seed=7)[0], False
    agent.reset()
    while not is_over:
        x, _, _, is_over, _ = env.step(agent.act(x))
    return x[0]


@cache
def predictive():
    return pz.train(Slider(), steps=400, mpc=10, updates=30, eval_episodes=0)


def test_an_agent_acts_by_mpc_under_a_load_and_opens_again(tmp_path):
    agent = predictive()
    assert end_of(Slider(0.5), agent) == pytest.approx(0.5, abs=0.08)
    assert agent.mpc.solver == "sqp" and agent.mpc.status == "solved"
    agent.save(tmp_path / "agent")
    assert end_of(Slider(0.5), pz.load_agent(tmp_path / "agent")) == end_of(
        Slider(0.5), copy.copy(agent)
    )
    with pytest.raises(pz.PhyszooError, match=r"agent\.mpc"):
        pz.export(agent, tmp_path / "out")
    with pytest.raises(pz.PhyszooError, match="Give one"):
        pz.train(Slider(), mpc=5, plan=8)


def test_a_policy_learns_which_goal_to_give_an_mpc():
    mpc = pz.MPC(predictive().model, "(s - goal)**2 + 0.01*f**2", parameters=["goal"], horizon=1)
    env = pz.Tracking(Slider(0.3), mpc, {"goal": (-2, 2)}, calls=5)
    env.reset(seed=0)
    assert [env.step(np.array([-1.0])) for _ in range(10)][-1][0][0] == pytest.approx(-1, abs=0.05)
    upper = pz.train(env, steps=200, updates=60, eval_episodes=0)
    assert upper.dt == pytest.approx(0.5) and end_of(env, upper) == pytest.approx(0.5, abs=0.1)
    for goals, message in [({"aim": (0, 1)}, "aim"), ({"goal": (1, 0)}, "least"), ({}, "least")]:
        with pytest.raises(pz.PhyszooError, match=message):
            pz.Tracking(Slider(), mpc, goals)


def test_an_imagined_load_acts_as_a_cancelled_one_does_in_the_plant():
    model, (gain, load) = predictive().model, (0.6, -0.3)
    world = World(model, Settings(loads=0.5), SYSTEM.input_bounds)
    wanted, x = model.tensor([[-1.0], [0.1], [1.0]]), model.tensor(np.zeros((3, 2)))
    state = world.loaded(
        world.initial(x), torch.full_like(wanted, gain), torch.full_like(wanted, load)
    )
    acting = gain * ((wanted - load) / gain).clamp(-1, 1) + load
    assert torch.allclose(
        world.step(state, wanted, 0.1).x, model.step(model.initial(x), acting, 0.1).x
    )


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_policy_reads_the_estimated_load_also_in_c(tmp_path):
    agent = pz.train(Slider(), steps=200, phyfilter=True, updates=60, eval_episodes=0)
    assert end_of(Slider(0.4), agent) == pytest.approx(end_of(Slider(), agent), abs=0.1)
    end_of(Slider(0.4), agent)
    assert agent.settings.loads == 0.5 and agent.compensator.load == pytest.approx([0.4], abs=0.05)
    state, one = agent.model.initial(agent.model.tensor([[0.2, 1.0]])), agent.model.tensor([[1.0]])
    assert agent.policy(state, one, 0.4 * one) != agent.policy(state)
    assert pz.export(agent, tmp_path).error < 1e-5
