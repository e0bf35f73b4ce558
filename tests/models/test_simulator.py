"""The family `mujoco`: what it finds, what it writes, and what it refuses."""

import copy
import json

import mujoco
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from robots import BALL, URDF, arm, block, calibrated, free_run_miss, logged, simulated

import physzoo as pz
from physzoo.models.table import build

TRUE = arm(mass=0.6, damping=0.2, friction=0.05, gear=1.4)
TETRAHEDRON = "v 0 0 0\nv .1 0 0\nv 0 .1 0\nv 0 0 .1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
TENDONS = """<mujoco><option timestep="0.005" integrator="implicitfast"/><worldbody>
<body><joint name="a" type="slide" axis="1 0 0" range="-0.3 0.3"/><geom size="0.05"/>
<body pos="0 0 0.2"><joint name="neck" type="ball" damping="0.01"/><geom size="0.04" pos="0.1 0 0"/>
</body></body><body pos="0 1 0"><joint name="b" type="slide" springdamper="0.1 0.5"/>
<geom size="0.05"/></body></worldbody>
<tendon><fixed name="rope" stiffness="30"><joint joint="a" coef="1"/><joint joint="b" coef="-2"/>
</fixed></tendon><actuator><position name="winch" tendon="rope" kp="20" dampratio="1"
timeconst="0.05"/></actuator></mujoco>"""


@pytest.fixture(scope="module")
def model():
    return calibrated(logged(TRUE), arm())


def tossed(random):
    turn = random.normal(size=4)
    return np.r_[
        0, 0, 0.08, turn / np.linalg.norm(turn), random.normal(size=2), 0, random.normal(size=3)
    ]


def test_a_rough_description_becomes_the_true_robot(model):
    assert free_run_miss(model, logged(TRUE, seed=1)) < 0.01
    assert free_run_miss(build("mujoco", model.system, mjcf=arm()), logged(TRUE, seed=1)) > 1
    assert not model.facts["residual"] and not any(model.system.delays)
    found = model.constants
    ratio = found["shoulder.frictionloss"] / found["shoulder.damping"]
    assert ratio == pytest.approx(0.25, rel=0.01)


def test_what_the_log_cannot_show_is_named_and_keeps_a_wide_interval(model):
    assert {"lower.center_y", "lower.mass"} <= set(model.undetermined)  # all forces scale together
    low, high = model.intervals["lower.mass"]
    assert low < 0.6 < high < 4 * low and model.intervals.keys() == model.constants.keys()
    assert "undetermined" in [note["kind"] for note in model.facts["notes"]]


def test_plain_mujoco_reproduces_it_from_the_written_file(model, tmp_path):
    model.write_mjcf(tmp_path / "arm.xml")
    t, x, u = logged(TRUE, seed=2)[0]
    plain = simulated((tmp_path / "arm.xml").read_text(), x[0], u[:-1], 2)
    assert np.abs(plain - model.predict(t, x[:1], u)).max() < 1e-7
    with pytest.raises(pz.PhyszooError, match="already exists"):
        model.write_mjcf(tmp_path / "arm.xml")
    with pytest.raises(pz.PhyszooError, match="not the description"):
        model.to_mjcf(arm().replace("lower", "other"))


def test_bands_estimator_and_linearisation_work_and_export_is_refused_by_name(model, tmp_path):
    t, x, u = logged(TRUE, seed=3)[0]
    middle, low, high = pz.band(model, t, x[:10], u)
    assert (low <= middle).all() and (high[10:] > middle[10:]).all()
    estimator, angles = pz.Estimator(model), x * [1, 1, np.nan, np.nan]
    found = [estimator(angles[k], u[max(k - 1, 0)])[0] for k in range(30)]
    assert np.abs(found[-1] - x[29]).max() < 0.05
    linear, nudge = pz.linearise(model, x[5], u[5]), 1e-4 * np.array([1, -2, 3, 1])
    moved = model.predict(t[:2], [x[5] + nudge], u[5:7]) - model.predict(t[:2], x[5:6], u[5:7])
    assert np.abs(moved[1] - linear.A @ nudge).max() < 1e-6
    with pytest.raises(pz.PhyszooError, match=r"mujoco.* cannot be exported.*diffsim"):
        pz.export(model, tmp_path)


@pytest.mark.parametrize("delay", [0.02, 0.015])
def test_a_delay_is_found_and_written(delay, tmp_path):
    late = arm(mass=0.7, extra=f'delay="{delay}" nsample="8"')
    data = logged(late)
    for u in data.u:
        u[:4] = 0
    data = pz.Trajectories(
        data.system, data.t, [simulated(late, x[0], u[:-1], 2) for _, x, u in data], data.u
    )
    found = calibrated(data, arm(), residual=False)
    assert found.system.delays == pytest.approx([delay] * 2, abs=1e-3)
    found.save(tmp_path)
    t, x, u = data[0]
    plain = simulated(pz.load(tmp_path).to_mjcf(), x[0], u[:-1], 2)
    assert np.abs(plain - pz.load(tmp_path).predict(t, x[:1], u)).max() < 1e-6
    assert build("mujoco", data.system, mjcf=late).system.delays == [delay] * 2


def test_friction_is_found_through_impacts():
    found = calibrated(logged(block(0.3), start=tossed), block(0.8))
    assert found.constants["box.friction"] == pytest.approx(0.3, rel=0.01)
    assert "box.friction" not in found.undetermined


def test_the_residual_is_kept_only_where_held_out_data_support_it(tmp_path):
    def cable(data):
        return -0.5 * np.tanh(2 * data.qpos) - 0.3 * data.qvel * abs(data.qvel)

    swing = URDF.format(mass=1, shape=BALL)
    true = build("mujoco", pz.read_system(swing), mjcf=swing).to_mjcf()
    pulled, unseen = (logged(true, seed, noise=1e-3, force=cable) for seed in (0, 1))
    found = calibrated(pulled, swing)
    bare = copy.deepcopy(found)
    bare.use_residual(False)
    assert (
        found.facts["residual"] and free_run_miss(found, unseen) < free_run_miss(bare, unseen) / 2
    )
    found.save(tmp_path)
    assert free_run_miss(pz.load(tmp_path), unseen) == free_run_miss(found, unseen)

    plain = calibrated(logged(true, noise=2e-3), URDF.format(mass=1.6, shape=BALL))
    assert not plain.facts["residual"]
    low, high = plain.intervals["pivot.damping"]
    assert low < 0.02 < high
    assert all(a <= plain.constants[name] <= b for name, (a, b) in plain.intervals.items())


def test_unfitted_it_is_mujoco_with_tendons_balls_limits_and_actuator_states():
    def start(random):
        return np.r_[0.25, 1, 0, 0, 0, 0, 2, random.normal(size=4), 0.1]

    data = logged(TENDONS, runs=1, start=start)
    assert data.system.names[-1] == "winch_state" and data.x[0][:, 0].max() > 0.3
    (model := build("mujoco", data.system, mjcf=TENDONS)).adapt(data)
    assert free_run_miss(model, data) < 1e-5
    plain = pz.System([pz.Scalar(f"s{i}") for i in range(12)], [pz.Input("u")])
    (model := build("mujoco", plain, mjcf=TENDONS)).adapt(
        data := pz.Trajectories(plain, data.t, data.x, data.u)
    )
    assert free_run_miss(model, data) < 1e-5


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.floats(0.1, 3))
def test_any_weights_give_real_bodies_and_no_negative_loss(seed, size):
    model = build("mujoco", pz.read_system(arm()), mjcf=arm())
    with torch.no_grad():
        model.weights += size * torch.randn(
            len(model.weights), generator=torch.Generator().manual_seed(seed)
        )
    plain = mujoco.MjModel.from_xml_string(model.to_mjcf())
    moments = plain.body_inertia[1:]
    assert (moments > 0).all() and (2 * moments.max(1) <= moments.sum(1)).all()
    assert min(*plain.dof_damping, *plain.dof_frictionloss, *plain.dof_armature) >= 0


def test_channels_are_matched_by_name_in_any_order():
    data = logged(TRUE, runs=1)
    state = [pz.Angle("Elbow_joint"), pz.Velocity("b", of="Elbow_joint")]
    state += [pz.Angle("shoulder_pos"), pz.Velocity("a", of="shoulder_pos")]
    system = pz.System(state, [pz.Input("elbow_torque"), pz.Input("shoulder_torque")])
    other = pz.Trajectories(system, data.t, [data.x[0][:, [1, 3, 0, 2]]], [data.u[0][:, ::-1]])
    assert free_run_miss(build("mujoco", system, mjcf=TRUE), other) < 1e-6


def test_a_base_that_was_held_is_locked_and_targets_get_servos():
    floating = """<mujoco><worldbody><body><freejoint/><geom size="0.2"/><body><joint name="hip"/>
    <geom size="0.1" pos="0.1 0 0"/></body></body></worldbody>
    <actuator><motor name="m" joint="hip"/></actuator></mujoco>"""
    system = pz.System([pz.Angle("hip"), pz.Velocity("w", of="hip")], [pz.Input("hip_target")])
    model, t = build("mujoco", system, mjcf=floating), 0.01 * np.arange(100)
    assert model.predict(t, [[0, 0]], 0.5 + 0 * t)[-1] == pytest.approx([0.5, 0], abs=1e-3)
    assert [kind for kind, _ in model.remarks()] == ["assumed"] * 2


def test_meshes_are_found_in_their_package_and_saved_with_the_model(tmp_path):
    (tmp_path / "swing/meshes").mkdir(parents=True)
    (tmp_path / "swing/urdf").mkdir()
    path = tmp_path / "swing/urdf/swing.urdf"
    path.write_text(URDF.format(mass=1, shape='<mesh filename="package://swing/meshes/tip.obj"/>'))
    with pytest.raises(pz.PhyszooError, match=r"tip.obj.*not found.*'rod'"):
        pz.read_system(path)
    (tmp_path / "swing/meshes/tip.obj").write_text(TETRAHEDRON)
    model = build("mujoco", pz.read_system(path), mjcf=path)
    assert model.system.input_names == ("pivot_effort",)
    model.write_mjcf(tmp_path / "out/swing.xml")
    assert mujoco.MjModel.from_xml_path(str(tmp_path / "out/swing.xml")).nmesh == 1
    model.save(tmp_path / "model")
    (tmp_path / "swing/meshes/tip.obj").unlink()
    assert str(tmp_path) not in (tmp_path / "model/config.json").read_text()
    t = 0.01 * np.arange(50)
    expected = model.predict(t, [[1, 0]], 0 * t)
    assert (pz.load(tmp_path / "model").predict(t, [[1, 0]], 0 * t) == expected).all()
    assert expected[-1, 0] < 0  # it swings past its base


def test_a_missing_mesh_or_texture_that_is_only_drawn_does_no_harm():
    assets = '<asset><mesh file="a.stl"/><texture name="t" type="2d" file="t.png"/>'
    assets += '<material name="m" texture="t"/></asset><worldbody>'
    drawn = '<geom type="mesh" mesh="a" material="m" contype="0" conaffinity="0" mass="0"/>'
    text = TRUE.replace("<worldbody>", assets).replace(
        '<joint name="elbow"', drawn + '<joint name="elbow"'
    )
    assert (
        free_run_miss(build("mujoco", pz.read_system(text), mjcf=text), logged(TRUE, runs=1)) < 1e-6
    )


def renamed(old, new):
    return pz.System.from_dict(
        json.loads(json.dumps(pz.read_system(TRUE).to_dict()).replace(old, new))
    )


@pytest.mark.parametrize(
    ("system", "options", "message"),
    [
        (renamed('"elbow"', '"elbw"'), {"mjcf": TRUE}, "Unknown joint 'elbw'.*shoulder, elbow"),
        (renamed("elbow_motor", "wrist"), {"mjcf": TRUE}, "'wrist'.*shoulder_motor"),
        (pz.System([pz.Scalar("a")]), {"mjcf": TRUE}, "joints are shoulder, elbow"),
        (pz.read_system(TRUE), {"mjcf": TRUE[:200]}, "cannot read the description"),
        (pz.read_system(TRUE), {"mjcf": "no/such.urdf"}, "such.urdf: there is no such file"),
        (pz.read_system(TRUE), {"mjcf": "<robot><xacro:leg/></robot>"}, "xacro"),
        (
            pz.read_system(TRUE),
            {"mjcf": {"xml": '<mujoco><include file="a"/></mujoco>'}},
            "no file",
        ),
        (pz.read_system(TRUE), {"mjcf": TRUE, "gains": 3}, "gains must be"),
        (pz.read_system(TRUE), {}, "needs mjcf"),
    ],
)
def test_what_does_not_fit_is_named(system, options, message):
    with pytest.raises(pz.PhyszooError, match=message):
        build("mujoco", system, **options)


def test_a_run_that_diverges_is_an_error_and_leaves_no_log_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(pz.PhyszooError, match="diverged"):
        build("mujoco", pz.read_system(TRUE), mjcf=TRUE).predict(
            [0, 0.01], [[0, 0, 1e12, 0]], np.zeros((2, 2))
        )
    assert not list(tmp_path.iterdir())


def test_auto_takes_it_where_diffsim_cannot_serve():
    found = calibrated(logged(block(0.3), start=tossed, rows=40), block(0.5), "auto")
    assert found.family == "mujoco"
