"""Fields, meshes, particles, PINNs and operators, from files to files."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

import physzoo as pz
from physzoo.cli import main
from physzoo.data.simulated_fields import burgers, darcy
from physzoo.data.simulated_graphs import irregular_mesh, spring_chain

SWING = """
equations = "q_tt + g*q = 0"
over = {t = [0, 1]}
conditions = {"t=0" = ["q = 1", "q_t = 0"]}
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(words, status=0):
        assert main(words.split()) == status, capsys.readouterr().err
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return command


def saved_burgers(name, **given):
    data = burgers(**{"runs": 5, "rows": 16, "points": 32, "viscosity": 0.03} | given)
    np.savez(name, t=data.t[0], u=np.array(data.x)[..., 0])
    return np.array(data.x)[..., 0]


def saved_mesh(name, nodes, seed, **arrays):
    positions, triangles = irregular_mesh(nodes, seed)
    data = {title: of(*positions.T) for title, of in arrays.items()}
    flat = np.c_[positions, np.zeros(len(positions))]
    pytest.importorskip("meshio").write_points_cells(name, flat, [("triangle", triangles)], data)
    return data


def test_a_field_is_fitted_and_predicted_on_a_finer_grid(run):
    saved_burgers("runs.npz")
    true = saved_burgers("fine.npz", runs=2, points=64, seed=1)
    run("fit runs.npz --scalar u --grid 32 --extent 1 --model pde --no-report")
    run("predict model fine.npz --grid 64 --past 1 --out found.npz")
    finer = pz.load("model").on(pz.Grid((64,), (1.0,))).system
    assert abs(np.array(pz.read_fields("found.npz", finer).x)[..., 0] - true).max() < 0.02
    assert json.loads(run("evaluate model fine.npz --grid 64 --json"))["rmse"]["u"] < 0.01
    assert "not (rows, 32)" in run("evaluate model fine.npz", 1)
    assert "FILE.npz" in run("predict model runs.npz --out found.csv", 1)
    assert "already exists" in run("predict model runs.npz --out found.npz", 1)


def test_an_equation_is_found_in_a_matlab_file_whose_axes_must_be_named(run):
    data = burgers(runs=1, rows=64, points=64, viscosity=0.03, dt=0.005)
    savemat("b.mat", {"usol": data.x[0][..., 0].T, "t": data.t[0]})
    command = "discover b.mat --scalar u --column u=usol --grid 64 --extent 1 --json"
    assert "could be time" in run(command, 1)
    assert "u_xx" in json.dumps(json.loads(run(f"{command} --axes xt"))["equations"])


def test_a_graph_comes_from_arrays_that_the_toml_file_names(run, tmp_path):
    data, folder = spring_chain(masses=3, runs=4, rows=31), tmp_path / "rig"
    graph, x = data.system.domain, np.array(data.x)
    folder.mkdir()
    places = np.c_[graph.positions, np.zeros(4)]
    np.savez(folder / "net.npz", links=graph.edges, places=places, mass=np.arange(4))
    np.savez("runs.npz", t=data.t[0], q=x[..., 0], v=x[..., 1], force=np.array(data.u)[..., 0])
    (folder / "rig.toml").write_text("""
        state = [{kind = "position", name = "q"}, {kind = "velocity", name = "v", of = "q"}]
        inputs = [{name = "force"}]
        [domain]
        kind = "graph"
        edges = "net.npz:links"
        positions = "net.npz:places"
        attributes = {mass = "net.npz:mass"}
    """)
    found = json.loads(run("fit runs.npz --system rig/rig.toml --model pde --no-report --json"))
    assert found["held_out"]["model"]["error"] < 0.02
    domain = pz.load("model").system.domain
    assert domain == pz.Graph(graph.edges, places, attributes={"mass": np.arange(4)})


def test_a_series_on_a_mesh_is_fitted(run, tmp_path):
    (tmp_path / "steps").mkdir()
    for row in range(12):
        saved_mesh(f"steps/{row}.vtu", 30, 0, c=lambda x, y, k=row: np.sin(4 * x + y) * 0.9**k)
    run("fit steps --mesh steps/0.vtu --scalar c --step 0.1 --model pde --no-report")
    [found] = json.loads(run("predict model steps --past 1 --json"))
    assert np.allclose(found["c"][-1], 0.9**11 * np.array(found["c"][0]), atol=0.01)


def test_particles_are_fitted_and_predicted_in_greater_number(run):
    random, t = np.random.default_rng(0), 0.1 * np.arange(12)
    for name, count in (("few", 4), ("more", 7)):
        start, speed = random.normal(size=(2, 3, 1, count))
        np.savez(name, t=t, x=start + speed * t[:, None], v=speed + 0 * t[:, None])
    run("fit few.npz --position x --velocity v:x --particles 4 --model gnn --seconds 4 --no-report")
    run("predict model more.npz --particles 7 --past 1 --out found.npz")
    assert abs(np.load("found.npz")["x"] - np.load("more.npz")["x"]).max() < 0.05


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--grid 32", "extent"),
        ("--grid 32 --extent 1 --bounded y", "Unknown axis 'y'"),
        ("--grid 32 --extent 1 --particles 3", "one domain"),
        ("--grid 16 --extent 1", "not (rows, 16)"),
        ("--mesh none.vtu", "none.vtu"),
        ("--axes xt", "no domain"),
    ],
)
def test_a_wrong_domain_gets_one_line(run, flags, cause):
    np.savez("runs.npz", t=np.arange(9), u=np.ones((9, 32)))
    [line] = run(f"fit runs.npz --scalar u {flags}", 1).splitlines()
    assert cause in line or "pip install" in line


def test_a_problem_is_solved_and_read_at_other_points(run, tmp_path):
    (tmp_path / "swing.toml").write_text(SWING + "constants = {g = 9}")
    run("solve swing.toml")
    table = pd.read_csv("solution/solution.csv")
    assert np.allclose(table["q"], np.cos(3 * table["t"]), atol=1e-3)
    (tmp_path / "points.csv").write_text("Times of interest\nZeit;note\n0,25;a\n\n0,5;b\n")
    found = json.loads(run("predict solution points.csv --column t=Zeit --json"))
    assert np.allclose(found["q"], np.cos([0.75, 1.5]), atol=1e-3)
    assert "no column 't'" in run("predict solution points.csv", 1)
    assert "does not apply" in run("predict solution points.csv --time-unit ms", 1)
    assert "already exists" in run("solve swing.toml", 1)


def test_a_constant_is_found_from_a_file_of_measurements(run, tmp_path):
    t = np.linspace(0, 1, 30)
    table = pd.DataFrame({"T": t, "q (rad)": np.cos(3 * t)})
    table.to_csv("seen.csv", index=False)
    (tmp_path / "swing.toml").write_text(SWING + 'unknown = {g = 5}\nmeasurements = "seen.csv"')
    assert json.loads(run("solve swing.toml --json"))["constants"]["g"] == pytest.approx(9, 1e-2)
    table.assign(T=np.where(t > 0.5, np.nan, t)).to_csv("seen.csv", index=False)
    assert "row 17, column 'T': the cell is empty" in run("solve swing.toml --out other", 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "needs equations and over"), (SWING + "constant = {}", "'constants'"), (SWING, "'g'")],
)
def test_a_wrong_problem_gets_one_line_and_leaves_nothing(run, tmp_path, text, cause):
    (tmp_path / "swing.toml").write_text(text)
    [line] = run("solve swing.toml", 1).splitlines()
    assert cause in line and not (tmp_path / "solution").exists()


def test_an_operator_by_the_command_is_that_of_the_function(run):
    a, p, grid = darcy(samples=12, points=8)
    np.savez("samples.npz", A=a, p=p)
    np.savez("one.npz", a=(fine := darcy(samples=1, points=15, seed=1)[0])[0, ..., 0])
    domain = "--grid 8,8 --extent 1,1 --bounded x,y"
    run(f"operator samples.npz --inputs a --outputs p {domain} --updates 20")
    run("predict operator one.npz --grid 15,15 --out found.npz")
    direct = pz.fit_operator(a, p, grid, updates=20)
    assert np.allclose(np.load("found.npz")["p"], direct.predict(fine)[..., 0])
    direct.save("unnamed")
    [found] = json.loads(run("predict unnamed one.npz --grid 15,15 --column input0=a --json"))
    assert np.allclose(found["output0"], direct.predict(fine)[0, ..., 0])
    assert "not (samples, 8, 8)" in run("predict operator one.npz --json", 1)
    assert "on a grid" in run("operator samples.npz --inputs a --outputs p --out other", 1)


def test_an_operator_learns_from_a_mesh_file_for_each_sample(run, tmp_path):
    (tmp_path / "plates").mkdir()
    arrays = {"f": lambda x, y: np.sin(5 * x), "T": lambda x, y: 2 * np.sin(5 * x)}
    true = [saved_mesh(f"plates/{i}.vtu", 20 + 3 * i, i, **arrays)["T"] for i in range(6)]
    run("operator plates --inputs f --outputs T --updates 60")
    run("predict operator plates --out found.npz")
    misses = np.concatenate([np.load("found.npz")[f"{i}/T"] - own for i, own in enumerate(true)])
    assert misses.std() < 0.3 * np.concatenate(true).std()
