"""`physzoo push`: upload a model with its card to the Hugging Face Hub."""

import argparse

from physzoo.cli.options import warnings_shown


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a folder, a released name, or an address")
    parser.add_argument("address", help="hf://owner/repo, or hf://owner/repo@branch")
    parser.add_argument(
        "--public", action="store_true", help="a new repository is otherwise private"
    )
    parser.add_argument("--license", help="for the card, such as mit")
    parser.add_argument(
        "--replace-card", action="store_true", help="replace the repository's own README.md"
    )


def run(options: argparse.Namespace) -> None:
    from physzoo.hub.pushing import push

    given = {name: getattr(options, name) for name in ("public", "license", "replace_card")}
    with warnings_shown():
        print(push(options.source, options.address, **given))
