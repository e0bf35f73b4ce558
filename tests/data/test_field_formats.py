"""NetCDF, MATLAB, the layouts of PDEBench and The Well, series of meshes, and streaming."""

import contextlib

import h5py
import meshio
import numpy as np
import pytest
import scipy.io
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st

import physzoo as pz
from physzoo.data.simulated_fields import burgers

GRID = pz.Grid((4, 5), (4.0, 5.0))
X, T = np.random.default_rng(0).normal(size=(3, 6, 4, 5, 2)), np.arange(6) / 4


def system(*names, domain=GRID, **kind):
    return pz.System([pz.Scalar(name, **kind) for name in names], domain=domain)


def hdf5(path, arrays, **options):
    with h5py.File(path, "w", **options) as file:
        file.update(arrays)
    return path


def weather():
    dims, days = ("member", "time", "lat", "lon"), np.arange("2020-01", "2020-01-07", dtype="M8[D]")
    fields = {"a": (dims, X[..., 0], {"units": "km"}), "b": (dims, X[..., 1], {"units": "m"})}
    return xarray.Dataset(fields, {"time": days.astype("M8[ns]")})


@settings(max_examples=8)
@given(
    st.permutations(["member", "time", "lat", "lon"]),
    st.sampled_from(["", "NETCDF4", "NETCDF3_64BIT"]),
)
def test_netcdf_is_read_by_the_names_of_its_axes(tmp_path_factory, order, format):
    source = weather().transpose(*order).expand_dims("level", 1)
    if format:
        source.to_netcdf(path := tmp_path_factory.mktemp("nc") / "a.nc", format=format)
    with pytest.warns(UserWarning, match="km"):
        data = pz.read_fields(path if format else source, system("a", "b", unit="m"))
    assert np.allclose(data.x, X * [1000, 1]) and np.allclose(data.intervals, 86_400)


def test_packed_values_fill_values_and_other_calendars(tmp_path):
    x = X[0, ..., 0].copy()
    x[:, 0, 0] = np.nan
    time = ("time", np.arange(6.0), {"units": "hours since 1850-01-01", "calendar": "360_day"})
    packed = {"a": {"dtype": "int16", "scale_factor": 1e-3, "_FillValue": -32767}}
    xarray.Dataset({"a": (("time", "j", "i"), x)}, {"time": time}).to_netcdf(
        tmp_path / "a.nc", encoding=packed
    )
    run = pz.read_fields(tmp_path / "a.nc", system("a"))[0]
    assert np.allclose(run.x[..., 0], x, atol=1e-3, equal_nan=True) and run.t[1] == 3600


@pytest.mark.parametrize("version", ["5", "7.3"])
def test_matlab_axes_are_told_by_their_lengths(tmp_path, version):
    arrays, path = {"U": np.moveaxis(X[0, ..., 0], 0, -1), "t": T[:, None]}, tmp_path / "a.mat"
    if version == "5":
        scipy.io.savemat(path, arrays | {"U": arrays["U"] + 1e-12j})
    else:
        hdf5(path, {name: values.T for name, values in arrays.items()}, userblock_size=512)
        with path.open("r+b") as file:
            file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    run = pz.read_fields(path, system("u"))[0]
    assert np.array_equal(run.x[..., 0], X[0, ..., 0]) and np.array_equal(run.t, T)


def test_ambiguous_axes_must_be_named(tmp_path):
    square, line = X[0, :5, 0, :, 0], system("u", domain=pz.Grid(5, 1))
    scipy.io.savemat(path := tmp_path / "a.mat", {"u": square.T, "t": T[:5]})
    with pytest.raises(pz.PhyszooError, match=r"could be time.*axes='xt'"):
        pz.read_fields(path, line)
    with pytest.raises(pz.PhyszooError, match="a letter for each axis"):
        pz.read_fields(path, line, axes="txy")
    assert np.array_equal(pz.read_fields(path, line, axes="xt").x[0][..., 0], square)


@pytest.mark.parametrize(
    ("arrays", "names", "columns"),
    [
        ({"tensor": X[..., 0], "t-coordinate": np.arange(7) / 4}, "a", None),
        ({"Vx": X[..., 0], "density": X[..., 1], "t-coordinate": T}, ["Vx", "density"], None),
        (
            {f"000{i}/{n}": v for i in range(3) for n, v in (("data", X[i]), ("grid/t", T))},
            "ab",
            None,
        ),
        ({"t1_fields/velocity": X, "dimensions/time": T}, ["velocity_x", "velocity_y"], None),
        ({"t0_fields/a": X[..., 0], "t1_fields/v": X, "dimensions/time": T}, "ab", {"b": "v[1]"}),
    ],
)
def test_the_layouts_of_pdebench_and_the_well(tmp_path, arrays, names, columns):
    data = pz.read_fields(hdf5(tmp_path / "a.hdf5", arrays), system(*names), columns=columns)
    assert np.array_equal(data.x, X[..., : len(names)]) and np.array_equal(data.t, [T] * 3)


def test_a_grid_that_is_not_the_files_is_named():
    arrays = {"a": X[..., 0], "t": T, "x": np.arange(4) * 3.0}
    with pytest.warns(UserWarning, match="x has steps of 3"):
        pz.read_fields(arrays, system("a"))
    with pytest.raises(pz.PhyszooError, match="x has steps of 1 to 4"):
        pz.read_fields(arrays | {"x": 2.0 ** np.arange(4)}, system("a"))
    with pytest.raises(pz.PhyszooError, match=r"not \(rows, 4, 8\)"):
        pz.read_fields(arrays, system("a", domain=pz.Grid((4, 8), (1, 1))))


@pytest.mark.parametrize("kind", ["xdmf", "vtu"])
def test_a_series_on_a_mesh(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    points, cells = (
        np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0.0]]),
        [("quad", np.array([[0, 1, 2, 3]]))],
    )
    x = np.random.default_rng(0).normal(size=(12, 4, 3))
    rows = [{"v": row, "k": np.arange(4.0)} for row in x]
    if kind == "xdmf":
        with meshio.xdmf.TimeSeriesWriter(first := "a.xdmf") as series:
            series.write_points_cells(points, cells)
            for row, values in enumerate(rows):
                series.write_data(row / 2, values)
    for row, values in enumerate(rows * (kind == "vtu")):
        meshio.Mesh(points, cells, values).write(first := f"step{row}.vtu")
    graph, step = pz.read_mesh(first, ["k"]), 0.5 if kind == "vtu" else None
    [run] = pz.read_fields(".", system("w", domain=graph), columns={"w": "v[2]"}, step=step)
    assert np.allclose(run.x[..., 0], x[..., 2]) and run.t[-1] == 5.5
    assert graph.attributes["k"].tolist() == [0, 1, 2, 3]


@settings(max_examples=20)
@given(st.sampled_from([".nc", ".mat", ".xdmf"]), st.floats(0, 0.95), st.binary(max_size=4))
def test_a_cut_file_is_read_or_refused(tmp_path_factory, suffix, share, tail):
    path = tmp_path_factory.mktemp("cut") / f"a{suffix}"
    if suffix == ".nc":
        weather().to_netcdf(path)
    else:
        scipy.io.savemat(path, {"a": X[..., 0], "t": T}, appendmat=False)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)] + tail)
    with contextlib.suppress(pz.PhyszooError):
        assert len(pz.read_fields(path, system("a"))) == 3


def test_large_data_are_streamed_through_a_fit(tmp_path, monkeypatch):
    whole = burgers(20, rows=40, points=16, viscosity=0.05)
    path = hdf5(tmp_path / "a.h5", {"u": np.stack(whole.x), "t": whole.t[0]})
    with pytest.warns(UserWarning, match="streams the others"):
        data = pz.read_fields(path, whole.system, most_bytes=50_000)
    assert data.rows <= 5 * 33 and np.array_equal(
        data.x[0][1], whole.x[int(data.labels[0].split()[2])][round(data.t[0][1] / 0.02)]
    )
    drawn, read = [], data.read
    monkeypatch.setattr(data, "read", lambda wanted: drawn.extend(found := read(wanted)) or found)
    monkeypatch.setattr("physzoo.models.fields.rollout_loss.REDRAW_EVERY", 10)
    pz.fit("fno", data, path=False, width=4, depth=1, updates=40)
    labels = {label for label, _ in drawn}
    assert len(labels) > 10 and not labels & set(data.labels)
