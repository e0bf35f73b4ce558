"""`physzoo list`: the released models."""

import argparse
import json
import sys

from physzoo.hub.index import entries


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("word", nargs="?", default="", help="only names that hold it")
    parser.add_argument("--index", help="the folder or https address of another index")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> None:
    models = {name: entry for name, entry in entries(options.index).items() if options.word in name}
    if options.json:
        print(json.dumps(models, indent=1))
        return
    width, encoding = max(map(len, ["name", *models])), sys.stdout.encoding or "utf-8"
    print(f"{'name':{width}}  holds  {'size':>7}  system")
    for name, entry in models.items():
        kind = "agent" if entry["agent"] else "model"
        summary = entry["summary"].encode(encoding, "replace").decode(encoding)
        print(f"{name:{width}}  {kind}  {entry['bytes'] / 1000:4.0f} kB  {summary}")
