"""Shapes other than boxes, and unknown fields."""

import numpy as np
import pytest

import physzoo as pz

SQUARE = {"x": (-1, 1), "y": (-1, 1)}
RING = {"rim": "1 - x**2 - y**2", "hole": "x**2 + y**2 - r**2"}


def test_a_ring_with_a_flux_into_its_hole(tmp_path):
    conditions = {"hole": "u_n = -2.5", "boundary": "u = 0"}
    given = {"region": RING, "constants": {"r": 0.4}, "tolerance": 3e-3}
    pz.solve_pinn("u_xx + u_yy = 0", SQUARE, conditions, **given).save(tmp_path)
    radius, solution = np.linspace(0.4, 1, 20), pz.load_solution(tmp_path)
    assert solution(x=0.6 * radius, y=-0.8 * radius) == pytest.approx(np.log(radius), abs=0.01)
    assert np.isnan(solution(x=[0, 0.9], y=[0, 0.9])).all()


@pytest.mark.parametrize(
    ("region", "conditions", "message"),
    [
        (RING, {"rim": "u = 0"}, 'side "hole" has no condition'),
        ({"hole": RING["hole"]}, {"hole": "u = 0", "x=1": "u = 0"}, "side .[xy]=-?1. has no"),
        (RING, {"boundary": "u = 0", "x=1": "u = 1"}, "misses the region"),
        (RING, {"edge": "u = 0"}, '"rim", "hole", "boundary"'),
        ({"none": "-1 - x**2"}, {"boundary": "u = 0"}, "under a hundredth"),
        ({"rim": "1 - z"}, {"boundary": "u = 0"}, "z"),
        ("1 - x", {"boundary": "u = 0"}, "names each edge"),
    ],
)
def test_a_faulty_region_is_named(region, conditions, message):
    with pytest.raises(pz.PhyszooError, match=message):
        pz.solve_pinn("u_xx + u_yy = 1", SQUARE, conditions, region=region, constants={"r": 0.4})


def test_a_conductivity_is_found_from_temperatures():
    x = np.linspace(0, 1, 30)
    u = np.log(1 + 2 * x) / 2
    problem = "k*u_xx + k_x*u_x = 0", {"x": (0, 1)}, {"x=0": ["u = 0", "k*u_x = 1"]}
    found = pz.solve_pinn(*problem, unknown={"k(x)": 1.5}, measurements={"x": x, "u": u})
    assert found("k", x=x) == pytest.approx(1 + 2 * x, rel=0.02)
    with pytest.raises(pz.PhyszooError, match="needs measurements"):
        pz.solve_pinn(*problem, unknown={"k(x)": 1.5})
    with pytest.raises(pz.PhyszooError, match="uses the unknown 'f'"):
        pz.solve_pinn(*problem, unknown={"k(x)": 1, "f(x)": 1}, measurements={"x": x, "u": u})


def test_a_steady_source_is_found_in_its_own_units():
    t, x = np.random.default_rng(0).uniform(0, 1, (2, 150))
    u = 300 * (1 - np.exp(-(np.pi**2) * t / 10)) * np.sin(np.pi * x)
    found = pz.solve_pinn(
        "u_t = u_xx/10 + f",
        {"t": (0, 1), "x": (0, 1)},
        {"t=0": "u = 0", "boundary": "u = 0"},
        unknown={"f(x)": 0},
        measurements={"t": t, "x": x, "u": u},
        tolerance=3e-3,
    )
    assert found("f", t=t, x=x) == pytest.approx(30 * np.pi**2 * np.sin(np.pi * x), abs=12)
