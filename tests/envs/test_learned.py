import copy

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import physzoo as pz
import zoo

pytestmark = pytest.mark.filterwarnings("ignore:.*(Box|render modes|outside the range)")


def cost(x, u):
    return -(x[:, 0] ** 2)


@pytest.mark.parametrize("name", zoo.NAMES)
def test_any_model_passes_gymnasiums_checker(name):
    check_env(pz.ModelEnv(zoo.make(name)))


@pytest.mark.parametrize("name", ["lnn", "nss"])
def test_an_episode_is_a_free_run(name):
    model, run = zoo.make(name), zoo.runs()[0].rows(0, 11)
    env = pz.ModelEnv(model, reward=cost, steps=10)
    env.reset(options={"x": run.x[0]})
    x, rewards, terminated, truncated, _ = zip(*map(env.step, run.u[:-1]))
    assert np.array(x) == pytest.approx(model.predict(run.t, run.x[:1], run.u)[1:])
    assert rewards == pytest.approx(cost(np.array(x), None))
    assert not any(terminated) and truncated == (False,) * 9 + (True,)
    assert copy.deepcopy(env).step([1])[0] == pytest.approx(env.step([1])[0])


def test_runs_side_by_side_end_and_restart_apart():
    model, starts = zoo.make("lnn"), np.array([[0.0, 0.0], [2.0, 0.0], [0.0, 1e30]])
    envs = pz.VectorModelEnv(
        model, 3, reward=cost, terminated=lambda x: x[:, 0] > 1, start=lambda random: [0.5, 0.25]
    )
    envs.reset(options={"x": starts})
    x, _, terminated, truncated, info = envs.step(np.ones((3, 1)))
    assert envs.observation_space.contains(x) and np.isfinite(x).all()
    assert terminated.tolist() == [False, True, False]
    assert truncated.tolist() == info["diverged"].tolist() == [False, False, True]
    x, rewards, terminated, truncated, _ = envs.step(np.ones((3, 1)))
    assert x[1:].tolist() == [[0.5, 0.25]] * 2 and not rewards[1:].any()
    assert not (terminated | truncated).any()
    assert x[0] == pytest.approx(model.predict([0, 0.02, 0.04], starts[:1], np.ones(3))[2])


def test_bad_input_is_refused():
    model = zoo.make("mlp")
    for settings in ({"dt": 0}, {"dt": zoo.DT / 3}, {"steps": 0}, {"start": [1, 2, 3]}):
        with pytest.raises(pz.PhyszooError):
            pz.ModelEnv(model, **settings)
    env = pz.ModelEnv(model, reward=lambda x, u: x[0])
    env.reset()
    for action, message in (([np.nan], "finite"), ([1, 2], "finite"), ([1], "batch")):
        with pytest.raises(pz.PhyszooError, match=message):
            env.step(action)


def test_stable_baselines_learns_in_a_model():
    baselines = pytest.importorskip("stable_baselines3")
    env = pz.ModelEnv(zoo.make("lnn"), reward=lambda x, u: -((u[:, 0] - 1.5) ** 2), steps=4)
    settings = {"n_steps": 128, "n_epochs": 4, "learning_rate": 5e-3, "gamma": 0.1}
    learner = baselines.PPO("MlpPolicy", env, seed=0, device="cpu", **settings).learn(768)
    assert learner.predict(env.reset(seed=0)[0], deterministic=True)[0][0] > 0.7
