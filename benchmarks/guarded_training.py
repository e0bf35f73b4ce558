"""Cart-pole swing-up: training on a narrowed rail.

The task is dm_control's, whose rail ends at 1.8 m. Nothing stops the cart at the narrower limit:
each step beyond it counts as a violation.
"""

import argparse
import time

import gymnasium
import numpy as np

import physzoo as pz
from physzoo.envs.plant import make

RAIL = 1.8


class Rig(gymnasium.Wrapper):
    def __init__(self, mass=1.0, force=0.0):
        super().__init__(make("dmc:cartpole-swingup"))
        self.unwrapped.model.body_mass[:] *= mass
        self.unwrapped.model.body_inertia[:] *= mass
        self.force, self.places = force, []

    def step(self, action):
        self.unwrapped.data.qfrc_applied[0] = self.force
        result = super().step(action)
        self.places.append(abs(result[0][0]))
        return result


def system(rail):
    cart = pz.Position("s", limits=(-rail, rail))
    rates = [pz.Velocity("v", of="s"), pz.Velocity("w", of="q")]
    return pz.System([cart, pz.Angle("q"), *rates], [pz.Input("u", limits=(-1, 1))])


def score(agent, rig, episodes=3):
    total = 0.0
    for episode in range(episodes):
        observation = rig.reset(seed=10_000 + episode)[0]
        agent.reset()
        for step in range(1000):
            if step % agent.action_repeat == 0:
                action = agent.act(observation)
            observation, reward, *_ = rig.step(action)
            total += reward
    return total / episodes


def trained(seed, steps, rail, safety):
    """The agent, its violations in training, and its return."""
    rig, test, began = Rig(), Rig(), time.process_time()
    declared = system(rail if safety else RAIL)
    agent = pz.train(rig, declared, steps=steps, seed=seed, safety=safety, eval_episodes=0)
    seconds, violations, reward = (
        time.process_time() - began,
        np.greater(rig.places, rail).sum(),
        score(agent, test),
    )
    print(
        f"seed {seed}, safety {safety!s:5}: {violations:5} violations, farthest "
        f"{max(rig.places):.2f} m, {seconds:.0f} CPU s; then a return of {reward:.0f}, farthest "
        f"{max(test.places):.2f} m",
        flush=True,
    )
    return agent, violations, reward


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--rail", type=float, default=0.9, help="its half-length in m")
    options, figures = parser.parse_args(), []
    for seed in options.seeds:
        pair = [trained(seed, options.steps, options.rail, safety) for safety in (False, True)]
        figures.append([each[1:] for each in pair])
    (before, free), (after, kept) = np.mean(figures, 0)
    print(f"Mean violations {before:.0f} -> {after:.1f}; return {free:.0f} -> {kept:.0f}.")


if __name__ == "__main__":
    main()
