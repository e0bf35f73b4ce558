"""What MPC and a hierarchy buy on Pendulum-v1, as it is and with a load that training never had.

python benchmarks/mpc_agents.py [--seeds 1 2]

The motor is too weak to lift the pendulum at once. A return is the mean over 10 starts.
"""

import argparse
import time

import gymnasium
import numpy as np

import physzoo as pz

STEPS, GOALS, CALLS = 1500, 3000, 2


class Loaded(gymnasium.Wrapper):
    """A steady torque, beside the motor's 2."""

    def __init__(self, load=0.0):
        super().__init__(gymnasium.make("Pendulum-v1"))
        self.load = load

    def step(self, action):
        self.unwrapped.state[1] += 3 * self.load * self.unwrapped.dt
        return super().step(action)


def scored(env, act, reset):
    """The mean return, and the mean distance from upright at the end."""
    returns, ends = [], []
    for seed in range(9000, 9010):
        observation, total, is_over = env.reset(seed=seed)[0], 0.0, False
        reset()
        while not is_over:
            observation, reward, _, is_over, _ = env.step(act(observation))
            total += reward
        returns.append(total), ends.append(abs(np.arctan2(observation[1], observation[0])))
    return f"{np.mean(returns):5.0f}, ends {np.median(ends):.3f} rad off"


def compare(seed):
    def show(name, act, reset, wrapped=lambda env: env):
        seconds = time.process_time() - began
        results = (scored(wrapped(Loaded(load)), act, reset) for load in (0, 0.8))
        print(
            f"  {name:12} {seconds:4.0f} CPU s; unloaded {next(results)}; loaded {next(results)}",
            flush=True,
        )

    began, common = time.process_time(), {"seed": seed, "eval_episodes": 0}
    agent = pz.train(Loaded(), steps=STEPS, **common)
    show("policy", agent.act, agent.reset)
    began = time.process_time()
    predictive = pz.train(Loaded(), steps=STEPS, mpc=8, **common)
    show("mpc=8", predictive.act, predictive.reset)

    began, (angle, rate) = time.process_time(), (f"`{name}`" for name in agent.model.system.names)
    cost = f"2 - 2*cos({angle} - goal) + 0.05*{rate}**2"
    mpc = pz.MPC(agent.model, cost, horizon=4, parameters={"goal": 0.0})

    def row(observation):
        return agent.reader(observation[None])[0]

    def tracking(env):
        return pz.Tracking(env, mpc, {"goal": (-np.pi, np.pi)}, calls=CALLS, row=row)

    show("MPC alone", lambda observation: mpc(row(observation)), mpc.reset)
    began = time.process_time()
    upper = pz.train(tracking(Loaded()), steps=GOALS // CALLS, **common)
    show("hierarchy", upper.act, upper.reset, tracking)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    for chosen in parser.parse_args().seeds:
        print("seed", chosen)
        compare(chosen)
