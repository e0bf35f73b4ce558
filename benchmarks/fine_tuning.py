"""Fine-tuning a released model against fitting from scratch, on a rig with other masses.

python benchmarks/fine_tuning.py [NAME] [--rows 200] [--noise 0.01] [--seeds 3] [--first-seed 0]

Bodies are by turns 30% heavier and 30% lighter, and the logs are noisy. Scratch gets `rows`
and five times as many; fine-tuning gets `rows`. The score is the error of 1 s free runs from exact
new states, in spreads.
"""

import argparse
import time
import warnings

import mujoco
import numpy as np

import physzoo as pz
from physzoo.envs.pole_tasks import TASKS

RUN = 100  # rows


def logs(task, system, runs, noise, seed):
    rig = mujoco.MjModel.from_xml_string(TASKS[task].mjcf())
    factors = 1 - 0.3 * (-1) ** np.arange(rig.nbody)
    rig.body_mass[:] *= factors
    rig.body_inertia[:] *= factors[:, None]
    state, random = mujoco.MjData(rig), np.random.default_rng(seed)
    mujoco.mj_setConst(rig, state)
    x, u = np.empty((runs, RUN, system.size)), np.empty((runs, RUN, rig.nu))
    for run in range(runs):
        state.qpos[:], state.qvel[:] = random.uniform(-np.pi, np.pi, rig.nq), 0
        u[run] = random.uniform(-1, 1, (RUN // 10, rig.nu)).repeat(10, 0)
        for row in range(RUN):
            x[run, row], state.ctrl[:] = np.r_[state.qpos, state.qvel], u[run, row]
            mujoco.mj_step(rig, state)
    x += noise * x.std(1).mean(0) * random.standard_normal(x.shape)
    return pz.Trajectories(system, [TASKS[task].dt * np.arange(RUN)] * runs, list(x), list(u))


def error(model, test):
    rmse = np.array(list(pz.evaluate(model, test, past=1).rmse.values()))
    return float(np.sqrt(np.mean((rmse / np.concatenate(test.x).std(0)) ** 2)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="cartpole-lnn")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--noise", type=float, default=0.01)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    (task, _, family), released = options.name.partition("-"), pz.load(options.name)
    test, runs = logs(task, released.system, 20, 0, 999), options.rows // RUN
    print(f"{options.name} as released: {error(released, test):.4f}")
    trials = {"fine-tuned": (released, runs), "scratch": (family, runs)}
    for label, (start, count) in (trials | {"scratch, 5x": (family, 5 * runs)}).items():
        began, errors = time.process_time(), []
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            data = logs(task, released.system, count, options.noise, seed)
            errors.append(error(pz.fit(start, data, seed=seed), test))
        print(
            f"{label:12} {count * RUN:5} rows: median {np.median(errors):.2g} of",
            [float(f"{value:.2g}") for value in errors],
            f"{(time.process_time() - began) / options.seeds:.1f} CPU s each",
            flush=True,
        )


if __name__ == "__main__":
    main()
