"""The rules of docs/architecture.md, checked on the source."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from physzoo.cli import COMMANDS
from physzoo.models.table import FAMILIES

SOURCE = Path(__file__).parents[1] / "src" / "physzoo"
LAYERS = [
    *(
        "errors",
        "runtime",
        "budget",
        "parallel",
        "system",
        "compile",
        "numerics",
        "io",
        "data",
        "dynamics",
    ),
    *("perception", "estimation", "sparse", "models", "uncertainty", "fitting", "discovery", "pde"),
    *("constraints", "filtering", "control", "envs", "rl", "hub", "exports", "reports"),
    *("__init__", "cli", "__main__"),
]
CONCRETE = {"physzoo.models.fields.field", "physzoo.models.fields.step"} | {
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
    assert not [(file, name) for file, name in outside if name.rpartition(".")[0] in CONCRETE]


def module_of(name):
    """The file that a full name is imported from."""
    parts = name.split(".")[1:]
    candidates = (SOURCE.joinpath(*parts[:end]).with_suffix(".py") for end in (None, -1))
    found = next((path for path in candidates if path.is_file()), None)
    return str((found or SOURCE.joinpath(*parts[:-1], "__init__.py")).relative_to(SOURCE))


def test_no_files_import_each_other_in_a_circle():
    sorter = graphlib.TopologicalSorter()
    for file, _, name in imports():
        sorter.add(file, module_of(name))
    order = list(sorter.static_order())
    assert order.index("errors.py") < order.index("fitting/fit.py")


def test_no_two_classes_share_a_name():
    texts = (path.read_text(encoding="utf-8") for path in SOURCE.rglob("*.py"))
    names = Counter(name for text in texts for name in re.findall(r"^class (\w+)", text, re.M))
    assert not [name for name, count in names.items() if count > 1]


def test_the_source_holds_no_symbolic_link():
    assert not [path for path in SOURCE.rglob("*") if path.is_symlink()]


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
