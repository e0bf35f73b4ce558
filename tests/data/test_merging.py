"""Logs without a header, and one run in several files."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import physzoo as pz
from physzoo.cli import main

SYSTEM = pz.System([pz.Scalar("a"), pz.Scalar("b")], [pz.Input("u")])


def written(folder, **texts):
    for name, text in texts.items():
        (folder / f"{name}.csv").write_text(text)
    return [folder / f"{name}.csv" for name in texts]


@pytest.mark.parametrize(
    "text",
    [
        "0,1.5,2,7\n0.5,,3,8\n1,2.5,4,9\n",
        "0,1.5,2,7,\n0.5,,3,8,\n1,2.5,4,9,\n",
        "0;1,5;2;7\r\n0,5;;3;8\r\n1;2,5;4;9\r\n",
        "Rig 4\n\n0\t1.5\t2\t7\n0.5\tNaN\t3\t8\n1\t2.5\t4\t9\n",
        "% made by hand\n  0.0e+00  1.5  2  7\n  5.0e-01  nan  3  8\n  1.0e+00  2.5  4  9\n",
        "2024-05-01 10:00:00,1.5,2,7\n2024-05-01 10:00:00.5,,3,8\n2024-05-01 10:00:01,2.5,4,9\n",
    ],
)
def test_a_log_without_a_header_keeps_its_first_row(text, tmp_path):
    path = written(tmp_path, log=text)
    numbered = {"time": 1, "columns": {"a": 2, "b": 3, "u": 4}}
    for names in ({"header": "t,a,b,u"}, numbered):
        t, x, u = pz.read_logs(path, SYSTEM, **names)[0]
        np.testing.assert_equal(
            (t, x, u), ([0, 0.5, 1], [[1.5, 2], [np.nan, 3], [2.5, 4]], [[7], [8], [9]])
        )
    with pytest.raises(pz.PhyszooError, match=r"has no header.*its 4 columns"):
        pz.read_logs(path, SYSTEM)
    with pytest.raises(pz.PhyszooError, match="has 4 columns, and the header names 3"):
        pz.read_logs(path, SYSTEM, header=["t", "a", "b"])


def test_a_first_row_with_a_bad_cell_is_not_taken_for_a_title(tmp_path):
    path = written(tmp_path, log="0,#DIV/0!,2,7\n1,2,3,8\n2,3,4,9\n")
    with pytest.raises(pz.PhyszooError, match="row 1, column 'a'"):
        pz.read_logs(path, SYSTEM, header="t,a,b,u")


def test_a_header_names_the_columns_of_an_array():
    data = pz.read_logs(np.arange(12.0).reshape(4, 3), SYSTEM, header=["u", "b", "a"], step=2)
    np.testing.assert_equal(data[0].rows(0, 2), ([0, 2], [[2, 1], [5, 4]], [[0], [3]]))


def test_rates_and_stretches_line_up_on_one_clock(tmp_path):
    files = written(
        tmp_path,
        second="time_ms,a\n3000,4\n4000,5\n",
        first="t,a\n0,1\n1,2\n2,3\n",
        slow="t;b\n0;10\n2,001;30\n4;50\n",
        commands="t,u\n0,-1\n2.5,1\n",
    )
    (t, x, u), nan = pz.read_logs(files, SYSTEM, merge=True)[0], np.nan
    np.testing.assert_equal(t, [0, 1, 2, 2.5, 3, 4])
    np.testing.assert_equal(x.T, [[1, 2, 3, nan, 4, 5], [10, nan, 30, nan, nan, 50]])
    np.testing.assert_equal(u[:, 0], [-1, -1, -1, 1, 1, 1])
    with pytest.raises(pz.PhyszooError, match="merge"):
        pz.read_logs(files, SYSTEM)


def test_dates_and_epochs_keep_their_offsets():
    dated = {"t": ["2024-01-01 00:00:01", "2024-01-01 00:00:02"], "a": [1, 2], "b": [0, 0]}
    epoch = {"t": 1704067200_000 + np.array([0, 1500, 3000]), "u": [5, 6, 7]}
    t, x, u = pz.read_logs([dated, epoch], SYSTEM, merge=True)[0]
    np.testing.assert_equal((t, u[:, 0]), ([0, 1, 1.5, 2, 3], [5, 5, 6, 6, 7]))
    assert x[1, 0] == 1


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"t": [0, 1, 2], "a": [4, 5, 6]}, "separate runs"),
        ({"t": [0.3, 1.3, 2.3], "a": [4, 5, 6]}, "separate runs"),
        ({"t": [100, 101], "u": [0, 1]}, "ends before"),
        ({"t": [1.7e9, 1.7e9 + 1], "u": [0, 1]}, "one is dated"),
        ({"t": [0, 1], "z": [0, 1]}, "none of the channels"),
    ],
)
def test_files_that_are_no_one_run_are_refused(other, message):
    with pytest.raises(pz.PhyszooError, match=message):
        pz.read_logs([{"t": [0, 1, 2], "a": [1, 2, 3], "b": [1, 2, 3]}, other], SYSTEM, merge=True)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(2, 8), st.booleans(), st.randoms(use_true_random=False))
def test_a_log_cut_into_pieces_comes_back_whole(cut, has_clock, random):
    whole = {name: np.array([random.random() for _ in range(10)]) for name in "abu"}
    clock, step = ({"t": np.arange(10) / 4}, None) if has_clock else ({}, 0.25)
    pieces = [
        {name: (whole | clock)[name][rows] for name in (*names, *clock)}
        for names in ("au", "b")
        for rows in (slice(cut), slice(cut, None))
    ]
    pieces = random.sample(pieces, 4) if has_clock else pieces
    merged = pz.read_logs(pieces, SYSTEM, step=step, merge=True)
    np.testing.assert_equal(list(merged), list(pz.read_logs(whole | clock, SYSTEM, step=step)))


def test_the_command_takes_both(tmp_path, capsys):
    u = np.random.default_rng(0).standard_normal(200)
    y = np.convolve(u, np.r_[0, 0.7 ** np.arange(60)])[:200]
    for name, rows in zip("ab", np.split(np.c_[np.arange(200), u, y], 2)):
        np.savetxt(tmp_path / f"{name}.txt", rows)
    words = ["fit", str(tmp_path / "*.txt"), "--scalar", "y", "--input", "u", "--model", "linear"]
    words += ["--header", "t,u,y", "--merge", "--out", str(tmp_path / "model"), "--seconds", "60"]
    assert main(words) == 0
    assert pz.load(tmp_path / "model").poles[0] == pytest.approx(0.7, abs=1e-3)
    assert "1 run and 200 rows" in (tmp_path / "model" / "report.html").read_text()
