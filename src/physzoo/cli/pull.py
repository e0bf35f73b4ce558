"""`physzoo pull`: fetch a model, check it, and say where it is."""

import argparse
from pathlib import Path

from physzoo.hub.sources import pull
from physzoo.io import storage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a released name, an https address, or hf://owner/repo@rev")
    parser.add_argument("--index", help="the folder or https address of another index")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="copy the model there")
    parser.add_argument("--overwrite", action="store_true", help="replace a model in that folder")


def run(options: argparse.Namespace) -> None:
    folder = pull(options.source, index=options.index)
    config, weights = storage.verified(folder)  # an interrupted save leaves an older config.json
    if options.out:
        storage.write(options.out, config, weights, overwrite=options.overwrite)
    print(options.out or folder.resolve())
