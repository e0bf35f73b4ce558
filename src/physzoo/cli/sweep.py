"""`physzoo sweep`."""

import argparse
from pathlib import Path

from physzoo.cli.train import add_setting_arguments, read_settings
from physzoo.errors import PhyszooError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("envs", nargs="+", help="tasks, as for train")
    parser.add_argument("--models", nargs="+", default=["auto"], help="families")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", required=True, type=Path, help="a new folder for the runs")
    parser.add_argument("--resume", action="store_true", help="go on with the runs in --out")
    parser.add_argument("--address", help="of a Ray cluster; by default this machine alone")
    parser.add_argument("--workers", type=int, help="runs at a time; by default one a core")
    add_setting_arguments(parser)


def run(options: argparse.Namespace) -> None:
    from physzoo.fitting.tables import columns
    from physzoo.io.files import write_atomically
    from physzoo.reports.training import sweep_curves
    from physzoo.rl.sweep import sweep

    if options.workers is not None and options.workers < 1:
        raise PhyszooError("--workers must be 1 or more.")
    given = {name: getattr(options, name) for name in ("out", "resume", "address", "workers")}
    rows = sweep(options.envs, options.models, options.seeds, **given, **read_settings(options))
    table = [["task", "model", "runs", "mean return", "95% interval"]]
    for row in rows:
        mean = "-" if row["mean"] is None else f"{row['mean']:.1f}"
        interval = "-" if row["low"] is None else f"{row['low']:.1f} to {row['high']:.1f}"
        table.append([row["env"], row["model"], str(row["runs"]), mean, interval])
    write_atomically(options.out / "curves.png", sweep_curves(rows), overwrite=True)
    print(f"{columns(table)}\nThe runs, results.csv and curves.png are in {options.out}")
    if failed := [
        f"{row['env']}, {row['model']}, {row['failures']}" for row in rows if row["failures"]
    ]:
        raise PhyszooError("Some runs failed. " + " ".join(failed))
