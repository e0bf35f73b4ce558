import runpy
from pathlib import Path

import numpy as np
import pytest

import physzoo as pz

BENCHMARK = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "discovery_fields.py")


def constants(found):
    return {term["term"]: term["value"] for term in found.terms}


def noisy(x):
    return x + 0.02 * x.std() * np.random.default_rng(1).standard_normal(x.shape)


def line(points, length, periodic=True, names="u"):
    return pz.System(list(map(pz.Scalar, names)), domain=pz.Grid((points,), (length,), periodic))


@pytest.mark.parametrize("name", ["Burgers", "Kuramoto-Sivashinsky"])
def test_finds_the_equation_in_noise_and_predicts_with_it(name, tmp_path):
    terms, length, points, *clock = BENCHMARK["EQUATIONS"][name]
    t, x = BENCHMARK["simulated"](terms, length, points, *clock, np.random.default_rng(0))
    found = pz.discover(pz.Trajectories(line(points, length), [t], [noisy(x)]))
    assert found.verdict == "found" and constants(found) == pytest.approx(terms, rel=0.01)
    assert {symbol.name for symbol in found.equations["u"].free_symbols} >= {"u", "u_x", "u_xx"}
    found.save(tmp_path)
    assert np.abs(pz.load(tmp_path).predict(t[:25], x[:1]) - x[:25]).max() < 0.03 * x.std()


@pytest.mark.parametrize("wave", [np.sin, np.cos], ids=["held", "insulated"])
def test_a_rod_with_ends(wave):
    t, place = np.linspace(0, 1, 100)[:, None], np.linspace(0, np.pi, 65)
    x = 1 + sum(np.exp(-0.3 * k**2 * t) * wave(k * place) for k in (1, 2, 5))[..., None]
    found = pz.discover(pz.Trajectories(line(65, np.pi, False), [t[:, 0]], [noisy(x)]))
    assert constants(found) == pytest.approx({"u_xx": 0.3}, rel=0.03)
    assert np.abs(found.predict(t[:, 0], x[:1]) - x).max() < 0.03


@pytest.mark.parametrize(
    ("name", "verdict"), [("Burgers on a plane", "found"), ("lambda-omega", "ambiguous")]
)
def test_coupled_equations_on_a_plane(name, verdict, tmp_path):
    """Where u stays below 1, the data cannot tell u - u**3 from a sine."""
    system, t, x = BENCHMARK["plane"](name, np.random.default_rng(1), points=32, rows=40)
    found = pz.discover(pz.Trajectories(system, [t], [noisy(x)]))
    assert found.verdict == verdict and BENCHMARK["misfit"](found, name) < 0.05
    found.save(tmp_path)
    assert np.abs(pz.load(tmp_path).predict(t[:15], x[:1]) - x[:15]).max() < 0.05 * x.std()


def test_a_strip_that_is_periodic_along_and_held_on_one_side():
    grid = pz.Grid((24, 33), (2 * np.pi, np.pi / 2), (True, False))
    t, a, b = np.meshgrid(np.linspace(0, 1, 60), *grid.places, indexing="ij")
    waves = ((1, 1), (2, 3), (3, 1))
    x = sum(
        np.exp(-0.2 * (m * m + n * n) * t) * np.cos(m * (a - t)) * np.sin(n * b) for m, n in waves
    )
    found = pz.discover(
        pz.Trajectories(pz.System([pz.Scalar("u")], domain=grid), [t[:, 0, 0]], [x])
    )
    assert constants(found) == pytest.approx({"u_x": -1, "(u_xx + u_yy)": 0.2}, rel=0.02)
    assert np.abs(found.predict(t[:, 0, 0], x[:1])[..., 0] - x).max() < 0.03


def test_no_equation_explains_a_field_of_noise():
    x = np.random.default_rng(0).standard_normal((100, 32, 1))
    with pytest.warns(UserWarning, match="No short equation"):
        assert (
            pz.discover(pz.Trajectories(line(32, 1), [np.arange(100)], [x])).verdict
            == "unexplained"
        )


@pytest.mark.parametrize(
    ("system", "message"),
    [
        (line(8, 1), "16 or more points"),
        (line(16, 1, names=["u", "u_x"]), "Rename"),
        (pz.System([pz.Scalar("u")], domain=pz.Grid((4, 4, 4), (1, 1, 1))), "one or two axes"),
    ],
)
def test_other_domains_are_refused(system, message):
    x = np.ones((30, *system.sites, system.size))
    with pytest.raises(pz.PhyszooError, match=message):
        pz.discover(pz.Trajectories(system, [np.arange(30)], [x]))


def test_an_equation_whose_free_runs_miss_the_data_is_not_found():
    """The law is right, but the left end is driven, which no prediction knows of."""
    t, place = np.linspace(0, 6, 80)[:, None], np.linspace(0, 1, 48)
    x = (np.exp(-3 * place) * np.cos(3.6 * t - 3 * place))[..., None]
    with pytest.warns(pz.FitWarning, match="short free runs miss"):
        found = pz.discover(pz.Trajectories(line(48, 1, False), [t[:, 0]], [x]))
    assert found.verdict in ("approximate", "unexplained")
