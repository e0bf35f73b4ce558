import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from declared_plants import JOINT, TIP, runs, swing, tip_alone
from declared_plants import pendulum as damped
from hypothesis import given
from hypothesis import strategies as st
from rigs import PENDULUM, pendulum, simulate

import physzoo as pz
from physzoo.cli import main

NAME = 'θ <script>alert("$x$")</script>'
SYSTEM = f"""
state = [{{kind = "angle", name = '{NAME}'}}, {{kind = "velocity", name = "w", of = '{NAME}'}}]
inputs = [{{name = "u"}}]
logs = {{time = "Zeit", run = "trial", columns = {{u = "torque"}}}}
options = {{width = 0}}
"""


def command(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(word) for word in words])
    return status, out.getvalue(), err.getvalue()


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rig")
    runs = simulate(PENDULUM, pendulum, 5, 120, noise=0.005)
    frames = [
        pd.DataFrame({"Zeit": t, NAME: x[:, 0], "w": x[:, 1], "torque": u[:, 0], "trial": index})
        for index, (t, x, u) in enumerate(runs)
    ]
    pd.concat(frames).to_csv(folder / "log.csv", index=False)
    frames[0].loc[10:, [NAME, "w"]] = np.nan
    frames[0].to_csv(folder / "plan.csv", index=False)
    (folder / "rig.toml").write_text(SYSTEM, encoding="utf-8")
    words = "--system", folder / "rig.toml", "--out", folder / "model", "--json"
    status, out, _ = command("fit", folder / "log.csv", *words)
    assert status == 0 and json.loads(out)["family"] == "lnn"
    return folder


def test_evaluate_reads_logs_as_the_fit_did(rig):
    scores = json.loads(command("evaluate", rig / "model", rig / "log.csv", "--json")[1])
    assert scores["rmse"][NAME] < 0.01 < scores["persistence"][NAME]
    assert "Name the logs" in command("evaluate", rig / "model")[2]


def test_predict_runs_on_from_the_last_measured_row(rig):
    table = pd.read_csv(io.StringIO(command("predict", rig / "model", rig / "plan.csv")[1]))
    logged = pd.read_csv(rig / "log.csv")[:120]
    assert (table[NAME][:10] == logged[NAME][:10]).all()
    assert 0 < (table[NAME] - logged[NAME]).abs().max() < 0.05
    assert (table["w_low"] < table["w_high"]).tolist() == [False] * 10 + [True] * 110
    longer = command("predict", rig / "model", rig / "plan.csv", "--ahead", 1, "--json")[1]
    assert len(json.loads(longer)["t"]) == 170


def test_compare_takes_the_system_from_flags(rig):
    channels = "--angle", "q", "--velocity", "w:q", "--input", "u"
    reading = "--time", "Zeit", "--run", "trial", "--column", "u=torque", "--column", f"q={NAME}"
    known = "--models", "ude", "--known", "w=-9.81*sin(q) - 0.2*w + u", "--set", "learned=[]"
    lines = command("compare", rig / "log.csv", *channels, *reading, *known)[1].splitlines()
    assert [line.split()[0] for line in lines[1:4]] == ["ude", "linear", "persistence"]


def test_a_piped_fit_shows_progress_and_the_warnings_that_are_no_notes(rig, tmp_path):
    mjcf = """<mujoco><worldbody><geom type="box" size="1 1 1" pos="0 0 -3"/><body>
    <joint axis="0 1 0"/><geom size="0.1" pos="0 0 -1"/></body></worldbody></mujoco>"""
    system = tmp_path / "rig.toml"
    system.write_text(SYSTEM.replace("options = {width = 0}", ""), encoding="utf-8")
    words = "--system", system, "--out", tmp_path / "model", "--model", "diffsim", "--no-report"
    status, _, err = command("fit", rig / "log.csv", *words, "--set", f"mjcf={mjcf}")
    assert status == 0 and "physzoo: diffsim leaves out" in err and "fitting" in err


def test_nothing_is_overwritten_unasked(rig):
    words = "fit", rig / "log.csv", "--system", rig / "rig.toml", "--out", rig / "model"
    assert "already exists" in command(*words)[2]
    words = "predict", rig / "model", rig / "plan.csv", "--out", rig / "log.csv"
    assert command(*words)[0] == 1 and len(pd.read_csv(rig / "log.csv")) == 600


@given(st.integers(0, len(SYSTEM)), st.text("[]{}=,'\"\n1a.", max_size=4), st.integers(0, 20))
def test_a_damaged_system_file_is_refused_in_words(rig, place, inserted, removed):
    path = rig / "damaged.toml"
    path.write_text(SYSTEM[:place] + inserted + SYSTEM[place + removed :], encoding="utf-8")
    status, _, err = command("fit", rig / "absent.csv", "--system", path, "--out", rig / "none")
    assert status == 1 and err.startswith("physzoo: ")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.texts.append(data)


def assert_whole(page):
    assert "script" not in page.tags and page.tags.count("svg") == 9
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert page.texts.count(NAME) >= 5 and {"Energy", "90% band", "persistence"} <= set(page.texts)


def test_the_report_stands_alone_and_keeps_names_as_text(rig):
    assert_whole(Page((rig / "model/report.html").read_text(encoding="utf-8")))
    with pytest.raises(pz.PhyszooError, match="already exists"):
        pz.report(pz.load(rig / "model"), None, rig / "model/report.html")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_the_report(rig, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += f" disable-component-update disable-sync dump-dom user-data-dir={tmp_path}"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    words = ["chromium", *(f"--{flag}" for flag in flags.split())]
    shown = subprocess.run(
        [*words, (rig / "model/report.html").as_uri()], capture_output=True, timeout=120
    )
    assert_whole(Page(shown.stdout.decode()))


def test_outputs_and_a_delay_are_declared_by_flags(tmp_path):
    system = pz.System(JOINT, [pz.Input("tau", delay=0.04)], outputs=TIP.outputs)
    t, x, u = runs(system, damped, swing, np.random.default_rng(0), 1, 300, tip_alone)[0]
    log, out = tmp_path / "tip.csv", tmp_path / "arm"
    np.savetxt(log, np.c_[t, x[:, 2:], u], delimiter=",", header="t,across,up,tau", comments="")
    flags = "--angle q --velocity w:q --input tau --delay tau=0.04 --output across,up --model ude"
    flags += " --known w=-g*sin(q)-0.2*w+1.5*tau --known across=l*sin(q) --known up=-l*cos(q)"
    flags += ' --set constants={"g":5,"l":1} --set learned=[] --quiet'
    assert not main(["fit", str(log), *flags.split(), "--out", str(out)])
    assert pz.load(out).constants == pytest.approx({"g": 9.81, "l": 0.7}, rel=1e-3)
    assert not main(["predict", str(out), str(log), "--out", str(tmp_path / "ahead.csv")])
    assert not main(["export", str(out), "--estimator", "--out", str(tmp_path / "c")])
    assert "physzoo_estimate(" in (tmp_path / "c" / "model.h").read_text()


def test_the_command_takes_inputs_that_vary_between_rows(rig, tmp_path):
    words = "--system", rig / "rig.toml", "--out", tmp_path, "--model", "lnn", "--no-report"
    assert command("fit", rig / "log.csv", *words, "--smooth-inputs")[0] == 0
    assert pz.load(tmp_path).facts["lead"] == 0.5


def test_predict_as_a_process_prints_all_rows_and_gives_its_status(tmp_path, capsys):
    (log := tmp_path / "log.csv").write_text("t,q,torque\n0,0.1,0\n0.02,0.1,1\n0.04,0.11,1\n")
    words = ["predict", "driven-pendulum-ude", str(log), "--ahead", "2"]
    assert main(words) == 0
    for more, status, text in (([], 0, capsys.readouterr().out), (["--past", "9"], 1, "")):
        command = [sys.executable, "-m", "physzoo", *words, *more]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (status, text)


def test_a_saved_model_and_its_report_do_not_tell_where_the_logs_lay(rig):
    for name in ("config.json", "report.html"):
        text = (rig / "model" / name).read_text(encoding="utf-8")
        assert "log.csv" in text and rig.name not in text
