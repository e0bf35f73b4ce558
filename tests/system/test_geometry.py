import numpy as np
import pytest
import torch
from declared_plants import BODY, DT, TUMBLING, errors, runs, spin, tumbling_body
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import physzoo as pz
from physzoo.system.geometry import Geometry

GEOMETRY = Geometry(pz.System([*BODY, pz.Angle("a")]))
TURNS = st.lists(st.floats(-1.7, 1.7), min_size=3, max_size=3)


def state(turn):
    quaternion = Rotation.from_rotvec(turn).as_quat(scalar_first=True)
    return torch.tensor(np.r_[quaternion, turn, turn[0]])


@given(TURNS, TURNS)
def test_plus_turns_in_the_bodys_frame_and_minus_undoes_it(start, turn):
    x, tangent = state(start), torch.tensor([0, *turn, *turn, turn[0]], dtype=torch.float64)
    moved = GEOMETRY.plus(x, tangent)
    expected = Rotation.from_rotvec(start) * Rotation.from_rotvec(turn)
    assert Rotation.from_quat(moved[:4], scalar_first=True).approx_equal(expected, 1e-7)
    moved[:4], moved[-1] = -moved[:4], moved[-1] + 2 * np.pi
    np.testing.assert_allclose(GEOMETRY.minus(moved, x), tangent, atol=1e-7)


@given(TURNS)
def test_a_network_sees_the_rotation_matrix(turn):
    matrix = Rotation.from_rotvec(turn).as_matrix().ravel()
    np.testing.assert_allclose(GEOMETRY.rotations(state(turn))[0], matrix, atol=1e-12)


@pytest.mark.filterwarnings("ignore::physzoo.FitWarning")
def test_a_grey_box_finds_the_inertias_of_a_tumbling_body():
    known = {
        "w_x": "(torque_x + (B - C)*w_y*w_z) / A",
        "w_y": "(torque_y + (C - A)*w_x*w_z) / B",
        "w_z": "(torque_z + (A - B)*w_x*w_y) / C",
    }
    random = np.random.default_rng(0)
    data = runs(TUMBLING, tumbling_body, spin, random, 3, 100)
    model = pz.fit("ude", data, known=known, constants=dict.fromkeys("ABC", 1.5), learned=[])
    assert model.constants == pytest.approx({"A": 1, "B": 2, "C": 3}, rel=1e-4)
    assert errors(model, runs(TUMBLING, tumbling_body, spin, random, 2, 100)).max() < 1e-3
    linear = pz.linearise(model, [1, 0, 0, 0, 0, 0, 0], [0, 0, 0], DT)
    a, b = linear.A, linear.B
    assert (a.shape, b.shape) == ((6, 6), (6, 3))
    np.testing.assert_allclose(a[:3, 3:], DT * np.eye(3), atol=1e-6)


@pytest.mark.parametrize(
    ("state", "hint"),
    [
        ([pz.Quaternion("o"), pz.Velocity("w", of="o")], "Use AngularVelocity"),
        ([pz.Angle("o"), pz.AngularVelocity("w", of="o")], "Use Velocity"),
    ],
)
def test_a_velocity_of_the_wrong_kind_is_refused(state, hint):
    with pytest.raises(pz.PhyszooError, match=hint):
        pz.System(state)
