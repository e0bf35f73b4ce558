"""Which column is the clock, and dates from a spreadsheet."""

import numpy as np
import pytest

import physzoo as pz

LEVEL, HEATER = pz.System([pz.Scalar("y")]), pz.System([pz.Scalar("T"), pz.Scalar("y")])
TIME, WARM, Y = [0, 10, 20], [20, 21, 23], [5, 6, 7]


@pytest.mark.parametrize("system", [LEVEL, HEATER])
@pytest.mark.parametrize("clock", ["t", "t [s]", "Time", "timestamp"])
@pytest.mark.parametrize("title", ["T", "T [°C]", "T (K)"])
def test_a_temperature_is_not_the_clock(system, clock, title):
    run = pz.read_logs({title: WARM, clock: TIME, "y": Y}, system)[0]
    assert run.t.tolist() == TIME and run.x[:, 0].tolist() == (WARM if system is HEATER else Y)


@pytest.mark.parametrize(
    ("log", "system", "settings"),
    [
        ({"T": WARM, "y": Y}, HEATER, {}),
        ({"T": WARM, "y": Y}, HEATER, {"unmeasured": ["T"]}),
        ({"T [K]": WARM, "y": Y}, LEVEL, {}),
        ({"y": Y, "T": WARM}, LEVEL, {}),
        ({"Time": Y}, LEVEL, {"columns": {"y": "time"}}),
    ],
)
def test_a_log_with_no_clock_is_refused(log, system, settings):
    with pytest.raises(pz.PhyszooError, match="Name the time column"):
        pz.read_logs(log, system, **settings)


def test_the_clock_is_not_a_temperature():
    with pytest.raises(pz.PhyszooError, match="no column 'T'"):
        pz.read_logs({"t": TIME, "y": Y}, HEATER, step=1)
    run = pz.read_logs({"time": TIME, "t [°c]": WARM, "y": Y}, HEATER)[0]
    assert run.t.tolist() == TIME and run.x[:, 0].tolist() == WARM


def test_two_clocks_must_agree():
    log = {"t": TIME, "y": Y, "timestamp": 1.7e9 + np.array([0, 10.1, 20.1])}
    assert pz.read_logs(log, LEVEL).t[0].tolist() == TIME
    with pytest.raises(pz.PhyszooError, match="'t' and 'time' could both be the clock"):
        pz.read_logs({"t": WARM, "time": TIME, "y": Y}, LEVEL)


def times(ticks, **settings):
    return pz.read_logs({"time": ticks, "y": np.ones(len(ticks))}, LEVEL, **settings).t[0]


@pytest.mark.parametrize(
    ("step", "digits"), [(0.02, 10), (1, 10), (1, 7), (7, 8), (60, 5), (900, 5), (3600, 4)]
)
def test_a_spreadsheets_dates_become_seconds(step, digits):
    t = step * np.r_[0:20, 25:40]
    with pytest.warns(UserWarning, match="spreadsheet's dates"):
        assert times((45_322.37 + t / 86_400).round(digits)) == pytest.approx(t, abs=1e-9)


@pytest.mark.filterwarnings("ignore:.*read as seconds")
@pytest.mark.parametrize("step", [1e-4, 0.001, 0.01, 1 / 30, 1 / 60, 1 / 256, 0.125, 1, 60])
@pytest.mark.parametrize("rows", [3, 100])
def test_seconds_since_midnight_stay_seconds(step, rows):
    t = 45_322 + step * np.arange(rows)
    assert times(t).tolist() == t.tolist()


@pytest.mark.parametrize("digits", [3, 6, 12])
def test_a_jittery_clock_stays_in_seconds(digits):
    t = (45_322 + np.random.default_rng(0).uniform(0.009, 0.012, 50).cumsum()).round(digits)
    assert times(t).tolist() == t.tolist()


def test_whole_days_are_known_by_their_title():
    log = {"Date": [45_322, 45_323, 45_324], "y": Y}
    assert pz.read_logs(log, LEVEL, time="Date").t[0].tolist() == [0, 86_400, 172_800]
    with pytest.warns(UserWarning, match="For dates, give the time unit"):
        times(log["Date"])


def test_dates_rounded_too_far_need_their_unit():
    days = (45_322 + np.arange(50) / 86_400).round(5)
    with pytest.raises(pz.PhyszooError, match="seconds or a spreadsheet's dates"):
        times(days)
    assert times(days, time_unit="days") == pytest.approx(np.arange(50), abs=0.5)
    assert times(45_322 + np.arange(3), time_unit="d").tolist() == [0, 86_400, 172_800]
