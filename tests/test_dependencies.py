"""What can be checked of the dependencies with no network. `make test-floors` installs them."""

import ast
import sys
from pathlib import Path

import floors

SOURCE = Path(__file__).parents[1] / "src"
DISTRIBUTIONS = {
    "PIL": "pillow",
    "mcap_protobuf": "mcap-protobuf-support",
    "neuralop": "neuraloperator",
    "skfem": "scikit-fem",
    "torch_geometric": "torch-geometric",
    "yaml": "pyyaml",
}


def modules(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [] if node.level else [node.module]
    is_optional = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "require"
    return [node.args[0].value] if is_optional and isinstance(node.args[0], ast.Constant) else []


def test_every_import_is_declared_with_a_floor():
    declared = dict(map(floors.floor, floors.requirements()))
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in SOURCE.rglob("*.py"))
    used = {name.split(".")[0] for tree in trees for n in ast.walk(tree) for name in modules(n)}
    others = used - sys.stdlib_module_names - {"physzoo"}
    assert "torch" in others
    assert not {DISTRIBUTIONS.get(name, name) for name in others} - declared.keys()
