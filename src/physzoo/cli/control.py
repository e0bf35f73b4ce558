"""`physzoo control`."""

import argparse
from pathlib import Path
from typing import Any

from physzoo.cli import declaring
from physzoo.cli import options as shared
from physzoo.data.csv_text import csv_text
from physzoo.errors import PhyszooError
from physzoo.io.files import refuse_existing, write_atomically

TABLE, PLOT = "loop.csv", "loop.svg"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="a saved or released model")
    parser.add_argument("--cost", required=True, help='such as "(q - goal)**2 + 0.01*w**2"')
    parser.add_argument(
        "--constraint", action="append", default=[], metavar="TEXT", help="is kept at zero or more"
    )
    pair: dict[str, Any] = {"action": "append", "type": declaring.assignment, "default": []}
    parser.add_argument(
        "--parameter", **pair, metavar="NAME=VALUE,...", help="several values take turns"
    )
    parser.add_argument("--rate", **pair, metavar="INPUT=LIMIT", help="its largest change a second")
    parser.add_argument("--start", **pair, metavar="NAME=VALUE", help="default: the data's mean")
    parser.add_argument("--dt", type=float, help="seconds between calls; default: the data's step")
    parser.add_argument("--horizon", type=int, default=40, help="calls (40)")
    parser.add_argument("--duration", type=float, help="in seconds; default: five horizons")
    parser.add_argument("--plant", metavar="FOLDER", help="another model, to stand for the plant")
    parser.add_argument("--load", **pair, metavar="INPUT=VALUE", help="is added to it in the plant")
    parser.add_argument("--export", action="store_true", help="also write the controller as C")
    parser.add_argument("--prefix", default="physzoo", help="of the C functions' names")
    parser.add_argument(
        "--out", type=Path, default=Path("control"), metavar="FOLDER", help="default: control"
    )
    shared.add_output_arguments(parser)


def run(options: argparse.Namespace) -> None:
    files = [options.out / name for name in (TABLE, PLOT)]
    if not options.overwrite:
        refuse_existing(*files, *(options.out / f"model.{kind}" for kind in "ch" * options.export))
    import numpy as np

    import physzoo as pz
    from physzoo.control.mpc.closed_loop import closed_loop
    from physzoo.reports.figures import closed_loop_figure

    model = pz.load(options.folder)
    if model.system.domain is not None:
        raise PhyszooError("A field does not fit in a table. Call physzoo.MPC in Python.")
    turns = {
        name: [declaring.number(part, f"Give {name} as numbers") for part in text.split(",")]
        for name, text in options.parameter
    }
    mpc = pz.MPC(
        model,
        options.cost,
        dt=options.dt,
        horizon=options.horizon,
        parameters={name: values[0] for name, values in turns.items()},
        constraints=options.constraint,
        rates=_numbers(options.rate),
    )
    loop = closed_loop(
        mpc,
        pz.load(options.plant) if options.plant else model,
        5 * mpc.stages * mpc.dt if options.duration is None else options.duration,
        turns,
        _numbers(options.start),
        _numbers(options.load),
    )
    if options.export:
        files += pz.export(
            mpc, options.out, prefix=options.prefix, overwrite=options.overwrite
        ).files
    titles = ["t", *model.system.names, *model.system.input_names, *turns]
    table = np.c_[loop.t, loop.x, loop.u, loop.parameters]
    rows = ([*row, status] for row, status in zip(table.tolist(), loop.statuses))
    write_atomically(files[0], csv_text([*titles, "status"], rows), overwrite=options.overwrite)
    write_atomically(files[1], closed_loop_figure(titles, table), overwrite=options.overwrite)
    counts = {status: loop.statuses.count(status) for status in dict.fromkeys(loop.statuses)}
    times = {"median_ms": 1e3 * np.median(loop.seconds), "worst_ms": 1e3 * loop.seconds.max()}
    last = dict(zip(model.system.names, loop.x[-1].tolist()))
    if options.json:
        shared.print_json(
            {"files": files, "solver": mpc.solver, "statuses": counts, "last": last} | times
        )
        return
    print(f"{len(table)} calls by {mpc.solver}:", ", ".join(f"{n} {s}" for s, n in counts.items()))
    print("A call takes {median_ms:.2g} ms, and at worst {worst_ms:.2g} ms.".format(**times))
    print("It ends at", ", ".join(f"{name} = {value:.4g}" for name, value in last.items()))
    print(*files, sep="\n")


def _numbers(pairs: list[tuple[str, str]]) -> dict[str, float]:
    return {name: declaring.number(text, f"Give {name} as a number") for name, text in pairs}
