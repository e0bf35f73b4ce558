"""`physzoo operator`: a map between fields, from files of samples."""

import argparse
from pathlib import Path
from typing import Any

from physzoo.cli import domains
from physzoo.cli import options as shared
from physzoo.errors import unknown
from physzoo.io.files import refuse_existing
from physzoo.io.storage import CONFIG, WEIGHTS

SIZES = ("width", "depth", "modes", "updates")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "samples",
        nargs="+",
        help="files of arrays (samples, *sites), or a mesh file for each sample",
    )
    names: dict[str, Any] = {"type": domains.listed(str), "required": True, "metavar": "A,B"}
    parser.add_argument("--inputs", **names, help="the arrays that are given")
    parser.add_argument("--outputs", **names, help="the arrays to predict")
    parser.add_argument("--out", type=Path, default=Path("operator"), help="default: ./operator")
    parser.add_argument("--held", metavar="A", help="the input that marks prescribed nodes")
    for name in SIZES:
        parser.add_argument(f"--{name}", type=int, help="as for fit_operator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")
    domains.add_arguments(parser)
    shared.add_output_arguments(parser)


def run(options: argparse.Namespace) -> None:
    if not options.overwrite:
        refuse_existing(options.out / CONFIG, options.out / WEIGHTS)
    if options.held not in (None, *options.inputs):
        raise unknown("input", options.held, options.inputs)
    from physzoo.data.samples import read_samples
    from physzoo.pde.operators.fit import fit_operator

    domain, count = domains.read_domain(options, {}, Path()), len(options.inputs)
    fields, places = read_samples(options.samples, options.inputs + options.outputs, domain)
    operator = fit_operator(
        [field[..., :count] for field in fields],
        [field[..., count:] for field in fields],
        places,
        held=options.held and options.inputs.index(options.held),
        seed=options.seed,
        progress=not options.quiet,
        **{name: value for name in SIZES if (value := vars(options)[name]) is not None},
    )
    operator.facts.update(inputs=options.inputs, outputs=options.outputs)
    operator.save(options.out, overwrite=options.overwrite)
    if options.json:
        shared.print_json(operator.facts | {"out": options.out})
    else:
        print(f"On held-out samples it errs by {operator.facts['held_out']:.2%} of their spread.")
        print(f"Saved the operator in {options.out}")


def applied(folder: Path, options: argparse.Namespace) -> list[dict[str, Any]]:
    """Return the arrays that `predict` writes: a saved operator's outputs for each sample."""
    import numpy as np

    from physzoo.data.samples import read_samples
    from physzoo.pde.operators.operator import load_operator

    operator = load_operator(folder)
    inputs, outputs = (
        operator.facts.get(kind) or [f"{kind[:-1]}{i}" for i in range(operator.options[kind])]
        for kind in ("inputs", "outputs")
    )
    domain = domains.changed_domain(operator.grid, options)
    found = operator.predict(*read_samples(options.logs, shared.titles_of(inputs, options), domain))
    return [dict(zip(outputs, np.moveaxis(field, -1, 0))) for field in found]
