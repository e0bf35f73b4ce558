"""A unit that a file states is converted, or refused by name."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rigs import PENDULUM

import physzoo as pz

pytestmark = pytest.mark.filterwarnings("ignore:.*is converted")
TURN = 2 * np.pi


def frame(*titles):
    """Each column holds 1, 2 and 3."""
    return pd.DataFrame({title: [1, 2, 3] for title in titles})


def first(title, unit, **settings):
    """What the number 1 under this title becomes, as a state and as an input."""
    system = pz.System([pz.Scalar("y", unit=unit)], [pz.Input("u", unit=unit)])
    columns = {"y": f"y{title}", "u": f"u{title}"}
    run = pz.read_logs(frame("t", *columns.values()), system, columns=columns, **settings)[0]
    assert run.x[0, 0] == run.u[0, 0]
    return run.x[0, 0]


@pytest.mark.parametrize(
    ("title", "unit", "value"),
    [
        (" [mm]", "m", 1e-3),
        (" (in mm)", "m", 1e-3),
        (" [in]", "mm", 25.4),
        (" (MM)", "m", 1e-3),
        (" [µm]", "mm", 1e-3),
        (" (mm, filtered)", "m", 1e-3),
        (" (A) [mm]", "m", 1e-3),
        (" [mm] (left)", "m", 1e-3),
        ("_mm", "m", 1e-3),
        ("/mm", "m", 1e-3),
        (" in mm", "m", 1e-3),
        (" [°C]", "K", 274.15),
        (" [℃]", "K", 274.15),
        (" [C]", "K", 274.15),
        (" (deg F)", "°C", -155 / 9),
        (" [F]", "C", -155 / 9),
        (" [K]", "degC", -272.15),
        ("_degC", "K", 274.15),
        (" [°C/min]", "K/s", 1 / 60),
        (" [mC]", "C", 1e-3),
        (" [mN m]", "Nm", 1e-3),
        (" [mNm]", "N*m", 1e-3),
        (" [N-m]", "N·m", 1),
        (" [Ncm]", "N m", 1e-2),
        (" (kN.m)", "Nm", 1e3),
        (" [lb-ft]", "Nm", 1.3558179),
        (" [mV]", "V", 1e-3),
        (" [MW]", "W", 1e6),
        (" [mW]", "W", 1e-3),
        (" (Volts)", "mV", 1e3),
        ("_kpa", "bar", 1e-2),
        (" [g]", "m/s²", 9.80665),
        (" [mg]", "m/s²", 9.80665e-3),
        (" [g]", "kg", 1e-3),
        (" [mm s-2]", "m/s^2", 1e-3),
        (" [m3/h]", "L/min", 1000 / 60),
        (" [kJ/(kg K)]", "J/kg/K", 1e3),
        ("_km_h", "m/s", 1 / 3.6),
        (" [%]", "1", 0.01),
        (" [-]", "%", 100),
        (" [rpm]", "Hz", 1 / 60),
        (" [rad/s]", "Hz", 1 / TURN),
        (" [PWM]", "pwm", 1),
        (" [a.u.]", "", 1),
        (" [mm]", "", 1),
        (" [-]", "m", 1),
        (" (measured)", "m", 1),
        (" (sensor 2)", "m", 1),
        ("[0]", "m", 1),
        ("[lidar].x", "m", 1),
        (" (mm) at the tip", "m", 1e-3),
        ("_rod", "m", 1),
        ("_a", "A", 1),
    ],
)
def test_a_column_arrives_in_the_channels_unit(title, unit, value):
    assert first(title, unit) == pytest.approx(value)


@pytest.mark.parametrize(
    ("title", "unit"),
    [
        (" [kg]", "m"),
        (" [counts]", "m"),
        (" [0.1 mm]", "m"),
        (" (Zoll)", "m"),
        (" [V]", "%"),
        (" [V]", "PWM"),
        (" [%]", "rad"),
        (" [ticks]", "rad"),
        (" (Grad)", "rad"),
        (" [1/min]", "rad/s"),
        (" [MV]", "V"),
        (" [m**9**9**9]", "m"),
        ("_in", "m"),
        ("_c", "K"),
    ],
)
def test_a_unit_that_does_not_fit_is_refused_until_it_is_given(title, unit):
    with pytest.raises(pz.PhyszooError, match=r"Data frame 0: .*column 'y"):
        first(title, unit)
    assert first(title, unit, units={"y": unit, "u": unit}) == 1


@pytest.mark.parametrize(
    ("q", "w", "values"),
    [
        ("rev", "RPM", [TURN, TURN / 60]),
        ("turns", "Hz", [TURN, TURN]),
        ("DEG", "deg s^-1", [TURN / 360] * 2),
        ("º", "°/s", [TURN / 360] * 2),
        ("mrad", "dps", [1e-3, TURN / 360]),
        ("radians", "1/s", [1, 1]),
        ("rads", "rad/sec", [1, 1]),
        ("Degrees", "rev/min", [TURN / 360, TURN / 60]),
    ],
)
def test_angles_become_radians(q, w, values):
    run = pz.read_logs(frame("t", f"q [{q}]", f"w [{w}]", "u"), PENDULUM)[0]
    assert run.x[0] == pytest.approx(values)


@pytest.mark.parametrize(
    ("title", "step"),
    [
        ("t [days]", 86_400),
        ("Time (in ms)", 1e-3),
        ("Time (min.)", 60),
        ("TIME [MS]", 1e-3),
        ("t [µs]", 1e-6),
        ("t (millis)", 1e-3),
        ("t (hrs)", 3600),
        ("Time (ms since boot)", 1e-3),
        ("Time (elapsed)", 1),
        ("Time in minutes", 60),
        ("t_a", 1),
    ],
)
def test_times_become_seconds(title, step):
    run = pz.read_logs(frame(title, *"qwu"), PENDULUM, time=title)[0]
    assert np.diff(run.t) == pytest.approx([step, step])


@pytest.mark.parametrize("unit", ["ticks", "10 ms", "Tage", "m"])
def test_a_clock_in_another_unit_is_refused_until_it_is_given(unit):
    log = frame(f"t [{unit}]", *"qwu")
    with pytest.raises(pz.PhyszooError, match=f"states '{unit}'.*--time-unit"):
        pz.read_logs(log, PENDULUM)
    assert pz.read_logs(log, PENDULUM, time_unit="days").t[0][0] == pytest.approx(86_400)


def slide(length="", speed=""):
    return pz.System([pz.Velocity("v", of="s", unit=speed), pz.Position("s", unit=length)])


@pytest.mark.parametrize(
    ("declared", "values"),
    [(("", ""), [1000, 1]), (("m", ""), [1, 1e-3]), (("", "cm/s"), [100, 0.1])],
)
def test_a_velocity_stays_the_rate_of_its_position(declared, values):
    run = pz.read_logs(frame("t", "s [mm]", "v [m/s]"), slide(*declared))[0]
    assert run.x[0] == pytest.approx(values)


def test_a_declaration_that_contradicts_itself_is_refused():
    with pytest.raises(pz.PhyszooError, match="Declare it in mm/s"):
        pz.read_logs(frame("t", "s [mm]", "v [m/s]"), slide("mm", "m/s"))
    with pytest.raises(pz.PhyszooError, match="name or unit of 's_mm'"):
        pz.read_logs(frame("t", "s_mm"), pz.System([pz.Position("s_mm", unit="m")]))


@pytest.mark.parametrize(("title", "units"), [(" [mm] (cm)", {}), (" [mm]", {"y": "cm"})])
def test_two_units_for_one_column_are_refused(title, units):
    with pytest.raises(pz.PhyszooError, match="both 'mm' and 'cm'"):
        first(title, "m", units=units)


def test_brackets_in_a_channels_name_state_nothing():
    system = pz.System([pz.Scalar("V(out)", unit="V"), pz.Scalar("x[0]", unit="m")])
    assert pz.read_logs(frame("t", "V(out)", "x[0] (mm)"), system).x[0][0].tolist() == [1, 1e-3]


def test_runs_share_the_first_unit_that_is_stated():
    system = pz.System([pz.Scalar("y")])
    data = pz.read_logs([frame("t", f"y [{unit}]") for unit in ("V", "mV", "kV")], system)
    assert [x[0, 0] for x in data.x] == pytest.approx([1, 1e-3, 1e3])
    with pytest.raises(pz.PhyszooError, match=r"Data frame 1: 'y' is held in 'V'"):
        pz.read_logs([frame("t", "y [V]"), frame("t", "y [A]")], system)


@pytest.mark.parametrize("row", ["ms,%,mV", "[ms],[%],[mV]", "# ms,%,mV", "# on\n\nms,(%),mV"])
def test_a_row_of_units_counts(tmp_path, row):
    (tmp_path / "a.csv").write_text(f"t,y,u\n{row}\n0,50,2\n10,60,3\n")
    system = pz.System([pz.Scalar("y", unit="1")], [pz.Input("u", unit="V")])
    t, x, u = pz.read_logs(tmp_path / "a.csv", system)[0]
    assert [t[1], x[0, 0], u[0, 0]] == pytest.approx([0.01, 0.5, 0.002])


@given(st.text("msgCF°%/*^()[]-.019 _e", max_size=12))
def test_any_unit_is_read_or_refused(text):
    try:
        assert np.isfinite(first(f" [{text}]", "m/s"))
    except pz.PhyszooError as error:
        assert "Data frame 0" in str(error)


def test_pint_is_not_loaded_when_units_agree():
    code = """
import sys, physzoo as pz
system = pz.System([pz.Angle("q"), pz.Velocity("w", of="q"), pz.Position("s", unit="m")])
titles = "t [ms]", "q [rad]", "w [rad/s]", "s [m]"
pz.read_logs(dict.fromkeys(titles, [0, 1]), system)
assert "pint" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_a_gyro_in_degrees_is_converted():
    body = pz.System([pz.Quaternion("o"), pz.AngularVelocity("w", of="o")])
    columns = {"t": [0, 1], "o_w": 1, "o_x": 0, "o_y": 0, "o_z": 0}
    log = pd.DataFrame(columns | {f"w_{axis} [deg/s]": 90.0 for axis in "xyz"})
    with pytest.warns(UserWarning, match="converted to radians"):
        np.testing.assert_allclose(pz.read_logs(log, body).x[0][:, 4:], np.pi / 2)
