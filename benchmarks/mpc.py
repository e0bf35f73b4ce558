"""MPC on learned models: beside CasADi with Fatrop, under an unseen load, and beside a tuned PI.

python benchmarks/mpc.py [cartpole quadrotor pendulum heater] [--seeds 1 2 3]

Each plant is simulated apart from the model. Times are CPU time for one call. Ours hold the state
estimate, and Fatrop is handed the state. Both have the same step of the same model, compiled.
"""

import argparse
import ctypes
import itertools
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import physzoo as pz

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from controlled_plants import CartPole, Heater, Pendulum, Quadrotor

FLAGS, HORIZON = ["-O3", "-march=native"], 40
# CasADi writes code without loops, which -O3 does not speed up, and takes many minutes over.
PEER_FLAGS = ["-O1", "-march=native"]
TIMER = """
#include <time.h>
#include "model.c"
static double memory[PHYSZOO_MEMORY], values[PHYSZOO_STAGES * PHYSZOO_PARAMETERS];
void reset(const double *u) {
    for (int i = 0; i < PHYSZOO_MEMORY; ++i) memory[i] = 0;
    physzoo_mpc_applied(memory, u);
}
double call(const double *row, double goal, double *u) {
    struct timespec a, b;
    physzoo_mpc_set(values, 0, goal);
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &a);
    physzoo_mpc(memory, row, values, u);
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &b);
    return b.tv_sec - a.tv_sec + 1e-9 * (b.tv_nsec - a.tv_nsec);
}
"""


def in_python(mpc, rest):
    def law(row, goal):
        began = time.thread_time()
        return mpc(row, goal=goal), time.thread_time() - began

    return law, lambda: (mpc.reset(), mpc.applied(rest))


def in_c(mpc, rest):
    pz.export(mpc, ".", overwrite=True)
    Path("timer.c").write_text(TIMER)
    subprocess.run(
        ["cc", *FLAGS, "-shared", "-fPIC", "timer.c", "-o", "timer.so", "-lm"], check=True
    )
    library = ctypes.CDLL(str(Path("timer.so").resolve()))
    library.call.restype = ctypes.c_double

    def law(row, goal):
        u = np.zeros(len(rest))
        return u, library.call(row.ctypes, ctypes.c_double(goal), u.ctypes)

    return law, lambda: library.reset(rest.ctypes)


def in_fatrop(mpc, rest, cost, constraints):
    """Multiple shooting, from the last solution shifted, to a tolerance of 1e-3."""
    import casadi

    from physzoo.compile.routine import traced
    from physzoo.exports.writers.casadi import function_of
    from physzoo.system.equations import Expression

    model, space = mpc.model, mpc.planner.space
    system, start = model.system, model.initial(model.scales.center[None]).flat()
    routine = traced(
        lambda z, u: {"z_next": space.step(z[0], u[0])[None]}, z=start, u=model.tensor(rest[None])
    )
    step, opti = function_of("step", routine), casadi.Opti()
    z, u = zip(*((opti.variable(space.size), opti.variable(len(rest))) for _ in range(mpc.stages)))
    now, goal, total = opti.parameter(space.size), opti.parameter(), 0
    for k in range(mpc.stages):
        values = dict(zip(system.names, casadi.vertsplit(z[k]))) | {"goal": goal}
        values |= dict(zip(system.input_names, casadi.vertsplit(u[k])))
        own, *rows = (
            Expression(text, values).fold(values, float, lambda name: getattr(casadi, name))
            for text in (cost, *constraints)
        )
        total += own
        if k + 1 < mpc.stages:
            opti.subject_to(z[k + 1] == step(z[k], u[k]))
        for row in [row >= 0 for row in rows] if k else [z[0] == now]:
            opti.subject_to(row)
        opti.subject_to(opti.bounded(system.input_bounds[0], u[k], system.input_bounds[1]))
    opti.minimize(total)
    options = {"structure_detection": "auto", "expand": False, "print_time": False, "jit": True}
    options |= {"compiler": "shell", "jit_options": {"flags": PEER_FLAGS}}
    opti.solver(
        "fatrop", options, {"print_level": 0, "tol": 1e-3, "mu_init": 1e-3, "max_iter": 100}
    )
    solve, kept = opti.to_function("solve", [now, goal, opti.x], [opti.x]), []

    def law(row, goal):
        if kept:
            hidden = step(kept[0][: space.size], kept[0][space.size :]).full().ravel()
        state = np.r_[row, (hidden if kept else start[0].numpy())[len(row) :]]
        guess = np.array(kept[1:] + kept[-1:] or [np.r_[state, rest]] * mpc.stages).ravel()
        arguments = [casadi.DM(part) for part in (state, goal, guess)]
        began = time.thread_time()
        found = solve(*arguments)
        seconds, kept[:] = time.thread_time() - began, found.full().reshape(mpc.stages, -1)
        return kept[0][space.size :], seconds

    return law, kept.clear


def side_by_side(kind, model, rest, cost, constraints, trials):
    """`trials` are a start and two goals, of which each lasts 3 s."""
    from physzoo.system.equations import Expression

    given = {
        "dt": kind.dt,
        "horizon": HORIZON,
        "parameters": {"goal": 0.0},
        "constraints": constraints,
    }
    began = time.process_time()
    same = pz.MPC(model, cost, **given, terminal=None, phyfilter=False, margin=0)
    print(f"  built in {time.process_time() - began:.1f} s")
    usual, names = pz.MPC(model, cost, **given), model.system.names + model.system.input_names
    makers = {
        "Fatrop": lambda: in_fatrop(same, rest, cost, constraints),
        "the same problem, C": lambda: in_c(same, rest),
        "the same problem, Python": lambda: in_python(same, rest),
        "the defaults, C": lambda: in_c(usual, rest),
        "the defaults, Python": lambda: in_python(usual, rest),
    }
    for name, make in makers.items():
        os.chdir(tempfile.mkdtemp(dir=SCRATCH.name))
        (law, reset), times, total = make(), [], 0.0
        for start, *goals in trials:
            reset()
            wanted = np.repeat(goals, 150)

            def timed(k, row, law=law, times=times, wanted=wanted):
                u, seconds = law(row, wanted[k])
                times.append(1e3 * seconds)
                return u

            x, _, u = kind(start=list(start)).driven(timed, len(wanted))
            values = dict(zip(names, np.c_[x, u].T)) | {"goal": wanted}
            total += Expression(cost, values).numpy(values).sum()
        print(
            f"  {name:26} median {np.median(times):.3f} ms, worst {max(times):.2f} ms, cost "
            f"{total:.1f}",
            flush=True,
        )


def cartpole(seeds):
    cost = (
        "(cart - goal)**2 + 10*pole1**2 + 0.3*cart_rate**2 + 0.1*pole1_rate**2 + 0.1*cart_drive**2"
    )
    draws = [np.random.default_rng(seed).uniform(-1, 1, 6) for seed in seeds]
    trials = [(d[:4] * [0.5, 0.4, 0.5, 0.5], *(1.5 * d[4:])) for d in draws]
    side_by_side(
        CartPole, pz.load("cartpole-lnn"), np.zeros(1), cost, ["2 - cart", "cart + 2"], trials
    )


def quadrotor(seeds):
    model = pz.fit("body", Quadrotor.logs(0, 4, 300), memory=False)
    cost = "10*((x - goal)**2 + (y + goal)**2 + (z - goal)**2) + vx**2 + vy**2 + vz**2"
    cost += " + 5*(o_x**2 + o_y**2 + o_z**2) + 0.1*(w_x**2 + w_y**2 + w_z**2)"
    cost += "".join(f" + (m{i} - 1)**2" for i in range(4))
    draws = [np.random.default_rng(seed).uniform(-1, 1, 5) for seed in seeds]
    trials = [([*d[:3], *Quadrotor.start[3:]], *d[3:]) for d in draws]
    side_by_side(Quadrotor, model, np.ones(4), cost, [], trials)


def pendulum(seeds):
    """The goal is 1.2 rad and then -0.6. A quarter of the motor's torque joins in after 2 s."""
    for seed in seeds:
        model = pz.fit("auto", Pendulum.logs(seed, 4, 400))
        limits, goals = ["1.5 - w", "w + 1.5"], np.repeat([1.2, -0.6], 250)
        for phyfilter in (True, False):
            mpc = pz.MPC(
                model,
                "(q - goal)**2 + 0.01*w**2",
                parameters=["goal"],
                constraints=limits,
                phyfilter=phyfilter,
            )
            plant = Pendulum(seed)

            def law(k, row, plant=plant, mpc=mpc, goals=goals):
                plant.load = -1.5 * (k >= 100)
                return mpc(row, goal=goals[k])

            x, _, u = plant.driven(law, len(goals))
            offset = abs((x[:, 0] - goals).reshape(2, -1)[:, -50:].mean(1)).max()
            print(
                f"  seed {seed}, {model.family}, phyfilter={phyfilter}: offset {offset:.4f} rad, "
                f"top speed {abs(x[:, 1]).max() / 1.5:.1%} of the limit, torque's jitter "
                f"{u[-50:].std():.2f}"
            )


def heater(seeds):
    """The set point steps every 400 s, and a draught takes 10% of the power in the second half."""

    def error(seed, law):
        plant, goals = Heater(seed), np.random.default_rng(seed).uniform(35, 60, 6).repeat(200)

        def loaded(k, row):
            plant.load = -10 * (k >= 650)
            return law(row, goals[k:])

        x, _, u = plant.driven(loaded, len(goals))
        assert u.min() >= 0 and u.max() <= 100
        return abs(x[200:, 1] - goals[200:]).mean()

    def pi(gain, time):
        """The integral stops while the output is saturated."""
        total = [0.0]

        def law(row, goals):
            wanted = gain * (goals[0] - row[0]) + total[0]
            total[0] += gain * (goals[0] - row[0]) * Heater.dt / time * (0 < wanted < 100)
            return [np.clip(wanted, 0, 100)]

        return law

    grid = itertools.product((2, 3, 4, 5, 6.5, 8), (40, 60, 80, 110, 150))
    best = min(grid, key=lambda own: error(100, pi(*own)) + error(101, pi(*own)))
    print(f"  PI tuned on the plant itself: gain {best[0]}, integral time {best[1]} s")
    for seed in seeds:
        model = pz.fit("auto", Heater.logs(seed, 2, 900))
        mpc, errors = pz.MPC(model, "(T - goal)**2", parameters=["goal"]), [error(seed, pi(*best))]
        for ahead in (1, mpc.stages):
            mpc.reset()
            errors.append(
                error(seed, lambda row, goals, mpc=mpc, ahead=ahead: mpc(row, goal=goals[:ahead]))
            )
        print(
            f"  seed {seed}, {model.family}: mean error of PI, MPC, and MPC that knows the set "
            "points:",
            np.round(errors, 2),
            "K",
        )


if __name__ == "__main__":
    studies = {study.__name__: study for study in (cartpole, quadrotor, pendulum, heater)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(studies))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    chosen, SCRATCH = parser.parse_args(), tempfile.TemporaryDirectory()
    warnings.simplefilter("ignore")
    for title in chosen.names or studies:
        print(title)
        studies[title](chosen.seeds)
