"""The rules of docs/architecture.md, checked on the source."""

import ast
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from physzoo.cli import COMMANDS
from physzoo.models.table import FAMILIES

SOURCE = Path(__file__).parents[1] / "src" / "physzoo"
LAYERS = [
    *("errors", "files", "runtime", "parallel", "system", "kernels", "data", "dynamics", "models"),
    *("fitting", "discovery", "operators", "pinns", "constraints", "filtering", "envs", "rl"),
    *("hub", "reports", "__init__", "cli", "__main__"),
]
# The base that `fno` and `gnn` share is as concrete as they are.
CONCRETE = {"physzoo.models.field"} | {
    entry.split(":")[0] for entry in FAMILIES.values() if isinstance(entry, str)
}


def imported(text, package):
    """The full name of all that is imported, at any depth: functions and TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = ".".join([*base, *filter(None, [node.module])])
            yield from (f"{module}.{alias.name}" for alias in node.names)


@cache
def imports():
    """(file, its layer, name) for each import within the package."""
    found = []
    for path in sorted(SOURCE.rglob("*.py")):
        file = path.relative_to(SOURCE)
        names = imported(path.read_text(encoding="utf-8"), ("physzoo", *file.parent.parts))
        own = [name for name in names if name.split(".")[0] == "physzoo"]
        found += [(str(file), file.parts[0].removesuffix(".py"), name) for name in own]
    return found


def layer_of(name):
    part = [*name.split("."), ""][1]
    return part if part in LAYERS else "__init__"


def test_nested_and_relative_imports_are_seen():
    text = "def f():\n    from ..rl import agent\n    from . import fit\n    import physzoo"
    names = list(imported(text, ("physzoo", "fitting")))
    assert [layer_of(name) for name in names] == ["rl", "fitting", "__init__"]


def test_every_package_has_its_place():
    files = (path.relative_to(SOURCE) for path in SOURCE.rglob("*.py"))
    assert {file.parts[0].removesuffix(".py") for file in files} == set(LAYERS)


def test_imports_point_one_way():
    rank = LAYERS.index
    assert not [(f, name) for f, layer, name in imports() if rank(layer_of(name)) > rank(layer)]


def test_no_consumer_imports_a_family():
    outside = [(file, name) for file, layer, name in imports() if layer != "models"]
    assert not [(file, name) for file, name in outside if ".".join(name.split(".")[:3]) in CONCRETE]


LOADED = """
import contextlib, io, sys
before = set(sys.modules)
import physzoo
from physzoo.cli import main
with contextlib.redirect_stdout(io.StringIO()):
    try:
        status = main(sys.argv[1:])
    except SystemExit as stop:
        status = stop.code
print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
sys.exit(status)
"""


@pytest.mark.parametrize("words", ["--help", "list", *(f"{name} --help" for name in COMMANDS)])
def test_help_and_list_load_only_the_standard_library(words):
    command = [sys.executable, "-c", LOADED, *words.split()]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    assert loaded.stdout.split() == ["physzoo"]
