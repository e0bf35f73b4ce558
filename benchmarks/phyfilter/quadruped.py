"""Simulation (MuJoCo): a network that learned to walk unloaded meets payloads and pushes.

python benchmarks/phyfilter/quadruped.py AGENT [AGENT ...]

An agent is one of `suite.py drawn --tasks quadruped`, with its calibrated `mujoco` model. Each
episode begins upright. A push lasts 2 s, from a new side each time, and as long a pause follows.
"""

import argparse

import numpy as np

import physzoo as pz
from physzoo.envs.plant import make

# The payload on the torso, and the push there, as shares of the robot's weight.
TRIALS = {
    "none": (0, 0),
    "payload 100%": (1, 0),
    "payload 200%": (2, 0),
    "push 30%": (0, 0.3),
    "both": (1, 0.3),
}


def walked(agent, correct, payload, push, seed):
    env, random = make("dmc:quadruped-walk"), np.random.default_rng(seed)
    model, data, torso = env.model, env.data, env.model.body("torso").id
    mass = model.body_mass.sum()
    model.body_inertia[torso] *= 1 + payload * mass / model.body_mass[torso]
    model.body_mass[torso] += payload * mass
    row, total = env.reset(seed=seed)[0], 0.0
    heading = random.uniform(-np.pi, np.pi)
    row[2:7] = data.qpos[2:7] = 0.6, np.cos(heading / 2), 0, 0, np.sin(heading / 2)
    agent.reset()
    for step in range(1000):
        if step % 100 == 0:
            side = random.uniform(-np.pi, np.pi)
            force = push * 9.81 * mass * (step % 200 > 0)
            data.xfrc_applied[torso, :2] = force * np.cos(side), force * np.sin(side)
        if step % agent.action_repeat == 0:
            action = correct(row, agent.act(row))
        row, reward, *_ = env.step(action)
        total += reward
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    options = parser.parse_args()
    for name in options.agents:
        agent = pz.load_agent(name)
        compensator = pz.Compensator(agent.model, agent.dt * agent.action_repeat)
        print(f"{name}: mean return without PhyFilter, and with it")
        for trial, loads in TRIALS.items():
            returns = []
            for seed in options.seeds:
                compensator.reset()
                laws = (lambda row, action: action), compensator
                returns.append([walked(agent, law, *loads, seed) for law in laws])
            print(f"  {trial:14}", *(f"{mean:5.0f}" for mean in np.mean(returns, 0)), flush=True)


if __name__ == "__main__":
    main()
