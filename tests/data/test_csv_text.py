import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import physzoo as pz
from physzoo.cli import main
from physzoo.data.csv_text import csv_text, unescaped
from physzoo.rl.run_folder import RunFolder


@given(st.text("=+-@' \t\r\n,\"a1", min_size=1, max_size=6))
def test_text_is_no_formula_and_comes_back(text):
    titles, row = csv.reader(io.StringIO(csv_text([text, "n"], [[text, -1.5]]), newline=""))
    assert not row[0].lstrip().startswith(tuple("=+-@"))
    assert [unescaped(titles[0]), unescaped(row[0]), row[1]] == [text, text, "-1.5"]


def test_metrics_stay_text(tmp_path):
    RunFolder(tmp_path).write_metrics([{"steps": 1}, {"steps": 2, "=a": -3.0}])
    assert (tmp_path / "metrics.csv").read_text() == "steps,'=a\n1,\n2,-3.0\n"


@pytest.mark.parametrize("name", ["=1+1", "-y"])
def test_a_prediction_stays_text_and_is_read_back(tmp_path, name):
    system, t = pz.System([pz.Scalar(name)]), np.arange(100) / 20
    log, out, folder = (str(tmp_path / part) for part in ("log.csv", "out.csv", "model"))
    (tmp_path / "log.csv").write_text(csv_text(["t", name], zip(t, np.exp(-t))))
    pz.fit("sindy", pz.read_logs(log, system)).save(folder)
    assert main(["predict", folder, log, "--out", out]) == 0
    assert (tmp_path / "out.csv").read_text().startswith(f"t,'{name},'{name}_low")
    assert pz.read_logs(out, system).x[0][:, 0] == pytest.approx(np.exp(-t), abs=0.01)
