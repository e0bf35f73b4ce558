import warnings

import numpy as np
import pytest
from scipy.signal import lfilter

import physzoo as pz
from physzoo.cli import main

SISO = pz.System([pz.Scalar("y")], [pz.Input("u")])
POLE, LIMITS = np.exp(-0.1), {"u": (-1, 1)}


def played(u):
    y = lfilter([0, 2 * (1 - POLE)], [1, -POLE], np.ravel(u))
    y += 0.05 * np.random.default_rng(0).standard_normal(len(y))
    data = pz.Trajectories(SISO, [0.1 * np.arange(len(y))], [y], [u])
    with warnings.catch_warnings(action="ignore"):
        return pz.fit(
            "ude", data, known={"y": "a*y + b*u"}, constants={"a": -2, "b": 1}, learned=[]
        )


@pytest.fixture(scope="module")
def model():
    return played(np.random.default_rng(1).uniform(-1, 1, 201))


def test_the_designed_input_narrows_the_intervals(model):
    found = pz.design_experiment(model, 20, limits=LIMITS)
    assert found.u.shape == (201, 1) and np.abs(found.u).max() <= 1 and found.gain > 1.3
    again = played(found.u)
    for name in "ab":
        assert np.ptp(again.intervals[name]) < 0.5 * np.ptp(model.intervals[name])


def test_limits_of_channels_and_the_hold_are_kept(model):
    found = pz.design_experiment(model, 10, limits=LIMITS | {"y": (-0.5, 0.8)}, start=[0], hold=4)
    y = lfilter([0, 2 * (1 - POLE)], [1, -POLE], found.u[:, 0])
    assert -0.5 < y.min() < -0.3 and 0.6 < y.max() < 0.8
    assert not np.ptp(found.u[:100].reshape(-1, 4), axis=1).any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "'u' needs a lower and an upper limit"),
        ({"limits": {"v": (0, 1)}}, "'v'"),
        ({"limits": LIMITS | {"y": (5, 6)}}, "No input was found"),
        ({"limits": LIMITS, "hold": 0}, "hold must be"),
        ({"limits": LIMITS, "dt": 1e-6}, "duration must be"),
    ],
)
def test_what_cannot_be_designed_is_refused(model, settings, message):
    with pytest.raises(pz.PhyszooError, match=message):
        pz.design_experiment(model, 2, **settings)


def test_the_command_writes_a_file_and_overwrites_none(model, tmp_path, capsys):
    model.save(tmp_path / "model")
    words = ["design", str(tmp_path / "model"), "--duration", "3", "--limits", "u=0:2"]
    words += ["--start", "y=1", "--out", str(out := tmp_path / "play.csv")]
    assert main(words) == 0 and out.read_text().startswith("t,u\n0.0,")
    table = np.loadtxt(out, delimiter=",", skiprows=1)
    assert table.shape == (31, 2) and table[:, 1].min() >= 0 and table[:, 1].max() == 2
    assert main(words) == 1 and "exists" in capsys.readouterr().err
