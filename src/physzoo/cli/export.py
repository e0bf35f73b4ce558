"""`physzoo export`: a model or an agent as C, ONNX, CasADi or an FMU."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from physzoo.errors import PhyszooError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a folder, a released name, or an address")
    parser.add_argument("folder", nargs="?", type=Path, help="where to write; the same as --out")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="default: export")
    parser.add_argument("--format", choices=("c", "onnx", "casadi", "fmu"), default="c")
    parser.add_argument("--dt", type=float, help="the step of ONNX and CasADi; default: the data's")
    parser.add_argument("--prefix", default="physzoo", help="of the functions' names")
    parser.add_argument("--model-only", action="store_true", help="leave an agent's policy out")
    parser.add_argument("--phyfilter", action="store_true", help="add PhyFilter")
    parser.add_argument("--project", action="store_true", help="keep the model within its limits")
    parser.add_argument("--estimator", action="store_true", help="add the model's Kalman filter")
    parser.add_argument("--overwrite", action="store_true", help="replace files in that folder")


def run(options: argparse.Namespace) -> None:
    import physzoo as pz
    from physzoo.hub.loading import load_either

    if options.folder and options.out:
        raise PhyszooError("Name the output folder once.")
    subject: Any = (pz.load if options.model_only else load_either)(options.source)
    if isinstance(subject, pz.Dynamics):
        subject = pz.Filtered(subject) if options.phyfilter else subject
        subject = pz.Projected(subject) if options.project else subject
        subject = pz.Estimator(subject, options.dt) if options.estimator else subject
    elif options.project or options.estimator:
        raise PhyszooError(
            "--project and --estimator are for a model. Add --model-only to export this agent's."
        )
    elif options.phyfilter:
        subject.settings = replace(subject.settings, phyfilter=True)
    files, error = pz.export(
        subject,
        options.folder or options.out or "export",
        options.format,
        dt=None if options.estimator else options.dt,
        prefix=options.prefix,
        overwrite=options.overwrite,
    )
    print(*files, sep="\n")
    if error is not None:
        print(f"Run in its target, it is within {error:.1e} of the original.")
