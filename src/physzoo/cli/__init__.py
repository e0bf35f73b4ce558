"""The `physzoo` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from physzoo.errors import PhyszooError
from physzoo.io.files import expanded

COMMANDS = {
    "train": "learn a controller in an environment",
    "sweep": "train over seeds, tasks and families, through Ray",
    "fit": "fit a model to logs",
    "predict": "run a model freely from the start of a log, or apply a solution or an operator",
    "evaluate": "score a model on logs, or an agent in its environment",
    "compare": "rank the families on logs",
    "discover": "find short equations in logs",
    "solve": "solve a differential equation with a physics-informed network",
    "operator": "learn a map from input fields to output fields",
    "design": "design the input that best determines a model, as a file to play",
    "list": "show the released models",
    "pull": "download a model and check it",
    "push": "upload a model with its card to the Hugging Face Hub",
    "export": "write a model or an agent as C, ONNX, CasADi or an FMU",
    "control": "simulate MPC on a model, plot it, and write it as C",
}


def main(arguments: Sequence[str] | None = None) -> int:
    # Not list(...): in this package that name is the module of a command.
    arguments = [*(sys.argv[1:] if arguments is None else arguments)]
    parser = argparse.ArgumentParser(
        prog="physzoo", description="Physics-informed dynamics models."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        if arguments[:1] == [name]:
            module = import_module(f"physzoo.cli.{name}")
            module.add_arguments(command)
    options = parser.parse_args(arguments)
    for name, value in vars(options).items():
        if isinstance(value, Path):  # a shell leaves the ~ of --out=~/model as it is
            setattr(options, name, expanded(value))
    try:
        module.run(options)
    except (PhyszooError, OSError) as error:
        print(f"physzoo: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print("physzoo: out of memory. Give fewer or shorter runs.", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print(f"physzoo: interrupted. {interrupt}".strip(), file=sys.stderr)
        return 130
    return 0
