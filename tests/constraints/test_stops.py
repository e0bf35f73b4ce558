import mujoco
import numpy as np
import pytest
import torch

import physzoo as pz
from physzoo.io import storage
from physzoo.models.table import build

CART = """<mujoco><option timestep="{step}" integrator="RK4"/><worldbody><body>
<joint name="s" type="slide" axis="1 0 0" range="-.5 .5" solreflimit="0.0003 4"
  solimplimit=".999 .999 .001"/>
<geom size=".1" mass="1" contype="0" conaffinity="0"/>
<body><joint name="q" axis="0 1 0"/>
<geom type="capsule" size=".02" fromto="0 0 0 0 0 -.6" mass=".4" contype="0" conaffinity="0"/>
</body></body></worldbody></mujoco>"""
# The joints are listed in another order than the MJCF's.
SYSTEM = pz.System(
    [
        pz.Angle("q"),
        pz.Position("s", limits=(-0.5, 0.5)),
        pz.Velocity("w", of="q"),
        pz.Velocity("v", of="s"),
    ]
)
T, START = 0.002 * np.arange(151), [0.2, 0.3, 0.0, 2.0]


@pytest.fixture(scope="module")
def cart():
    return build("diffsim", SYSTEM, mjcf=CART.format(step=0.002))


def test_a_stop_swings_the_pole_as_in_mujoco(cart):
    model = mujoco.MjModel.from_xml_string(CART.format(step=1e-4))
    data = mujoco.MjData(model)
    data.qpos, data.qvel = START[1::-1], START[:1:-1]
    mujoco.mj_step(model, data, 3000)
    swung, alone = (
        pz.Projected(cart, coupled=coupled).predict(T, [START])[-1, 0] for coupled in (True, False)
    )
    assert abs(swung - data.qpos[1]) < 0.03 and abs(alone - data.qpos[1]) > 0.5


def test_a_stop_adds_no_energy_and_touches_no_other_state(cart):
    x = torch.randn(200, 4, generator=torch.Generator().manual_seed(0)).double()
    x[:100, 1], x[100:, 1] = 0.5 + 1e-9, 0.1
    after = pz.Projected(cart).project(x).x
    assert (cart.energy(after) <= cart.energy(x) + 1e-7).all()
    assert (after[:100, 3] <= 0).all() and torch.equal(after[100:], x[100:])


def test_the_kernel_the_audit_and_torch_agree(cart):
    safe = pz.Projected(cart)
    x, state = safe.predict(T[:60], [START]), safe.initial(safe.tensor([START]).double())
    with torch.no_grad():
        for _ in T[1:60]:
            state = safe.step(state, state.hidden, 0.002)
    assert x[:, 1].max() == 0.5 and np.allclose(state.x[0], x[-1], atol=1e-6)
    assert np.allclose(safe.audit(T[:60], [START]).x, x[1:])


def test_a_model_saved_without_the_option_keeps_its_stops(cart, tmp_path):
    safe = pz.Projected(cart)
    safe.save(tmp_path / "new")
    del safe.options["coupled"]
    storage.save(tmp_path / "old", safe.config(), safe.state_dict())
    assert [pz.load(tmp_path / name).options["coupled"] for name in ("new", "old")] == [True, False]
