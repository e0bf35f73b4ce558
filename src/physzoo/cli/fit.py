"""`physzoo fit`."""

import argparse
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from physzoo.cli import declaring
from physzoo.cli import options as shared
from physzoo.errors import PhyszooError, unknown
from physzoo.io.files import expanded, locked, refuse_existing

if TYPE_CHECKING:
    from physzoo.data.trajectories import Trajectories
    from physzoo.models.interface import Dynamics

REPORT, CALIBRATED = "report.html", "calibrated.xml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        "--family",
        help="a family, a model to fine-tune, or auto (the default; with --mjcf, that is mujoco)",
    )
    parser.add_argument("--out", type=Path, default=Path("model"), help="default: ./model")
    add_fitting_arguments(parser)


def add_fitting_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that `compare` takes as well."""
    shared.add_log_arguments(parser)
    declaring.add_system_arguments(parser)
    group = parser.add_argument_group("fitting")
    pair: dict[str, Any] = {"type": declaring.assignment, "action": "append", "default": []}
    group.add_argument("--known", **pair, metavar="NAME=TEXT", help="a derivative, or an output")
    group.add_argument("--set", **pair, metavar="NAME=VALUE", help="a family's option, as JSON")
    group.add_argument("--seed", type=int, default=0)
    group.add_argument("--holdout", type=float, default=0.2, help="share to judge by (0.2)")
    lead = group.add_mutually_exclusive_group()
    lead.add_argument(
        "--lead",
        action=argparse.BooleanOptionalAction,
        help="a step takes the input at its end; by default the data decide",
    )
    lead.add_argument(
        "--smooth-inputs",
        dest="lead",
        action="store_const",
        const=0.5,
        help="a step takes the mean of the inputs at its two ends",
    )
    group.add_argument("--seconds", type=float, help="CPU seconds that the fit may take")
    group.add_argument("--device", default="cpu")
    group = parser.add_argument_group("output")
    group.add_argument("--report", type=Path, metavar="FILE", help=f"default: {REPORT} in --out")
    group.add_argument("--no-report", action="store_true")
    shared.add_output_arguments(group)
    group.add_argument("--quiet", action="store_true", help="show no progress bar")


def run(options: argparse.Namespace) -> None:
    from physzoo.models.table import families

    refuse_outputs(options)
    from physzoo.fitting.fit import fit

    start: Any = options.model or ("mujoco" if options.mjcf else "auto")
    if start not in ("auto", *families()):
        start = _saved(start, families())
    if isinstance(start, str) or options.system or options.channels:
        data = shared.read_data(options)
    else:
        start, data = shared.read_for(start, options)
    with shared.warnings_shown():
        model = fit(start, data, **settings(options, data))
    finish(model, data, options, model.facts.get("ranking"))


def settings(options: argparse.Namespace, data: "Trajectories") -> dict[str, Any]:
    """Keyword arguments of `fit` and `compare`."""
    given = declaring.system_file(options).get("options", {})
    given |= {name: shared.json_or_text(value) for name, value in options.set}
    given |= {"mjcf": str(options.mjcf)} if options.mjcf else {}
    outputs = [channel.name for channel in data.system.outputs if data.system.state]
    for name, text in options.known:
        option = "outputs" if name in outputs else "known"
        given[option] = given.get(option, {}) | {name: text}
    flags = {
        name: getattr(options, name) for name in ("seed", "holdout", "lead", "seconds", "device")
    }
    for name in given.keys() & {"model", "data", "families", "progress", *flags}:
        raise PhyszooError(f"{name} is not an option of a family.")
    return given | flags | {"progress": not options.quiet}


def refuse_outputs(options: argparse.Namespace) -> None:
    """Refuse to write over what is there. Called before the fit too, so that none is wasted."""
    if options.out and options.out.is_file():
        raise PhyszooError(f"{options.out} is a file, and --out names a folder.")
    if not options.overwrite:
        saved = [options.out / "config.json", options.out / CALIBRATED] if options.out else []
        refuse_existing(*saved, *filter(None, [_report_path(options)]))


def finish(
    model: "Dynamics",
    data: "Trajectories",
    options: argparse.Namespace,
    ranking: list[dict[str, Any]] | None,
) -> None:
    """Save, draw and print."""
    from physzoo.fitting.tables import held_out_table, ranking_table
    from physzoo.models.described import Described

    described = next((part for part in model.modules() if isinstance(part, Described)), None)
    described = described if model.physical_parameters() else None  # an ensemble has no one set
    facts, page = model.facts, _report_path(options)
    facts["logs"] = facts.get("logs", {}) | shared.log_settings(options)
    with locked(options.out) if options.out else nullcontext():
        refuse_outputs(options)
        if options.out:
            if options.overwrite:  # first, so that it never lies beside another model
                (expanded(options.out) / CALIBRATED).unlink(missing_ok=True)
            model.save(options.out, overwrite=options.overwrite)
            if described is not None:
                described.write_mjcf(options.out / CALIBRATED, overwrite=options.overwrite)
        if page:
            from physzoo.reports.page import report

            report(model, data, page, fitted=True, overwrite=options.overwrite)
    if options.json:
        found = {name: facts.get(name) for name in ("held_out", "notes")}
        paths = {"out": options.out, "report": page}
        shared.print_json({"family": model.family, **paths, "ranking": ranking, **found})
        return
    parts = [ranking_table(ranking)] if ranking else []
    if "held_out" in facts:
        parts.append(held_out_table(facts["held_out"], model.system.names))
    parts += [note["message"] for note in facts["notes"]]
    where = [f"Saved the {model.family} model in {options.out}"] if options.out else []
    where += [f"Calibrated MJCF: {options.out / CALIBRATED}"] if options.out and described else []
    where += [f"Report: {page}"] if page else []
    print("\n\n".join(filter(None, [*parts, "\n".join(where)])))


def _report_path(options: argparse.Namespace) -> Path | None:
    return None if options.no_report else options.report or (options.out and options.out / REPORT)


def _saved(source: str, families: list[str]) -> "Dynamics":
    from physzoo.hub.loading import load

    try:
        return load(source)
    except PhyszooError as error:
        if expanded(source).exists() or "/" in source:
            raise
        raise PhyszooError(f"{unknown('family', source, ['auto', *families])} {error}") from error
