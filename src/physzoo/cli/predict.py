"""`physzoo predict`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from physzoo.cli import options as shared
from physzoo.data.csv_text import csv_text
from physzoo.errors import PhyszooError
from physzoo.io.files import refuse_existing, write_atomically

if TYPE_CHECKING:
    from physzoo.data.trajectories import Run
    from physzoo.models.interface import Dynamics

MAX_ROWS = 10**7  # that --ahead may add


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="a saved or released model")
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
    parser.add_argument("--out", type=Path, metavar="FILE", help="a CSV file; default: print it")
    parser.add_argument("--device", default="cpu")
    shared.add_output_arguments(parser)


def run(options: argparse.Namespace) -> None:
    if options.out and not options.overwrite:
        refuse_existing(options.out)
    import pandas as pd

    from physzoo.hub.loading import load

    model = load(options.folder, device=options.device)
    if model.system.domain is not None:
        raise PhyszooError("A field does not fit in a table. Call model.predict in Python.")
    data = shared.read_for(model, options)
    with shared.warnings_shown():
        tables = [pd.DataFrame(_columns(model, run, options)) for run in data]
    if len(tables) > 1:
        title = "run number" if "run" in model.system.names else "run"
        tables = [table.assign(**{title: place}) for place, table in enumerate(tables)]
    table = pd.concat(tables)
    if options.out:
        write_atomically(options.out, _text(table), overwrite=options.overwrite)
    if options.json:
        shared.print_json(table.to_dict("list"))
    elif options.out:
        print(f"Wrote {len(table)} rows to {options.out}")
    else:
        print(_text(table), end="")


def _text(table: Any) -> str:
    return csv_text(table.columns, table.itertuples(index=False, name=None))


def _columns(model: "Dynamics", run: "Run", options: argparse.Namespace) -> dict[str, Any]:
    import numpy as np

    from physzoo.fitting.scores import usual_past
    from physzoo.uncertainty.bands import band

    t, x, u = run
    seen, past = np.flatnonzero(~np.isnan(x).all(1)), options.past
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
        for name, column in zip(model.system.names, values.T):
            if not np.isnan(column[-1]):
                columns.setdefault(name + suffix, column)
    return columns
