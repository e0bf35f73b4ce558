import os
from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from physzoo.envs.plant import make
from physzoo.envs.pole_tasks import TASKS

TRANSITIONS = Path(os.environ.get("PHYSZOO_DATA", "data")) / "pole_tasks"


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("task", TASKS)
def test_each_task_is_a_gymnasium_environment_that_conserves_energy(task):
    env = gymnasium.make(f"physzoo/{task}-v0").unwrapped
    check_env(env, skip_render_check=True)
    env.reset(seed=0)
    env.model.opt.enableflags |= mujoco.mjtEnableBit.mjENBL_ENERGY
    env.data.qpos[-1] += 1
    energies = []
    for _ in range(50):
        env.step(np.zeros(env.model.nu))
        mujoco.mj_forward(env.model, env.data)
        energies.append(env.data.energy.sum())
    assert np.ptp(energies) < 1e-5


def test_the_pendulum_follows_its_equation():
    env = make("pendulum").unwrapped
    env.reset(seed=0)
    env.data.qpos[:] = 0.5
    (angle, rate), reward, *_ = env.step(np.array([0.5]))
    assert rate == pytest.approx(0.02 * (9.8 * np.sin(0.5) + 1), rel=1e-3)
    assert reward == pytest.approx((1 + np.cos(angle)) / 2 * (1 + 0.1 ** ((rate / 20) ** 2)) / 2)


@pytest.mark.skipif(not TRANSITIONS.exists(), reason="PHYSZOO_DATA holds no published transitions")
@pytest.mark.parametrize("task", TASKS)
def test_each_task_matches_the_published_simulator(task):
    env = make(task).unwrapped
    joints = env.model.nq
    for row in np.loadtxt(TRANSITIONS / f"{task}.csv", delimiter=",", skiprows=1):
        env.reset(seed=0)
        env.data.qpos[:], env.data.qvel[:] = row[:joints], row[joints : 2 * joints]
        after, reward, *_ = env.step(row[2 * joints : -2 * joints - 1])
        gap = np.append(after, reward) - row[-2 * joints - 1 :]
        assert np.abs((gap + np.pi) % (2 * np.pi) - np.pi).max() < 1e-7
