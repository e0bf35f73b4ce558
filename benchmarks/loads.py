"""A trained cart-pole swing-up under loads that it never met, without and with PhyFilter.

"told" is the compensator that is given the true mass and force, and cancels them exactly as far as
the motor can. --retrain names loads under which a new agent is trained as well.
"""

import argparse

import numpy as np
from guarded_training import RAIL, Rig, score, system

import physzoo as pz

# load: (the factor on every mass, a constant force on the cart in N; the motor has 10)
LOADS = {"3 N": (1, 3), "-5 N": (1, -5), "1.5x mass": (1.5, 0), "2x mass": (2, 0)}
MOTOR = 10


class Corrected:
    """An agent whose actions pass through `correct(x, u)`."""

    def __init__(self, agent, correct):
        self.agent, self.correct, self.action_repeat = agent, correct, agent.action_repeat

    def reset(self):
        self.agent.reset()
        if isinstance(self.correct, pz.Compensator):
            self.correct.reset()

    def act(self, observation):
        x = self.agent.reader(observation[None])[0]
        return self.correct(x, self.agent.act(observation))


def returns(agent, episodes):
    """(1 + loads, 4), with no load first."""
    dt, rows = agent.dt * agent.action_repeat, []
    default = pz.Compensator(agent.model, dt)
    linear = pz.Compensator(agent.model, dt, bandwidth=default.model.filter.bandwidth)
    for mass, force in [(1, 0), *LOADS.values()]:

        def told(x, u, mass=mass, force=force):
            return np.clip(mass * u - force / MOTOR, -1, 1)

        rivals = [agent, *(Corrected(agent, each) for each in (linear, default, told))]
        rig = Rig(mass, force)
        rows.append([score(each, rig, episodes) for each in rivals])
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", help="trained on dmc:cartpole-swingup")
    parser.add_argument("--episodes", type=int, default=1)
    parser.add_argument("--retrain", nargs="*", choices=LOADS, default=[], metavar="LOAD")
    options = parser.parse_args()
    if options.agents:
        by_agent = [returns(pz.load_agent(name), options.episodes) for name in options.agents]
        idle, *rows = np.mean(by_agent, 0)
        print("Return and share won back: plain, the load alone, load and gain (default), told")
        print(f"  {'none':10}", *(f"{value:4.0f}      " for value in idle))
        for load, row in zip([*LOADS, "mean"], [*rows, np.mean(rows, 0)]):
            shares = (row - row[0]) / (idle[0] - row[0])
            print(f"  {load:10}", *(f"{a:4.0f} {b:5.0%}" for a, b in zip(row, shares)))
        print("  by agent", np.round(by_agent).astype(int).tolist())
    for load in options.retrain:
        agent = pz.train(Rig(*LOADS[load]), system(RAIL), steps=5000, eval_episodes=0)
        print(f"Trained under {load}: {score(agent, Rig(*LOADS[load]), options.episodes):.0f}")


if __name__ == "__main__":
    main()
