"""Frames are read by label, masks are kept, and complex values are refused."""

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from rigs import PENDULUM
from scipy.io import savemat

import physzoo as pz

T = np.array([0, 0.02, 0.04])
X, U = np.array([[0.1, 0.2], [0.3, 0.4], [0.5, 0.6]]), np.array([[1.0], [2], [2]])
FRAME = pd.DataFrame({"u": U[:, 0], "w": X[:, 1], "note": "a", "q": X[:, 0]})
FORMS = {
    "pandas": FRAME,
    "Arrow": pa.table(FRAME),
    "mapping": FRAME.to_dict("list"),
    "records": FRAME.to_dict("records"),
    "structured": FRAME.to_records(),
    "rows": [row for _, row in FRAME.iterrows()],
    "tuples": list(FRAME.itertuples()),
}


@pytest.mark.parametrize("form", FORMS)
def test_labels_decide_the_order(form):
    run = pz.Trajectories(PENDULUM, [T], [FORMS[form]], [FORMS[form]])[0]
    assert run.x.tolist() == X.tolist() and run.u.tolist() == U.tolist()


def test_numbered_columns_and_a_series_are_arrays():
    run = pz.Trajectories(PENDULUM, [T], [pd.DataFrame(X)], [FRAME.u.rename("torque")])[0]
    assert run.x.tolist() == X.tolist() and run.u.tolist() == U.tolist()


@pytest.mark.parametrize("labels", [["a", "b"], ["q [deg]", "w"], ["q", "q"]])
def test_other_labels_are_refused(labels):
    with pytest.raises(pz.PhyszooError, match="needs one label 'q'"):
        pz.Trajectories(PENDULUM, [T], [pd.DataFrame(X, columns=labels)], [U])


def test_a_prediction_and_its_band_start_from_a_labelled_row():
    model = pz.load("pendulum-sindy")
    row = dict(zip(model.system.names[::-1], [0.0, 1.0]))
    expected = pz.band(model, T, [[1.0, 0.0]], 0 * U)
    for past in (row, pd.Series(row), pd.DataFrame([row])):
        np.testing.assert_array_equal(pz.band(model, T, past, 0 * U), expected)


def test_an_agent_takes_a_labelled_state():
    agent = pz.load_agent("gym-pendulum-lnn")
    names, observation = agent.model.system.names, np.full(agent.reader.size, 0.3)
    state = dict(zip(names[::-1], agent.reader(observation[None])[0, ::-1]))
    expected = agent.act(observation)
    agent.reset()
    assert agent.act(pd.Series(state)) == pytest.approx(expected)


def test_durations_and_dates_become_seconds():
    spans = pd.to_timedelta(T, unit="s")
    dates = pd.Timestamp("2024-01-31") + spans
    for t in (spans, dates, dates.to_numpy(), pd.Series(dates.tz_localize("UTC"))):
        assert pz.Trajectories(PENDULUM, [t], [X], [U]).t[0] == pytest.approx(T)


def test_what_is_masked_is_not_measured():
    x = np.ma.masked_equal([[1, -999], [2, 3], [-999, 4]], -999)
    log = {"t": T, "q": x[:, 0], "w": x[:, 1], "u": U}
    given = pz.Trajectories(PENDULUM, [T, T], [x, list(x)], [U, U])
    for found in (*given.x, *pz.read_logs(log, PENDULUM).x):
        np.testing.assert_array_equal(found, [[1, np.nan], [2, 3], [np.nan, 4]])


@pytest.mark.parametrize("kind", [complex, object])
@pytest.mark.parametrize("name", "tqu")
def test_complex_values_are_refused(name, kind):
    log = {"t": T, "q": T, "w": T, "u": T} | {name: np.array([*(T + 1j)], kind)}
    with pytest.raises(pz.PhyszooError, match="complex"):
        pz.Trajectories(PENDULUM, [log["t"]], [log], [log["u"]])
    with pytest.raises(pz.PhyszooError, match=f"column '{name}'"):
        pz.read_logs(log, PENDULUM)


def test_complex_files_and_fields_are_refused(tmp_path):
    log, grid = {"t": T, "q": T + 1j, "w": T, "u": T}, pz.Grid((8,), (1.0,))
    np.savez(tmp_path / "a.npz", **log)
    savemat(tmp_path / "a.mat", log)
    for path in tmp_path.iterdir():
        with pytest.raises(pz.PhyszooError, match="complex"):
            pz.read_logs(path, PENDULUM)
    waves = np.full((4, 8), 1j)
    with pytest.raises(pz.PhyszooError, match="complex"):
        pz.fit_operator(waves.real, waves, grid)
    with pytest.raises(pz.PhyszooError, match="complex"):
        pz.read_fields({"y": waves}, pz.System([pz.Scalar("y")], domain=grid), step=1)


def test_a_field_is_read_by_name_and_in_its_unit(tmp_path):
    system = pz.System([pz.Scalar("t", unit="K")], domain=pz.Grid((8,), (1.0,)))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["t"], file["time"] = np.zeros((2, 8)), [0, 5]
        file["t"].attrs["units"], file["time"].attrs["units"] = "degC", np.bytes_("ms")
    with pytest.warns(UserWarning, match="converted to K"):
        run = pz.read_fields(tmp_path, system)[0]
    assert run.t.tolist() == [0, 0.005] and (run.x == 273.15).all()
