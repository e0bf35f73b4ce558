"""`physzoo evaluate`."""

import argparse
from pathlib import Path

from physzoo.cli import domains, episodes
from physzoo.cli import options as shared
from physzoo.errors import PhyszooError
from physzoo.io.files import refuse_existing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="a saved or released model, or an agent")
    shared.add_log_arguments(parser, "*")
    group = parser.add_argument_group("for a model")
    group.add_argument("--horizon", type=float, help="seconds of each free run; default: all")
    group.add_argument("--past", type=int, help="rows before the first free run (50)")
    group.add_argument("--start", type=float, help="seconds before it, in place of --past")
    group.add_argument("--level", type=float, default=0.9, help="of the bands (0.9)")
    group.add_argument("--report", type=Path, metavar="FILE", help="write an HTML report")
    domains.add_arguments(parser)
    episodes.add_arguments(parser)
    parser.add_argument("--device", default="cpu")
    shared.add_output_arguments(parser)


def run(options: argparse.Namespace) -> None:
    from physzoo.hub.sources import pull
    from physzoo.io import storage

    if not options.logs:
        if "agent" not in storage.verified(pull(options.folder))[0]:
            raise PhyszooError(f"{options.folder} is a model. Name the logs to score it on.")
        episodes.run(options)
        return
    if options.report and not options.overwrite:
        refuse_existing(options.report)
    from physzoo.fitting.scores import evaluate
    from physzoo.hub.loading import load

    model, data = shared.read_for(load(options.folder, device=options.device), options)
    windows = {name: getattr(options, name) for name in ("horizon", "past", "start", "level")}
    scores = evaluate(model, data, **windows)
    if options.report:
        from physzoo.reports.page import report

        report(model, data, options.report, scores=scores, overwrite=options.overwrite)
    if options.json:
        shared.print_json(scores.to_dict())
    else:
        print(scores)
