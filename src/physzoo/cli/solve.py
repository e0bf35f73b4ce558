"""`physzoo solve`: a PINN for the problem in a TOML file."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from physzoo.cli import declaring
from physzoo.cli import options as shared
from physzoo.data.csv_text import csv_text
from physzoo.errors import PhyszooError
from physzoo.io.files import expanded, locked, read_toml, refuse_existing, write_atomically
from physzoo.io.storage import CONFIG, WEIGHTS

if TYPE_CHECKING:
    from physzoo.pde.pinns.solution import Solution

TABLE = "solution.csv"
POINTS = {1: 201, 2: 51, 3: 21}  # on each axis of the table, by the number of axes
STATEMENT: dict[str, Any] = {  # in the order that `Problem` takes them
    "equations": str | list,
    "over": dict,
    "conditions": dict,
    "periodic": str | list,
    "constants": dict,
    "unknown": dict,
    "region": dict,
}
SETTINGS = {"measurements": str, "tolerance": float, "width": int}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("problem", type=Path, help="a TOML file with the arguments of solve_pinn")
    parser.add_argument("--out", type=Path, default=Path("solution"), help="default: ./solution")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")
    shared.add_output_arguments(parser)


def run(options: argparse.Namespace) -> None:
    files = [options.out / name for name in (CONFIG, WEIGHTS, TABLE)] * (not options.overwrite)
    refuse_existing(*files)
    given = declaring.checked(read_toml(options.problem), STATEMENT | SETTINGS, options.problem)
    if missing := [key for key in ("equations", "over") if key not in given]:
        raise PhyszooError(f"{options.problem} needs {' and '.join(missing)}.")
    import numpy as np

    from physzoo.data.columns import read_columns
    from physzoo.pde.pinns.problem import Problem
    from physzoo.pde.pinns.solve import solve_pinn

    statement: dict[str, Any] = dict.fromkeys(STATEMENT) | {"periodic": ()} | given
    problem = Problem(*(statement[key] for key in STATEMENT))
    with shared.warnings_shown(notes=True):
        if "measurements" in given:
            path = options.problem.parent / expanded(given["measurements"])
            given["measurements"] = read_columns(path, problem.axes, problem.fields)
        solution = solve_pinn(**given, seed=options.seed, progress=not options.quiet)
    lines = (np.linspace(low, high, POINTS[len(problem.axes)]) for low, high in problem.box.T)
    places = np.meshgrid(*lines, indexing="ij")
    columns = _with_fields(solution, {a: each.ravel() for a, each in zip(problem.axes, places)})
    with locked(options.out):
        refuse_existing(*files)
        (options.out / TABLE).unlink(missing_ok=True)  # so that it never lies beside another one
        solution.save(options.out, overwrite=options.overwrite)
        write_atomically(options.out / TABLE, csv_text(columns, zip(*columns.values())))
    if options.json:
        found = {name: vars(solution)[name] for name in ("constants", "residual", "misfit")}
        shared.print_json(found | {"out": options.out})
        return
    for name, value in solution.constants.items():
        print(f"{name} = {value:.6g}")
    print(f"The residual is {solution.residual:.1e} of the equations' terms.")
    if "measurements" in given:
        print(f"It misses the measurements by {solution.misfit:.1e} of their spread.")
    print(f"Saved the solution in {options.out}, and its values in {options.out / TABLE}")


def at_points(folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    """Return the columns that `predict` writes: a saved solution at the points in `logs`."""
    from physzoo.data.columns import UTF8, read_columns
    from physzoo.pde.pinns.solution import load_solution

    solution = load_solution(folder)
    titles = shared.titles_of(solution.axes, options, ("encoding", "header"))
    places = read_columns(options.logs, titles, (), options.encoding or UTF8, options.header or ())
    return _with_fields(solution, {axis: places[own] for axis, own in zip(solution.axes, titles)})


def _with_fields(solution: "Solution", places: dict[str, Any]) -> dict[str, Any]:
    return places | {name: solution(name, **places) for name in solution.fields}
