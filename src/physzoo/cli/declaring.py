"""The system, from flags or from a TOML file."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from physzoo.cli import domains
from physzoo.errors import PhyszooError, unknown
from physzoo.io.files import read_toml

if TYPE_CHECKING:
    from physzoo.system.system import System

CHANNELS = {
    "position": "a coordinate along a line",
    "angle": "an angle in radians, wrapped or not",
    "velocity": "the velocity of the position or angle OF; it need not be logged",
    "momentum": "the momentum of the position or angle OF",
    "scalar": "any other state: a level, a temperature, a voltage",
    "quaternion": "an orientation, in the columns NAME_w, NAME_x, NAME_y and NAME_z",
    "angular-velocity": "of the quaternion OF, in the body's frame: NAME_x, NAME_y and NAME_z",
    "output": "a sensor's reading that is no state; its equation may be given with --known",
    "input": "a command or a measured disturbance",
}
RATES = ("velocity", "momentum", "angular-velocity")
SECTIONS = dict.fromkeys(("state", "inputs", "outputs"), list) | dict.fromkeys(
    ("domain", "logs", "options"), dict
)


def add_system_arguments(parser: argparse.ArgumentParser, takes_description: bool = True) -> None:
    parser.set_defaults(mjcf=None)
    group = parser.add_argument_group(
        "system", "Give a TOML file, or a flag for each channel. Flags repeat and take lists: a,b."
    )
    group.add_argument("--system", type=Path, metavar="FILE", help="a TOML file")
    if takes_description:
        group.add_argument(
            "--mjcf",
            "--urdf",
            type=Path,
            metavar="FILE",
            help="a robot description to calibrate; it gives the system too, if nothing else does",
        )
    for kind, summary in CHANNELS.items():
        group.add_argument(
            f"--{kind}",
            dest="channels",
            action="extend",
            type=partial(_channels, kind),
            metavar="NAME:OF" if kind in RATES else "NAME",
            help=summary,
        )
    group.add_argument(
        "--limits",
        action="append",
        type=assignment,
        metavar="NAME=LOW:HIGH",
        help="hard bounds of a channel; leave a side empty if it is open",
    )
    group.add_argument(
        "--delay",
        action="append",
        type=assignment,
        metavar="NAME=SECONDS",
        help="how late an input acts",
    )
    domains.add_arguments(parser)


def read_system(options: argparse.Namespace) -> "System":
    described = system_file(options).get("domain", {})
    folder = options.system.parent if options.system else Path()
    domain = domains.read_domain(options, described, folder)
    return (
        _channels_of(options) if domain is None else replace(_channels_of(options), domain=domain)
    )


def _channels_of(options: argparse.Namespace) -> "System":
    from physzoo.system.system import System

    if options.system:
        if options.channels or options.limits or options.delay:
            raise PhyszooError("Give the system either by --system or by flags, not both.")
        described = system_file(options)
        try:
            return System.from_dict(described | {"domain": None})
        except PhyszooError as error:
            raise PhyszooError(f"{options.system}: {error}") from error
    if options.mjcf and not (options.channels or options.limits or options.delay):
        from physzoo.models.rigid.declaration import read_system as described_by

        return described_by(options.mjcf)
    if not options.channels:
        raise PhyszooError(
            "Say what the columns are, as in --angle q --velocity w:q --input u, or give "
            "--system rig.toml."
        )
    channels = [dict(channel) for channel in options.channels]
    named = {channel["name"]: channel for channel in channels}
    for name, text in options.limits or ():
        if name not in named:
            raise unknown("channel", name, named)
        named[name]["limits"] = limits(name, text)
    parts: dict[str, list[Any]] = {"state": [], "inputs": [], "outputs": []}
    for channel in channels:
        parts.get(channel["kind"] + "s", parts["state"]).append(channel)
    for name, text in options.delay or ():
        if named.get(name) not in parts["inputs"]:
            raise unknown("input", name, [channel["name"] for channel in parts["inputs"]])
        named[name]["delay"] = number(text, "Give a delay in seconds, such as 0.06")
    return System.from_dict(parts)


def system_file(options: argparse.Namespace) -> dict[str, Any]:
    """What the TOML file says; nothing if there is none."""
    if not getattr(options, "system", None):
        return {}
    content = read_toml(options.system)
    if content.keys().isdisjoint({"state", "outputs"}):
        raise PhyszooError(
            f'{options.system} needs a list such as state = [{{kind = "angle", name = "q"}}].'
        )
    return checked(content, SECTIONS, options.system)


def assignment(text: str) -> tuple[str, str]:
    name, sign, value = text.partition("=")
    if not (sign and name.strip()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name.strip(), value.strip()


def checked(table: dict[str, Any], types: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return a table of the TOML file at `path`, if its keys are known and of these types."""
    for name, value in table.items():
        if name not in types:
            raise PhyszooError(f"{path}: {unknown('key', name, types)}")
        if not isinstance(value, types[name]):
            raise PhyszooError(f"{path}: {name} cannot be {value!r}.")
    return table


def number(text: str, request: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise PhyszooError(f"{request}, not {text!r}.") from None


def limits(name: str, text: str) -> tuple[float | None, float | None]:
    try:
        low, high = (float(side) if side.strip() else None for side in text.split(":"))
    except ValueError:
        raise PhyszooError(f"Write limits like {name}=-2:2, not {text!r}.") from None
    return low, high


def _channels(kind: str, text: str) -> list[dict[str, str]]:
    channels = []
    for item in text.split(","):
        channel = {"kind": kind.replace("-", ""), "name": item.strip()}
        if kind in RATES:
            name, _, coordinate = item.replace("=", ":").rpartition(":")
            if not name:
                raise argparse.ArgumentTypeError(f"say whose {kind} it is, as in {item}:q")
            channel |= {"name": name.strip(), "of": coordinate.strip()}
        channels.append(channel)
    return channels
