"""Starting from a released model or agent against starting from nothing, on a changed plant.

python benchmarks/fine_tuning.py models [NAME ...] [--seeds 1 2 3]
python benchmarks/fine_tuning.py agents [NAME ...]

Bodies are by turns 30% heavier and 30% lighter. Joints get half as much damping again, and more
that would alone slow them in 3 s. Contacts have 70% of their friction. The released one gets a
fifth of the steps.

A model's logs have 1% noise, and its score is the error of 1 s free runs from exact new states, in
spreads. An agent's is its mean return over 5 episodes; from nothing, it follows the recipe.
"""

import argparse
import time
import tomllib
import warnings
from pathlib import Path

import mujoco
import numpy as np

import physzoo as pz
from physzoo.envs.plant import Plant, make
from physzoo.envs.pole_tasks import TASKS
from physzoo.rl.episodes import evaluate

RECIPES = Path(__file__).resolve().parents[1] / "training" / "agents"
MODELS = ["cartpole-lnn", "acrobot-lnn", "cart2pole-lnn", "cartpole-mlp"]
AGENTS = ["cartpole-lnn", "dmc-cartpole-lnn", "dmc-walker-mujoco", "dmc-quadruped-mujoco"]
RUN, RUNS, NOISE = 100, 10, 0.01  # rows in a run; runs for a fit from nothing


def change(rig):
    factors = 1 - 0.3 * (-1) ** np.arange(rig.nbody)
    rig.body_mass[:] *= factors
    rig.body_inertia[:] *= factors[:, None]
    rig.geom_friction[:] *= 0.7
    is_free = np.isin(rig.jnt_type[rig.dof_jntid], mujoco.mjtJoint.mjJNT_FREE)
    is_free |= np.array([rig.joint(joint).name.startswith("root") for joint in rig.dof_jntid])
    rig.dof_damping[:] = 1.5 * rig.dof_damping + ~is_free * rig.dof_M0 / 3
    mujoco.mj_setConst(rig, mujoco.MjData(rig))
    return rig


def logs(task, system, runs, noise, seed):
    rig = change(mujoco.MjModel.from_xml_string(TASKS[task].mjcf()))
    state, random = mujoco.MjData(rig), np.random.default_rng(seed)
    x, u = np.empty((runs, RUN, system.size)), np.empty((runs, RUN, rig.nu))
    for run in range(runs):
        state.qpos[:], state.qvel[:] = random.uniform(-np.pi, np.pi, rig.nq), 0
        u[run] = random.uniform(-1, 1, (RUN // 10, rig.nu)).repeat(10, 0)
        for row in range(RUN):
            x[run, row], state.ctrl[:] = np.r_[state.qpos, state.qvel], u[run, row]
            mujoco.mj_step(rig, state)
    x += noise * x.std(1).mean(0) * random.standard_normal(x.shape)
    return pz.Trajectories(system, [TASKS[task].dt * np.arange(RUN)] * runs, list(x), list(u))


def models(name):
    """Return each trial by its label, as a function from a seed to a score."""
    (task, _, family), released = name.partition("-"), pz.load(name)
    test = logs(task, released.system, 20, 0, 999)

    def error(model):
        rmse = np.array(list(pz.evaluate(model, test, past=1).rmse.values()))
        return float(np.sqrt(np.mean((rmse / np.concatenate(test.x).std(0)) ** 2)))

    def trial(start, runs):
        data = lambda seed: logs(task, released.system, runs, NOISE, seed)  # noqa: E731
        return lambda seed: error(pz.fit(start, data(seed), seed=seed))

    return error(released), {
        f"from it, {RUN * RUNS // 5} rows": trial(released, RUNS // 5),
        f"from nothing, {RUN * RUNS // 5} rows": trial(family, RUNS // 5),
        f"from nothing, {RUN * RUNS} rows": trial(family, RUNS),
    }


def agents(name):
    recipe = tomllib.loads((RECIPES / f"{name}.toml").read_text(encoding="utf-8"))
    task, steps, _, _ = (recipe.pop(key, None) for key in ("env", "steps", "seed", "summary"))
    released = pz.load_agent(name)

    def env():
        rig = change((made := make(task)).unwrapped.model)
        if task in TASKS:  # which sets its masses at each reset
            made.unwrapped._masses, made.unwrapped._inertias = (
                rig.body_mass.copy(),
                rig.body_inertia.copy(),
            )
        return made

    def earned(agent):
        return float(np.mean([each.rewards.sum() for each in evaluate(Plant(env()), agent, 5)]))

    def trial(**settings):
        return lambda seed: earned(pz.train(env(), seed=seed, eval_episodes=0, **settings))

    return earned(released), {
        f"from it, {steps // 5} steps": trial(start=released, steps=steps // 5),
        f"from nothing, {steps // 5} steps": trial(steps=steps // 5, **recipe),
        f"from nothing, {steps} steps": trial(steps=steps, **recipe),
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=("models", "agents"))
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    trials_of, names = (models, MODELS) if options.kind == "models" else (agents, AGENTS)
    for name in options.names or names:
        unchanged, trials = trials_of(name)
        print(f"{name} as released: {unchanged:.3g}", flush=True)
        for label, trial in trials.items():
            began, scores = time.process_time(), [f"{trial(seed):.3g}" for seed in options.seeds]
            seconds = (time.process_time() - began) / len(scores)
            print(f"  {label}: {', '.join(scores)}; {seconds:.0f} CPU s each", flush=True)


if __name__ == "__main__":
    main()
