"""Calibrate robots with the defaults, beside mujoco.sysid and ARX.

python benchmarks/robots.py [drawings] [cube] [go2] [sysid] [tailsitter] [arx] [--seeds N ...]

The logs come from $PHYSZOO_DATA, and `drawing` from tasks.py in the folder above that. With
--validate, the test files are not read: the last quarter of the training runs is scored.
"""

import argparse
import contextlib
import io
import os
import re
import sys
import time
import warnings
from pathlib import Path

import mujoco
import numpy as np
import plant_peers
import torch
from plant_logs import Plant, last_quarter

import physzoo as pz
from physzoo.envs.suite import Suite
from physzoo.models.table import build

DATA = Path(os.environ.get("PHYSZOO_DATA", "data"))
TASKS = ("walker-walk", "hopper-hop", "cheetah-run", "quadruped-walk")
POSE = [*map(pz.Position, "xyz"), pz.Quaternion("o")]
BODY = [*POSE, *(pz.Velocity(f"v{a}", of=a) for a in "xyz"), pz.AngularVelocity("w", of="o")]
SIDE = 0.1048
CUBE = f"""<mujoco><worldbody><geom name="table" type="plane" size="2 2 0.1"/><body name="cube">
<freejoint/><inertial pos="0 0 0" mass="0.37" diaginertia="0.00081 0.00081 0.00081"/>
<geom name="cube" type="box" size="{SIDE / 2} {SIDE / 2} {SIDE / 2}"/></body></worldbody>
</mujoco>"""
JOINTS = [f"{leg}_{part}" for leg in ("FL", "FR", "RL", "RR") for part in ("hip", "thigh", "calf")]
LEGS = pz.System(
    [*map(pz.Angle, JOINTS), *(pz.Velocity(f"{name}_rate", of=name) for name in JOINTS)],
    [pz.Input(f"{name}_target") for name in JOINTS],
)
GAINS = 20, 1.5  # as the log's authors state them


def splits(folder, system, validate, **options):
    train = pz.read_logs(DATA / folder / "train*.csv", system, **options)
    if validate:
        return last_quarter(train)
    return train, pz.read_logs(DATA / folder / "test*.csv", system, **options)


def timed(family, data, **options):
    began = time.process_time()
    return pz.fit(family, data, **options), time.process_time() - began


def random_log(task, system, steps, seed):
    """Episodes of 200 steps, with each random action held for three."""
    env, random, runs = Suite(task), np.random.default_rng(seed), []

    def state():
        return np.r_[env.data.qpos, env.data.qvel, env.data.act]

    for episode in range(steps // 200):
        env.reset(seed=1000 * seed + episode)
        space = env.action_space
        u = random.uniform(space.low, space.high, (67, len(space.low))).repeat(3, 0)[:200]
        runs.append((env.dt * np.arange(201), [state(), *(env.step(a) and state() for a in u)], u))
    return pz.Trajectories(system, *map(list, zip(*runs)))


@torch.no_grad()
def step_error(model, data):
    """The root mean square error of the velocities after one step, over that of their change."""
    x, u = (np.concatenate([run[:-1] for run in part]) for part in (data.x, data.u))
    y = np.concatenate([run[1:] for run in data.x])
    found = model.step(model.initial(model.tensor(x)), model.tensor(u), data.intervals[0]).x.numpy()
    columns = data.system.indices(pz.Velocity, pz.AngularVelocity)
    return np.linalg.norm((found - y)[:, columns]) / np.linalg.norm((y - x)[:, columns])


def drawings(seed, _):
    sys.path.append(str(DATA.parent))
    os.environ.setdefault("MUJOCO_GL", "disable")
    from tasks import drawing

    for task in TASKS:
        system = pz.read_system(mjcf := drawing(task.split("-")[0], seed))
        model, seconds = timed("mujoco", random_log(task, system, 2000, seed), mjcf=mjcf, seed=seed)
        unseen = random_log(task, system, 1000, seed + 500)
        before, after = (step_error(m, unseen) for m in (build("mujoco", system, mjcf=mjcf), model))
        print(
            f"{task}, seed {seed}: {before:.2g} as drawn, {after:.2g} fitted, {seconds:.0f} CPU s"
        )


def cube(seed, validate):
    """Each toss is predicted from its first row."""
    train, test = splits("cube_toss", pz.System(BODY), validate)
    model, seconds = timed("mujoco", train, mjcf=CUBE, seed=seed)
    for label, each in (
        ("as described", build("mujoco", test.system, mjcf=CUBE)),
        ("fitted", model),
    ):
        errors = []
        for t, x, _ in test:
            found = each.predict(t, x[:1])
            cosines = (found * x)[:, 3:7].sum(1) / np.linalg.norm(x[:, 3:7], axis=1)
            distance = np.linalg.norm((found - x)[:, :3], axis=1).mean() / SIDE
            errors.append([distance, np.degrees(2 * np.arccos(abs(cosines).clip(max=1))).mean()])
        distance, angle = np.mean(errors, 0)
        print(f"cube, seed {seed}, {label}: {distance:.1%} of its side, {angle:.1f} degrees")
    print(f"cube, seed {seed}: {seconds:.0f} CPU s")


def stripped():
    text = (DATA / "go2_legs" / "go2.xml").read_text(encoding="utf-8")
    return re.sub(r' (damping|armature|frictionloss)="[^"]*"', "", text)


def angle_error(model, data):
    """The root mean square error of one free run, after its first 50 rows."""
    return np.sqrt(np.mean(np.square(list(pz.evaluate(model, data, past=50).rmse.values()))))


def go2(seed, validate):
    train, test = splits("go2_legs", LEGS, validate)
    for residual in (False, None):
        given = {"mjcf": stripped(), "gains": GAINS, "residual": residual, "seed": seed}
        model, seconds = timed("mujoco", train, **given)
        label = "with the residual" if model.facts["residual"] else "without the residual"
        print(f"go2, seed {seed}, {label}: {angle_error(model, test):.4f} rad, {seconds:.0f} CPU s")


def _peer_problem(train, has_masses):
    """The same fixed base and servos, and each joint's damping, friction and armature."""
    from mujoco import sysid

    (t, x, u), start = train.filled()[0], build("mujoco", LEGS, mjcf=stripped(), gains=GAINS)
    start.adapt(train)
    spec, parameters = mujoco.MjSpec.from_string(start.to_mjcf()), sysid.ParameterDict()

    def add(kind, name, attribute, first, most):
        def modify(edited, parameter):
            value = [parameter.value[0], 0, 0] if attribute == "damping" else parameter.value[0]
            setattr(getattr(edited, kind)(name), attribute, value)

        parameters.add(sysid.Parameter(f"{name} {attribute}", first, 1e-4, most, modifier=modify))

    for sensor in list(spec.sensors):
        spec.delete(sensor)
    for joint in spec.joints:
        kinds = {"type": mujoco.mjtSensor.mjSENS_JOINTPOS, "objtype": mujoco.mjtObj.mjOBJ_JOINT}
        spec.add_sensor(name=joint.name, objname=joint.name, **kinds)
        for attribute, first in (("damping", 0.1), ("frictionloss", 0.1), ("armature", 0.01)):
            add("joint", joint.name, attribute, first, 30 * first)
        if has_masses:
            add("body", joint.parent.name, "mass", joint.parent.mass, 3 * joint.parent.mass)
    model = spec.compile()
    fine = np.arange(t[0], t[-1], model.opt.timestep)
    controls = sysid.TimeSeries(fine, u[np.searchsorted(t, fine + 1e-9) - 1])
    angles = sysid.TimeSeries.from_names(t, x[:, :12], model)
    first = sysid.create_initial_state(model, x[0, :12], x[0, 12:])
    runs = [sysid.ModelSequences("go2", spec, "train", first, controls, angles)]
    return spec, parameters, sysid.build_residual_fn(models_sequences=runs, n_threads=1)


def sysid(_, validate):
    """With its own optimiser for up to 30 iterations, and with SciPy's at a loose tolerance."""
    from mujoco import sysid

    train, test = splits("go2_legs", LEGS, validate)
    loose = {"optimizer": "scipy", "ftol": 1e-2, "x_scale": "jac"}
    for has_masses, settings in ((False, loose), (True, loose), (True, {"max_iters": 30})):
        began, (spec, parameters, residual) = time.process_time(), _peer_problem(train, has_masses)
        with contextlib.redirect_stdout(io.StringIO()):
            found, _ = sysid.optimize(parameters, residual, verbose=False, **settings)
        seconds = time.process_time() - began
        sysid.apply_param_modifiers(found, spec)
        (fitted := build("mujoco", LEGS, mjcf=spec.to_xml())).adapt(train)
        label = f"mujoco.sysid, {'with' if has_masses else 'without'} masses, {settings}"
        print(f"go2, {label}: {angle_error(fitted, test):.4f} rad, {seconds:.0f} CPU s")


class Flight(Plant):
    def score(self, predict, data):
        """The mean miss of the position at the end of a window, in millimetres."""
        with np.errstate(all="ignore"):
            ends = [predict(t, past, u)[-1, :3] - x[-1, :3] for t, past, u, x in self.windows(data)]
        return np.nan_to_num(1e3 * np.linalg.norm(ends, axis=1).mean(), nan=np.inf)


def _flights(validate):
    system = pz.System(BODY, [pz.Input(f"u{i}") for i in range(1, 5)])
    columns = {"w_x": "roll_rate", "w_y": "pitch_rate", "w_z": "yaw_rate"}
    return Flight("tailsitter", system, 50), *splits(
        "tailsitter", system, validate, columns=columns
    )


def tailsitter(seed, validate):
    plant, train, test = _flights(validate)
    model, seconds = timed("auto", train, seed=seed)
    error = plant.score(model.predict, test)
    print(f"tailsitter, seed {seed}: {error:.1f} mm, {model.family}, {seconds:.0f} CPU s")


def arx(seed, validate):
    plant, train, test = _flights(validate)
    print(f"tailsitter, ARX: {plant.score(plant_peers.arx(plant, train, seed), test):.1f} mm")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (drawings, cube, go2, sysid, tailsitter, arx)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--validate", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    sys.stdout.reconfigure(line_buffering=True)
    for name in arguments.cases:
        for seed in arguments.seeds[: 1 if name in ("sysid", "arx") else None]:  # they draw nothing
            cases[name](seed, arguments.validate)
