import mujoco
import numpy as np
import pytest
import torch

import physzoo as pz
from physzoo.models.rigid.declaration import system_from_mujoco
from physzoo.models.table import build

HOPPER = """
<mujoco>
  <option timestep="0.005"/>
  <default><geom friction="{friction}" contype="1" conaffinity="0"/></default>
  <worldbody>
    <geom type="plane" size="0 0 1" pos="0 0 -0.05" euler="0 {slope} 0" conaffinity="1"/>
    <body pos="0 0 0.4">
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint name="z" type="slide" axis="0 0 1"/>
      <joint name="pitch" axis="0 1 0"/>
      <geom type="{shape}" size="0.1 0.05 0.06"/>
      <body pos="0 0 -0.1">
        <joint name="knee" axis="0 1 0" range="-20 30" stiffness="{spring}" damping="0.1"/>
        <geom type="capsule" fromto="0 0 0 0.1 0 -0.25" size="0.03"/>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="knee" gear="4" ctrlrange="-1 1"/></actuator>
</mujoco>"""


def hopper(friction=0.5, slope=0, shape="sphere", spring=3):
    return HOPPER.format(friction=friction, slope=slope, shape=shape, spring=spring)


def dropped(text, runs=3, rows=200):
    model, random = mujoco.MjModel.from_xml_string(text), np.random.default_rng(0)
    xs, us = [], []
    for _ in range(runs):
        data, x = mujoco.MjData(model), []
        data.qvel[:] = random.normal(size=4)
        us.append(random.uniform(-1, 1, (rows // 20, 1)).repeat(20, 0))
        for data.ctrl[:] in us[-1]:
            x.append(np.r_[data.qpos, data.qvel])
            mujoco.mj_step(model, data)
        xs.append(np.array(x))
    return pz.Trajectories(system_from_mujoco(model), [0.005 * np.arange(rows)] * runs, xs, us)


def step_errors(model, data):
    x, u = (torch.tensor(np.stack(part)) for part in (data.x, data.u))
    with torch.no_grad():
        after = model.step(model.initial(x[:, :-1].flatten(0, 1)), u[:, :-1].flatten(0, 1), 0.005)
    return (after.x - x[:, 1:].flatten(0, 1)).abs().amax(1)


@pytest.mark.parametrize(("slope", "shape"), [(0, "sphere"), (10, "sphere"), (0, "box")])
def test_steps_on_the_ground_and_at_the_limits_are_mujocos(slope, shape):
    data = dropped(text := hopper(slope=slope, shape=shape))
    knee = np.concatenate(data.x)[:, 3]
    assert knee.min() < np.radians(-20) and knee.max() > np.radians(30)
    assert (
        step_errors(build("diffsim", data.system, mjcf=text, contacts=False), data).median() > 1e-2
    )
    errors = step_errors(build("diffsim", data.system, mjcf=text, contacts=True), data)
    assert errors.quantile(0.98) < 1e-6


def test_friction_and_springs_are_learned_and_saved(tmp_path):
    data, guess = dropped(hopper(), runs=4, rows=120), hopper(friction=1, spring=6)
    model = pz.fit("diffsim", data, mjcf=guess, contacts=True, learn=["springs", "contacts"])
    assert float(model.contacts.log_grip.detach().exp()) == pytest.approx(0.5, rel=0.02)
    assert float(model.springs.detach()[3].exp()) == pytest.approx(0.5, rel=0.02)
    model.save(tmp_path)
    assert step_errors(pz.load(tmp_path), data).equal(step_errors(model, data))


def test_limits_alone_need_no_ground():
    text = hopper().replace('conaffinity="1"', 'contype="0"')
    data = dropped(text, runs=1)
    assert step_errors(build("diffsim", data.system, mjcf=text, contacts=True), data).max() < 1e-6


def test_what_cannot_touch_is_refused_by_name():
    system = dropped(hopper(), 1, 20).system
    with pytest.raises(pz.PhyszooError, match="contacts needs mjcf"):
        build("diffsim", system, contacts=True)
    with pytest.raises(pz.PhyszooError, match="spheres, capsules and boxes"):
        build("diffsim", system, mjcf=hopper(shape="ellipsoid"), contacts=True)
