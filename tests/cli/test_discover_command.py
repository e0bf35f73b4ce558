import json

import numpy as np
import pytest

import physzoo as pz
from physzoo.cli import main


@pytest.fixture
def log(tmp_path):
    t = np.linspace(0, 8, 200)
    rows = np.c_[t, 2 + 6 * np.exp(-0.5 * t)]
    np.savetxt(
        tmp_path / "log.csv",
        rows,
        delimiter=",",
        header="t,niveau é",
        comments="",
        encoding="utf-8",
    )
    return ["discover", str(tmp_path / "log.csv"), "--scalar", "niveau é"]


def test_prints_saves_and_plots_and_never_overwrites(log, tmp_path, capsys):
    arguments = [*log, "--out", str(tmp_path / "model"), "--plot", str(tmp_path / "front.png")]
    assert main(arguments) == 0
    assert "0.5*`niveau é`" in capsys.readouterr().out
    assert pz.load(tmp_path / "model").verdict == "found"
    assert (tmp_path / "front.png").read_bytes().startswith(b"\x89PNG")
    assert main(arguments) == 1 and "already exists" in capsys.readouterr().err


def test_json_holds_the_terms_that_are_not_known(log, capsys):
    assert main([*log, "--json", "--known", "niveau é=1"]) == 0
    (term,) = json.loads(capsys.readouterr().out)["terms"]
    assert term["value"] == pytest.approx(-0.5)


def test_a_bad_term_is_named(log, capsys):
    assert main([*log, "--add", "level**2"]) == 1
    assert "'level'" in capsys.readouterr().err


def test_saved_equations_remember_their_clock_and_notice_another(log, tmp_path, capsys):
    model, other = str(tmp_path / "model"), tmp_path / "other.csv"
    assert main([*log, "--time-unit", "min", "--out", model]) == 0
    capsys.readouterr()
    assert main(["evaluate", model, log[1], "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rmse"]["niveau é"] < 1e-3
    # Another time column does not inherit the unit of the first.
    other.write_text("clock,niveau é\n0,8\n0.002,8\n0.004,8\n", encoding="utf-8")
    assert main(["predict", model, str(other), "--time", "clock", "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["t"][-1] == 0.004 and "--time-unit" in printed.err
