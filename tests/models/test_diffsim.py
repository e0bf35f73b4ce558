import mujoco
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rigs import CARTPOLE, PENDULUM, cartpole, free_run_error, pendulum, simulate

import physzoo as pz
from physzoo.models.table import build
from zoo import quickly, scrambled

TREE = """
<mujoco>
  <option integrator="{}" timestep="0.005" gravity="0.3 0 -9.81">
    <flag contact="disable" energy="enable"/>
  </option>
  <worldbody>
    <body pos="0 0.1 1" euler="10 20 5">
      <joint name="a" type="slide" axis="1 0.2 0" damping="0.3" stiffness="2" springref="0.1"/>
      <geom type="box" size=".1 .2 .05"/>
      <body pos=".1 0 .2" euler="0 30 0">
        <joint name="b" axis="0 1 .3" pos=".05 0 .1" ref="20" armature=".02" damping=".1"/>
        <joint name="c" axis="1 0 0" pos="0 .1 0"/>
        <geom type="capsule" fromto="0 0 0 .1 .2 -.4" size=".03"/>
        <body pos="0 .2 0"><geom size=".05"/></body>
      </body>
      <body pos="0 -.3 0">
        <joint name="d" axis="0 0 1"/>
        <geom type="capsule" fromto="0 0 0 .3 0 .1" size=".03"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="a" gear="5" ctrlrange="-1 1"/>
    <position joint="d" kp="3" kv=".1" gear="2" forcerange="-2 2"/>
  </actuator>
</mujoco>"""
# The channels are not in the order of the joints.
COORDINATES = [pz.Angle("d"), pz.Position("a"), pz.Angle("b"), pz.Angle("c")]
SYSTEM = pz.System(
    [*COORDINATES, *(pz.Velocity(f"v{name}", of=name) for name in "abcd")],
    [pz.Input("push"), pz.Input("target")],
)
ROD = """
<mujoco><worldbody><body name="rod"><joint name="q" axis="0 1 0" {}/>
<geom type="capsule" fromto="0 0 0 0 0 -1" size="0.02" mass="2"/></body></worldbody>
<actuator><motor joint="q"/></actuator></mujoco>"""


@pytest.mark.parametrize("integrator", ["RK4", "Euler"])
def test_it_agrees_with_mujoco(integrator):
    model = build("diffsim", SYSTEM, mjcf=TREE.format(integrator))
    reference = mujoco.MjModel.from_xml_string(TREE.format(integrator))
    data, random = mujoco.MjData(reference), np.random.default_rng(0)
    data.qpos[:], data.qvel[:] = random.normal(size=(2, 4))
    u, rows, energies = 2 * random.normal(size=(100, 2)), [], []
    for data.ctrl[:] in u:
        mujoco.mj_forward(reference, data)
        rows.append(np.r_[np.roll(data.qpos, 1), data.qvel])
        energies.append(data.energy.sum())
        mujoco.mj_step(reference, data, 2)
    assert np.abs(model.predict(0.01 * np.arange(100), rows[:1], u) - rows).max() < 1e-8
    assert model.energy(torch.tensor(np.array(rows))).tolist() == pytest.approx(energies, abs=1e-8)


@settings(max_examples=10)
@given(st.integers(0, 2**31))
def test_any_weights_are_physical(seed):
    data = simulate(SYSTEM, lambda x, u: np.cos(x), rows=5)
    found = scrambled("diffsim", data, 3.0, seed, mjcf=TREE.format("RK4")).physical()
    for body in found["bodies"].values():
        small, middle, large = np.linalg.eigvalsh(body["inertia"])
        assert body["mass"] > 0 and small > 0 and small + middle >= large * (1 - 1e-12)
    assert min(value for joint in found["joints"].values() for value in joint.values()) >= 0


def test_it_finds_the_true_constants_and_needs_no_file_afterwards(tmp_path):
    (tmp_path / "rod.xml").write_text(ROD.format(""))
    model = quickly("diffsim", simulate(PENDULUM, pendulum, rows=100), mjcf=tmp_path / "rod.xml")
    model.save(tmp_path / "model")
    (tmp_path / "rod.xml").unlink()
    found = pz.load(tmp_path / "model").physical()
    rod = found["bodies"]["rod"]
    assert found["joints"]["q"]["damping"] == pytest.approx(0.2, rel=0.01)
    assert rod["mass"] * rod["center"][2] == pytest.approx(-1, rel=0.01)


def test_the_residual_takes_up_what_bodies_cannot():
    def magnet(x, u):
        return pendulum(x, u) + np.outer(np.sin(2 * x[:, 0]), [0, 2])

    data, unseen = (
        simulate(PENDULUM, magnet, rows=100),
        simulate(PENDULUM, magnet, rows=50, seed=1, reach=1),
    )
    plain, helped = quickly("diffsim", data), pz.fit("diffsim", data, residual=True)
    assert free_run_error(helped, unseen) < 0.1 * free_run_error(plain, unseen)


@pytest.mark.parametrize("sign", [1, -1])
def test_without_a_file_it_learns_a_cart_pole_whichever_way_the_rail_counts(sign):
    def field(x, u):
        return cartpole(x * [sign, 1, sign, 1], u) * [sign, 1, sign, 1]

    model = quickly("diffsim", simulate(CARTPOLE, field, rows=100))
    assert free_run_error(model, simulate(CARTPOLE, field, rows=50, seed=1)) < 0.03


@pytest.mark.parametrize(
    ("mjcf", "reason"),
    [
        (ROD.format('type="ball"'), "ball"),
        (ROD.format('type="slide"'), "is an Angle"),
        (ROD.format("").replace("<motor", '<intvelocity actrange="-1 1"'), "actuators other"),
        (TREE.format("RK4"), "4 joints"),
        ("<mujoco><body></mujoco>", "cannot read"),
        ("missing.xml", "cannot read"),
        (3, "path or XML"),
    ],
    ids=range(7),
)
def test_what_it_cannot_simulate_is_refused(mjcf, reason):
    with pytest.raises(pz.PhyszooError, match=reason):
        build("diffsim", PENDULUM, mjcf=mjcf)
