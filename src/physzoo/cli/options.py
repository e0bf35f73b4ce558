"""Flags that several commands share: how logs are read, and how results are shown."""

import argparse
import json
import math
import statistics
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from physzoo.cli.declaring import assignment, checked, limits, number, read_system, system_file
from physzoo.cli.domains import changed_domain
from physzoo.errors import NoteWarning, PhyszooError, unknown

if TYPE_CHECKING:
    from physzoo.data.trajectories import Trajectories
    from physzoo.models.interface import Dynamics
    from physzoo.system.system import System

LOG_SETTINGS = {
    "time": str,
    "time_unit": str,
    "step": int | float,
    "run": str,
    "columns": dict,
    "units": dict,
    "unmeasured": list,
    "encoding": str,
    "header": list,
    "merge": bool,
    "axes": str,
}
DATASET = "dataset:"
VIDEOS = (".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".gif", ".mpg", ".mpeg", ".3gp")
OTHER_UNIT = 200  # times a model's step, at which a log's is more likely in another unit


def add_log_arguments(parser: argparse.ArgumentParser, nargs: str = "+") -> None:
    """The positional `logs`, and how to read them."""
    parser.add_argument(
        "logs",
        nargs=nargs,
        help="CSV, TSV, Parquet, NumPy, MAT, ROS bag, MCAP, ULog, MDF or TDMS files; folders; "
        "videos; fields in NetCDF, HDF5 or mesh files; or dataset:NAME[/SPLIT]",
    )
    group = parser.add_argument_group("reading logs")
    group.add_argument("--time", metavar="TITLE", help="default: t, time or timestamp")
    group.add_argument("--time-unit", metavar="UNIT", help="such as s, ms, us, ns, min, h or days")
    group.add_argument("--step", type=float, help="seconds a row, for logs with no time column")
    group.add_argument("--run", metavar="TITLE", help="a column that tells runs apart")
    group.add_argument(
        "--column",
        dest="columns",
        action="append",
        type=assignment,
        metavar="NAME=TITLE",
        help="the column that holds a channel, where the names differ",
    )
    group.add_argument(
        "--unit",
        dest="units",
        action="append",
        type=assignment,
        metavar="NAME=UNIT",
        help="the unit of a channel's column, where its title does not tell",
    )
    group.add_argument(
        "--unmeasured",
        action="extend",
        type=lambda text: text.split(","),
        metavar="NAME",
        help="a state channel that the logs do not hold",
    )
    group.add_argument("--axes", help="of a field's arrays, such as xt; r counts the runs")
    group.add_argument("--span", metavar="START:STOP", help="the seconds of a video to read")
    group.add_argument("--fps", type=float, help="of a video, where its own clock is wrong")
    group.add_argument("--offset", type=float, help="seconds from a video's start to its log's")
    group.add_argument("--encoding", help="of text files; default: UTF-8")
    group.add_argument(
        "--header",
        type=lambda text: text.split(","),
        metavar="A,B,C",
        help="a title for each column, for logs that have none",
    )
    group.add_argument(
        "--merge",
        action=argparse.BooleanOptionalAction,
        help="the files are parts of one run: other channels, rates or stretches of time",
    )


def read_data(
    options: argparse.Namespace, system: "System | None" = None, **defaults: Any
) -> "Trajectories":
    """The logs, for `system` or else the one in the options. Flags override other settings."""
    from physzoo.data.logs import read_logs
    from physzoo.data.named import dataset

    if str(options.logs[0]).startswith(DATASET):
        if len(options.logs) > 1 or getattr(options, "channels", None) or log_settings(options):
            raise PhyszooError("A named data set stands alone: it brings its system and its logs.")
        return dataset(*options.logs[0].removeprefix(DATASET).split("/", 1))
    if clips := [path for path in options.logs if Path(path).suffix.lower() in VIDEOS]:
        return _read_video(clips, options, system)
    if options.span or options.fps is not None or options.offset is not None:
        raise PhyszooError("--span, --fps and --offset are for videos.")
    system, given = system or read_system(options), log_settings(options)
    if any(given[name] != defaults.get(name) for name in given.keys() & {"time", "step"}):
        clock = "time", "time_unit", "step"
        defaults = {name: value for name, value in defaults.items() if name not in clock}
    with warnings_shown():
        return read_logs(options.logs, system, **defaults | given)


def _read_video(
    clips: list[str], options: argparse.Namespace, system: "System | None"
) -> "Trajectories":
    """The other files are the clips' logs of inputs, in the same order."""
    from physzoo.perception.video import read_video
    from physzoo.system.channels import Input

    flags = getattr(options, "channels", None) or []
    others = [getattr(options, name, None) for name in ("system", "mjcf", "limits")]
    if any(others) or any(flag["kind"] != "input" for flag in flags):
        raise PhyszooError("The channels of a video are found in it. Name only each --input.")
    delays, names = dict(getattr(options, "delay", None) or ()), [flag["name"] for flag in flags]
    for name in delays.keys() - names:
        raise unknown("input", name, names)
    late = {name: number(text, "Give a delay in seconds") for name, text in delays.items()}
    inputs = system.inputs if system else [Input(name, delay=late.get(name)) for name in names]
    logs = [path for path in options.logs if path not in clips] or None
    settings: dict[str, Any] = log_settings(options) | {
        "progress": not getattr(options, "quiet", False)
    }
    settings["span"] = limits("span", options.span or ":")
    with warnings_shown():
        return read_video(
            clips, logs, inputs, fps=options.fps, offset=options.offset or 0, **settings
        )


def read_for(model: "Dynamics", options: argparse.Namespace) -> tuple["Dynamics", "Trajectories"]:
    """The logs, read as those were that the model was fitted on, and the model on their domain."""
    system = replace(model.system, domain=changed_domain(model.system.domain, options))
    data = read_data(options, system, **model.facts.get("logs", {}))
    if data.system.domain != model.system.domain:
        with warnings_shown():
            model = model.on(data.system.domain)
    step = statistics.median(data.intervals[:1000])
    fitted = model.facts.get("step", step)
    if not 1 / OTHER_UNIT < step / fitted < OTHER_UNIT:
        print(
            f"physzoo: these logs have steps of {step:.3g}, and the model was fitted on steps of "
            f"{fitted:.3g}. If their clock has another unit, give --time-unit.",
            file=sys.stderr,
        )
    return model, data


@contextmanager
def warnings_shown(notes: bool = False) -> Iterator[None]:
    """Print warnings as plain lines. A fit's `notes` are left out, as they come at the end."""

    def show(message: Warning | str, category: type, *_: Any) -> None:
        if notes or category is not NoteWarning:
            print(f"physzoo: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def add_output_arguments(parser: Any) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--overwrite", action="store_true", help="replace existing output")


def log_settings(options: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments of `read_logs`, from the TOML file's [logs] and the flags."""
    given = system_file(options).get("logs", {})
    settings = checked(given, LOG_SETTINGS, options.system) if given else {}
    flags = {name: getattr(options, name) for name in LOG_SETTINGS}
    for name in ("columns", "units"):
        if flags[name]:
            flags[name] = settings.get(name, {}) | dict(flags[name])
    return settings | {name: value for name, value in flags.items() if value is not None}


def titles_of(
    names: Sequence[str], options: argparse.Namespace, takes: Sequence[str] = ()
) -> list[str]:
    """Return each name's column, where there is no clock. It `takes` no other flags for logs."""
    given = log_settings(options)
    for flag in given.keys() - {"columns", *takes}:
        raise PhyszooError(f"{options.folder} does not step in time, so {flag} does not apply.")
    for name in given.get("columns", {}).keys() - set(names):
        raise unknown("name", name, names)
    return [given.get("columns", {}).get(name, name) for name in names]


def json_or_text(value: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    return value


def print_json(content: Any) -> None:
    """Strict JSON: what is not a finite number becomes null."""

    def plain(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, dict):
            return {name: plain(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(plain(content), indent=1, default=str))
