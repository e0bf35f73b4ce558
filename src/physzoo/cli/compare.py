"""`physzoo compare`."""

import argparse
from pathlib import Path

from physzoo.cli import fit
from physzoo.cli import options as shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--models",
        "--families",
        action="extend",
        type=lambda text: text.split(","),
        metavar="A,B",
        help="default: the families that suit the system",
    )
    parser.add_argument("--out", type=Path, help="a folder to keep the best model in")
    fit.add_fitting_arguments(parser)


def run(options: argparse.Namespace) -> None:
    fit.refuse_outputs(options)
    data = shared.read_data(options)
    from physzoo.fitting.compare import compare

    with shared.warnings_shown():
        comparison = compare(data, options.models, **fit.settings(options, data))
    fit.finish(comparison.best, data, options, comparison.rows)
