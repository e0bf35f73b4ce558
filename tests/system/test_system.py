import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import physzoo as pz
from physzoo.system.geometry import Geometry

BODY = pz.System(
    [pz.Position("s", limits=(-2, None), unit="m"), pz.Angle("q"), pz.Quaternion("turn")],
    [pz.Input("f", limits=(-1, 3))],
)
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.integers()
    | st.sampled_from(["a", "angle", "grid"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["kind", "name", "limits", "of", "shape", "extent"]), inner
        )
    ),
    max_leaves=10,
)


def test_columns_follow_the_declared_order():
    assert BODY.names == ("s", "q", "turn_w", "turn_x", "turn_y", "turn_z")
    assert BODY.bounds[:, 0].tolist() == [-2, math.inf]
    assert BODY.input_bounds.tolist() == [[-1], [3]]


@pytest.mark.parametrize(
    "domain", [None, pz.Grid((8, 4), (1, 2), False), pz.Graph([[0, 1]], [[0.0], [1.5]])]
)
def test_a_system_survives_its_description(domain):
    system = pz.System(BODY.state, BODY.inputs, domain)
    assert pz.System.from_dict(system.to_dict()) == system


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: pz.System([]), "at least one"),
        (lambda: pz.System([pz.Scalar("a")], [pz.Input("a")]), "'a' is used for 2"),
        (lambda: pz.System([pz.Scalar("a"), pz.Velocity("v", of="a")]), "position or angle"),
        (lambda: pz.System([pz.Input("u")]), "not a state channel"),
        (lambda: pz.Position("s", limits=(1, -1)), "low < high"),
        (lambda: pz.Grid((8, 8), (1,)), "one extent for each axis"),
        (lambda: pz.Graph([[0, 2]], [[0.0], [1.0]]), "nodes 0 to 1"),
    ],
)
def test_a_bad_declaration_is_named(build, cause):
    with pytest.raises(pz.PhyszooError, match=cause):
        build()


@given(JSON, JSON)
def test_any_description_gives_a_system_or_a_refusal(state, domain):
    description = {"state": [state, {"name": "y"}], "domain": domain}
    try:
        system = pz.System.from_dict(description)
    except pz.PhyszooError as refusal:
        assert str(refusal)
    else:
        assert pz.System.from_dict(system.to_dict()).names == system.names


@given(st.floats(-3, 3), st.floats(-50, 50), st.integers(-5, 5))
def test_a_difference_takes_the_short_way_round(gap, angle, turns):
    a = torch.tensor([1, angle + gap + math.tau * turns, -0.6, 0, -0.8, 0], dtype=torch.float64)
    b = torch.tensor([0, angle, 0.6, 0, 0.8, 0], dtype=torch.float64)
    np.testing.assert_allclose(Geometry(BODY).difference(a, b), [1, gap, 0, 0, 0, 0], atol=1e-9)


def test_a_lone_channel_or_axis_needs_no_list():
    lone = pz.System(pz.Scalar("y"), pz.Input("u"), pz.Grid(8, 1.0))
    assert lone == pz.System([pz.Scalar("y")], [pz.Input("u")], pz.Grid((8,), (1.0,)))
    with pytest.raises(pz.PhyszooError, match="Grid, a Graph or Particles"):
        pz.System(lone.state, domain=(8,))
    with pytest.raises(pz.PhyszooError, match="needs a System"):
        pz.Trajectories(["y"], [[0, 1]], [[0, 1]])
