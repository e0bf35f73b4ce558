import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rigs import PENDULUM
from scipy.io import savemat

import physzoo as pz

ROWS = [[0.0, 0.5, -1.25, 2.0], [0.02, 0.75, 1.5, 2.5], [0.05, 1.125, 1e-3, -3.0]]
FRAME = pd.DataFrame(ROWS, columns=["t", "q", "w", "u"])
CLEAN = FRAME.to_csv(index=False)
HEADER, *LINES = CLEAN.splitlines()


def with_times(title, times):
    rest = (line.split(",", 1)[1] for line in LINES)
    return "\n".join([f"{title},q,w,u", *(f"{t},{cells}" for t, cells in zip(times, rest))])


FORMS = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "title": "Swing of q and w, rig 2\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "comments": CLEAN.replace("\n0.05", "\n# paused\n0.05") + "# end of log\n",
    "letter case": CLEAN.replace(HEADER, "T, Q, W, U"),
    "units in titles": CLEAN.replace(HEADER, "Time [s],q (rad),w [rad/s],u [N m]"),
    "a row of units": "\n".join([HEADER, "s,rad,rad/s,Nm", *LINES]),
    "other order, extra columns": FRAME.assign(note="a, b")[["note", *"uwqt"]].to_csv(),
    "milliseconds": with_times("t [ms]", [0, 20, 50]),
    "a unit spelled out": with_times("Time (msec)", [0, 20, 50]),
    "a unit at the end": with_times("time_us", [0, 20_000, 50_000]),
    "epoch seconds": with_times("t", ["1700000000.00", "1700000000.02", "1700000000.05"]),
    "epoch nanoseconds": with_times("t", [17 * 10**17 + n * 10**7 for n in (0, 2, 5)]),
    "units between spaces": CLEAN.replace(",", " ").replace("t q w u", "t (s) q [rad] w u [N m]"),
    "a row of units between spaces": "\n".join([HEADER, "[s],[rad],[rad/s],[N m]", *LINES]).replace(
        ",", " "
    ),
    "other titles with spaces": FRAME.assign(i=9)[[*"itqwu"]]
    .to_csv(sep=" ", index=False)
    .replace("i t q w u", "Motor current  t  q  w  u"),
    "a comment under the header": CLEAN.replace(HEADER, HEADER + "\n# started"),
    "a last line cut short": CLEAN + "0.07,1.2",
    "a last line cut short and ended": CLEAN + "0.07,1.2\n",
    "a last line cut after a comma": CLEAN + "0.07,1.25,2.5,",
    "a last line cut after a sign": CLEAN + "0.07,1.25,2.5,-",
    "a last line cut in quotes": CLEAN + '"0.07","1.25","2.5","3',
    "a last line cut by a loss of power": CLEAN + "0.07,1" + "\0" * 50,
    "an input that starts late": CLEAN.replace(HEADER, HEADER + "\n-2,1,1,\n-1,1,1,"),
    "ISO": with_times("timestamp", [f"2024-01-31T12:00:00.0{n}Z" for n in (0, 2, 5)]),
}


def read(folder, text, system=PENDULUM, **settings):
    path = folder / "log.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return pz.read_logs(path, system, **settings)


def assert_clean(run):
    np.testing.assert_allclose(np.c_[run.t, run.x], np.array(ROWS)[:, :3], rtol=0, atol=1e-12)
    assert run.u[:2, 0].tolist() == [2.0, 2.5]


@pytest.mark.filterwarnings("ignore:.*left out")
@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms_give_one_result(tmp_path, form):
    (run,) = read(tmp_path, FORMS[form])
    assert_clean(run)


@pytest.mark.parametrize(
    ("q", "w", "speed"),
    [
        ("q [°]", "w (deg/s)", 180 / np.pi),
        ("q_deg", "w_deg_s", 180 / np.pi),
        ("q/deg", "rpm", 30 / np.pi),
    ],
)
def test_degrees_become_radians(q, w, speed):
    frame = (FRAME * [1, 180 / np.pi, speed, 1]).set_axis(["t", q, w, "u"], axis=1)
    with pytest.warns(UserWarning, match="converted to radians"):
        assert_clean(pz.read_logs(frame, PENDULUM, columns={"q": q, "w": w})[0])


@pytest.mark.parametrize("angle", [pz.Angle("q_deg"), pz.Angle("q", unit="deg")])
def test_an_angle_cannot_be_declared_in_degrees(angle):
    with pytest.raises(pz.PhyszooError, match="held in radians"):
        pz.read_logs(FRAME.rename(columns={"q": angle.name}), pz.System([angle]))


def test_many_logs_give_one_notice():
    with pytest.warns(UserWarning, match="and 2 more: no column 'w'") as notices:
        pz.read_logs([FRAME.drop(columns="w")] * 3, PENDULUM)
    assert len(notices) == 1


def test_a_pattern_names_files_and_a_channel_may_be_called_run(tmp_path):
    for name in ("a1.csv", "a2.csv", "b.csv"):
        (tmp_path / name).write_text(CLEAN.replace(HEADER, "t,run,w,u"))
    data = pz.read_logs(tmp_path / "a*.csv", pz.System([pz.Scalar("run")]))
    assert (len(data), data.rows) == (2, 6)


def test_other_formats_give_the_same(tmp_path):
    arrays = {name: FRAME[name].to_numpy() for name in FRAME}
    FRAME.to_parquet(tmp_path / "a.parquet")
    np.savez(tmp_path / "b.npz", **arrays)
    np.save(tmp_path / "c.npy", FRAME.to_records(index=False))
    savemat(tmp_path / "d.mat", {"log": arrays})
    runs = pz.read_logs([tmp_path, FRAME, FRAME.set_index("t"), arrays], PENDULUM)
    assert len(runs) == 7
    for run in runs:
        assert_clean(run)


def test_a_run_column_gives_ragged_runs(tmp_path):
    both = pd.concat([FRAME.assign(Run="a"), FRAME[:2].assign(Run="b")])
    data = read(tmp_path, both.to_csv(index=False))
    assert [len(t) for t in data.t] == [3, 2] and data.labels[1].endswith("run b")


def test_empty_cells_are_unmeasured_and_inputs_are_held(tmp_path):
    (run,) = read(tmp_path, "t,q,w,u\n0,1,,2\n1,NaN,3,\n2,1,1,5\n")
    assert np.isnan(run.x).tolist() == [[False, True], [True, False], [False, False]]
    assert run.u[:2, 0].tolist() == [2, 2]


@pytest.mark.parametrize("separator", [" ", ",", "\t"])
def test_a_title_may_hold_spaces(tmp_path, separator):
    text = CLEAN.replace("q", "Arm angle (rad)").replace("u", "Motor torque")
    columns = {"q": "Arm angle", "u": "Motor torque"}
    assert_clean(read(tmp_path, text.replace(",", separator), columns=columns)[0])


@pytest.mark.filterwarnings("ignore:.*cut short")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("form", ["{:.3f}", "{:.4e}", "{:.0f}", "{!r}"])
@pytest.mark.parametrize("rows", [20, 9000])
def test_a_log_that_is_cut_anywhere_gives_no_false_value(tmp_path, form, rows, encoding):
    cells = [form.format(value) for value in (500 + 99 * np.sin(np.arange(rows) + 1)).tolist()]
    text = "t,y\n" + "".join(f"{row},{cell}\n" for row, cell in enumerate(cells))
    # The last digits of a number that is written in full cannot be missed, and do not matter.
    for cut in range(1, len(cells[-1]) + 5):
        log = text[:-cut].encode(encoding)
        y = read(tmp_path, log, pz.System([pz.Scalar("y")]), encoding=encoding).x[0][:, 0]
        assert len(y) >= rows - (cut > 1)
        np.testing.assert_allclose(y, np.array(cells[: len(y)], float), rtol=1e-10)


@pytest.mark.parametrize(
    "text",
    [
        "y\nNaN\n1\n\n\n4\n",
        'y\n""\n1\n""\nNaN\n4\n',
        "y,i\n,\n1,0\n,\n\n,\n4,0\n,\n\n",
        "y,i\nNaN,0\n1,0\n,0\n,0\n4,0\n",
        "y\n\nNaN\n\n1\n\nNaN\n\nNaN\n\n4\n\n",
    ],
)
def test_a_row_with_nothing_measured_takes_its_step(tmp_path, text):
    t, x, _ = read(tmp_path, text, pz.System([pz.Scalar("y")]), step=2)[0]
    assert t.tolist() == [0, 2, 4, 6, 8]
    np.testing.assert_array_equal(x[:, 0], [np.nan, 1, np.nan, np.nan, 4])


def test_each_run_starts_when_all_its_inputs_have():
    nan, system = np.nan, pz.System([pz.Scalar("y")], [pz.Input("a"), pz.Input("b")])
    log = {"y": [0, 1, 2, 3, 4, 5], "a": [7, nan, nan, nan, 8, 8], "b": [nan, 9, nan, 6, 6, 6]}
    with pytest.warns(UserWarning, match="starts late"):
        data = pz.read_logs(log | {"run": [0, 0, 0, 1, 1, 1]}, system, step=1)
    assert [x[:, 0].tolist() for x in data.x] == [[1, 2], [4, 5]]
    assert [u[0].tolist() for u in data.u] == [[7, 9], [8, 6]]


def test_a_velocity_need_not_be_logged(tmp_path):
    with pytest.warns(UserWarning, match="no column 'w'"):
        data = read(tmp_path, FRAME.drop(columns="w").to_csv(index=False))
    assert data.measured.tolist() == [True, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_times("t", [0, 1, 1]), r"log.csv, row 4, column 't': the time 1 is repeated"),
        (with_times("t", [0, 2, 1]), r"log.csv, row 4, column 't': time goes backward"),
        ("Rig\n" + CLEAN.replace("0.75", "fault"), r"log.csv, row 4, column 'q': 'fault' is not a"),
        (CLEAN.replace(HEADER, "t,q1,w,u"), r"log.csv has no column 'q'.*Did you mean 'q1'"),
        pytest.param(CLEAN.replace(HEADER, HEADER + ",a" * 50_000), "fewer columns", id="wide"),
        (CLEAN.replace(HEADER, "t,q,w [deg],u"), r"'w' is held in 'rad/s'.*states 'deg'"),
        (CLEAN.replace(HEADER, "t,q [°],w,u").encode("cp1252"), "another encoding"),
        (CLEAN.replace(HEADER, "t [µs],q,w,u").encode("cp1252"), "another encoding"),
        (CLEAN.replace(HEADER, "t,q,q,u"), "both called 'q'"),
        (CLEAN.replace("0.75", "inf"), "row 3, column 'q': the value is infinite"),
        (CLEAN.replace("0.75", "0,75"), "row 3: it has more cells"),
        ("Motor current t q w u\n9 0 1 2 3\n9 1 1 2 3\n", "6 titles stand over rows of 5"),
        ("t q w u\n0 1 2 3\n1 2 3\n2 1 2 3\n", "row 3: it has fewer cells"),
        ("t,q,w,u\n0,1,2,\n1,1,2,\n", "column 'u': this input has no value"),
        (HEADER, "no rows"),
        ("", "empty"),
    ],
)
def test_faults_are_named(tmp_path, text, message):
    with pytest.raises(pz.PhyszooError, match=message):
        read(tmp_path, text)


@pytest.mark.filterwarnings("ignore")
@given(st.integers(0, len(CLEAN)), st.text('",;\t\n\r -.e:/19q\0é', max_size=8), st.integers(0, 9))
def test_damaged_text_is_read_or_refused(tmp_path_factory, place, inserted, removed):
    try:
        data = read(
            tmp_path_factory.getbasetemp(), CLEAN[:place] + inserted + CLEAN[place + removed :]
        )
    except pz.PhyszooError as error:
        assert "log.csv" in str(error)
    else:
        assert (data.intervals > 0).all()


@given(st.sampled_from(["csv", "npz", "npy", "mat", "parquet"]), st.binary(max_size=300))
def test_random_bytes_are_refused(tmp_path_factory, suffix, content):
    path = tmp_path_factory.getbasetemp() / f"noise.{suffix}"
    path.write_bytes(content)
    with pytest.raises(pz.PhyszooError, match="noise"):
        pz.read_logs(path, PENDULUM)
