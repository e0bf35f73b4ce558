"""Each way of putting physics into the loop, at a budget too scant for the defaults.

python examples/physics_in_rl.py [SEED ...]

Prints the return of each last policy, by seed. The best possible on the pendulum is about 787.
"""

import sys

import gymnasium

import physzoo as pz
from physzoo.envs.plant import Plant
from physzoo.envs.pole_tasks import TASKS
from physzoo.rl.episodes import evaluate

REWARD = "(1 + cos(pole1)) / 2 * (1 + 0.1**((pole1_rate / 20)**2)) / 2"
OPTIONS = {
    "no curriculum": {"curriculum": False},
    "known reward": {"reward": REWARD},
    "energy shaping": {"shaping": "-abs(energy)"},
    "energy as a feature": {"features": ["energy"]},
    "over a pumping controller": {"base": "tanh(-20 * energy * pole1_rate)"},
    "over LQR": {"base": "lqr"},
    "route, then LQR": {"base": "lqr", "route": 60, "action_repeat": 8},
    "mirrored data": {"mirror": "all"},
    "equivariant policy": {"mirror": "all", "equivariant": True},
    "movement primitive": {"primitive": 6.0},
    "through diffsim": {"model": "diffsim", "options": {"mjcf": TASKS["pendulum"].mjcf()}},
    "score-function actor": {"gradient": "score"},
    "the same, 6x the updates": {"gradient": "score", "updates": 300, "noise": 0.7, "horizon": 32},
    "ensemble disagreement": {"ensemble": 2, "explore": 1.0},
}


def on_the_pendulum(seed):
    budget = {"steps": 600, "updates": 50, "seed": seed, "eval_episodes": 0}
    yield "defaults", (plain := pz.train("pendulum", **budget))
    for label, settings in OPTIONS.items():
        yield label, pz.train("pendulum", **budget | settings)
    yield "from a pretrained model", pz.train("pendulum", model=plain.model, **budget)
    run = evaluate(Plant("pendulum"), plain, 1, seed=seed)[0]
    times = [plain.dt * step for step in range(len(run.observations))]
    logs = pz.Trajectories(plain.model.system, [times], [run.observations], [run.actions])
    offline = {"logs": logs, "reward": REWARD, "steps": 0, "action_repeat": 2}
    yield "offline, from one logged run", pz.train(**budget | offline)
    yield "planner alone, known reward", pz.Planner(plain, REWARD, dt=0.2, horizon=30)


def on_a_heavier_cartpole(seed, heavy):
    budget = {"steps": 3000, "episode_steps": 400, "seed": seed, "eval_episodes": 0}
    yield "3x the mass: as trained", (plain := pz.train("cartpole", **budget))
    yield "3x the mass: randomised", pz.train("cartpole", randomize=0.6, **budget)
    yield "3x the mass: adapted", pz.train(heavy, start=plain, **budget | {"steps": 1200})


returns = {}
for seed in map(int, sys.argv[1:] or [0]):
    heavy = gymnasium.make("physzoo/cartpole-v0", mass=3)
    trials = {"pendulum": on_the_pendulum(seed), heavy: on_a_heavier_cartpole(seed, heavy)}
    for env, controllers in trials.items():
        for label, controller in controllers:
            [episode] = evaluate(Plant(env), controller, 1)
            returns.setdefault(label, []).append(round(episode.rewards.sum()))
            print(f"{label:32}", *returns[label], flush=True)
