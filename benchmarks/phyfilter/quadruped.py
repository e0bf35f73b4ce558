"""Simulation (MuJoCo): a 12 kg quadruped learns to trot on flat ground, then carries loads.

The cross-entropy method learns the parameters of a gait generator, with shoves and no load. Each
joint has a PD law and a feed-forward share of the nominal weight. While a leg stands, a first-order
filter estimates the torque that this model misses, which is subtracted; it is active in training
too. Only the feet collide. A trial succeeds if the robot covers 3 m within 10 s, upright and clear
of the ground. The bandwidths and the generator's form were chosen on other seeds.
"""

import mujoco
import numpy as np
from scipy.ndimage import gaussian_filter

import physzoo as pz

DT, LAG, MASS, LINK, STRONGEST = 0.01, 0.01, 12.0, 0.2, 33.0
SPEED, HEIGHT, LIFT, GOAL, SECONDS = 0.5, 0.29, 0.12, 3.0, 10.0
INERTIA = np.array([0.12, 0.12, 0.06])  # at a standing leg's joints; on the low side, for a slip
HIPS = np.array([[0.18, 0.13], [0.18, -0.13], [-0.18, 0.13], [-0.18, -0.13]])
GAIT = {
    "frequency": (1.5, 3.5),
    "sweep": (0.3, 0.9),  # the speed of a standing foot
    "duty": (0.5, 0.7),
    "height": (0.26, 0.33),
    "offset": (-0.06, 0.04),
    "catch": (0.0, 0.25),  # how far a foot lands towards a velocity error
    "press": (0.5, 2.0),  # how much faster the feet sweep for each metre that it is behind
    "reach": (0.05, 0.3),  # and how much further back they stand
    "level": (0.0, 1.0),  # how much of a tilt the legs undo
    "steady": (0.0, 0.1),  # and of its rate
}
# controller: (joint stiffness in N m/rad, the filter's bandwidth)
CONTROLLERS = {
    "PD": (30.0, None),
    "PD, 3x as stiff": (90.0, None),
    "PhyFilter": (30.0, [0.3, 0.3, 1.5]),
}
TERRAINS = ("stairs", "rough", "rough slope", "waves", "gravel")
CELL, SLOPE = 0.04, 0.18
X, Y = np.meshgrid(np.arange(-25, 101) * CELL, np.arange(-40, 41) * CELL)


def ground(terrain, random):
    """Heights at X and Y, before any slope. The robot starts on a level patch."""
    way = (X - 0.4).clip(0)
    bumps = gaussian_filter(random.standard_normal(X.shape), 2)
    bumps *= (way / 0.2).clip(max=1) / bumps.std()
    return {
        "flat": 0 * X,
        "stairs": 0.05 * np.ceil(way / 0.32),
        "rough": 0.015 * bumps,
        "rough slope": 0.01 * bumps,
        "waves": 0.05 * (1 - np.cos(2 * np.pi * way / 1.5)),
        "gravel": (way > 0) * random.uniform(0, 0.04, X.shape),
    }[terrain]


def world(terrain, payload, stiffness, random):
    """A model, and its ground. The payload, a share of the robot's mass, rides on its back."""
    heights, floor, asset = ground(terrain, random), '<geom type="plane" size="0 0 1"/>', ""
    if terrain == "stairs":
        box = '<geom type="box" pos="{} 0 {}" size=".16 1.6 .3"/>'
        floor += "".join(box.format(0.56 + 0.32 * i, 0.05 * i - 0.25) for i in range(11))
    elif terrain != "flat":
        size = f'nrow="{len(X)}" ncol="{X.shape[1]}" size="2.5 1.6 {np.ptp(heights)} .1"'
        asset = f'<asset><hfield name="h" {size}/></asset>'
        slope = SLOPE * (terrain == "rough slope")
        field = f'<geom type="hfield" hfield="h" pos="1.1 0 {heights.min()}"/>'
        floor = floor * bool(slope) + f'<frame pos=".4 0 0" zaxis="{-slope} 0 1">{field}</frame>'
    link = f'type="capsule" fromto="0 0 0 0 0 {-LINK}" size=".02" contype="0" conaffinity="0"'
    legs = "".join(
        f'<body pos="{x} {y} 0"><joint name="{i}0" axis="1 0 0"/><joint name="{i}1"/>'
        f'<geom {link} mass=".8"/><body pos="0 0 {-LINK}"><joint name="{i}2"/>'
        f'<geom {link} mass=".15"/><geom pos="0 0 {-LINK}" size=".02" mass=".05" conaffinity="0"/>'
        "</body></body>"
        for i, (x, y) in enumerate(HIPS)
    )
    motors = "".join(
        f'<position joint="{leg}{joint}" kp="{stiffness}" kv="{damping(stiffness)}" '
        f'timeconst="{LAG}" forcerange="{-STRONGEST} {STRONGEST}"/>'
        for leg, joint in np.ndindex(4, 3)
    )
    box = 'type="box" contype="0" conaffinity="0"'
    model = mujoco.MjModel.from_xml_string(
        f'<mujoco><option timestep="{DT / 2}" integrator="implicitfast"/><default><geom friction='
        f'"{0.6 if terrain == "gravel" else 0.9}"/><joint axis="0 1 0" armature=".01"/></default>'
        f'{asset}<worldbody>{floor}<body><freejoint/><geom {box} size=".2 .1 .05" mass="8"/>'
        f'<geom {box} pos="{random.uniform(-0.03, 0.03)} 0 .09" size=".1 .08 .04" '
        f'mass="{payload * MASS}"/>{legs}</body></worldbody><actuator>{motors}</actuator></mujoco>'
    )
    if asset:
        model.hfield_data = ((heights - heights.min()) / np.ptp(heights)).ravel()
        heights = heights + slope * (X - 0.4).clip(0)
    return model, heights


def damping(stiffness):
    return 1.2 * (stiffness / 30) ** 0.5


def joint_angles(x, y, z):
    knee = -2 * np.arccos((np.sqrt(x * x + y * y + z * z) / (2 * LINK)).clip(0.3, 0.97))
    return np.stack([np.arctan2(y, -z), np.arctan2(-x, np.hypot(y, z)) - knee / 2, knee], -1)


def trot(gaits, t, tilt, spin, velocity, yaw, behind):
    """Joint targets, the torques that carry the nominal weight, and which legs stand."""
    frequency, sweep, duty, height, offset, catch, press, reach, level, steady = gaits.T[..., None]
    phase, ramp = (frequency * t + [0, 0.5, 0.5, 0]) % 1, min(1, t / 0.5)
    swing = ((phase - duty) / (1 - duty)).clip(0)
    along = np.where(
        swing > 0, -np.cos(np.pi * (1.4 * swing - 0.2).clip(0, 1)) / 2, 0.5 - phase / duty
    )
    stride, turn = ramp * (sweep + press * behind) * duty / frequency, 0.5 * yaw.clip(-0.5, 0.5)
    x = offset + along * (stride + turn * HIPS[:, 1]) + height * tilt[:, 1:] - reach * behind
    x = x + (along + 0.5) * catch * (velocity[:, :1] - ramp * SPEED)
    y = (along + 0.5) * catch * velocity[:, 1:] - along * turn * HIPS[:, 0]
    lean = level * tilt + steady * spin
    z = ramp * LIFT * np.sin(np.pi * swing) + lean[:, :1] * HIPS[:, 1] - lean[:, 1:] * HIPS[:, 0]
    q = joint_angles(x, y, z - height + 0.02)
    share = 9.81 * MASS * (swing == 0) / (swing == 0).sum(1, keepdims=True)
    levers = np.stack([y, -x, LINK * np.sin(q[..., 1] + q[..., 2])], -1)
    return q, -share[..., None] * levers, swing[..., None] == 0


def walk(gaits, worlds, stiffness, bandwidth, seconds, random, shove=0.0):
    """For each robot: whether it reached the goal, and its cost for training."""
    count, sims = len(gaits), [(model, mujoco.MjData(model)) for model, _ in worlds]
    qpos, qvel, heights = np.zeros((count, 19)), np.zeros((count, 18)), [h for _, h in worlds]
    before = trot(gaits, 0, *np.zeros((3, count, 2)), *np.zeros((2, count, 1)))[0]
    qpos[:, 2], qpos[:, 3], qpos[:, 7:] = gaits[:, 3], 1, before.reshape(count, 12)
    for (_, data), start in zip(sims, qpos):
        data.qpos, data.act = start, start[7:]
    filter, stages, missed = bandwidth and pz.PhyFilter(bandwidth, order=1), None, 0.0
    going, arrived, cost = np.ones(count, bool), np.zeros(count, bool), np.zeros(count)
    rows, heights, last, behind = np.arange(count), np.array(heights), None, np.zeros((count, 1))
    for step, t in enumerate(np.arange(0, seconds, DT)):
        noise = random.standard_normal(31)
        q = (qpos[:, 7:] + 0.002 * noise[:12]).reshape(count, 4, 3)
        rates = (qvel[:, 6:] + 0.1 * noise[12:24]).reshape(count, 4, 3)
        w, i, j, k = qpos[:, 3:7].T
        tilt = 2 * np.stack([w * i + j * k, w * j - i * k], 1)  # the sines of roll and pitch
        yaw = np.arctan2(2 * (w * k + i * j), 1 - 2 * (j * j + k * k))
        velocity = (qvel[:, 0] + 1j * qvel[:, 1]) * np.exp(-1j * yaw)
        velocity = np.stack([velocity.real, velocity.imag], 1)
        senses = np.c_[tilt, qvel[:, 3:5], velocity, yaw + qpos[:, 1]]  # it steers to a line
        senses += noise[24:] * [0.003, 0.003, 0.03, 0.03, 0.02, 0.02, 0.003]
        behind = (behind + DT * (min(1, t / 0.5) * SPEED - senses[:, 4:5])).clip(-0.3, 0.3)
        target, carrying, standing = trot(gaits, t, *np.split(senses, [2, 4, 6], 1), behind)
        spring = -stiffness * q - damping(stiffness) * rates
        if filter and last:
            applied = (last[0] + (last[1] + spring) / 2).clip(-STRONGEST, STRONGEST)
            residual = INERTIA * (rates - last[2]) / DT - (applied - last[3])
            missed, stages = filter.step(stages, np.where(last[4], residual, np.nan), DT)
            missed = missed * standing
        command = (
            stiffness * target + damping(stiffness) * (target - before) / DT + carrying - missed
        )
        last, before = (command, spring, rates, carrying, standing), target
        if shove and step % 60 == 59:
            kick = shove * random.standard_normal(6) * [0.3, 0.3, 0.3, 2, 2, 0.5]
            for _, data in sims:
                data.qvel[:6] += kick
        for index in np.flatnonzero(going):
            model, data = sims[index]
            data.ctrl = command[index].ravel() / stiffness
            mujoco.mj_step(model, data, 2)
            qpos[index], qvel[index] = data.qpos, data.qvel
        cells = np.round(qpos[:, :2] / CELL + [25, 40]).astype(int).clip(0, [125, 80])
        clearance = qpos[:, 2] - heights[rows, cells[:, 1], cells[:, 0]]
        going &= (clearance > 0.12) & (np.abs(tilt) < 0.8).all(1)
        arrived |= going & (qpos[:, 0] > GOAL)
        going &= ~arrived
        errors = np.c_[
            velocity - [SPEED, 0], 3 * tilt, 0.2 * qvel[:, 3:6], 5 * (clearance - HEIGHT)
        ]
        cost += DT * np.where(going, np.square(errors).sum(1), 3.0)
        if not going.any():
            break
    return arrived, cost


def learn(controller, random, population=20, generations=7):
    low, high = np.array(list(GAIT.values())).T
    mean, spread = (low + high) / 2, (high - low) / 3
    flat = [world("flat", 0, controller[0], random)] * population
    for _ in range(generations):
        gaits = random.normal(mean, spread, (population, len(mean))).clip(low, high)
        best = gaits[
            walk(gaits, flat, *controller, 3.0, random, shove=1.0)[1].argsort()[: population // 4]
        ]
        mean, spread = best.mean(0), 0.3 * spread + 0.7 * best.std(0)
    return mean


def trials(gait, controller, seed, payloads=(0.15, 0.3, 0.45, 0.6)):
    """Successes, (terrains, payloads). Each controller meets the same ground."""
    random = np.random.default_rng([seed, 1])
    worlds = [world(name, load, controller[0], random) for name in TERRAINS for load in payloads]
    arrived = walk(np.tile(gait, (len(worlds), 1)), worlds, *controller, SECONDS, random)[0]
    return arrived.reshape(len(TERRAINS), -1)


def main(seeds=range(10, 15)):
    print("Simulation. Successes in %, over seeds 10 to 14 and payloads of 15, 30, 45 and 60%.")
    print(f"{'':16}", *(f"{name:>11}" for name in TERRAINS), "  by payload, then by seed")
    for name, controller in CONTROLLERS.items():
        gaits = {seed: learn(controller, np.random.default_rng(seed)) for seed in seeds}
        won = 100 * np.array([trials(gait, controller, seed) for seed, gait in gaits.items()])
        cells = (f"{rate:11.0f}" for rate in won.mean((0, 2)))
        print(f"{name:16}", *cells, " ", won.mean((0, 1)), won.mean((1, 2)), flush=True)


if __name__ == "__main__":
    main()
