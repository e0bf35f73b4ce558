"""Each way of putting physics into the loop, on a pendulum swing-up with a scant budget.

python examples/physics_in_rl.py [SEED]

Prints each last policy's return. The best possible is about 787.
"""

import sys

import gymnasium

import physzoo as pz
from physzoo.envs.plant import Plant
from physzoo.envs.pole_tasks import TASKS
from physzoo.rl.episodes import evaluate

SEED = int(sys.argv[1]) if len(sys.argv) > 1 else 0
BUDGET = {"steps": 600, "updates": 50, "seed": SEED, "eval_episodes": 0}
REWARD = "(1 + cos(pole1)) / 2 * (1 + 0.1**((pole1_rate / 20)**2)) / 2"
OPTIONS = {
    "no curriculum": {"curriculum": False},
    "known reward": {"reward": REWARD},
    "energy shaping": {"shaping": "-abs(energy)"},
    "energy as a feature": {"features": ["energy"]},
    "over a pumping controller": {"base": "tanh(-20 * energy * pole1_rate)"},
    "over LQR": {"base": "lqr"},
    "mirrored data": {"mirror": "all"},
    "equivariant policy": {"mirror": "all", "equivariant": True},
    "movement primitive": {"primitive": 6.0},
    "through diffsim": {"model": "diffsim", "options": {"mjcf": TASKS["pendulum"].mjcf()}},
    "score-function actor": {"gradient": "score"},
    "ensemble disagreement": {"ensemble": 2, "explore": 1.0},
}


def show(label, controller, env="pendulum"):
    [episode] = evaluate(Plant(env), controller, 1)
    print(f"{label:36}{episode.rewards.sum():5.0f}", flush=True)
    return controller


plain = show("defaults", pz.train("pendulum", **BUDGET))
for label, settings in OPTIONS.items():
    show(label, pz.train("pendulum", **BUDGET | settings))

show("from a pretrained model", pz.train("pendulum", model=plain.model, **BUDGET))
run = evaluate(Plant("pendulum"), plain, 1, seed=SEED)[0]
times = [plain.dt * step for step in range(len(run.observations))]
logs = pz.Trajectories(plain.model.system, [times], [run.observations], [run.actions])
offline = {"logs": logs, "reward": REWARD, "steps": 0, "action_repeat": 2}
show("offline, from one logged run", pz.train(**BUDGET | offline))
show("planner alone, known reward", pz.Planner(plain, REWARD, dt=0.2, horizon=30))

heavy = gymnasium.make("physzoo/pendulum-v0", mass=1.5)
show("50% heavier: as trained", plain, heavy)
show("50% heavier: randomised", pz.train("pendulum", randomize=0.3, **BUDGET), heavy)
show("50% heavier: adapted", pz.train(heavy, start=plain, **BUDGET), heavy)
