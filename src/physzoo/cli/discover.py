"""`physzoo discover logs.csv`: short equations, and how sure they are."""

import argparse
import warnings
from pathlib import Path
from typing import Any

from physzoo.cli import declaring
from physzoo.cli import options as shared
from physzoo.errors import PhyszooError

TERM_FLAGS = {
    "add": "offer a term, such as tanh(3*w)",
    "keep": "always use a term, and fit its constant",
    "forbid": "never use a term, or a function such as exp",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_log_arguments(parser)
    declaring.add_system_arguments(parser, takes_description=False)
    group = parser.add_argument_group("terms", "These flags repeat.")
    group.add_argument(
        "--known",
        action="append",
        type=declaring.assignment,
        metavar="NAME=TEXT",
        help="a part of a channel's derivative that holds as written, or an output's equation",
    )
    for flag, summary in TERM_FLAGS.items():
        group.add_argument(f"--{flag}", action="append", metavar="[NAME=]TERM", help=summary)
    parser.add_argument("--form", choices=("auto", "explicit", "lagrangian"), default="auto")
    parser.add_argument(
        "--discrete",
        action=argparse.BooleanOptionalAction,
        help="seek each channel's next value; by default the data decide",
    )
    parser.add_argument("--max-terms", type=int, default=8, metavar="N", help="in one equation")
    parser.add_argument(
        "--tolerance",
        type=float,
        help="the share of a derivative to leave unexplained (1e-6; for a video, 0.005)",
    )
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="save the equations as a model")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="accuracy against size: png, svg or pdf"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace --out and --plot")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--latex", action="store_true", help="print LaTeX")
    formats.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> None:
    from physzoo.discovery.discover import discover
    from physzoo.io.files import refuse_existing
    from physzoo.io.storage import CONFIG, WEIGHTS

    targets = [options.out / name for name in (CONFIG, WEIGHTS)] if options.out else []
    if options.plot:
        from physzoo.discovery.plot import picture_format

        picture_format(options.plot)
        targets.append(options.plot)
    if not options.overwrite:
        refuse_existing(*targets)
    data = shared.read_data(options)
    known = dict(options.known or ())
    if len(known) < len(options.known or ()):
        raise PhyszooError("Give --known once for each channel, with the whole known part.")
    terms: dict[str, Any] = {
        flag: _by_channel(getattr(options, flag) or [], data.system) for flag in TERM_FLAGS
    }
    settings = {
        name: getattr(options, name) for name in ("form", "discrete", "max_terms", "tolerance")
    }
    sensors = [data.system.names[column] for column in data.system.derived]
    settings["outputs"] = {name: known.pop(name) for name in sensors if name in known}
    # The report holds the verdict; bare LaTeX does not, so there the warning stays.
    with warnings.catch_warnings(action="default" if options.latex else "ignore"):
        found = discover(data, known=known, **terms, **settings)
    if options.json:
        shared.print_json({"equations": found.text, "latex": found.latex} | found.facts["findings"])
    else:
        print(found.latex if options.latex else found)
    if options.out:
        found.facts["logs"] = shared.log_settings(options)
        found.save(options.out, overwrite=options.overwrite)
    if options.plot:
        found.plot(options.plot, overwrite=options.overwrite)


def _by_channel(items: list[str], system: Any) -> dict[str, list[str]]:
    from physzoo.system.channels import Velocity

    coordinates = system.pairs(Velocity)[0]
    sought = [name for i, name in enumerate(system.names) if i not in coordinates + system.derived]
    terms: dict[str, list[str]] = {}
    for item in items:
        name, _, term = item.rpartition("=")
        for channel in [name.strip()] if name else sought:
            terms.setdefault(channel, []).append(term)
    return terms
