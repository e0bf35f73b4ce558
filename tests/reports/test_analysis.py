import re
import warnings

import numpy as np
from scipy.signal import lfilter

import physzoo as pz


def rows_of(known, constants, path):
    random = np.random.default_rng(0)
    u, v = random.standard_normal((2, 600))
    y = lfilter([0, 1 - np.exp(-0.2)], [1, -np.exp(-0.2)], u + 0.5 * v)
    system = pz.System([pz.Scalar("y")], [pz.Input("u"), pz.Input("<v>")])
    y += 0.01 * random.standard_normal(600)
    data = pz.Trajectories(system, [0.1 * np.arange(600)], [y], [np.c_[u, v]])
    with warnings.catch_warnings(action="ignore"):
        model = pz.fit("ude", data, known={"y": known}, constants=constants, learned=[])
    pz.report(model, data, path)
    page = path.read_text()
    assert "Frequency response" in page and "<v>" not in page
    return [re.findall("<td>(.*?)</td>", row) for row in re.findall("<tr>.*?</tr>", page)]


def test_a_right_model_shows_white_errors_its_pole_and_what_is_determined(tmp_path):
    rows = rows_of("-a*y + b*c*(2*u + `<v>`)", {"a": 1, "b": 1, "c": 1}, tmp_path / "page.html")
    assert ["y", "yes", "no input"] in rows and ["-2", "1"] in [row[::2] for row in rows]
    assert {row[0]: row[3] for row in rows if row[:1] in (["a"], ["b"])} == {"a": "yes", "b": "no"}


def test_an_input_that_the_model_lacks_is_named(tmp_path):
    rows = rows_of("-a*y + b*u", {"a": 1, "b": 1}, tmp_path / "page.html")
    assert any(row[:1] == ["y"] and row[-1] == "&lt;v&gt;" for row in rows)
