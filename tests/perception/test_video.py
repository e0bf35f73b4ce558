"""Clips as data."""

import json

import numpy as np
import pandas as pd
import pytest
from cameras import pendulum, write_clip
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.integrate import odeint

import physzoo as pz
from physzoo.cli import main
from physzoo.perception import clips

pytest.importorskip("av")
T = np.arange(240) / 30


def test_a_clip_of_a_pendulum_gives_its_equation(tmp_path, capsys):
    q = odeint(lambda x, _: (x[1], -20 * np.sin(x[0]) - 0.3 * x[1]), [1.2, 0], T)[:, 0]
    path = write_clip(tmp_path / "swing.MP4", [pendulum(angle + 0.05, 96) for angle in q])
    main(["discover", str(path), "--json", "--out", str(tmp_path / "found")])
    assert "sin(q)" in json.loads(capsys.readouterr().out)["equations"]["w"]
    linear = pz.linearise(pz.load(tmp_path / "found"), [0, 0]).continuous()
    np.testing.assert_allclose(linear.A[1], [-20, -0.3], rtol=0.03)
    assert abs(linear.drift).max() < 0.1  # though the camera was held askew


def test_a_log_of_inputs_is_lined_up_and_the_report_shows_frames(tmp_path):
    times = np.arange(0, 7.5, 0.1)
    torques = np.random.default_rng(0).uniform(-1, 1, len(times))
    x, fine = [np.zeros(2)], np.arange(0, 8, 1 / 300)
    for now in fine:  # the log begins half a second into the clip
        u = torques[int((now - 0.5) * 10 + 1e-6)] if now >= 0.5 - 1e-9 else 0
        w = x[-1][1] + (30 * u - 20 * np.sin(x[-1][0]) - x[-1][1]) / 300
        x.append(np.array([x[-1][0] + w / 300, w]))
    path = write_clip(tmp_path / "a.avi", [pendulum(row[0], 64) for row in x[:-1:10]], fps=10)
    log = pd.DataFrame({"t": 100 + times, "tau": torques})
    data = pz.read_video(path, log, "tau", fps=30, offset=0.5)
    assert data.system.names == ("q", "w") and data.t[0][0] == pytest.approx(0.5)
    np.testing.assert_allclose(data.u[0][:-1:3, 0], torques, atol=1e-6)
    model = pz.fit("lnn", data)
    assert pz.linearise(model, [0, 0], [0]).continuous().B[1, 0] == pytest.approx(30, rel=0.1)
    pz.report(model, data, tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count("data:image/png") == 3


def test_bad_clips_get_clear_errors(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    still = [(pendulum(0.3) + random.integers(0, 9, (48, 48, 3))).astype(np.uint8) for _ in T[:40]]
    path = write_clip(tmp_path / "still.mp4", still)
    with pytest.raises(pz.PhyszooError, match=r"still\.mp4: Nothing moves"):
        pz.read_video(path)
    with pytest.raises(pz.PhyszooError, match="no such file"):
        pz.read_video(tmp_path / "none.mp4")
    with pytest.raises(pz.PhyszooError, match="gives 3 frames"):
        pz.read_video(write_clip(tmp_path / "short.mp4", still[:3]))
    with pytest.raises(pz.PhyszooError, match="limit of 4096"):
        pz.read_video(write_clip(tmp_path / "wide.mp4", [np.zeros((16, 4112, 3), np.uint8)]))
    with pytest.raises(pz.PhyszooError, match="both a log and the names"):
        pz.read_video(path, inputs="tau")
    with pytest.raises(pz.PhyszooError, match="covers only"):
        pz.read_video(path, pd.DataFrame({"t": [0, 0.1], "tau": [1, 2]}), "tau")
    (playlist := tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile still.mp4\n")
    with pytest.raises(pz.PhyszooError, match="cannot be read as a video"):
        pz.read_video(playlist)
    monkeypatch.setattr(clips, "MOST_BYTES", 30 * 48 * 48 * 3)
    with pytest.raises(pz.PhyszooError, match="limit of 30 frames"):
        pz.read_video(path)
    np.testing.assert_allclose(clips.read_clip(path, (0.29, 1.01))[0], T[9:31])
    with pytest.raises(pz.PhyszooError, match="span must be"):
        pz.read_video(path, span=(2, 1))


def test_a_clip_that_a_phone_marked_as_turned_comes_upright(tmp_path):
    pytest.importorskip("av", "19", reason="older versions cannot write the mark")
    upright = pendulum(0.8)
    path = write_clip(tmp_path / "turned.mov", [np.rot90(upright).copy()] * 20, rotation=-90)
    assert abs(clips.read_clip(path)[1][0] - upright.astype(float)).mean() < 3


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.floats(0, 1), st.binary(max_size=40))
def test_a_damaged_clip_gives_frames_or_an_error(tmp_path, share, noise):
    whole = tmp_path / "whole.avi"
    if not whole.exists():
        write_clip(whole, [pendulum(angle, 32) for angle in T[:30]])
    content = whole.read_bytes()
    cut = int(share * len(content))
    (path := tmp_path / "cut.avi").write_bytes(content[:cut] + noise + content[cut + 99 :])
    try:
        t, frames = clips.read_clip(path)
    except pz.PhyszooError as error:
        assert "cut.avi" in str(error)
    else:
        assert len(t) == len(frames) and (np.diff(t) > 0).all()
