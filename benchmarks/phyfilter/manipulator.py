"""Simulation (MuJoCo): an aerial manipulator picks and places 0.3 kg in gusty 5 m/s wind.

A 3 kg quadrotor carries a three-axis arm, which cancels the body's tilt and nothing else. The
controller knows a rigid body only: not the arm's motion, the wind, the load or the rotors' lag.
Two `Compensator`s correct the force and the torque that its PD laws ask for.
"""

import mujoco
import numpy as np
import torch

import physzoo as pz

DT, LAG, MASS, LOAD = 0.005, 0.02, 3.2, 0.3
INERTIA, UP = np.array([0.08, 0.08, 0.11]), np.array([0, 0, 1.0])
REACH = np.array([0.1, 0, -0.35])  # from the body to the gripper
HOVER, TRANSFER = 3.0, 0.2  # seconds before the task starts, and for the load's weight to move over
# stage: (seconds, where the gripper goes). The load changes hands in the middle of pick and place.
STAGES = {
    "approach": (4.0, [1.0, 0, -0.5]),
    "pick": (2.0, [1.0, 0, -0.5]),
    "carry": (5.0, [0.0, 1.5, -0.2]),
    "place": (2.0, [0.0, 1.5, -0.2]),
}
AXES = {"x": "1 0 0", "y": "0 1 0", "z": "0 0 1"}
MODEL = f"""<mujoco><option timestep="{DT / 2}" integrator="implicitfast"/><worldbody>
<body name="body"><freejoint/><inertial pos="0 0 0" mass="3" diaginertia=".055 .055 .11"/>
<body name="gripper" pos="{" ".join(map(str, REACH))}">
{"".join(f'<joint name="{name}" type="slide" axis="{axis}"/>' for name, axis in AXES.items())}
<inertial pos="0 0 0" mass=".2" diaginertia="1e-4 1e-4 1e-4"/></body></body></worldbody><actuator>
{"".join(f'<position joint="{name}" kp="2000" kv="50"/>' for name in AXES)}</actuator></mujoco>"""


class Inertia(pz.Flow):
    """Three rates, each driven by its own input."""

    family = "inertia"

    def __init__(self, inertia, limit):
        inputs = [pz.Input(f"u{axis}", limits=(-limit, limit)) for axis in AXES]
        super().__init__(pz.System([pz.Scalar(axis) for axis in AXES], inputs))
        self.inertia = torch.tensor(inertia)

    def derivative(self, x, u):
        return u / self.inertia


def plan():
    """For each step: its stage, the gripper's position, velocity and acceleration, and the load."""
    here = np.zeros(3)
    for stage, (seconds, goal) in ({"hover": (HOVER, here)} | STAGES).items():
        way = goal - here
        for s in np.arange(0, seconds, DT) / seconds:
            shapes = (
                s**3 * (10 - 15 * s + 6 * s * s),
                30 * (s - s * s) ** 2,
                60 * s * (1 - s) * (1 - 2 * s),
            )
            moved = np.clip((s - 0.5) * seconds / TRANSFER, 0, 1)
            load = LOAD * {"pick": moved, "carry": 1, "place": 1 - moved}.get(stage, 0)
            path = (way * shape / seconds**order for order, shape in enumerate(shapes))
            yield stage, here + next(path), *path, load
        here = here + way


def fly(seed, integral=0.0, bandwidth=None):
    """The gripper's largest distance from its path in each stage, in cm."""
    model, random = mujoco.MjModel.from_xml_string(MODEL), np.random.default_rng(seed)
    data, heading = mujoco.MjData(model), random.uniform(0, 2 * np.pi)
    force_fix = torque_fix = lambda x, u: u
    if bandwidth:
        force_fix = pz.Compensator(Inertia(np.full(3, MASS), 20).double(), DT, bandwidth=bandwidth)
        torque_fix = pz.Compensator(Inertia(INERTIA, 4).double(), DT, bandwidth=3 * bandwidth)
    wind, gust = np.array([np.cos(heading), np.sin(heading), 0]), np.zeros(3)
    rotors, summed, twisted = np.array([MASS * 9.81, 0, 0, 0]), np.zeros(3), np.zeros(3)
    worst = dict.fromkeys(["hover", *STAGES], 0.0)
    mujoco.mj_forward(model, data)
    for stage, target, velocity, acceleration, load in plan():
        noise = random.standard_normal((5, 3))
        true = data.xmat[1].reshape(3, 3)
        rotation = true @ (np.eye(3) + np.cross(np.eye(3), 0.002 * noise[0]))
        v, w = data.qvel[:3] + 0.01 * noise[1], data.qvel[3:6] + 0.01 * noise[2]
        error = target - data.qpos[:3] - 0.001 * noise[3]
        summed += DT * error
        force = MASS * (acceleration + 16 * error + 7 * (velocity - v) + 16 * integral * summed)
        force = force_fix(v, force) + MASS * 9.81 * UP
        tilt = rotation.T @ np.cross(rotation[:, 2], force / np.linalg.norm(force))
        tilt[2] = -0.2 * np.arctan2(rotation[1, 0], rotation[0, 0])
        twisted += DT * tilt
        torque = torque_fix(w, INERTIA * (400 * (tilt + 3 * integral * twisted) - 28 * w)).clip(
            -4, 4
        )
        rotors += (1 - np.exp(-DT / LAG)) * (np.r_[force @ rotation[:, 2], torque] - rotors)
        data.ctrl = rotation.T @ REACH - REACH

        gust += -gust * DT / 2 + 0.1 * DT**0.5 * noise[4]  # 10%, over 2 s
        air = 5 * min(1, data.time) * (wind + gust) - data.qvel[:3]
        drag = air * (0.3 + 0.05 * np.linalg.norm(air))
        data.xfrc_applied[1] = np.r_[rotors[0] * true[:, 2] + 0.8 * drag, true @ rotors[1:]]
        data.xfrc_applied[2, :3] = 0.2 * drag
        model.body_mass[2] = 0.2 + load
        model.body_subtreemass[:] = model.body_mass[::-1].cumsum()[::-1]
        worst[stage] = max(worst[stage], np.linalg.norm(data.xpos[2] - REACH - target))
        mujoco.mj_step(model, data, 2)
        mujoco.mj_kinematics(model, data)
    return 100 * np.array([worst[stage] for stage in STAGES])


def main():
    print("Simulation. The gripper's largest error in cm, worst of seeds 0 to 4.")
    print(f"{'':10}", *(f"{stage:>8}" for stage in STAGES), " by seed")
    searches = {
        "PD": ("integral", [0]),
        "PID": ("integral", [1, 2, 3, 4, 5]),
        "PhyFilter": ("bandwidth", [3, 5, 7, 10]),
    }
    for name, (gain, values) in searches.items():
        best = min(values, key=lambda value: fly(100, **{gain: value}).max())
        errors = np.array([fly(seed, **{gain: best}) for seed in range(5)])
        cells = (f"{error:8.2f}" for error in errors.max(0))
        print(f"{name:10}", *cells, "", errors.max(1).round(2), gain, best)


if __name__ == "__main__":
    main()
