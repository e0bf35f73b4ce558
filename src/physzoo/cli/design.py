"""`physzoo design`."""

import argparse
from pathlib import Path
from typing import Any

from physzoo.cli import declaring
from physzoo.cli import options as shared
from physzoo.io.files import refuse_existing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="a saved or released model")
    parser.add_argument("--duration", type=float, required=True, help="in seconds")
    pair: dict[str, Any] = {"action": "append", "type": declaring.assignment, "default": []}
    parser.add_argument(
        "--limits", **pair, metavar="NAME=LOW:HIGH", help="of an input or a channel"
    )
    parser.add_argument("--start", **pair, metavar="NAME=VALUE", help="default: the data's mean")
    parser.add_argument("--step", type=float, help="seconds a row; default: that of the data")
    parser.add_argument("--hold", type=int, default=1, help="rows for which a value is kept (1)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("input.csv"), help="default: input.csv")
    shared.add_output_arguments(parser)


def run(options: argparse.Namespace) -> None:
    if not options.overwrite:
        refuse_existing(options.out)
    from physzoo.control.experiment import design_experiment
    from physzoo.hub.loading import load

    model = load(options.folder)
    start = model.scales.center.tolist()
    for name, text in options.start:
        start[model.system.index(name)] = declaring.number(
            text, f"Give the start of {name} as a number"
        )
    limits = {name: declaring.limits(name, text) for name, text in options.limits}
    settings = {"dt": options.step, "hold": options.hold, "seed": options.seed, "progress": True}
    found = design_experiment(model, options.duration, limits=limits, start=start, **settings)
    found.save(options.out, overwrite=options.overwrite)
    if options.json:
        shared.print_json({"out": options.out, "rows": len(found.t), "gain": found.gain})
    else:
        print(f"Wrote {len(found.t)} rows to {options.out}")
        print(f"They determine the model {found.gain:.2g} times as closely as a random signal.")
