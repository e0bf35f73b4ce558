"""`lnn` with default settings on chains of 5 to 10 joints, simulated by MuJoCo and SciPy.

    python benchmarks/chains.py                                  every kind, with 7 joints
    python benchmarks/chains.py arm cart --joints 5 10 --noise 0 0.01 --driven 0 1

Masses, lengths, springs and dampers are random. Each line gives the CPU seconds of the fit, and the
largest error of any coordinate over one second of free run: the median and the worst of 5 new runs.
Noise is a share of each channel's standard deviation.
"""

import argparse
import time
import warnings
from itertools import product

import mujoco
import numpy as np
from scipy.integrate import solve_ivp

import physzoo as pz

KINDS = ("planar", "absolute", "springs", "cart", "arm", "gimbals", "skew")
DT, SUBSTEPS, RUNS, ROWS = 0.01, 5, 10, 400


def linkage(kind, joints, random):
    """Return the step of hanging links. An arm's joints bend and twist by turns."""
    axes = {"arm": ["0 1 0", "0 0 1"], "gimbals": ["1 0 0", "0 1 0"]}.get(kind, ["0 1 0"]) * joints
    if kind == "skew":
        axes = ["{} {} {}".format(*random.normal(size=3)) for _ in range(joints)]
    text, above = "", 0.0
    for joint in range(joints):
        length, mass = random.uniform(0.2, 0.5), random.uniform(0.5, 2)
        aside = 0.05 * random.normal(size=2) * (kind in ("arm", "skew"))
        slides = kind == "cart" and not joint
        shape = 'type="slide" axis="1 0 0"' if slides else f'axis="{axes[joint]}"'
        text += (
            f'<body pos="0 0 {-above}"><joint {shape} damping="{random.uniform(0.02, 0.1)}"'
            f' armature="{0.02 * (kind == "arm")}"/><geom type="capsule" size="0.04"'
            f' fromto="0 0 0 {aside[0]} {aside[1]} {-length}" mass="{mass}"/>'
        )
        above = 0.0 if slides else length
    model = mujoco.MjModel.from_xml_string(
        f'<mujoco><option timestep="{DT / SUBSTEPS}" integrator="RK4"><flag contact="disable"/>'
        f"</option><worldbody>{text}{'</body>' * joints}</worldbody></mujoco>"
    )
    data = mujoco.MjData(model)

    def step(x, torques):
        data.qpos[:], data.qvel[:], data.qfrc_applied[:] = x[:joints], x[joints:], torques
        mujoco.mj_step(model, data, SUBSTEPS)
        return np.r_[data.qpos, data.qvel]

    return step


def springs(joints, random):
    """Return the step of pendulums side by side, each tied to the next by a torsion spring."""
    inertia, weight = random.uniform(0.1, 0.4, joints), random.uniform(2, 5, joints)
    stiffness, damping = random.uniform(1, 4, joints - 1), random.uniform(0.02, 0.1, joints)

    def step(x, torques):
        def rates(_, x):
            q, v = np.split(x, 2)
            pull = np.diff(np.r_[0, stiffness * np.diff(q), 0])
            return np.r_[v, (pull - weight * np.sin(q) - damping * v + torques) / inertia]

        return solve_ivp(rates, (0, DT), x, rtol=1e-9, atol=1e-11, first_step=DT).y[:, -1]

    return step


def chain(kind, joints, driven, swing, random):
    """Return the system, and a function that gives a new run of so many rows."""
    step = springs(joints, random) if kind == "springs" else linkage(kind, joints, random)
    inputs = round(driven * joints)
    state = [pz.Angle(f"q{i}") for i in range(joints)]
    if kind == "cart":
        state[0] = pz.Position("q0")
    state += [pz.Velocity(f"v{i}", of=f"q{i}") for i in range(joints)]
    strength = swing * (np.ones(joints) if kind == "springs" else np.geomspace(4, 0.2, joints))
    if kind == "arm":
        strength[1::2] /= 4

    def run(rows):
        u = np.repeat(random.normal(size=(rows // 10 + 1, joints)), 10, 0)[:rows] * strength
        u[:, inputs:] = 0
        x = [np.r_[swing * random.uniform(-1, 1, joints), swing * random.normal(size=joints)]]
        for torques in u[:-1]:
            x.append(step(x[-1], torques))
        x = np.reshape(x, (rows, 2, joints))
        x = x.cumsum(2) if kind == "absolute" else x
        return DT * np.arange(rows), x.reshape(rows, -1), u[:, :inputs]

    return pz.System(state, [pz.Input(f"u{i}") for i in range(inputs)]), run


def measured(kind, joints, driven, swing, noise, seed, runs, family):
    """Return the CPU seconds of the fit, and the error of each of 5 free runs."""
    random = np.random.default_rng(seed)
    system, run = chain(kind, joints, driven, swing, random)
    t, x, u = zip(*(run(ROWS) for _ in range(runs)))
    x = x + noise * np.std(x, (0, 1)) * random.normal(size=np.shape(x))
    data, began = pz.Trajectories(system, list(t), list(x), list(u)), time.process_time()
    model = pz.fit(family, data)
    seconds, errors = time.process_time() - began, []
    for _ in range(5):
        t, x, u = run(round(1 / DT) + 1)
        errors.append(abs(model.predict(t, x[:1], u) - x)[:, :joints].max())
    return seconds, errors


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kinds", nargs="*", default=KINDS)
    parser.add_argument("--joints", nargs="+", type=int, default=[7])
    parser.add_argument("--driven", nargs="+", type=float, default=[1], help="share of the joints")
    parser.add_argument("--swing", nargs="+", type=float, default=[0.6], help="at the start, rad")
    parser.add_argument("--noise", nargs="+", type=float, default=[0])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--runs", nargs="+", type=int, default=[RUNS], help=f"of {ROWS} rows")
    parser.add_argument("--family", nargs="+", default=["lnn"])
    options = vars(parser.parse_args())
    warnings.simplefilter("ignore")
    print(
        "| kind | joints | driven | swing | noise | seed | runs | family | CPU s | median | worst |"
    )
    for case in product(*options.values()):
        seconds, errors = measured(*case)
        figures = f"{seconds:.1f} | {np.median(errors):.1e} | {max(errors):.1e} |"
        print("|", " | ".join(map(str, case)), "|", figures, flush=True)


if __name__ == "__main__":
    main()
