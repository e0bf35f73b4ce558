import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import physzoo as pz
from physzoo.envs.field_tasks import BurgersControl, ChainControl


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("task", [BurgersControl, ChainControl])
def test_the_tasks_are_gymnasium_environments(task):
    check_env(task(), skip_render_check=True)


def test_the_loop_positions_the_tip_of_a_chain():
    env = ChainControl(2)
    agent = pz.train(env, system=env.system, model="pde", steps=200, updates=60, eval_episodes=0)

    def cost(policy):
        observation, total = env.reset(seed=9)[0], 0.0
        for _ in range(env.length):
            observation, reward, *_ = env.step(policy(observation))
            total -= reward
        return total

    agent.reset()
    assert cost(agent.act) < 0.5 * cost(lambda _: np.zeros(1))
