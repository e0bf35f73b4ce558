"""`physzoo predict`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from physzoo.cli import domains, operator, solve
from physzoo.cli import options as shared
from physzoo.data.csv_text import csv_text
from physzoo.errors import PhyszooError
from physzoo.io.files import refuse_existing, write_atomically

if TYPE_CHECKING:
    from physzoo.data.trajectories import Run
    from physzoo.models.interface import Dynamics

MAX_ROWS = 10**7  # that --ahead may add


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="a saved or released model, a solution or an operator")
    shared.add_log_arguments(parser)
    parser.add_argument(
        "--past",
        type=int,
        help="rows that the model sees; default: 50, or all measured rows if the rest hold none",
    )
    parser.add_argument(
        "--ahead", type=float, help="seconds to run on past the log, under its last step's inputs"
    )
    parser.add_argument("--level", type=float, default=0.9, help="of the bands (0.9)")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="CSV, or .npz for fields; default: print it"
    )
    domains.add_arguments(parser)
    parser.add_argument("--device", default="cpu")
    shared.add_output_arguments(parser)


def run(options: argparse.Namespace) -> None:
    if options.out and not options.overwrite:
        refuse_existing(options.out)
    from physzoo.hub.loading import load
    from physzoo.hub.sources import pull
    from physzoo.io import storage

    config = storage.verified(folder := pull(options.folder))[0]
    with shared.warnings_shown():
        if "solution" in config:
            _write_table([solve.at_points(folder, options)], options)
        elif "operator" in config:
            _refuse_other_file(options)
            _write_fields(operator.applied(folder, options), options)
        else:
            _run_freely(load(folder, device=options.device), options)


def _run_freely(model: "Dynamics", options: argparse.Namespace) -> None:
    from physzoo.data.streaming import Streamed

    if is_field := model.system.domain is not None:
        _refuse_other_file(options)
    model, data = shared.read_for(model, options)
    if isinstance(data, Streamed):
        raise PhyszooError("These runs do not fit in memory. Give fewer files at a time.")
    runs = [_columns(model, run, options) for run in data]
    if len(runs) > 1 and not is_field:
        title = "run number" if "run" in model.system.names else "run"
        runs = [columns | {title: place} for place, columns in enumerate(runs)]
    (_write_fields if is_field else _write_table)(runs, options)


def _write_table(parts: list[dict[str, Any]], options: argparse.Namespace) -> None:
    import pandas as pd

    table = pd.concat(map(pd.DataFrame, parts))
    if options.out:
        write_atomically(options.out, _text(table), overwrite=options.overwrite)
    if options.json:
        shared.print_json(table.to_dict("list"))
    elif options.out:
        print(f"Wrote {len(table)} rows to {options.out}")
    else:
        print(_text(table), end="")


def _refuse_other_file(options: argparse.Namespace) -> None:
    if not (options.out.suffix.lower() == ".npz" if options.out else options.json):
        raise PhyszooError("A field does not fit in a table. Give --out FILE.npz, or --json.")


def _write_fields(parts: list[dict[str, Any]], options: argparse.Namespace) -> None:
    from physzoo.data.field_files import npz_bytes

    if options.out:
        write_atomically(options.out, npz_bytes(parts), overwrite=options.overwrite)
    if options.json:
        shared.print_json(parts)
    else:
        print(f"Wrote {', '.join(parts[0])} to {options.out}")


def _text(table: Any) -> str:
    return csv_text(table.columns, table.itertuples(index=False, name=None))


def _columns(model: "Dynamics", run: "Run", options: argparse.Namespace) -> dict[str, Any]:
    import numpy as np

    from physzoo.fitting.scores import usual_past
    from physzoo.uncertainty.bands import band

    t, x, u = run
    seen, past = np.flatnonzero(~np.isnan(x).reshape(len(x), -1).all(1)), options.past
    if past is None:
        last = seen.max(initial=0)
        is_plan = len(t) - last > np.diff(seen).max(initial=1)
        first = seen.min(initial=last)  # the state's topic may start late
        past = last + 1 if is_plan or options.ahead else first + usual_past(len(t) - first)
    if not 1 <= past <= len(t):
        raise PhyszooError(f"--past must be from 1 to the log's {len(t)} rows, not {past}.")
    if options.ahead is not None:
        step = np.median(np.diff(t))
        if not 0 < options.ahead / step <= MAX_ROWS:
            raise PhyszooError(f"--ahead must be above 0, and add at most {MAX_ROWS} rows.")
        more = np.arange(1, max(round(options.ahead / step), 1) + 1)
        t, u = np.r_[t, t[-1] + step * more], np.r_[u, u[-1:].repeat(len(more), 0)]
    if "bands" in model.facts:
        parts = dict(zip(("", "_low", "_high"), band(model, t, x[:past], u, options.level)))
    else:
        parts = {"": model.predict(t, x[:past], u)}
    columns = {"time" if "t" in model.system.names else "t": t}
    for suffix, values in parts.items():
        for name, column in zip(model.system.names, np.moveaxis(values, -1, 0)):
            if not np.isnan(column[-1]).all():
                columns.setdefault(name + suffix, column)
    return columns
