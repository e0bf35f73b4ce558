"""Agents that see pictures."""

import ctypes.util
import sys

import numpy as np
import pytest
import safetensors.numpy
from cameras import Dial

import physzoo as pz
from physzoo.envs.observations import Reader
from physzoo.envs.plant import Plant
from physzoo.perception import fitting, refinement
from physzoo.rl import trainer
from physzoo.rl.episodes import Episode, split_at_jumps
from physzoo.rl.structure import find_stops

QUICK = {"steps": 600, "updates": 50, "eval_episodes": 0}


def score(act, reset, env):
    """The mean reward in the second half of an episode: 0.5 by chance, and 1 at best."""
    rewards = []
    for seed in range(4):
        seen, _ = env.reset(seed=seed)
        reset()
        for step in range(60):
            seen, reward, *_ = env.step(act(seen))
            rewards += [reward] * (step >= 30)
    return np.mean(rewards)


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    for module in (fitting, refinement):
        monkeypatch.setattr(module, "UPDATES", 200)
    monkeypatch.setattr(refinement, "ITERATIONS", 40)


def test_an_agent_learns_from_pictures_and_is_saved_shown_and_exported(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pz.train(Dial(), out=tmp_path / "run", **QUICK)
    agent = pz.load_agent(tmp_path / "run")
    assert agent.model.system.names == ("q", "w")
    assert (earned := score(agent.act, agent.reset, Dial())) > 0.97
    stored = safetensors.numpy.load_file(tmp_path / "run/episodes/000000.safetensors")
    assert stored["frames"].dtype == np.uint8

    pz.report_training(agent, tmp_path / "run.html", Dial())
    assert "Predicted frames" in (tmp_path / "run.html").read_text()

    with pytest.raises(pz.PhyszooError, match="cannot hold a camera"):
        pz.export(agent, tmp_path / "c")
    pz.export(agent, tmp_path, "onnx")
    encoder, actor = (runtime.InferenceSession(tmp_path / f"{n}.onnx") for n in ("encoder", "act"))
    assert b".py" not in (tmp_path / "encoder.onnx").read_bytes()
    memory = np.zeros((1, actor.get_inputs()[0].shape[1]))

    def act(picture):
        [readings] = encoder.run(None, {"picture": picture[None]})
        action, memory[:] = actor.run(None, {"memory": memory, "observation": readings})
        return action[0]

    assert score(act, lambda: memory.fill(0), Dial()) == pytest.approx(earned, abs=1e-3)
    with pytest.raises(pz.PhyszooError, match="picture must be"):
        agent.act(np.zeros(3))
    agent.reset()
    assert all(np.isfinite(agent.act(np.zeros((48, 48, 3), np.uint8))) for _ in range(20))


def test_a_run_with_a_picture_and_a_gauge_resumes_to_the_same_agent(tmp_path, monkeypatch):
    options = QUICK | {"steps": 500, "updates": 10}
    whole = pz.train(Dial(gauge=True), **options)
    assert whole.model.system.names == ("q", "w", "x0")
    collect = trainer.Trainer._collect

    def stopped(self):
        collect(self)
        if self.history:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer.Trainer, "_collect", stopped)
        pz.train(Dial(gauge=True), out=tmp_path, **options)
    resumed, seen = pz.train(Dial(gauge=True), out=tmp_path, resume=True), Dial(True).reset(seed=1)
    np.testing.assert_array_equal(resumed.act(seen[0]), whole.act(seen[0]))


def test_a_built_in_task_is_drawn_and_shows_nothing_else():
    plant = Plant("cartpole", picture=40)
    [first] = plant.reset(0)
    for _ in range(30):
        [outcome] = plant.step([np.ones(1, np.float32)])
    assert first.frame.shape == (40, 40, 3) and first.sensors.size == 0 and plant.system is None
    assert (first.frame != outcome.observation.frame).any()


def test_what_cannot_go_with_pictures_is_refused(monkeypatch):
    for options, message in (
        ({"reward": "q"}, "cannot be given with pictures"),
        ({"system": pz.System([pz.Angle("q")])}, "Give no system"),
        ({"observe": "pixels"}, "leave observe out"),
        ({"observe": "video"}, "Unknown observe"),
    ):
        with pytest.raises(pz.PhyszooError, match=message):
            pz.train(Dial(), **options)
    pytest.importorskip("dm_control")
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: None)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setenv("MUJOCO_GL", "disable")
    for name in ("DISPLAY", "PYOPENGL_PLATFORM"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(pz.PhyszooError, match="apt install libosmesa6"):
        pz.train("dmc:cartpole-swingup", observe="pixels")


def test_only_a_long_loss_of_sight_cuts_an_episode():
    seen = np.arange(61.0)[:, None]
    seen[[10, 11, *range(25, 40)]] = np.nan
    [pieces] = split_at_jumps([Episode(seen, np.zeros((60, 1)), np.zeros(60), True)])
    ends = [(*piece.observations[[0, -1], 0], piece.terminated) for piece in pieces]
    assert ends == [(0, 24, False), (40, 60, True)]


@pytest.mark.parametrize("helps", [True, False])
def test_a_pile_becomes_a_stop_only_if_the_model_gains(helps):
    swing = np.minimum(np.sin(np.arange(500) / 10) * np.linspace(1, 2, 500), 0.8)[:, None]

    def error_of(reader):
        return 0.5 if helps and reader.system.state[0].limits else 1.0

    [found] = find_stops(Reader(pz.System([pz.Position("p")])), [swing], error_of).system.state
    assert found.limits == ((None, pytest.approx(0.78, abs=0.03)) if helps else None)
