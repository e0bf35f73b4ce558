"""Descriptions of small robots, and logs of them from plain MuJoCo."""

import warnings

import mujoco
import numpy as np

import physzoo as pz


def arm(mass=1.0, damping=0.1, friction=0.0, gear=1.0, extra=""):
    return f"""<mujoco><option timestep="0.005"/><worldbody><body name="upper" pos="0 0 1">
    <joint name="shoulder" axis="0 1 0" damping="{damping}" frictionloss="{friction}"/>
    <geom type="capsule" fromto="0 0 0 0 0 -0.3" size="0.03" mass="1"/>
    <body name="lower" pos="0 0 -0.3"><joint name="elbow" axis="0 1 0" damping="0.05"/>
    <geom type="capsule" fromto="0 0 0 0 0 -0.3" size="0.03" mass="{mass}"/></body></body>
    </worldbody><actuator><motor name="shoulder_motor" joint="shoulder" gear="{gear}" {extra}/>
    <motor name="elbow_motor" joint="elbow" {extra}/></actuator></mujoco>"""


def block(friction):
    return f"""<mujoco><option timestep="0.005"/><worldbody>
    <geom type="plane" size="1 1 1" friction="{friction}"/><body name="block" pos="0 0 0.08">
    <freejoint/><geom name="box" type="box" size="0.05 0.04 0.03" friction="{friction}"/></body>
    </worldbody></mujoco>"""


URDF = """<?xml version="1.0"?>
<robot name="swing"><link name="base"><collision><geometry><sphere radius="0.1"/></geometry>
</collision></link><link name="rod"><inertial><origin xyz="0 0 -0.2"/><mass value="{mass}"/>
<inertia ixx="0.01" iyy="0.01" izz="0.002" ixy="0" ixz="0" iyz="0"/></inertial>
<visual><geometry><mesh filename="package://swing/meshes/rod.dae"/></geometry></visual>
<collision><geometry>{shape}</geometry></collision></link>
<joint name="pivot" type="continuous"><parent link="base"/><child link="rod"/><axis xyz="0 1 0"/>
<dynamics damping="0.02"/></joint></robot>"""
BALL = '<sphere radius="0.05"/>'


def simulated(mjcf, start, u, substeps, force=None):
    """Rows of qpos, qvel and act. `force(data)` is added in each substep."""
    model = mujoco.MjModel.from_xml_string(mjcf)
    data = mujoco.MjData(model)
    data.qpos, data.qvel, data.act = np.split(start, [model.nq, model.nq + model.nv])
    rows = [start]
    for data.ctrl in u:
        for _ in range(substeps):
            data.qfrc_applied = force(data) if force else 0
            mujoco.mj_step(model, data)
        rows.append(np.r_[data.qpos, data.qvel, data.act])
    return np.array(rows)


def logged(mjcf, seed=0, runs=5, rows=60, noise=0.0, force=None, start=None, size=1.0):
    """Steps of 0.01 s, under inputs that change at every fourth."""
    substeps = round(0.01 / mujoco.MjModel.from_xml_string(mjcf).opt.timestep)
    system, random, found = pz.read_system(mjcf), np.random.default_rng(seed), []
    for _ in range(runs):
        u = size * random.uniform(-1, 1, (rows // 4, len(system.inputs))).repeat(4, 0)
        first = start(random) if start else random.uniform(-1, 1, system.size)
        x = simulated(mjcf, first, u, substeps, force)
        found.append((0.01 * np.arange(rows + 1), x + noise * random.normal(size=x.shape), u))
    return pz.Trajectories(system, *map(list, zip(*found)))


def calibrated(data, mjcf, family="mujoco", **options):
    with warnings.catch_warnings(action="ignore", category=pz.FitWarning):
        return pz.fit(family, data, mjcf=mjcf, **options)


def free_run_miss(model, data):
    return max(np.abs(model.predict(t, x[:1], u) - x).max() for t, x, u in data)


def write_bag(path, topics, **options):
    """`topics` maps a name to its joints, its times, and columns for fields of a JointState.

    A path that ends in .bag is for ROS 1, and any other is a folder for ROS 2.
    """
    from rosbags import rosbag1, rosbag2
    from rosbags.typesys import Stores, get_typestore

    is_old = path.suffix == ".bag"
    store = get_typestore(Stores.ROS1_NOETIC if is_old else Stores.LATEST)
    kind, encode = (
        "sensor_msgs/msg/JointState",
        store.serialize_ros1 if is_old else store.serialize_cdr,
    )
    with rosbag1.Writer(path) if is_old else rosbag2.Writer(path, version=9, **options) as bag:
        for topic, (joints, t, fields) in topics.items():
            connection = bag.add_connection(topic, kind, typestore=store)
            for row, tick in enumerate(1_700_000_000 * 10**9 + (1e9 * t).round().astype(int)):
                stamp = store.types["builtin_interfaces/msg/Time"](*divmod(int(tick), 10**9))
                header = store.types["std_msgs/msg/Header"](*[row] * is_old, stamp, "")
                way = 1 - 2 * (row % 2)  # the order of the joints is not fixed
                parts = (
                    fields.get(name, np.zeros((len(t), 0)))
                    for name in ("position", "velocity", "effort")
                )
                message = store.types[kind](
                    header, joints[::way], *(np.array(p[row][::way]) for p in parts)
                )
                bag.write(connection, int(tick) + 10**6 * (1 + row % 3), encode(message, kind))
