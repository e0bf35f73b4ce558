import contextlib

import h5py
import meshio
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import physzoo as pz

GRID = pz.Grid((4, 5), (1.0, 1.0))
SYSTEM = pz.System([pz.Scalar("a"), pz.Scalar("température")], [pz.Input("u")], GRID)
X, T, U = np.arange(480.0).reshape(2, 6, 4, 5, 2), np.arange(6) / 4, np.arange(12.0).reshape(2, 6)
ARRAYS = {"a": X[..., 0], "température": X[..., 1], "t": T, "u": U}


def write(path, arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


@pytest.mark.parametrize("layout", ["all.npz", "all.h5", "groups.h5", "folder"])
def test_every_layout_gives_the_same_runs(tmp_path, layout):
    runs = [{n: v if n == "t" else v[i].astype("f4") for n, v in ARRAYS.items()} for i in range(2)]
    if layout == "folder":
        for index, run in enumerate(runs):
            write(tmp_path / layout.replace("folder", f"{index}.npz"), run)
    elif layout == "groups.h5":
        write(
            tmp_path / layout, {f"{i}/{n}": v for i, run in enumerate(runs) for n, v in run.items()}
        )
    else:
        write(tmp_path / layout, ARRAYS)
    data = pz.read_fields(tmp_path, SYSTEM)
    assert np.array_equal(data.x, X) and np.array_equal(data.t, [T, T])
    assert np.array_equal(np.array(data.u)[:, :-1, 0], U[:, :-1])


def test_a_bare_array_needs_a_step(tmp_path):
    np.save(tmp_path / "x.npy", X)
    system = pz.System(SYSTEM.state, domain=GRID)
    assert np.array_equal(pz.read_fields(tmp_path / "x.npy", system, step=0.25).x, X)
    with pytest.raises(pz.PhyszooError, match="give step"):
        pz.read_fields(tmp_path / "x.npy", system)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": X[..., 0].T}, r"'a' is shaped \(5, 4, 6, 2\)"),
        ({"t": T[:3]}, "'t' has 1 run"),
        ({"u": U * 1j}, "complex"),
        ({"a": np.array([None])}, "no plain arrays"),
    ],
)
def test_a_faulty_array_is_named(tmp_path, change, message):
    with pytest.raises(pz.PhyszooError, match=message):
        pz.read_fields(write(tmp_path / "x.npz", ARRAYS | change), SYSTEM)


@given(st.sampled_from([".npz", ".h5"]), st.floats(0, 1), st.binary(max_size=4))
def test_a_cut_file_is_refused(tmp_path_factory, suffix, share, tail):
    path = write(tmp_path_factory.getbasetemp() / f"cut{suffix}", ARRAYS)
    path.write_bytes(path.read_bytes()[: int(0.9 * share * path.stat().st_size)] + tail)
    with pytest.raises(pz.PhyszooError, match="cut"):
        pz.read_fields(path, SYSTEM)


@pytest.mark.parametrize("suffix", [".vtu", ".obj"])
def test_a_flat_mesh_becomes_a_graph(tmp_path, suffix):
    points = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]], float)
    meshio.Mesh(points, {"triangle": [[0, 1, 2], [0, 2, 3]]}).write(tmp_path / f"plate{suffix}")
    edges = [[0, 1], [0, 2], [0, 3], [1, 2], [2, 3]]
    assert pz.read_mesh(tmp_path / f"plate{suffix}") == pz.Graph(edges, points[:, :2])


@given(st.sampled_from([".vtu", ".obj", ".msh", ".xyz"]), st.text("vf 012.-\n$<>", max_size=40))
def test_any_mesh_file_is_read_or_refused(tmp_path_factory, suffix, text):
    path = tmp_path_factory.getbasetemp() / f"mesh{suffix}"
    path.write_text(text)
    with contextlib.suppress(pz.PhyszooError):
        assert len(pz.read_mesh(path).edges)
