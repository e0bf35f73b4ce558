"""A grid, a graph or particles: from flags, or from the table [domain] of a TOML file."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from physzoo.errors import PhyszooError, unknown
from physzoo.io.files import expanded

if TYPE_CHECKING:
    from physzoo.system.domains import Domain

AXES = "xyz"
# Each kind's flags, with the key that each sets.
FLAGS = {
    "grid": {"grid": "shape", "extent": "extent", "bounded": "periodic"},
    "graph": {"mesh": "mesh", "attribute": "attributes"},
    "particles": {"particles": "count", "box": "box"},
}
NEEDED = {
    "grid": {"shape": "--grid", "extent": "--extent"},
    "graph": {"edges": "--mesh"},
    "particles": {"count": "--particles"},
}
ARRAYS = {"edges": int, "positions": float, "mask": bool}  # what each may be read from a file as
NAMED_ARRAYS = ("maps", "attributes", "edge_attributes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("domain", "For a state with a value at many sites.")
    group.add_argument("--grid", type=listed(int), metavar="N,M", help="points on each axis")
    group.add_argument("--extent", type=listed(float), metavar="A,B", help="the grid's sides")
    group.add_argument(
        "--bounded", type=listed(str), metavar="x,y", help="axes with ends; the others are periodic"
    )
    group.add_argument("--mesh", type=Path, metavar="FILE", help="in any format of meshio")
    group.add_argument(
        "--attribute", type=listed(str), metavar="A,B", help="fixed data at the mesh's nodes"
    )
    group.add_argument("--particles", type=int, metavar="N", help="how many there are")
    group.add_argument("--box", type=listed(float), metavar="A,B", help="their periodic box")


def listed(kind: type) -> Callable[[str], list[Any]]:
    def values(text: str) -> list[Any]:
        return [kind(part.strip()) for part in text.split(",")]

    return values


def read_domain(
    options: argparse.Namespace, described: dict[str, Any], folder: Path
) -> "Domain | None":
    """Flags override what is `described`, whose files lie in `folder`."""
    from physzoo.system.domains import domain_from_dict

    kind, flags = _flags(options)
    if not (described or flags):
        return None
    own = described.get("kind", "graph" if "mesh" in described else "grid")
    if described and kind not in (None, own):
        raise PhyszooError(f"The domain is of the kind {own}, and the flags describe {kind}.")
    fields = {name: _with_arrays(name, value, folder) for name, value in described.items()}
    if isinstance(fields.get("mesh"), str):
        fields["mesh"] = folder / expanded(fields["mesh"])
    fields |= flags | {"kind": kind or own}
    if "periodic" in flags:
        axes = AXES[: len(fields.get("shape", AXES))]
        for axis in set(flags["periodic"]) - set(axes):
            raise unknown("axis", axis, axes)
        fields["periodic"] = [axis not in flags["periodic"] for axis in axes]
    if isinstance(fields.get("mesh"), Path):
        from physzoo.data.meshes import read_mesh

        names = fields.pop("attributes") if isinstance(fields.get("attributes"), list) else []
        fields = read_mesh(fields.pop("mesh"), list(map(str, names))).to_dict() | fields
    if kind and not fields.keys() >= NEEDED[kind].keys():
        raise PhyszooError(f"Give the domain's {' and '.join(NEEDED[kind].values())}.")
    return domain_from_dict(fields)


def changed_domain(domain: "Domain | None", options: argparse.Namespace) -> "Domain | None":
    """Return a saved result's domain, with what the flags change in it."""
    from physzoo.system.domains import Graph, Grid

    if not _flags(options)[1]:
        return domain
    if isinstance(domain, Grid) and len(options.grid or ()) == len(domain.shape):
        domain = domain.resized(Grid(options.grid, domain.extent).shape)
    described = domain.to_dict() if domain else {}
    if isinstance(domain, Graph) and options.mesh:
        described = {"kind": "graph", "attributes": list(domain.attributes)}
    return read_domain(options, described, Path())


def _flags(options: argparse.Namespace) -> tuple[str | None, dict[str, Any]]:
    given = {flag: value for flag, value in vars(options).items() if value is not None}
    kinds = [kind for kind, own in FLAGS.items() if own.keys() & given.keys()]
    if len(kinds) > 1:
        raise PhyszooError("Give the flags of one domain: a grid, a mesh or particles.")
    own = FLAGS[kinds[0]] if kinds else {}
    return next(iter(kinds), None), {key: given[flag] for flag, key in own.items() if flag in given}


def _with_arrays(name: str, value: Any, folder: Path) -> Any:
    """Where text stands for an array, it is FILE.npy or FILE:ARRAY."""
    from physzoo.data.field_files import read_array

    if name in NAMED_ARRAYS and isinstance(value, dict):
        return {key: _with_arrays("positions", each, folder) for key, each in value.items()}
    if name not in ARRAYS or not isinstance(value, str):
        return value
    match = re.fullmatch(r"(.+?\.\w+):(.+)", value)
    path, title = match.groups() if match else (value, "data")
    values = read_array(folder / expanded(path), title)
    # Whatever the cast would change is left as it is, for the domain to refuse.
    is_whole = (values == values.round()).all() and (name != "mask" or abs(values - 0.5).max() < 1)
    return values.astype(ARRAYS[name]) if is_whole else values
