"""Agents for plants that show less than their state, or that act late."""

from collections import deque
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from plants import GOOD, QUICK, SLED, Sled, score

import physzoo as pz


class Gauge(gymnasium.ObservationWrapper):
    def __init__(self, read):
        super().__init__(Sled())
        self.read, self.observation_space = read, gymnasium.spaces.Box(-np.inf, np.inf, (1,))

    def observation(self, x):
        return np.array([self.read(x[0])])


class Late(gymnasium.Wrapper):
    def reset(self, **options):
        self.pending = deque([np.zeros(1, np.float32)] * 2)
        return super().reset(**options)

    def step(self, action):
        self.pending.append(action)
        return super().step(self.pending.popleft())


def test_an_agent_learns_from_an_encoder_alone_and_exports_with_its_estimator(tmp_path):
    agent = pz.train(Gauge(float), SLED, **QUICK)
    assert score(agent, Gauge(float)) > GOOD
    agent.save(tmp_path / "agent")
    again = pz.load_agent(tmp_path / "agent")
    agent.reset()
    for place in (1.0, 0.9, 0.7):
        np.testing.assert_allclose(again.act({"s": place}), agent.act([place]))
    assert pz.export(again, tmp_path / "casadi", "casadi").error < 1e-5


def test_an_agent_learns_from_an_output():
    system = replace(SLED, outputs=[pz.Output("volts")])
    options = {"outputs": {"volts": "2.5 + s/2"}}
    agent = pz.train(Gauge(lambda s: 2.5 + s / 2), system, **QUICK, seed=1, options=options)
    assert score(agent, Gauge(lambda s: 2.5 + s / 2)) > GOOD
    with pytest.raises(pz.PhyszooError, match="mirror cannot tell"):
        pz.train(Gauge(float), system, **QUICK, options=options, mirror="all")


def test_an_agent_learns_under_a_declared_delay(tmp_path):
    system = replace(SLED, inputs=[replace(SLED.inputs[0], delay=0.2)])
    agent = pz.train(Late(Sled()), system, **QUICK)
    assert max(agent.model.facts["error"]) < 0.01
    assert score(agent, Late(Sled())) > GOOD - 2
    assert pz.export(agent, tmp_path, "casadi").error < 1e-5


def test_an_observation_that_fits_no_part_of_the_system_is_refused():
    system = pz.System([*SLED.state, pz.Scalar("heat")], SLED.inputs)
    with pytest.raises(pz.PhyszooError, match="describes 3 numbers"):
        pz.train(Gauge(float), system, **QUICK)
